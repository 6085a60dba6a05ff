"""What the peers with 8-bit activations share. Their inputs are quantized before they are timed."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import TypeAlias

import torch
from torch import Tensor

from turnout.cli.bench.contenders import Bound, Contender
from turnout.cli.bench.problems import Batch, Matrix, MoeProblem
from turnout.cli.bench.pytorch import Scaled, activate

_Pair: TypeAlias = tuple[Scaled, Scaled]


def padded_runs(ids: Tensor, experts: int, alignment: int) -> tuple[Tensor, Tensor]:
    """Sorts the slots by expert into runs of aligned lengths: each slot's row, each run's end."""
    sorted_ids, order = ids.flatten().sort(stable=True)
    padding = -(counts := sorted_ids.bincount(minlength=experts)) % alignment
    rows = torch.empty_like(order)
    rows[order] = (
        torch.arange(len(order), device=ids.device) + (padding.cumsum(0) - padding)[sorted_ids]
    )
    return rows.view(ids.shape), (counts + padding).cumsum(0).int()


class GroupedMoe(Contender[MoeProblem, _Pair]):
    """A layer's two grouped GEMMs alone, on rows that were sorted and gathered beforehand."""

    alignment: int

    def __init__(self, problem: MoeProblem) -> None:
        self._encoded = cache(self.encode)
        super().__init__(problem)

    @abstractmethod
    def encode(self, matrix: Matrix) -> Scaled: ...

    @abstractmethod
    def product(self, x: Tensor, stack: Scaled, ends: Tensor) -> Callable[[], Tensor]:
        """Quantizes x, and gives the call to time."""

    def make_weights(self) -> _Pair:
        return self._stack(self.problem.firsts), self._stack(self.problem.downs)

    def _stack(self, matrices: Sequence[Matrix]) -> Scaled:
        codes, scales = zip(*map(self._encoded, matrices), strict=True)
        stacked = torch.stack([one.view(torch.uint8) for one in codes])
        return Scaled(stacked.view(torch.float8_e4m3fn), torch.stack(scales))

    def bind(self, weights: _Pair, batch: Batch) -> Bound:
        ids, shares = batch.ids, batch.weights
        assert ids is not None
        assert shares is not None
        rows, ends = padded_runs(ids, self.problem.shape.experts, self.alignment)
        x = batch.x.new_zeros(int(ends[-1]), batch.x.shape[1])
        x[rows] = batch.x[:, None]
        first = self.product(x, weights[0], ends)
        down = self.product(
            activate(first(), self.problem.setting.activation.kind), weights[1], ends
        )
        return Bound(lambda: (first(), down()), lambda: (down()[rows] * shares[..., None]).sum(1))
