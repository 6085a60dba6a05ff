"""A module that transformers built, and how Turnout's is loaded in its place."""

from dataclasses import dataclass, field
from typing import Any

import torch

from turnout import _core
from turnout.integrations.hf._blocks import block_for
from turnout.integrations.hf._embeddings import DescribedEmbedding, ScaledEmbedding, TiedHead
from turnout.integrations.hf._grouped import GroupedLinear
from turnout.integrations.hf._ranks import Lockstep
from turnout.integrations.hf._weight_uses import DescribedLinear
from turnout.integrations.torch._memory import as_tensor
from turnout.torch import Embedding, Linear


@dataclass(frozen=True)
class Loading:
    """What the modules of one model are loaded with."""

    checkpoint: _core.Checkpoint
    model: Any
    dtype: torch.dtype
    ranks: Lockstep | None


@dataclass(kw_only=True)
class Replacement:
    original: Any  # On the meta device.
    quantized: bool  # Whether it is stored so.
    stored_bytes: int = 0  # In memory, as it is stored, if Turnout has looked at its tensors.
    options: dict[str, Any] = field(default_factory=dict)  # The fields of a `Format`.

    def tensors(self) -> set[str]:
        """The stored modules and tensors that it applies, so that transformers must not."""
        return set()

    def placeholder(self) -> torch.nn.Module:
        """What stands in its place while transformers loads the rest."""
        empty = torch.nn.Module()
        # A parent's initializer may write to these.
        for name, tensor in self.original._parameters.items():
            vars(empty)[name] = None if tensor is None else tensor.detach()
        return empty

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        """On the CPU, unless it is spread over ranks."""
        raise NotImplementedError


@dataclass(kw_only=True)
class Block(Replacement):
    """A whole MoE block of a family that has a row."""

    layer: int

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        model_type = loading.model.config.get_text_config(decoder=True).model_type
        if loading.ranks is not None:
            return loading.ranks.load_block(
                loading.checkpoint, self.layer, model_type, self.options
            )
        whole = loading.checkpoint.moe(self.layer, dtype=loading.dtype, **self.options)
        return block_for(model_type, whole)


@dataclass(kw_only=True)
class Matrix(Replacement):
    stored: str
    described: bool  # Whether the model asks its weight for a dtype or the like.

    def tensors(self) -> set[str]:
        return {self.stored, *(f"{self.stored}.{key}" for key in self.original.state_dict())}

    def _weight(self, checkpoint: _core.Checkpoint) -> _core.Weight:
        weight = checkpoint.weight(self.stored, **self.options)
        check_shape(self.stored, weight.shape, self.original.weight.shape)
        return weight


class Projection(Matrix):
    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        weight, bias = self._weight(loading.checkpoint), None
        if self.original.bias is not None:
            bias = as_tensor(loading.checkpoint.tensor(f"{self.stored}.bias")).to(loading.dtype)
            check_shape(f"{self.stored}.bias", bias.shape, self.original.bias.shape)
        if self.described:
            return DescribedLinear(weight, bias, loading.dtype)
        return Linear(weight, bias)


@dataclass(kw_only=True)
class Table(Matrix):
    scale: float
    float32: bool  # Whether the model keeps its embeddings so, whatever its dtype.

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        weight = self._weight(loading.checkpoint)
        dtype = torch.float32 if self.float32 else loading.dtype
        if self.described:
            return DescribedEmbedding(weight, dtype, self.scale)
        if self.scale == 1:
            return Embedding(weight, dtype)
        return ScaledEmbedding(weight, dtype, self.scale)


@dataclass(kw_only=True)
class Stack(Matrix):
    transposed: bool

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        name = f"{self.stored}.weight" if self.transposed else self.stored
        halves = loading.dtype != torch.float32
        weight = _core.load_stack(loading.checkpoint, name, self.transposed, halves, **self.options)
        own = self.original.weight
        check_shape(self.stored, weight.shape, (own.mT if self.transposed else own).shape)
        return GroupedLinear(weight)


@dataclass(kw_only=True)
class Tied(Replacement):
    """A head that shares a packed table. transformers loads its bias."""

    table: str

    def placeholder(self) -> torch.nn.Module:
        empty = torch.nn.Module()
        vars(empty)["weight"] = self.original.weight.detach()
        empty.register_parameter("bias", self.original.bias)
        return empty

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        return TiedHead(loading.model.get_submodule(self.table), placeholder.bias)


def check_shape(name: str, stored: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    if tuple(stored) != tuple(wanted):
        raise _core.CheckpointError(
            f"{name!r} has the shape {list(stored)}, but config.json calls for {list(wanted)}"
        )
