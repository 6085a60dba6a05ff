"""The options that say how to quantize, which are the same in every command."""

import argparse

from turnout import _core
from turnout.integrations.hf._formats import PRESETS, ROUNDINGS, Formats, Quantize


def add_quantize(parser: argparse.ArgumentParser, default: str | None = "as stored") -> None:
    """`default` describes what happens without the option. With None, it is required."""
    parser.add_argument(
        "--quantize",
        type=parse_quantize,
        required=default is None,
        metavar="FORMAT",
        help=f"for weights that are stored unquantized: {', '.join([*PRESETS, *_core.formats])}; "
        "or patterns, as in 'experts=w4:64,o_proj=none,*=w8'"
        + (f" (default: {default})" if default else ""),
    )
    add_group_size(parser)
    add_rounding(parser)


def add_group_size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--group-size",
        type=int,
        choices=[16, 32, 64, 128, -1],
        metavar="N",
        help="columns that share a scale: for w4 and w8 32, 64 or 128, or -1 for a whole row, "
        "also in fp8 (default: the format's own)",
    )


def add_rounding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--rounding",
        choices=ROUNDINGS,
        default="search",
        help="search for the scales with the least error (the default), or take them from each "
        "group's extremes, as other packers do",
    )


def formats_of(args: argparse.Namespace) -> Formats:
    return Formats(args.quantize, args.group_size, args.rounding)


def parse_quantize(text: str) -> Quantize:
    """A format, a preset, or PATTERN=FORMAT[:GROUP] with commas between."""
    try:
        quantize = _patterns(text) if "=" in text else text
        Formats(quantize, None)
    except (TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {error}") from None
    return quantize


def _patterns(text: str) -> Quantize:
    table: dict[str, str | tuple[str, int] | None] = {}
    for rule in text.split(","):
        pattern, _, value = (part.strip() for part in rule.partition("="))
        format, colon, group = value.partition(":")
        has_group = group.removeprefix("-").isdecimal() and len(group) < 10
        if not pattern or not format or (colon and not has_group):
            raise ValueError(f"{rule!r} is not PATTERN=FORMAT or PATTERN=FORMAT:GROUP")
        if pattern in table:
            raise ValueError(f"the pattern {pattern!r} is given twice")
        table[pattern] = (format, int(group)) if colon else None if format == "none" else format
    return table
