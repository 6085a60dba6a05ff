"""Times the CPU's operators against PyTorch on bfloat16 weights.

The contenders take turns with no rest, as a model's operators do. Each rotates over more weights
than the caches hold. `turnout bench` gives floors too, and takes longer.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.nn.functional import grouped_mm, linear

import turnout as tn
from turnout import _core
from turnout.cli.bench.pytorch import activate
from turnout.cli.measure.reference import relative_l2
from turnout.cli.measure.timing import copy_count

ROUNDS = 7
ROUND_SECONDS = 2e-3
TOP_K = 8
QKV_ROWS = [4096, 512, 512]
TOLERANCE = 0.25  # Of weights in 4 bits against the originals, through a layer.


class Operator(NamedTuple):
    """Both calls take x and then one copy of the weights."""

    name: str
    shapes: list[tuple[int, ...]]
    own: Callable[..., torch.Tensor]
    peer: Callable[..., torch.Tensor]


def random(*shape: int) -> torch.Tensor:
    """Experts are equal, which is quicker to make."""
    return torch.randn(shape[-2:]).mul(shape[-1] ** -0.5).bfloat16().expand(shape)


def parts_of(qkv: torch.Tensor) -> list[torch.Tensor]:
    return [part.contiguous() for part in torch.split(qkv, QKV_ROWS, 1)]


def draw_ids(tokens: int, experts: int) -> torch.Tensor:
    return torch.rand(tokens, experts).topk(TOP_K).indices.int()


def grouped(x: torch.Tensor, ids: torch.Tensor, *weights: torch.Tensor) -> torch.Tensor:
    """[tokens, TOP_K, N] through one weight, or through two with SwiGLU between them."""
    sorted_ids, order = ids.flatten().sort()
    experts = torch.arange(len(weights[0]))
    ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
    rows = grouped_mm(x[order // TOP_K], weights[0].mT, offs=ends)
    for down in weights[1:]:
        rows = grouped_mm(activate(rows, "swiglu"), down.mT, offs=ends)
    return torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), TOP_K, -1)


def operators() -> Iterator[Operator]:
    for shape in (4096, 4096), (1856, 2688), (2048, 14336), (256, 1024):
        yield Operator("linear", [shape], tn.linear, linear)
    yield Operator(
        "linear_swiglu",
        [(12288, 2048)],
        tn.linear_swiglu,
        lambda x, w: activate(linear(x, w), "swiglu"),
    )
    yield Operator(
        "attn_input_proj",
        [(5120, 2880)],
        lambda x, w, **bits: tn.attn_input_proj(x, w, QKV_ROWS, **bits)[0],
        lambda x, w: parts_of(linear(x, w))[0],
    )
    yield Operator(
        "gather_qmm",
        [(64, 1408, 2048)],
        lambda x, w, **bits: tn.gather_qmm(
            x[:, None, None], w, None, draw_ids(len(x), 64), **bits
        ).squeeze(2),
        lambda x, w: grouped(x, draw_ids(len(x), 64), w),
    )
    yield Operator(
        "Experts",
        [(64, 1792, 2304), (64, 2304, 896)],
        lambda x, experts, **bits: experts(
            x, draw_ids(len(x), 64), torch.ones(len(x), TOP_K), **bits
        ),
        lambda x, *weights: grouped(x, draw_ids(len(x), 64), *weights).sum(1),
    )


def packed_copies(dense: list[torch.Tensor], format: str) -> list[tuple[Any]]:
    matrices = [tn.quantize(w[0] if w.ndim == 3 else w, format, rounding="plain") for w in dense]

    def copy() -> tn.Weight | tn.Experts:
        if dense[0].ndim == 2:
            return tn.Weight.concat(matrices)
        first, *down = (tn.Weight.stack([matrix] * len(dense[0])) for matrix in matrices)
        return tn.Experts(first, down[0]) if down else first

    first = copy()
    return [(first,), *((copy(),) for _ in range(copy_count("cpu", first.nbytes) - 1))]


def median_seconds(
    calls: Sequence[Callable[[], object]], clock: Callable[[], float]
) -> list[float]:
    def one_round(call: Callable[[], object]) -> float:
        start, count = clock(), 0
        while count == 0 or clock() - start < ROUND_SECONDS:
            call()
            count += 1
        return (clock() - start) / count

    rounds = [[one_round(call) for call in calls] for _ in range(ROUNDS)]
    return [statistics.median(own) for own in zip(*rounds, strict=True)]


def on_next(call: Callable[..., torch.Tensor], x: torch.Tensor, copies: Iterator[Any]) -> object:
    return call(x, *next(copies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--formats", nargs="+", default=["nvfp4"], help="all for the first shape")
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 128, 512])
    args = parser.parse_args()
    cpu = _core.system_report()["cpu"]
    # One thread's own time is right on a busy machine too.
    clock = time.process_time if cpu["threads"] == 1 else time.perf_counter
    print(f"{cpu['isa']}, {cpu['threads']} threads. Microseconds: default / 8 bits / PyTorch.")
    print("| Operator | Weights | Format |", " | ".join(map(str, args.tokens)), "|")
    print("|---" * (3 + len(args.tokens)) + "|")
    for index, (name, shapes, own, peer) in enumerate(operators()):
        dense = [random(*shape) for shape in shapes]
        count = copy_count("cpu", sum(w.nbytes for w in dense))
        theirs = itertools.cycle(
            [[torch.empty(w.shape, dtype=w.dtype).copy_(w) for w in dense] for _ in range(count)]
        )
        for format in args.formats if index == 0 else args.formats[:1]:
            ours, cells = itertools.cycle(packed_copies(dense, format)), []
            for tokens in args.tokens:
                x = torch.randn(tokens, shapes[0][-1], dtype=torch.bfloat16)
                calls = [
                    partial(on_next, own, x, ours),
                    partial(on_next, partial(own, activation_bits=8), x, ours),
                    partial(on_next, peer, x, theirs),
                ]
                *results, expected = (call() for call in calls)
                if not all(relative_l2(result, expected) < TOLERANCE for result in results):
                    raise ArithmeticError(f"{name} is wrong in {format} at {tokens} tokens")
                cells.append(" / ".join(f"{s * 1e6:.0f}" for s in median_seconds(calls, clock)))
            sizes = "x".join(map(str, shapes[0]))
            print(f"| `{name}` | {sizes} | `{format}` |", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
