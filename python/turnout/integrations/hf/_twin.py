"""Small copies of transformers' modules, on which their own code is tried."""

import copy
from typing import Any

from torch import Tensor


def twin_of(module: Any, parameters: dict[str, Tensor], **attributes: Any) -> Any:
    """A copy with these parameters, named as in its state_dict, and these attributes."""
    twin = copy.copy(module)
    vars(twin).update(attributes, training=False)
    twin._parameters = {name: value for name, value in parameters.items() if "." not in name}
    twin._modules = {
        child: twin_of(inner, _under(f"{child}.", parameters))
        for child, inner in module.named_children()
    }
    return twin


def _under(prefix: str, parameters: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in parameters.items() if k.startswith(prefix)}
