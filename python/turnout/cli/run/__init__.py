"""Run one MoE layer of a checkpoint, and report its error, its time and its share of the floor."""

import argparse

from turnout.cli.arguments import add_activation_bits, add_device, positive
from turnout.cli.quantizing import add_quantize


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face folder, or a hub name such as owner/model "
        "(default: a small generated checkpoint)",
    )
    parser.add_argument(
        "--layer", type=int, metavar="N", help="the layer to run (default: the first MoE layer)"
    )
    parser.add_argument(
        "--tokens", type=positive, default=16, metavar="T", help="tokens per call (default: 16)"
    )
    add_quantize(parser, default="as stored; nvfp4 for the generated checkpoint")
    parser.add_argument(
        "--ranks",
        type=positive,
        metavar="N",
        help="split the experts and tokens among N threads, and among the GPUs unless one is named",
    )
    add_activation_bits(parser)
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    # Imported here, so that `turnout --help` does not wait for NumPy and rich.
    from turnout.cli.run.command import run

    return run(args)
