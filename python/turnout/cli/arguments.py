"""What the commands share."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from typing import cast


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def utf8(text: str) -> str:
    """Python keeps an argument's stray bytes as surrogates, which no tokenizer takes."""
    try:
        return text.encode(errors="surrogateescape").decode()
    except UnicodeError as error:
        raise argparse.ArgumentTypeError(f"is not UTF-8: {error}") from None


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", metavar="D", help="cpu, cuda or cuda:N (default: the current GPU, or cpu)"
    )


def add_activation_bits(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--activation-bits",
        type=int,
        choices=[16, 8],
        default=16,
        help="8 lets a product round its operands to 8 bits where that is faster (default: 16)",
    )


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help="a Hugging Face folder, or a hub name such as owner/model"
    )


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Names the input whose bytes are not text."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise ValueError(f"{name} is not UTF-8: {error}") from None


@contextmanager
def stdin_as_text() -> Iterator[TextIOWrapper]:
    if sys.stdin is None:
        raise ValueError("stdin is closed, so there is nothing to read")
    stdin = cast(TextIOWrapper, sys.stdin)
    stdin.reconfigure(encoding="utf-8-sig", newline=None)
    with reading("stdin"):
        yield stdin


def size_text(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
