"""`turnout inspect`: what a checkpoint holds, from its headers."""

import argparse
import json
import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from turnout import _core, _hub
from turnout.cli.arguments import add_model, size_text
from turnout.cli.quantizing import add_quantize, formats_of
from turnout.cli.whole_model import require_transformers
from turnout.integrations.hf._formats import Formats

_EXPERT_NAME = re.compile(r"\.(experts|switch_mlp|block_sparse_moe|moe)\.")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add_quantize(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    formats = formats_of(args)
    if _hub.is_hub_name(args.model):
        from rich.console import Console

        with (
            tempfile.TemporaryDirectory(prefix="turnout-") as folder,
            Console(stderr=True).status("fetching the headers"),
        ):
            _hub.fetch_headers(args.model, Path(folder))
            report = _inspect(folder, formats)
            report["problems"] = [text.replace(folder, args.model) for text in report["problems"]]
    else:
        report = _inspect(args.model, formats)
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    if report["problems"]:
        raise _core.CheckpointError(report["problems"][0])
    return 0


def _inspect(folder: str, formats: Formats) -> dict[str, Any]:
    checkpoint = _core.Checkpoint(folder)
    report = {"family": _core.family_of(checkpoint), **_core.inspect(checkpoint)}
    has_no_row = report["moe"] is None and _has_experts(checkpoint)
    report["experts_only"] = has_no_row and _is_in_transformers(checkpoint)
    if has_no_row and not report["experts_only"]:
        try:
            _ = checkpoint.moe_layers
        except _core.CheckpointError as unknown_family:
            report["problems"].insert(0, str(unknown_family))
    for key in ("stored_bytes", "loaded_bytes"):
        report[key] = sum(group[key] for group in report["parts"] + report["unused"])
    if (formats.formats or formats.is_mapping) and not report["problems"]:
        require_transformers()
        from turnout.integrations.hf._estimate import estimate_parts

        parts = estimate_parts(checkpoint, formats)
        report["quantized"] = {"parts": parts, "bytes": sum(part["bytes"] for part in parts)}
    return report


def _has_experts(checkpoint: _core.Checkpoint) -> bool:
    names = filter(_EXPERT_NAME.search, checkpoint.tensor_names())
    return any(_core.name_in_language_model(checkpoint, name) for name in names)


def _is_in_transformers(checkpoint: _core.Checkpoint) -> bool:
    try:
        from turnout.integrations.hf._config import language_model

        language_model(checkpoint)
    except (ImportError, _core.CheckpointError):
        return False
    return True


def _describe(report: dict[str, Any]) -> str:
    lines = [f"family  {report['family']}, with quant_method {report['quant_method']}"]
    if moe := report["moe"]:
        lines += [
            "moe     {0} layers of {experts} experts, top {top_k} by {routing}".format(
                len(moe["layers"]), **moe
            ),
            "        hidden {hidden_size}, intermediate {intermediate_size}, "
            "shared {shared_intermediate_size}".format(**moe),
        ]
    elif report["experts_only"]:
        lines.append("moe     only in turnout.hf, which checks the experts' function as it loads")
    else:
        lines.append("moe     not an MoE family that loads; its weights still load one by one")
    lines.append(
        f"memory  {size_text(report['loaded_bytes'])} for the weights, "
        f"from {size_text(report['stored_bytes'])} on disk"
    )
    if quantized := report.get("quantized"):
        lines.append(f"        about {size_text(quantized['bytes'])} with --quantize")
    parts = [
        (p["name"], p["format"], p["count"], size_text(p["loaded_bytes"])) for p in report["parts"]
    ]
    lines += ["", *_table([("part", "format", "count", "memory"), *parts])]
    if quantized:
        parts = [
            (p["name"], p["format"], p["count"], size_text(p["bytes"])) for p in quantized["parts"]
        ]
        lines += ["", *_table([("with --quantize", "format", "count", "memory"), *parts])]
    if report["unused"]:
        unused = [
            (u["name"], u["reason"], u["count"], size_text(u["stored_bytes"]))
            for u in report["unused"]
        ]
        lines += ["", *_table([("not used", "reason", "count", "on disk"), *unused])]
    if report["problems"]:
        lines += ["", "would not load:", *report["problems"]]
    # Names come from the file, and must not reach the terminal as control codes.
    return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def _table(rows: Sequence[Sequence[object]]) -> list[str]:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    layout = "{:<{}}  {:<{}}  {:>{}}  {:>{}}"
    return [
        layout.format(*(item for pair in zip(row, widths, strict=True) for item in pair))
        for row in rows
    ]
