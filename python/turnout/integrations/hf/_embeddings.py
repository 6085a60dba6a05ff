"""Packed embeddings as models use them: scaled, or tied to the head."""

from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.hf._twin import twin_of
from turnout.integrations.hf._weight_uses import WeightInfo
from turnout.integrations.torch import _operators
from turnout.torch import Embedding


class ScaledEmbedding(Embedding):
    """Multiplies by a scale that is first rounded to the rows' dtype, as Gemma's does."""

    embed_scale: Tensor

    def __init__(self, weight: _core.Weight, dtype: torch.dtype, scale: float) -> None:
        super().__init__(weight, dtype)
        factor = torch.tensor(scale, dtype=torch.float32, device=weight.device)
        self.register_buffer("embed_scale", factor, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        rows = super().forward(ids)
        return rows * self.embed_scale.to(rows.dtype)


class DescribedEmbedding(ScaledEmbedding):
    @property
    def weight(self) -> WeightInfo:  # type: ignore[override]
        return WeightInfo.like(self._like, *self._shape())


class TiedHead(torch.nn.Linear):
    """A linear layer whose weight is an embedding's table. It follows that module's options."""

    bias: torch.nn.Parameter | None  # type: ignore[assignment]
    _table: Embedding

    def __init__(self, table: Embedding, bias: Tensor | None) -> None:
        torch.nn.Module.__init__(self)  # That of nn.Linear would allocate a weight.
        # It is no child, so the table is moved, counted and saved once.
        vars(self)["_table"] = table
        self.out_features, self.in_features = table.num_embeddings, table.embedding_dim
        self.register_parameter("bias", None if bias is None else torch.nn.Parameter(bias, False))

    @property
    def weight(self) -> WeightInfo:  # type: ignore[override]
        return WeightInfo.like(self._table._like, self.out_features, self.in_features)

    def forward(self, x: Tensor) -> Tensor:
        table, bias, numerics = self._table, self.bias, self._table._numerics()
        if _operators.needs_dispatch(x, bias):
            result: Tensor = _operators.linear(
                x, table._packed(), table._descriptor, bias, **numerics
            )
            return result
        return _core.linear(x, table._borrowed(), bias, **numerics)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}"


@torch.no_grad()
def proven_scale(module: Any) -> float | None:
    """What an embedding multiplies its rows by, or None if its own code does anything else."""
    scale = getattr(module, "scalar_embed_scale", getattr(module, "embed_scale", 1.0))
    if isinstance(scale, Tensor) or list(module.state_dict()) != ["weight"] or module.max_norm:
        return None
    table = torch.arange(1, 49, dtype=torch.float32, device="cpu").view(6, 8)
    ids = torch.tensor([[5, 0, 3], [3, 1, 2]], device="cpu")
    twin = twin_of(module, {"weight": table}, padding_idx=None)
    twin._buffers = {"embed_scale": table.new_tensor(scale)}
    try:
        return float(scale) if torch.allclose(twin.forward(ids), table[ids] * scale) else None
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError):
        return None
