"""Where Turnout's modules go, by transformers' `device_map`."""

import math
from typing import Any

import torch

from turnout.integrations.hf._formats import Format
from turnout.integrations.hf._replacements import Replacement, Tied

_HALVES = (torch.bfloat16, torch.float16)


def packed_bytes(replacement: Replacement) -> int:
    """An estimate, for dividing a model among devices."""
    if replacement.quantized or (replacement.stored_bytes and not replacement.options):
        return replacement.stored_bytes
    each = Format(**replacement.options).bytes_per_weight() if replacement.options else None
    parameters = replacement.original.parameters()
    return math.ceil(sum(one.numel() * (each or one.element_size()) for one in parameters))


def devices_for(
    modules: dict[str, Replacement], device_map: dict[str, Any] | None, dtype: torch.dtype
) -> dict[str, torch.device]:
    """Refuses a place where one of them could not run."""
    places = device_map or {"": "cpu"}
    for key in places:
        if whole := next((name for name in _ancestors(key)[1:] if name in modules), None):
            raise ValueError(f"device_map has {key!r}, but {whole!r} is one module; place that")
    devices = {}
    for name, one in modules.items():
        owner = one.table if isinstance(one, Tied) else name
        place = next((places[key] for key in _ancestors(owner) if key in places), None)
        if place is None or place == "disk" or torch.device(place).type not in ("cpu", "cuda"):
            raise ValueError(
                f"device_map gives {owner!r} the place {place!r}, but packed weights must be on "
                "the CPU or a CUDA device"
            )
        devices[name] = torch.device(place)
        require_dtype(dtype, devices[name].type)
    return devices


def require_dtype(given: torch.dtype | str, device: str) -> torch.dtype:
    allowed = (*_HALVES, torch.float32) if device == "cpu" else _HALVES
    for dtype in allowed:
        if given == dtype or f"torch.{given}" == str(dtype):
            return dtype
    raise ValueError(f"dtype is {given!r}, but on {device} it must be one of {allowed}")


def run_in_place(module: torch.nn.Module, device: torch.device) -> None:
    """In a model on several devices, the inputs travel, and the packed weights do not."""
    from accelerate.hooks import AlignDevicesHook, add_hook_to_module

    add_hook_to_module(module, AlignDevicesHook(device, io_same_device=True))


def _ancestors(name: str) -> list[str]:
    """From the name itself to the model's, which is empty."""
    words = name.split(".") if name else []
    return [".".join(words[:count]) for count in range(len(words), -1, -1)]
