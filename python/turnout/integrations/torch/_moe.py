from typing import Any

from torch import Tensor

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.integrations.torch._memory import as_tensor
from turnout.integrations.torch._packed import PackedModule
from turnout.integrations.torch._state import State, take_weight, weight_state

ACTIVATION_FIELDS = ("kind", "limit", "alpha", "beta", "gate_cap", "up_cap")
_SHARED = ("shared.gate_up", "shared.down")
_BIASES = {
    "router": "router.bias",
    "selection": "router.selection_bias",
    "expert_scales": "router.expert_scales",
    "gate_up": "gate_up.bias",
    "down": "down.bias",
}
_ARRAYS = {**_BIASES, "shared_gate": "shared.gate"}


class MoE(PackedModule[_core.MoE]):
    """A `turnout.MoE` (a router and its experts) as a module.

    Args:
        layer: From `turnout.MoE(...)` or `Checkpoint.moe`. The module starts on its device, and
            shares its memory.
        activation_bits, batch_invariant: As for calling the layer.

    Example:
        block = MoE(turnout.Checkpoint(folder).moe(0, quantize="nvfp4")).to("cuda")
        y = block(x)  # x and y are bfloat16 [tokens, hidden]
    """

    _STATE_NAMES = ("router", "gate_up", "down", "shared")
    _over = staticmethod(_core.layer_over)
    _for_call = staticmethod(_core.layer_for_call)

    def __init__(
        self, layer: _core.MoE, *, activation_bits: int = 16, batch_invariant: bool = False
    ) -> None:
        super().__init__(activation_bits, batch_invariant)
        if not isinstance(layer, _core.MoE):
            raise TypeError(
                f"turnout.torch.MoE: layer is a {type(layer).__name__}, but must be a turnout.MoE"
            )
        self._adopt(layer)

    @property
    def layer(self) -> _core.MoE:
        """The `turnout.MoE` on the module's device."""
        return self._owned()

    def forward(self, x: Tensor) -> Tensor:
        """Routes x [..., hidden] and runs its experts. The result has x's shape and dtype."""
        bits, invariant = self.activation_bits, self.batch_invariant
        if _operators.needs_dispatch(x):
            result: Tensor = _operators.moe(x, self._packed(), self._descriptor, bits, invariant)
            return result
        return self._borrowed()(x, activation_bits=bits, batch_invariant=invariant)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """For x [..., hidden]: int32 ids and float32 weights, both [..., top_k]."""
        if _operators.needs_dispatch(x):
            result: tuple[Tensor, Tensor] = _operators.route(
                x, self._packed(), self._descriptor, **self._numerics()
            )
            return result
        return self._borrowed().route(x, **self._numerics())

    def experts(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Runs the experts on x [..., hidden] with your own ids and weights [..., top_k]."""
        if _operators.needs_dispatch(x, weights):
            result: Tensor = _operators.experts(
                x, ids, weights, self._packed(), self._descriptor, **self._numerics()
            )
            return result
        return self._borrowed().experts(x, ids, weights, **self._numerics())

    def extra_repr(self) -> str:
        """The sizes, as `print(module)` shows them."""
        return ", ".join(f"{name}={size}" for name, size in self._settings["sizes"].items())

    def _to_state(self, native: _core.MoE) -> State:
        router, gate_up, down, (arrays, shared) = _core.layer_arguments(native)
        state = {"router.weight": as_tensor(router)}
        for name, weight in zip(("gate_up", "down", *_SHARED), [gate_up, down, *shared]):  # noqa: B905
            state |= weight_state(name, weight)
        return state | {_ARRAYS[name]: as_tensor(view) for name, view in arrays.items()}

    def _settings_of(self, native: _core.MoE) -> dict[str, Any]:
        routing, activation = native.routing, native.activation
        return {
            "sizes": _sizes(native),
            "parts": _core.layer_extra_names(native),
            "routing": _fields(routing, "kind", "renormalize", "groups", "top_groups", "scale"),
            "activation": _fields(activation, *ACTIVATION_FIELDS),
        }

    def _from_state(self, state: State, settings: dict[str, Any]) -> _core.MoE:
        parts = settings["parts"]
        arrays = {name: state.pop(key).cpu() for name, key in _ARRAYS.items() if name in parts}
        gate = arrays.pop("shared_gate", None)
        layer = _core.MoE(
            state.pop("router.weight").cpu(),
            take_weight("gate_up", state),
            take_weight("down", state),
            settings["sizes"]["top_k"],
            routing=_core.Routing(**settings["routing"]),
            activation=_core.Activation(**settings["activation"]),
            biases=dict(arrays),
            shared=(take_weight(_SHARED[0], state), take_weight(_SHARED[1], state), gate)
            if "shared" in parts
            else None,
        )
        if _sizes(layer) != settings["sizes"]:
            raise ValueError(f"the state has {_sizes(layer)}, but the module {settings['sizes']}")
        return layer


def _fields(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}


def _sizes(layer: _core.MoE) -> dict[str, int]:
    return _fields(layer, "num_experts", "hidden_size", "intermediate_size", "top_k")
