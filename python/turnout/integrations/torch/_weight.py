from turnout import _core
from turnout.integrations.torch._packed import PackedModule
from turnout.integrations.torch._state import State, take_weight, weight_state


class WeightModule(PackedModule[_core.Weight]):
    """A module around one `turnout.Weight`."""

    _STATE_NAMES = ("weight",)
    _over = staticmethod(_core.weight_over)
    _for_call = staticmethod(_core.weight_for_call)

    def __init__(
        self, weight: _core.Weight, activation_bits: int = 16, batch_invariant: bool = False
    ) -> None:
        super().__init__(activation_bits, batch_invariant)
        if not isinstance(weight, _core.Weight):
            raise TypeError(
                f"turnout.torch.{type(self).__name__}: weight is a {type(weight).__name__}, but "
                "must be a turnout.Weight, such as turnout.quantize gives"
            )
        self._adopt(weight)

    @property
    def weight(self) -> _core.Weight:
        """The `turnout.Weight` on the module's device, for operators such as `linear_add`.

        It is not a tensor: `weight.dequantize()` gives its values.
        """
        return self._owned()

    def _shape(self) -> tuple[int, ...]:
        raise NotImplementedError

    def _settings_of(self, native: _core.Weight) -> str:
        return native.format

    def _to_state(self, native: _core.Weight) -> State:
        return weight_state("weight", native)

    def _from_state(self, state: State, settings: object) -> _core.Weight:
        weight = take_weight("weight", state)
        if weight.shape != (shape := self._shape()):
            raise ValueError(f"the state's weight is {weight.shape}, but the module's is {shape}")
        return weight
