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


class Grid(NamedTuple):
    """What is timed unless the command says otherwise."""

    shapes: list[str]
    formats: list[str]
    linear_tokens: list[int]
    moe_tokens: list[int]

    def tokens(self, shape: Shape) -> list[int]:
        return self.linear_tokens if isinstance(shape, LinearShape) else self.moe_tokens


_TOKENS = [1, 16, 64, 256, 1024, 8192]
STANDARD = Grid(
    ["8192x8192", "4096x4096", "qwen3-30b", "mixtral"], ["nvfp4", "w8"], _TOKENS, _TOKENS
)
ON_THE_CPU = Grid(["4096x4096"], ["nvfp4", "w8"], [1, 16, 256], [1, 16, 256])
EIGHT_BITS = Grid(
    ["8192x8192", "qwen3-30b", "7168x2048x64x8"],
    ["nvfp4", "mxfp4", "fp8"],
    [1024, 8192],
    [1024, 8192],
)
AFTER_NORM = Grid(
    ["8192x8192", "4096x4096", "5120x2048", "2048x4096", "qwen3-30b", "qwen3-next", "gpt-oss"],
    ["nvfp4"],
    [1],
    [1, 2, 4, 8, 16],
)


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


def default_grid(device: str, activation_bits: int, after_norm: bool) -> Grid:
    if device == "cpu":
        return ON_THE_CPU
    if activation_bits == 8:
        return EIGHT_BITS
    return AFTER_NORM if after_norm else STANDARD


def rows_of(grid: Grid, formats: Sequence[str]) -> list[tuple[Shape, str]]:
    """Each row's shape and format."""
    rows = [(parse_shape(name), format) for name in grid.shapes for format in formats]
    if grid is STANDARD and "nvfp4" in formats:
        rows.append((parse_shape("deepseek-v3"), "nvfp4"))
    return rows
