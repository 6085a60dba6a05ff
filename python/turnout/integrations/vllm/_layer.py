"""Turnout's router and experts for one of vLLM's MoE layers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.torch._memory import as_tensor


class Layer:
    """Its parts load in any order, and may load again. It is built once all have come."""

    def __init__(self, moe_config: Any, max_tokens: int, numerics: dict[str, Any]) -> None:
        self._moe = moe_config
        self._max_tokens = max_tokens
        self._numerics = numerics
        self._loaded: dict[str, Any] = {}
        self._whole: _core.MoE | None = None
        self._router: _core.Router | None = None
        self._experts: _core.Experts | None = None
        self.shared: tuple[_core.Weight, _core.Weight] | None = None

    def expect(self, part: str) -> Callable[[Any], None]:
        """Gives the function that takes a part.

        "experts" is the keyword arguments of Experts, "router" a Router and "shared_gate" a tensor.
        """
        self._loaded[part] = None
        return functools.partial(self._take, part)

    @property
    def routes(self) -> bool:
        return "router" in self._loaded

    def __call__(self, x: Tensor, expert_map: Tensor | None) -> Tensor:
        if self._whole is not None:
            return self._whole(x, **self._numerics)
        assert self._router is not None
        return self.experts(x, *self._router(x, **self._numerics), expert_map)

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor, expert_map: Tensor | None) -> Tensor:
        assert self._experts is not None
        return self._experts(x, ids, weights, expert_map, **self._numerics)

    def _take(self, part: str, value: Any) -> None:
        self._loaded[part] = value
        if any(loaded is None for loaded in self._loaded.values()):
            return
        shared = self.shared and (*self.shared, self._loaded.get("shared_gate"))
        experts = _core.Experts(**self._loaded["experts"], shared=shared)
        router, whole = self._loaded.get("router"), None
        if router is not None and self._moe.ep_size == 1:
            whole = _core.MoE(router, experts)
            router, experts = whole.parts
        elif router is not None:
            router = router.to(experts.device)
        if self._experts is None:
            self._whole, self._router, self._experts = whole, router, experts
            self._prepare(experts)
            return
        if router is not None:
            _overwrite(self._router, router)
        _overwrite(self._experts, experts)

    def _prepare(self, experts: _core.Experts) -> None:
        moe, tokens = self._moe, self._max_tokens
        if self._whole is not None:
            self._whole.prepare(moe.in_dtype, tokens, **self._numerics)
            return
        if self._router is not None:
            self._router.prepare(moe.in_dtype, tokens, **self._numerics)
        mapped = moe.num_experts if moe.ep_size > 1 else 0
        experts.prepare(moe.in_dtype, tokens, moe.experts_per_token, mapped, **self._numerics)


def _overwrite(old: Any, new: Any) -> None:
    """Routers and biases are Turnout's copies, whose addresses CUDA graphs hold."""
    (targets, descriptor), (sources, new_descriptor) = _core.copies_in(old), _core.copies_in(new)
    if descriptor != new_descriptor:
        raise ValueError("the reloaded router needs another precision than the first one had")
    for target, source in zip(map(as_tensor, targets), map(as_tensor, sources), strict=True):
        target.copy_(source)
    if old.device != "cpu":  # `new` is about to be freed.
        torch.cuda.current_stream(old.device).synchronize()
