"""What a model would take in memory, by the plan that loading follows. It reads only headers."""

import re
from functools import partial
from typing import Any

import torch

from turnout import _core
from turnout.integrations.hf._config import errors_about, language_model
from turnout.integrations.hf._formats import Formats
from turnout.integrations.hf._placement import packed_bytes
from turnout.integrations.hf._plan import ModulePlan
from turnout.integrations.hf._replacements import Replacement, Tied


def estimate_parts(checkpoint: _core.Checkpoint, formats: Formats) -> list[dict[str, Any]]:
    """Turnout's modules, grouped by name and format, and then all the other parameters."""
    model_class, config = language_model(checkpoint)
    with torch.device("meta"), errors_about("config.json"):
        model = model_class(config).to(torch.bfloat16)
    model.tie_weights()
    plan = ModulePlan(checkpoint, formats, model)
    stored_formats = {part["format"].split()[0] for part in _core.inspect(checkpoint)["parts"]}
    groups: dict[tuple[str, str], list[int]] = {}
    for name, one in plan.modules.items():
        format = one.options["quantize"] if one.options else "as stored"
        key = (
            re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name),
            "tied" if isinstance(one, Tied) else format,
        )
        groups.setdefault(key, []).append(_bytes_of(name, one, stored_formats))
    for name in plan.modules:
        model.set_submodule(name, torch.nn.Identity())
    groups["the other parameters", "16 bits"] = [one.nbytes for one in model.parameters()]
    return [
        {"name": name, "format": format, "count": len(sizes), "bytes": sum(sizes)}
        for (name, format), sizes in groups.items()
    ]


def _bytes_of(name: str, one: Replacement, stored_formats: set[str]) -> int:
    """It also refuses what only reading the module would."""
    if not one.options:
        return packed_bytes(one)
    format = one.options["quantize"]
    layout = partial(_core.WeightLayout, format, group_size=one.options["group_size"])
    if one.quantized:
        if layout((0, 0)).format not in stored_formats:
            raise ValueError(f"{name!r} is quantized already, and cannot become {format}")
        return packed_bytes(one)
    total = 0
    for key, parameter in one.original.named_parameters():
        is_matrix = parameter.dim() > 1 and not key.endswith("bias")
        try:
            total += layout(tuple(parameter.shape)).nbytes if is_matrix else parameter.nbytes
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return total
