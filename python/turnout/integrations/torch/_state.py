"""A weight in a state_dict: its public codes and scales."""

from typing import Any

from torch import Tensor

from turnout import _core
from turnout.integrations.torch._memory import as_tensor

State = dict[str, Tensor]

# It follows the name of a format with zero points. Were they optional, a state that lost them would
# load, with wrong values.
_ASYMMETRIC = "z"
_REORDERED = "_reordered"  # The same for a column order, after that.
_PARTS = {
    "nvfp4": ("codes", "scales", "global_scale"),
    **{name + _ASYMMETRIC: ("codes", "scales", "zero_points") for name in _core.quantized_formats},
    **{name: ("codes", "scales", "biases") for name in _core.formats if name.startswith("affine")},
    **{plain: ("codes",) for plain in _core.formats if plain not in _core.quantized_formats},
}


def weight_state(name: str, weight: _core.Weight) -> State:
    """Each key names the format, so that one format's codes cannot be taken for another's."""
    codes = weight.to_codes()
    format = f"{weight.format}{codes.pop('bits', '')}{_ASYMMETRIC * ('zero_points' in codes)}"
    format += _REORDERED * ("column_order" in codes)
    return {f"{name}.{format}.{key}": as_tensor(view) for key, view in codes.items()}


def take_weight(name: str, state: State) -> _core.Weight:
    """Removes a weight's entries from `state`. A KeyError names one that is missing."""
    stems = [key.removesuffix(".codes") for key in state if key.endswith(".codes")]
    stem = next((stem for stem in stems if stem.rpartition(".")[0] == name), f"{name}.*")
    format = stem.rpartition(".")[2].removesuffix(_REORDERED)
    keys = _PARTS.get(format, ("codes", "scales")) + ("column_order",) * stem.endswith(_REORDERED)
    parts: dict[str, Any] = {key: state.pop(f"{stem}.{key}").cpu() for key in keys}
    return _core.Weight.from_codes(format.removesuffix(_ASYMMETRIC), **parts)
