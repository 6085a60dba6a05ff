"""Turnout's experts, in the place of those inside one of transformers' own MoE blocks."""

from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.integrations.torch._memory import as_tensor
from turnout.integrations.torch._moe import ACTIVATION_FIELDS, _fields
from turnout.integrations.torch._packed import PackedModule
from turnout.integrations.torch._state import State, take_weight, weight_state

# What transformers calls the norm of each expert's output, where there is one.
NORM = "post_expert_norm"


class PackedExperts(PackedModule[_core.Experts]):
    """A `turnout.Experts` as a module. With `identities`, an id past the last expert's adds x."""

    _STATE_NAMES = ("gate_up", "down")
    _over = staticmethod(_core.experts_over)
    _for_call = staticmethod(_core.experts_for_call)
    from_flat_stacks = False  # Whether checkpoints hold them so, as DBRX's do.

    def __init__(self, experts: _core.Experts, identities: bool = False) -> None:
        super().__init__()
        self.num_experts, self.identities = experts.num_experts, identities
        self._adopt(experts)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """From [..., hidden] and two of [..., top_k], under the names that transformers uses."""
        if hidden_states.dim() == top_k_index.dim():
            return self._sum(hidden_states, top_k_index, top_k_weights)
        rows = hidden_states.flatten(0, -2)
        return self._sum(rows, top_k_index, top_k_weights).view(hidden_states.shape)

    def _sum(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        y: Tensor
        if _operators.needs_dispatch(x, weights):
            y = _operators.experts_alone(
                x, ids, weights, self._packed(), self._descriptor, **self._numerics()
            )
        else:
            y = self._borrowed()(x, ids, weights, **self._numerics())
        if not self.identities:
            return y
        return (y + x * (weights * (ids >= self.num_experts)).sum(-1, keepdim=True)).to(x.dtype)

    def extra_repr(self) -> str:
        shown = self._settings["sizes"] | {"activation": self._settings["activation"]["kind"]}
        return ", ".join(f"{name}={value}" for name, value in shown.items())

    def _settings_of(self, native: _core.Experts) -> dict[str, Any]:
        return {
            "sizes": _sizes(native),
            "activation": _fields(native.activation, *ACTIVATION_FIELDS),
            "biases": _core.experts_bias_names(native),
        }

    def _to_state(self, native: _core.Experts) -> State:
        first, down, biases = _core.experts_arguments(native)
        state = weight_state("gate_up", first) | weight_state("down", down)
        return state | {f"{name}.bias": as_tensor(view) for name, view in biases.items()}

    def _from_state(self, state: State, settings: dict[str, Any]) -> _core.Experts:
        experts = _core.Experts(
            take_weight("gate_up", state),
            take_weight("down", state),
            _core.Activation(**settings["activation"]),
            {name: state.pop(f"{name}.bias").cpu() for name in settings["biases"]},
        )
        if _sizes(experts) != settings["sizes"]:
            raise ValueError(f"the state has {_sizes(experts)}, but the module {settings['sizes']}")
        return experts


class NormedExperts(PackedExperts):
    """Normalizes each expert's output before the sum, with the model's own module."""

    def __init__(self, experts: _core.Experts, norm: torch.nn.Module) -> None:
        super().__init__(experts)
        self.post_expert_norm = norm

    def _sum(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        # Each slot goes through as a token of its own.
        slots, rows = ids.reshape(-1, 1), x.flatten(0, -2).repeat_interleave(ids.shape[-1], dim=0)
        outputs = super()._sum(rows, slots, weights.new_ones(slots.shape))
        normed: Tensor = self.post_expert_norm(outputs, slots[:, 0].clamp(max=self.num_experts - 1))
        return (normed.view(*ids.shape, x.shape[-1]) * weights[..., None]).sum(-2).to(x.dtype)


def packed_experts(experts: _core.Experts, identities: bool, owner: Any) -> PackedExperts:
    """With the norm that `owner` has, if it has one."""
    norm = getattr(owner, NORM, None)
    return PackedExperts(experts, identities) if norm is None else NormedExperts(experts, norm)


def _sizes(experts: _core.Experts) -> dict[str, int]:
    return _fields(experts, "num_experts", "hidden_size", "intermediate_size")
