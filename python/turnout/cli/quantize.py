"""`turnout quantize`: from an unquantized or FP8 checkpoint to a compressed-tensors one."""

import argparse
import json
import os
import re
import signal
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from turnout import _core, _hub
from turnout.cli.arguments import add_model, positive, size_text
from turnout.cli.quantizing import add_group_size, add_rounding, parse_quantize
from turnout.integrations.hf._formats import PRESETS, Formats, Quantize

# Terminals and job schedulers end a process with these.
_ENDING_SIGNALS = (
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGXCPU,
)


_WRITTEN = ("nvfp4", "mxfp4", "w4", "w8", "fp8", "mxfp8")
_NAMES = (*_WRITTEN, *PRESETS)


def _formats(text: str) -> Quantize:
    quantize = parse_quantize(text)
    for format in Formats(quantize, None).formats:
        if format.quantize not in _WRITTEN:
            raise argparse.ArgumentTypeError(
                f"{text!r}: {format.quantize} is none of {', '.join(_NAMES)}"
            )
    return quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="the folder to write")
    parser.add_argument(
        "--format",
        "--quantize",
        required=True,
        type=_formats,
        metavar="F",
        help=f"{', '.join(_NAMES)}; or PATTERN=F,... where F may be w4:64 or none",
    )
    add_group_size(parser)
    parser.add_argument("--zero-points", action="store_true", help="for w4: give each group one")
    add_rounding(parser)
    parser.add_argument(
        "--shard-mb",
        type=positive,
        default=4000,
        metavar="N",
        help="the size of a file (default: 4000)",
    )
    parser.add_argument("--force", action="store_true", help="replace a checkpoint that is at OUT")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    from rich.console import Console
    from rich.progress import Progress

    formats = Formats(args.format, args.group_size, args.rounding)
    if args.zero_points and not any(one.quantize == "w4" for one in formats.formats):
        raise ValueError("--zero-points is given, but only w4 has zero points")
    needs = (*_hub.TOKENIZER_FILES, "tokenizer.json", "additional_chat_templates/*")
    checkpoint = _core.Checkpoint(_hub.model_folder(args.model, needs))
    formats.fit_to(checkpoint)
    console = Console(stderr=True)
    with (
        _signals_interrupting(),
        Progress(console=console, transient=True, disable=not console.is_terminal) as bar,
    ):
        task = bar.add_task("quantizing", total=None)
        report = _core.quantize_model(
            checkpoint,
            args.out,
            formats,
            zero_points=args.zero_points,
            force=args.force,
            shard_bytes=min(args.shard_mb, 10**9) * 10**6,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
    report = {"out": str(args.out), "format": args.format, **report}
    report["copied_files"] = [_as_text(name) for name in report["copied_files"]]
    report["warnings"] = [
        f"{_as_text(name)} was not copied: it is a link that leaves the model's folder"
        for name in report.pop("skipped_links")
    ]
    if fault := report.pop("transformers_fault"):
        report["warnings"].append(f"transformers will refuse this folder, as {fault}")
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    return 0


@contextmanager
def _signals_interrupting() -> Iterator[None]:
    """Treats them as Ctrl-C, which removes the partial output. An ignored one stays ignored."""
    fatal = [number for number in _ENDING_SIGNALS if signal.getsignal(number) == signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, signal.default_int_handler)
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


def _as_text(name: Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def _describe(report: dict[str, Any]) -> str:
    ignored = Counter(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in report["ignored"])
    lines = [
        f"layer {layer:<3} relative L2 {error:.2e}"
        for layer, error in report["layer_errors"].items()
    ]
    lines += [f"ignored   {name} ({count})" for name, count in ignored.items()]
    lines.append(
        f"copied    {', '.join(report['copied_files']) or 'no tokenizer, as there is none'}"
    )
    counts = ", ".join(f"{count} matrices in {name}" for name, count in report["formats"].items())
    lines.append(f"wrote     {counts} to {report['out']}, {size_text(report['bytes'])}")
    return "\n".join(lines + [f"warning   {text}" for text in report["warnings"]])
