"""Runs an attention's q, k and v projections in one launch, though each stays a module."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import _global_forward_pre_hooks

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.torch import Linear

_NAMES = ("q_proj", "k_proj", "v_proj")


class _Slot:
    """Holds a result outside the module, whose attributes are slow to set."""

    def __init__(self) -> None:
        self.input_and_result: tuple[Tensor, Tensor] | None = None


class AttentionLinear(Linear):
    """Returns the result of the shared launch, if its input is the one that the launch had."""

    slot: _Slot

    def forward(self, x: Tensor) -> Tensor:
        ready, self.slot.input_and_result = self.slot.input_and_result, None
        return ready[1] if ready is not None and ready[0] is x else super().forward(x)


def _is_hooked(module: torch.nn.Module, own_hooks: int = 0) -> bool:
    """Whether code runs before it that may change its input, or fetch offloaded weights.

    accelerate's hooks replace `forward`, and leave the plain method there when they are removed.
    """
    forward = vars(module).get("forward")
    is_replaced = (
        forward is not None and getattr(forward, "__func__", None) is not type(module).forward
    )
    return is_replaced or len(module._forward_pre_hooks) > own_hooks


def _project(attention: torch.nn.Module, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    x = args[0] if args else keywords["hidden_states"]
    modules: Any = attention._modules  # `getattr` is slow.
    parts = q, k, v = modules.get("q_proj"), modules.get("k_proj"), modules.get("v_proj")
    if _global_forward_pre_hooks or _is_hooked(attention, 1):
        return
    # The user may have wrapped one, hooked it, or given it a bias or other options.
    for part in parts:
        if not isinstance(part, AttentionLinear) or part._bias() is not None or _is_hooked(part):
            return
        if part.activation_bits != q.activation_bits or part.batch_invariant != q.batch_invariant:
            return
    bits, invariant = q.activation_bits, q.batch_invariant
    if _operators.needs_dispatch(x):
        packed = [part._packed()[0] for part in parts]
        results = _operators.linear_three(
            x, packed, q._descriptor, k._descriptor, v._descriptor, bits, invariant
        )
    else:
        weights = q._borrowed(), k._borrowed(), v._borrowed()
        results = _core.linear_three(x, *weights, activation_bits=bits, batch_invariant=invariant)
    q.slot.input_and_result = (x, results[0])
    k.slot.input_and_result = (x, results[1])
    v.slot.input_and_result = (x, results[2])


def join_projections(model: Any) -> None:
    config = model.config.get_text_config(decoder=True)
    if not _core.family_traits(config.model_type)["shares_qkv_input"]:
        return
    # A tower's attention has another config.
    for attention in [one for one in model.modules() if getattr(one, "config", None) is config]:
        parts: list[Any] = [getattr(attention, name, None) for name in _NAMES]
        if all(type(part) is Linear and part.bias is None for part in parts):
            for part in parts:
                part.__class__, part.slot = AttentionLinear, _Slot()
            attention.register_forward_pre_hook(_project, with_kwargs=True)
