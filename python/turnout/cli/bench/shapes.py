"""What can be timed, and the standard grid."""

import argparse
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias


class LinearShape(NamedTuple):
    name: str
    rows: int
    columns: int


class MoeShape(NamedTuple):
    name: str
    hidden: int
    intermediate: int
    experts: int
    top_k: int


Shape: TypeAlias = LinearShape | MoeShape

MODELS = {
    "qwen3-30b": (2048, 768, 128, 8),
    "mixtral": (4096, 14336, 8, 2),
    "deepseek-v3": (7168, 2048, 256, 8),
    "gpt-oss": (2880, 2880, 32, 4),
    "qwen3-next": (2048, 512, 512, 10),
}

# What `turnout bench SUITE` times if no shapes follow.
SUITES = {
    "projections": [
        "14336x5120",
        "34816x5120",
        "5120x17408",
        "12288x2048",
        "2048x4096",
        "1024x2048",
    ],
    "gather": ["qwen3-30b", "mixtral", "deepseek-v3"],
    "parallel": ["qwen3-30b", "deepseek-v3"],
    "comm": [],
}

FORMATS = ["nvfp4", "w8"]
GPU_TOKENS = [1, 16, 64, 256, 1024, 8192]
CPU_TOKENS = [1, 16, 256]


def parse_shape(text: str) -> Shape:
    if text in MODELS:
        return MoeShape(text, *MODELS[text])
    sizes = [int(word) if word.isdecimal() else 0 for word in text.split("x")]
    if len(sizes) not in (2, 4) or 0 in sizes:
        raise argparse.ArgumentTypeError(
            f"{text!r} is not two or four positive sizes joined by x, nor one of "
            + ", ".join(MODELS)
        )
    return LinearShape(text, *sizes) if len(sizes) == 2 else MoeShape(text, *sizes)


def parse_suite_or_shape(text: str) -> str | Shape:
    return text if text in SUITES else parse_shape(text)


def standard_grid(device: str, formats: Sequence[str]) -> list[tuple[Shape, str]]:
    """Each row's shape and format."""
    names = ["4096x4096"] if device == "cpu" else ["8192x8192", "4096x4096", "qwen3-30b", "mixtral"]
    rows = [(parse_shape(name), format) for name in names for format in formats]
    return (
        rows
        if device == "cpu" or "nvfp4" not in formats
        else [*rows, (parse_shape("deepseek-v3"), "nvfp4")]
    )
