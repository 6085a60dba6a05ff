import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.integrations.torch._state import State
from turnout.integrations.torch._weight import WeightModule


class Linear(WeightModule, torch.nn.Linear):  # type: ignore[misc]
    """Computes `x @ weight.T + bias`, like `torch.nn.Linear`, with a frozen, quantized weight.

    Args:
        weight: A `turnout.Weight` [N, K], from `turnout.quantize` or `Checkpoint.weight`. The
            module starts on its device, and shares its memory.
        bias: A float tensor [N], or None. The module keeps a copy, as the parameter `bias`.
        activation_bits, batch_invariant: As for `turnout.linear`.

    `in_features` is K and `out_features` is N. `.to(dtype)` changes only the bias. `state_dict()`
    has `bias`, and the weight as `weight.FORMAT.codes`, `weight.FORMAT.scales` and so on.

    Example:
        linear = Linear(turnout.quantize(torch.randn(96, 64), "w8"), bias=torch.zeros(96))
        y = linear(torch.randn(2, 5, 64, dtype=torch.bfloat16))  # bfloat16 [2, 5, 96]
    """

    bias: torch.nn.Parameter | None  # type: ignore[assignment]

    def __init__(
        self,
        weight: _core.Weight,
        bias: Tensor | None = None,
        *,
        activation_bits: int = 16,
        batch_invariant: bool = False,
    ) -> None:
        super().__init__(weight, activation_bits, batch_invariant)
        if len(weight.shape) != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise ValueError(
                f"turnout.torch.Linear: weight is {weight.shape} and bias is "
                f"{None if bias is None else tuple(bias.shape)}, but they must be [N, K] and [N]"
            )
        self.out_features, self.in_features = weight.shape
        if bias is not None:
            bias = torch.nn.Parameter(bias.detach().to(weight.device, copy=True), False)
        self.register_parameter("bias", bias)

    def forward(self, x: Tensor) -> Tensor:
        """Takes x [..., K] on the module's device, and returns [..., N] in the dtype of x.

        x is bfloat16 or float16, or on the CPU float32.
        """
        bias, bits, invariant = self._bias(), self.activation_bits, self.batch_invariant
        if _operators.needs_dispatch(x, bias):
            result: Tensor = _operators.linear(
                x, self._packed(), self._descriptor, bias, bits, invariant
            )
            return result
        return _core.linear(
            x, self._borrowed(), bias, activation_bits=bits, batch_invariant=invariant
        )

    def extra_repr(self) -> str:
        """The sizes and the format, as `print(module)` shows them."""
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}, format={self._settings}"
        )

    def _bias(self) -> Tensor | None:
        """It avoids `getattr`, which is slow on a module, unless the bias was parametrized."""
        if "bias" in self._parameters:
            return self._parameters["bias"]
        return self.bias

    def _shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def _from_state(self, state: State, settings: object) -> _core.Weight:
        weight, shape = super()._from_state(state, settings), self._shape()
        if isinstance(bias := state.get("bias"), Tensor) and bias.shape != shape[:1]:
            raise ValueError(f"the state's bias is {tuple(bias.shape)}, not {shape[:1]}")
        return weight
