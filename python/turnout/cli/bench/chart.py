"""Share of the floor against tokens, with a panel for each shape and format."""

import math
from itertools import groupby
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure

_LABELS = {
    "turnout": "Turnout",
    "torch": "PyTorch, unquantized",
    "humming": "Humming (moe: its two GEMMs alone)",
    "cublas": "cuBLAS (moe: two grouped GEMMs alone)",
    "deepgemm": "DeepGEMM (moe: its two GEMMs alone)",
}


def draw(results: dict[str, Any], path: Path) -> None:
    rows = [
        (title, list(cells))
        for title, cells in groupby(
            results["cells"], key=lambda cell: "{op} {shape} {format}".format(**cell)
        )
    ]
    across = min(3, len(rows))
    down = math.ceil(len(rows) / across)
    figure = Figure(figsize=(max(3.4 * across, 7), 2.4 * down + 0.9), layout="constrained")
    legend = {}
    for number, (title, cells) in enumerate(rows, start=1):
        axes = figure.add_subplot(down, across, number, title=title, xscale="log")
        for color, name in enumerate(results["versions"]):
            timed = [cell for cell in cells if name in cell["seconds"]]
            (legend[_LABELS[name]],) = axes.plot(
                [cell["tokens"] for cell in timed],
                [100 * cell["floor_seconds"] / cell["seconds"][name] for cell in timed],
                f"C{color}o-",
                markersize=3,
            )
        tokens = [cell["tokens"] for cell in cells]
        axes.set_xticks(tokens, list(map(str, tokens)))
        axes.set_ylim(0, max(105, axes.get_ylim()[1]))
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.suptitle(f"Percent of the floor against tokens: {results['device']}")
    figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=len(legend))
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path)
