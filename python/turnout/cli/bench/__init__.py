"""`turnout bench`: Turnout and its peers against the hardware's floor."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import TypeVar

from turnout import _core
from turnout._devices import allow_shared_gpu
from turnout.cli.arguments import add_activation_bits, add_device, positive
from turnout.cli.bench.peers import PEERS
from turnout.cli.bench.shapes import MODELS, SUITES, MoeShape, parse_suite_or_shape

_T = TypeVar("_T")


def _list_of(parse: Callable[[str], _T]) -> Callable[[str], list[_T]]:
    return lambda text: [parse(word) for word in text.split(",")]


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(word: str) -> str:
        if word not in choices:
            raise argparse.ArgumentTypeError(f"{word!r} is none of {', '.join(choices)}")
        return word

    return parse


def _share(text: str) -> float:
    try:
        if 0 <= float(text) <= 1:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a share from 0 to 1, not {text!r}")


def _new_file(text: str) -> Path:
    """Checked now, so that a long run's results are not lost at its end."""
    path = Path(text)
    if (path.exists() and not path.is_file()) or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must name a file in a folder that exists")
    return path


def _new_chart(text: str) -> Path:
    if Path(text).suffix not in (".svg", ".png", ".pdf"):
        raise argparse.ArgumentTypeError(f"{text!r} must end in .svg, .png or .pdf")
    return _new_file(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "shapes",
        nargs="*",
        type=parse_suite_or_shape,
        metavar="SHAPE",
        help="NxK for linear; HIDDENxINTERMEDIATExEXPERTSxTOP_K for an MoE layer, or one of "
        f"{', '.join(MODELS)} (default: the standard grid; 8 bits and "
        "--after-norm have their own shapes, formats and tokens). "
        f"A first word of {', '.join(SUITES)} times those operations instead",
    )
    parser.add_argument(
        "--formats",
        type=_list_of(_one_of(*_core.quantized_formats)),
        metavar="LIST",
        help=f"of {', '.join(_core.quantized_formats)} (default: nvfp4,w8)",
    )
    parser.add_argument(
        "--tokens",
        type=_list_of(positive),
        metavar="LIST",
        help="default: 1,16,64,256,1024,8192, or 1,16,256 on the CPU",
    )
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16")
    parser.add_argument(
        "--activation",
        choices=["swiglu", "geglu", "geglu_tanh", "relu2"],
        default="swiglu",
        help="of an MoE layer's experts; relu2 has no gate (default: swiglu)",
    )
    numerics = parser.add_mutually_exclusive_group()
    add_activation_bits(numerics)
    numerics.add_argument(
        "--batch-invariant", action="store_true", help="time that option beside the default"
    )
    parser.add_argument(
        "--after-norm",
        action="store_true",
        help="time each call after PyTorch's rms_norm, as in an engine, and not back to back",
    )
    routing = parser.add_mutually_exclusive_group()
    routing.add_argument(
        "--zipf", action="store_true", help="make tokens choose the r-th expert as 1 / r"
    )
    routing.add_argument(
        "--skew",
        type=_share,
        default=0.0,
        metavar="SHARE",
        help="make this share of the tokens choose one and the same expert",
    )
    parser.add_argument(
        "--peers",
        type=_list_of(_one_of(*PEERS, "none")),
        metavar="LIST",
        help=f"of {', '.join(PEERS)}, or none (default: those that suit the run and are installed)",
    )
    parser.add_argument(
        "--ranks",
        type=positive,
        metavar="N",
        help="for comm (default: 8 on a GPU, 2 on the CPU) and parallel (default: 4 and 8)",
    )
    add_device(parser)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("--output", type=_new_file, metavar="FILE", help="also save them as JSON")
    parser.add_argument(
        "--chart", type=_new_chart, metavar="FILE", help="draw share of floor against tokens"
    )


def main(args: argparse.Namespace) -> int:
    args.suite = args.shapes.pop(0) if args.shapes and args.shapes[0] in SUITES else None
    if misplaced := [word for word in args.shapes if word in SUITES]:
        raise ValueError(f"{misplaced[0]} must come first, and only one suite runs at a time")
    for_the_grid = {
        "--chart": args.chart,
        "--peers": args.peers,
        "--skew": args.skew,
        "--zipf": args.zipf,
        "--activation": args.activation != "swiglu",
        "--activation-bits": args.activation_bits != 16,
        "--batch-invariant": args.batch_invariant,
        "--after-norm": args.after_norm,
    }
    if args.suite and (given := [name for name, value in for_the_grid.items() if value]):
        raise ValueError(f"{given[0]} does not apply to {args.suite}")
    for shape in args.shapes:
        if args.zipf and isinstance(shape, MoeShape) and shape.experts > shape.hidden:
            raise ValueError(
                f"--zipf cannot steer {shape.name}, which has more experts than columns"
            )
    if args.suite in ("comm", "parallel"):
        allow_shared_gpu()
    elif args.ranks:
        raise ValueError("--ranks applies only to comm and parallel")
    if args.suite == "comm":
        if args.shapes or args.formats or args.tokens:
            raise ValueError("shapes, --formats and --tokens do not apply to comm")
        from turnout.cli.bench import comm

        return comm.run(args)
    for package in ["torch", *(["matplotlib"] if args.chart else [])]:
        if find_spec(package) is None:
            raise ModuleNotFoundError(f"{package} is missing; pip install 'turnout[bench]'")
    from turnout.cli.bench.command import run

    return run(args)
