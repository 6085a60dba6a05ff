"""`gather_mm` on an MoE layer's two products, against PyTorch's grouped GEMM."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch

import turnout as tn
from turnout.cli.bench.comparison import Comparison, Entry
from turnout.cli.bench.problems import Setting
from turnout.cli.bench.shapes import MoeShape
from turnout.cli.measure.reference import TOLERANCES, checked_rows, relative_l2
from turnout.cli.measure.timing import batch_count

NOTE = "turnout and torch (grouped_mm) take sorted rows; unsorted is Turnout in the tokens' order."

_CHECKED_ROWS = 16


class _Routing(NamedTuple):
    unsorted: torch.Tensor
    sorted: torch.Tensor
    ends: torch.Tensor


def _routings(shape: MoeShape, tokens: int, device: torch.device) -> Iterator[_Routing]:
    experts = torch.arange(shape.experts, device=device)
    for _ in range(batch_count(shape.experts, shape.top_k, tokens)):
        scores = torch.rand(tokens, shape.experts, device=device)
        ids = scores.topk(shape.top_k).indices.flatten().int()
        ordered = ids.sort().values
        yield _Routing(ids, ordered, torch.searchsorted(ordered, experts, right=True).int())


def _entries(
    x: torch.Tensor, stacks: Sequence[torch.Tensor], routings: Sequence[_Routing]
) -> dict[str, Entry]:
    rows = checked_rows(len(x), _CHECKED_ROWS)
    batch = x[:, None]

    def entry(call: Callable[[torch.Tensor, _Routing], torch.Tensor], ids: torch.Tensor) -> Entry:
        expected = torch.stack([x[row].double() @ stacks[0][ids[row]].double() for row in rows])
        return Entry(
            lambda number: call(stacks[number % len(stacks)], routings[number % len(routings)]),
            lambda: relative_l2(call(stacks[0], routings[0]).flatten(1)[rows], expected),
            TOLERANCES[16].linear,
        )

    first = routings[0]
    return {
        "turnout": entry(lambda b, r: tn.gather_mm(batch, b, None, r.sorted, True), first.sorted),
        "unsorted": entry(lambda b, r: tn.gather_mm(batch, b, None, r.unsorted), first.unsorted),
        "torch": entry(
            lambda b, r: torch.nn.functional.grouped_mm(x, b, offs=r.ends), first.sorted
        ),
    }


def comparisons(shape: MoeShape, setting: Setting, tokens: Sequence[int]) -> Iterator[Comparison]:
    products = {
        "gate_up": (2 * shape.intermediate, shape.hidden),
        "down": (shape.hidden, shape.intermediate),
    }
    for name, (rows, columns) in products.items():
        size = (shape.experts, rows, columns)
        stacks = [
            torch.randn(size, dtype=setting.dtype, device=setting.device).mT
            for _ in range(setting.copy_count(2 * math.prod(size)))
        ]
        for count in tokens:
            x = stacks[0].new_empty(count * shape.top_k, columns).normal_(std=columns**-0.5)
            routings = list(_routings(shape, count, setting.device))
            label = {"op": name, "shape": shape.name, "format": setting.format, "tokens": count}
            yield Comparison(label, _entries(x, stacks, routings), len(stacks))
