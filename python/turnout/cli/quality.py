"""`turnout quality`: a quantized model's predictions beside those of the model as it is stored."""

import argparse
import gc
import json
from pathlib import Path
from typing import Any

from turnout import _core
from turnout.cli.arguments import positive, reading, size_text
from turnout.cli.whole_model import add_whole_model, load_model, open_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_whole_model(parser, must_quantize=True)
    parser.add_argument(
        "--text", type=Path, metavar="FILE", help="to read (default: Python's language reference)"
    )
    parser.add_argument(
        "--tokens",
        type=positive,
        default=2048,
        metavar="T",
        help="the most to read (default: 2048)",
    )
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    with reading(args.text):
        given = args.text.read_text("utf-8-sig") if args.text else None
    folder, tokenizer = open_model(args)
    from turnout import hf
    from turnout.integrations.hf import _config, _quality

    _, config = _config.language_model(_core.Checkpoint(folder))
    text = _quality.default_text() if given is None else given
    windows = _quality.windows_of(tokenizer, text, args.tokens, config)
    report: dict[str, Any] = {"tokens": windows.numel()}

    def measure(name: str, model: Any) -> list[Any]:
        predicted = _quality.log_probabilities(model, windows)
        report[name] = {
            "perplexity": _quality.perplexity(predicted, windows),
            "weight_bytes": model.get_memory_footprint(),
        }
        return predicted

    # One model at a time, and first the one whose options may be refused.
    quantized = measure("quantized", load_model(folder, args))
    gc.collect()
    stored = measure("stored", hf.from_pretrained(folder, None, args.device, args.dtype))
    report["kl"] = _quality.divergence(quantized, stored)
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    return 0


def _describe(report: dict[str, Any]) -> str:
    own, stored = report["quantized"], report["stored"]
    return (
        f"KL          {report['kl']:.5f} nats a token, over {report['tokens']} tokens\n"
        f"perplexity  {own['perplexity']:.3f}, from {stored['perplexity']:.3f} as stored\n"
        f"memory      {size_text(own['weight_bytes'])} of weights, "
        f"from {size_text(stored['weight_bytes'])}"
    )
