"""How a model's own code uses the `weight` of a module, which once packed is no tensor."""

import functools
import inspect
import re
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout import _core
from turnout.torch import Linear

DESCRIPTIVE = {"shape", "dtype", "device"}


class WeightInfo(NamedTuple):
    """A `weight` for code that asks only these. The dtype is that of the activations."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def like(cls, tensor: Tensor, *shape: int) -> "WeightInfo":
        return cls(torch.Size(shape), tensor.dtype, tensor.device)


class DescribedLinear(Linear):
    _like: Tensor

    def __init__(self, weight: _core.Weight, bias: Tensor | None, dtype: torch.dtype) -> None:
        super().__init__(weight, bias)
        like = torch.empty(0, dtype=dtype, device=weight.device)
        self.register_buffer("_like", like, persistent=False)

    @property
    def weight(self) -> WeightInfo:  # type: ignore[override]
        return WeightInfo.like(self._like, *self._shape())


def weight_uses(modules: dict[str, Any], name: str) -> set[str]:
    """The attributes of its weight that the modules around it read. "" is the weight itself."""
    words, uses = name.split("."), set()
    for depth in range(len(words)):
        path = ".".join(words[depth:])
        kind: Any = type(modules[".".join(words[:depth])])
        uses |= _uses_in(kind).get(path, set())
    return uses


@functools.cache
def _uses_in(kind: Any) -> dict[str, set[str]]:
    uses: dict[str, set[str]] = {}
    if kind.__module__.startswith("torch."):
        return uses
    for method in filter(inspect.isfunction, (kind.forward, *vars(kind).values())):
        with suppress(OSError):  # It has no source file.
            source = inspect.getsource(method)
            for path, use in re.findall(r"\bself\.([\w.]+?)\.weight\b(?:\.(\w+))?", source):
                uses.setdefault(path, set()).add(use)
    return uses
