"""The results as a table, which is also valid Markdown."""

import statistics
from typing import Any


def table(results: dict[str, Any]) -> str:
    cells = results["cells"]
    peers = [name for name in results["versions"] if name != "turnout"]
    rows = [["op", "shape", "format", "tokens", "floor", "turnout", "share", *peers]]
    rows += [_row(cell, peers) for cell in cells]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    return "\n".join(
        [
            f"{results['device']}: {results['bytes_per_second'] / 1e9:,.0f} GB/s, "
            f"{results['flops_per_second'] / 1e12:,.1f} TFLOP/s. {versions}.",
            f"Microseconds a call with {results['dtype']} activations; share is floor / turnout.",
            "",
            *("| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in rows),
            "",
            *_notes(cells, peers),
        ]
    )


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}"


def _row(cell: dict[str, Any], peers: list[str]) -> list[str]:
    seconds, floor = cell["seconds"], cell["floor_seconds"]
    ours, *theirs = (
        _microseconds(seconds[name]) if name in seconds else "failed"
        for name in ["turnout", *peers]
    )
    share = f"{floor / seconds['turnout']:.0%}" if "turnout" in seconds else ""
    label = [str(cell[key]) for key in ("op", "shape", "format", "tokens")]
    return [*label, _microseconds(floor), ours, share, *theirs]


def _notes(cells: list[dict[str, Any]], peers: list[str]) -> list[str]:
    notes = []
    timed = [cell for cell in cells if "turnout" in cell["seconds"]]
    if timed:
        share = statistics.geometric_mean(
            cell["floor_seconds"] / cell["seconds"]["turnout"] for cell in timed
        )
        notes.append(f"Geometric mean: {share:.0%} of the floor.")
    for peer in peers:
        times = [cell["seconds"] for cell in timed if peer in cell["seconds"]]
        if ratios := [seconds[peer] / seconds["turnout"] for seconds in times]:
            notes.append(
                f"{statistics.geometric_mean(ratios):.2f}x the speed of {peer}, and slower in "
                f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)} cells."
            )
    if "torch" in peers:
        notes.append("torch runs unquantized weights.")
    if "humming" in peers and any(cell["op"] == "moe" for cell in cells):
        notes.append("For moe, humming is its two GEMMs alone: no router, sort, SwiGLU or combine.")
    for cell in cells:
        for name, reason in cell["failures"].items():
            notes.append("{} failed at {shape} {format} {tokens}: {}".format(name, reason, **cell))
    return notes
