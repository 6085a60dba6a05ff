"""The experts of a family that has no row: transformers keeps its own router and block."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from turnout import _core
from turnout.integrations.hf._experts_form import Form, form_of, proven_activation, refuse
from turnout.integrations.hf._names import Names
from turnout.integrations.hf._packed_experts import NORM, packed_experts
from turnout.integrations.hf._replacements import Loading, Replacement

_STACKING = {"MergeModulelist", "Concatenate"}
_ONE_EXPERT = re.compile(r"\.experts\.\d+\.")


@dataclass(kw_only=True)
class Experts(Replacement):
    stored: _core.LayerExperts
    form: Form

    def tensors(self) -> set[str]:
        names, form = set(self.stored.names), self.form
        # transformers gives an identity expert a gate and an up, which it never applies.
        for expert in range(form.experts, form.experts + form.identities):
            for module in self.stored.projections[:2]:
                spare = f".{expert}.".join(module.rsplit(".0.", 1))
                names |= {spare, f"{spare}.weight"}
        return names | {name.removesuffix(".weight") for name in self.stored.projections}

    def placeholder(self) -> torch.nn.Module:
        empty = super().placeholder()
        if self.form.normed:
            empty.add_module(NORM, self.original.get_submodule(NORM))
        return empty

    def load(self, loading: Loading, placeholder: Any) -> torch.nn.Module:
        experts = self.stored.load(loading.dtype != torch.float32, **self.options)
        module = packed_experts(experts, self.form.identities > 0, placeholder)
        module.from_flat_stacks = self.form.flattened
        return module


def routed_experts(modules: dict[str, Any]) -> dict[str, Any]:
    """The outermost of the modules that hold routed experts."""
    found: dict[str, Any] = {}
    for name, module in modules.items():
        kind = type(module).__name__
        is_routed = name.endswith(".experts") or (kind.endswith("Experts") and "Shared" not in kind)
        if is_routed and not name.startswith(tuple(f"{outer}." for outer in found)):
            found[name] = module
    return found


def find_experts(
    checkpoint: _core.Checkpoint, names: Names, modules: dict[str, Any], stored_names: list[str]
) -> dict[str, Experts]:
    """Refuses any of these modules that Turnout would not match."""
    if not modules:
        return {}
    prefixes = {names.module(f"{one}experts"): one for one in _core.expert_prefixes(checkpoint)}
    sources = {names.target(one): one for one in stored_names if not _ONE_EXPERT.search(one)}
    found = {}
    for name, module in modules.items():
        form = form_of(name, module)
        activation = proven_activation(name, module, form)
        # A stack is the tensor that transformers would load into it, whatever its name.
        stacks = [sources[key] for one in form.stacks if (key := f"{name}.{one}") in sources]
        if len(stacks) < len(form.stacks):
            stacks = []
            if name not in prefixes:
                refuse(name, module, "the checkpoint has no tensors for them")
        interleaved = bool(stacks) and _is_interleaved(names, stacks[0])
        stored = _core.LayerExperts(
            checkpoint,
            "" if stacks else prefixes[name],
            form.experts,
            form.hidden,
            form.intermediate,
            activation,
            form.biases,
            form.transposed,
            form.interleaved or interleaved,
            stacks,
            form.flattened,
        )
        if cause := _other_reading(stored, names, form, interleaved):
            refuse(name, module, cause)
        found[name] = Experts(
            original=module,
            quantized=stored.is_quantized,
            stored_bytes=stored.loaded_bytes,
            stored=stored,
            form=form,
        )
    return found


def _kind(operation: Any) -> str:
    return type(operation).__name__


def _is_interleaved(names: Names, stack: str) -> bool:
    """Whether transformers sorts its alternating rows into gate and up."""
    operations = names.conversion(stack)[0]
    return [(op.dim, op.inverse) for op in operations if _kind(op) == "Interleave"] == [(1, False)]


def _other_reading(
    stored: _core.LayerExperts, names: Names, form: Form, interleaved: bool
) -> str | None:
    """How transformers would fill the module from these tensors, if not as Turnout reads them."""
    gate, up, _ = stored.projections
    for module, place in zip(stored.projections, (0, int(gate != up), 0), strict=True):
        keys = [module, f"{module}.weight"] if stored.is_stacked else [f"{module}.weight"]
        operations, found_place = max(map(names.conversion, keys), key=lambda one: len(one[0]))
        # Decoding changes nothing without scales, which Turnout applies or refuses.
        others = {kind for kind in map(_kind, operations) if "Dequantize" not in kind} - _STACKING
        if interleaved and module == gate and not (form.interleaved or form.transposed):
            others.remove("Interleave")
        if others:
            return f"transformers applies {', '.join(sorted(others))} to '{module}'"
        if operations and (found_place != place or (form.interleaved and gate != up)):
            return f"transformers takes '{module}' for another projection"
        # A quantizer may split experts that transformers reads only as stacks.
        if not (operations or stored.is_stacked or module.endswith("_proj")):
            return f"transformers does not say which projection '{module}' is"
    return None
