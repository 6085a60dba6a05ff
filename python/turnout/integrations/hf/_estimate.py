"""What a model would take in memory, by the plan that loading follows. It reads only headers."""

import re
from functools import partial
from typing import Any

import torch

from turnout import _core
from turnout.integrations.hf._config import errors_about, language_model
from turnout.integrations.hf._experts import Experts
from turnout.integrations.hf._formats import Formats
from turnout.integrations.hf._placement import packed_bytes
from turnout.integrations.hf._plan import ModulePlan
from turnout.integrations.hf._replacements import Block, Matrix, Replacement, Stack, Tied


def estimate_parts(checkpoint: _core.Checkpoint, formats: Formats) -> list[dict[str, Any]]:
    """Turnout's modules, grouped by name and format, and then all the other parameters."""
    model_class, config = language_model(checkpoint)
    with torch.device("meta"), errors_about("config.json"):
        model = model_class(config).to(torch.bfloat16)
    model.tie_weights()
    plan = ModulePlan(checkpoint, formats, model)
    groups: dict[tuple[str, str], list[int]] = {}
    for name, one in plan.modules.items():
        format = one.options["quantize"] if one.options else "as stored"
        key = (
            re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name),
            "tied" if isinstance(one, Tied) else format,
        )
        groups.setdefault(key, []).append(_bytes_of(checkpoint, name, one))
    for name in plan.modules:
        model.set_submodule(name, torch.nn.Identity())
    groups["the other parameters", "16 bits"] = [one.nbytes for one in model.parameters()]
    return [
        {"name": name, "format": format, "count": len(sizes), "bytes": sum(sizes)}
        for (name, format), sizes in groups.items()
    ]


def _bytes_of(checkpoint: _core.Checkpoint, name: str, one: Replacement) -> int:
    """It also refuses what only reading the module would."""
    if not one.options:
        return packed_bytes(one)
    if one.quantized:
        _require_stored_format(checkpoint, one)
        return packed_bytes(one)
    format = one.options["quantize"]
    layout = partial(_core.WeightLayout, format, group_size=one.options["group_size"])
    total = 0
    for key, parameter in one.original.named_parameters():
        is_matrix = parameter.dim() > 1 and not key.endswith("bias")
        try:
            total += layout(tuple(parameter.shape)).nbytes if is_matrix else parameter.nbytes
        except ValueError as error:
            raise ValueError(f"{name!r}: {error}") from None
    return total


def _require_stored_format(checkpoint: _core.Checkpoint, one: Replacement) -> None:
    if isinstance(one, Block):
        _core.check_block(checkpoint, one.layer, **one.options)
    elif isinstance(one, Experts):
        one.stored.check(**one.options)
    elif isinstance(one, Stack) and one.transposed:
        _core.check_matrix(checkpoint, f"{one.stored}.weight", True, **one.options)
    elif isinstance(one, Matrix):
        _core.check_matrix(checkpoint, one.stored, False, **one.options)
