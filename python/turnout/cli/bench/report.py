"""The results as a table, which is also valid Markdown."""

import json
import statistics
from pathlib import Path
from typing import Any

_LABEL = ("op", "shape", "format", "tokens")


def table(results: dict[str, Any]) -> str:
    cells, activation = results["cells"], results["activation"]
    peers = [name for name in results["versions"] if name != "turnout"]
    is_default = results["activation_bits"] == 16 and not results["batch_invariant"]
    others = peers if is_default else ["default", *peers]
    targets = any("target_seconds" in cell for cell in cells)
    rows = [[*_LABEL, "floor", *(["target"] if targets else []), "turnout", "share", *others]]
    rows += [_row(cell, others, targets) for cell in cells]
    versions = ", ".join(f"{name} {number}" for name, number in results["versions"].items())
    return "\n".join(
        [
            f"{results['device']}: {results['bytes_per_second'] / 1e9:,.0f} GB/s, "
            f"{results['flops_per_second'] / 1e12:,.1f} TFLOP/s. {versions}.",
            f"Microseconds a call with {results['dtype']} activations; share is floor / turnout.",
            *([] if activation == "swiglu" else [f"The experts use {activation}."]),
            *_methods(results, targets),
            "",
            *aligned(rows),
            "",
            *_notes(cells, peers, results["activation_bits"]),
        ]
    )


def ratios(results: dict[str, Any], note: str) -> str:
    """For a suite: Turnout's time as a multiple of each other entry's."""
    cells = results["cells"]
    others = [name for name in {**cells[0]["seconds"], **cells[0]["failures"]} if name != "turnout"]
    rows = [[*_LABEL, "turnout", *(title for name in others for title in (name, "ratio"))]]
    for cell in cells:
        seconds = cell["seconds"]
        rows.append([*(str(cell[key]) for key in _LABEL), _time_of("turnout", cell)])
        for name in others:
            timed = {"turnout", name} <= set(seconds)
            rows[-1] += [
                _time_of(name, cell),
                f"{seconds['turnout'] / seconds[name]:.2f}" if timed else "",
            ]
    heading = (
        f"{results['device']}. Microseconds a call; a ratio is turnout over its left neighbour."
    )
    return "\n".join([heading, "", *aligned(rows), "", note, *_failures(cells)])


def save(results: dict[str, Any], path: Path) -> None:
    """Replaces the file atomically, so that an interrupted run keeps the rows it has finished."""
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(json.dumps(results, indent=2) + "\n")
    draft.replace(path)


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.rjust, row, widths)) + " |" for row in ruled]


def _time_of(name: str, cell: dict[str, Any]) -> str:
    if name in cell["seconds"]:
        return _microseconds(cell["seconds"][name])
    return "failed" if name in cell["failures"] else ""


def _failures(cells: list[dict[str, Any]]) -> list[str]:
    return [
        "{} failed at {op} {shape} {format} {tokens}: {}".format(name, reason, **cell)
        for cell in cells
        for name, reason in cell["failures"].items()
    ]


def _microseconds(seconds: float) -> str:
    return f"{seconds * 1e6:.{1 if seconds < 1e-4 else 0}f}"


def _methods(results: dict[str, Any], targets: bool) -> list[str]:
    eight_bits = results["activation_bits"] == 8
    lines = {
        "turnout may use 8 bits, and default has 16. A GPU's floor is at its FP8 rate.": eight_bits,
        "turnout has batch_invariant=True, and default does not.": results["batch_invariant"],
        "Tokens choose the r-th expert as 1 / r.": results["zipf"],
        "Each call follows PyTorch's rms_norm, whose own time is subtracted.": results[
            "after_norm"
        ],
        "The target is 1.25 x floor + 3 for linear, and 1.1 x floor + 7 for moe.": targets,
    }
    return [line for line, applies in lines.items() if applies]


def _row(cell: dict[str, Any], peers: list[str], targets: bool) -> list[str]:
    seconds, floor = cell["seconds"], cell["floor_seconds"]
    ours, *theirs = (_time_of(name, cell) for name in ["turnout", *peers])
    share = f"{floor / seconds['turnout']:.0%}" if "turnout" in seconds else ""
    label = [str(cell[key]) for key in _LABEL]
    target = _microseconds(cell["target_seconds"]) if "target_seconds" in cell else ""
    return [*label, _microseconds(floor), *([target] if targets else []), ours, share, *theirs]


def _notes(cells: list[dict[str, Any]], peers: list[str], bits: int) -> list[str]:
    notes = []
    timed = [cell for cell in cells if "turnout" in cell["seconds"]]
    if timed:
        share = statistics.geometric_mean(
            cell["floor_seconds"] / cell["seconds"]["turnout"] for cell in timed
        )
        notes.append(f"Geometric mean: {share:.0%} of the floor.")
    if both := [cell["seconds"] for cell in timed if "default" in cell["seconds"]]:
        ratio = statistics.geometric_mean(one["turnout"] / one["default"] for one in both)
        notes.append(f"{ratio:.2f}x the time of default.")
    for peer in peers:
        times = [cell["seconds"] for cell in timed if peer in cell["seconds"]]
        if ratios := [seconds[peer] / seconds["turnout"] for seconds in times]:
            notes.append(
                f"{statistics.geometric_mean(ratios):.2f}x the speed of {peer}, and slower in "
                f"{sum(ratio < 1 for ratio in ratios)} of {len(ratios)} cells."
            )
    if "torch" in peers:
        notes.append("torch runs unquantized weights.")
    quantized = ", ".join(peer for peer in peers if peer != "torch")
    if quantized and bits == 8:
        notes.append(f"{quantized}: timed on input that was quantized beforehand, unlike turnout.")
    if quantized and any(cell["op"] == "moe" for cell in cells):
        notes.append(f"{quantized}: for moe, two GEMMs alone: no router, sort, activation or sum.")
    if "cublas" in peers:
        notes.append(
            "cublas has a scale for each matrix; moe is _scaled_grouped_mm, scaled by row."
        )
    if any(peer not in cell["seconds"] | cell["failures"] for cell in cells for peer in peers):
        notes.append("A peer's cell is empty if it is not compared in that format.")
    return notes + _failures(cells)
