"""Stacks of matrices whose block sorts the rows by expert and activates them, as JetMoE's does."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.hf._twin import twin_of
from turnout.integrations.torch import _operators
from turnout.integrations.torch._weight import WeightModule


class GroupedLinear(WeightModule):
    """Multiplies each run of rows by its own matrix of a weight [E, N, K]."""

    def __init__(self, weight: _core.Weight) -> None:
        super().__init__(weight)
        self.num_experts, self.out_features, self.in_features = weight.shape

    def forward(self, x: Tensor, counts: Tensor | Sequence[int]) -> Tensor:
        """From x [rows, K], and the length of each expert's run."""
        runs = torch.as_tensor(counts, device=x.device)
        ids = torch.repeat_interleave(runs, output_size=len(x))
        if _operators.needs_dispatch(x):
            y: Tensor = _operators.grouped_linear(
                x, ids, self._packed(), self._descriptor, **self._numerics()
            )
            return y
        return _operators.multiply_runs(x, ids, self._borrowed(), **self._numerics())

    def extra_repr(self) -> str:
        return f"shape={list(self._shape())}, format={self._settings}"

    def _shape(self) -> tuple[int, ...]:
        return self.num_experts, self.out_features, self.in_features


def is_grouped(module: Any) -> bool:
    """Whether it looks like one. `proven_transposed` puts it to the test."""
    shapes = {name: tensor.dim() for name, tensor in module.named_parameters()}
    return shapes == {"weight": 3} and len(inspect.signature(module.forward).parameters) == 2


@torch.no_grad()
def proven_transposed(module: Any) -> bool | None:
    """Whether its weight is [E, K, N], or None if its own code computes something else."""
    generator = torch.Generator().manual_seed(0)
    counts = torch.arange(len(module.weight), device="cpu") % 3 + 1
    stack, x = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        for shape in ((len(counts), 8, 32), (int(counts.sum()), 32))
    )
    got = GroupedLinear(_core.Weight.from_codes("fp32", stack))(x, counts)
    for transposed, given in ((False, counts.tolist()), (True, counts)):
        try:
            wanted = twin_of(module, {"weight": stack.mT if transposed else stack}).forward(
                x, given
            )
            if torch.allclose(got, wanted, atol=1e-4):
                return transposed
        except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
            continue
    return None
