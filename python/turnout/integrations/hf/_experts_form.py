"""Finds what one of transformers' experts modules computes, by running it beside Turnout's."""

import inspect
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.hf._packed_experts import NORM, PackedExperts, packed_experts
from turnout.integrations.hf._twin import twin_of

# The trial's sizes. They differ, so that a wrong order of axes cannot pass.
_HIDDEN, _WIDTH = 32, 64
_TOLERANCE = 1e-4
# DBRX's gate, up and down, each [E * I, H].
_FLAT_STACKS = ("mlp.w1", "mlp.v1", "mlp.w2")


@dataclass(frozen=True)
class Form:
    """The sizes and the layout of a module's parameters."""

    experts: int
    hidden: int
    intermediate: int
    gated: bool
    biases: bool = False
    transposed: bool = False  # Whether a stack is [E, K, N].
    interleaved: bool = False  # Whether gate and up rows alternate.
    identities: int = 0  # Experts after the others that return their input, as LongCat's do.
    flattened: bool = False
    normed: bool = False  # Whether a norm follows each expert.

    @property
    def first(self) -> str:
        return "gate_up_proj" if self.gated else "up_proj"

    @property
    def stacks(self) -> tuple[str, ...]:
        return _FLAT_STACKS if self.flattened else (self.first, "down_proj")


def refuse(name: str, module: Any, cause: str) -> NoReturn:
    raise _core.CheckpointError(
        f"Turnout cannot run the experts '{name}', of the class {type(module).__name__}: {cause}"
    )


def form_of(name: str, module: Any) -> Form:
    """What the module declares. `proven_activation` puts it to the test."""
    shapes = {key: tensor.shape for key, tensor in module.state_dict().items()}
    if set(shapes) == {*_FLAT_STACKS}:
        rows, hidden = shapes[_FLAT_STACKS[0]]
        return Form(module.num_experts, hidden, rows // module.num_experts, True, flattened=True)
    normed = shapes.pop(f"{NORM}.weight", None) is not None
    gated = "gate_up_proj" in shapes
    stacks = ["gate_up_proj" if gated else "up_proj", "down_proj"]
    biases = {f"{stack}_bias" for stack in stacks}
    if set(shapes) not in ({*stacks}, {*stacks, *biases}) or len(shapes["down_proj"]) != 3:
        refuse(name, module, f"they hold {', '.join(shapes)}, and not two stacks of matrices")
    transposed = getattr(module, "is_transposed", False)
    count, *sizes = shapes["down_proj"]
    hidden, width = reversed(sizes) if transposed else sizes
    interleaved = gated and not getattr(module, "is_concatenated", True)
    identities = max(shapes[stacks[0]][0] - count, 0)
    layout = (len(shapes) > 2, transposed, interleaved, identities)
    return Form(count, hidden, width, gated, *layout, normed=normed)


@torch.no_grad()
def proven_activation(name: str, module: Any, form: Form) -> _core.Activation:
    """The activation with which Turnout matches the module's own code on random weights."""
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    count, rows = form.experts + form.identities, _WIDTH * (1 + form.gated)
    values = {
        form.first: random(count, rows, _HIDDEN) / _HIDDEN**0.5,
        "down_proj": random(form.experts, _HIDDEN, _WIDTH),
    }
    if form.biases:
        values |= {f"{key}_bias": random(*stack.shape[:2]) for key, stack in values.items()}
    if form.normed:
        values[f"{NORM}.weight"] = random(count, _HIDDEN)
    # Every expert gets a token. Small tokens tell the GELUs apart, and large ones meet any clamp.
    tokens = max(count, 32)
    x = (
        random(tokens, _HIDDEN)
        * torch.logspace(-1, 4, tokens, dtype=torch.float32, device="cpu")[:, None]
    )
    ids = (torch.arange(tokens, device="cpu")[:, None] + torch.arange(2, device="cpu")) % count
    weights = random(tokens, 2).abs() + 0.1
    try:
        twin = _twin(module, form, values)
        # The wrapper would choose one of transformers' shared implementations.
        own_code = inspect.unwrap(type(module).forward)
        wanted = own_code(twin, x.clone(), ids, weights.clone()).view(x.shape)
        errors = {
            activation: _worst_error(
                _packed(form, values, activation, twin)(x, ids, weights), wanted
            )
            for activation in _candidates(module, form)
        }
    except (TypeError, ValueError, RuntimeError, IndexError, AttributeError) as error:
        refuse(name, module, f"a trial with (x, ids, weights) gave {type(error).__name__}: {error}")
    best = min(errors, key=errors.__getitem__)
    if errors[best] > _TOLERANCE:
        kinds = ", ".join(activation.kind for activation in errors)
        refuse(name, module, f"on random inputs they match none of the activations {kinds}")
    return best


def _candidates(module: Any, form: Form) -> list[_core.Activation]:
    if not form.gated:
        return [_core.Activation("relu2")]
    found = [_core.Activation(kind) for kind in ("swiglu", "geglu", "geglu_tanh")]
    limit, alpha = (
        getattr(module, key, getattr(module, f"swiglu_{key}", None)) for key in ("limit", "alpha")
    )
    if limit and alpha:
        found.append(_core.Activation("clamped_swiglu", limit=limit, alpha=alpha))
    if limit:
        found.append(_core.Activation("clamped_swiglu", limit=limit, alpha=1, beta=0))
    caps = [part.softcap for part in module.modules() if hasattr(part, "softcap")]
    if len(caps) == 2:
        found.append(_core.Activation("softcapped_swiglu", gate_cap=caps[0], up_cap=caps[1]))
    return found


def _twin(module: Any, form: Form, values: dict[str, Tensor]) -> Any:
    """A copy of the module that has these values, in its own layout, as its parameters."""
    if form.flattened:
        stacks = (*values[form.first].chunk(2, dim=1), values["down_proj"].mT)
        flat = {key: stack.flatten(0, 1) for key, stack in zip(_FLAT_STACKS, stacks, strict=True)}
        return twin_of(module, flat, hidden_size=_HIDDEN, ffn_hidden_size=_WIDTH)
    parameters = {}
    for key, value in values.items():
        own = value
        if form.interleaved and key.startswith(form.first):
            own = torch.stack(own.chunk(2, dim=1), dim=2).flatten(1, 2)
        parameters[key] = own.mT if form.transposed and own.dim() == 3 else own
    return twin_of(module, parameters)


def _packed(
    form: Form, values: dict[str, Tensor], activation: _core.Activation, twin: Any
) -> PackedExperts:
    own = {key: value[: form.experts] for key, value in values.items()}
    first, down = (_core.Weight.from_codes("fp32", own[key]) for key in (form.first, "down_proj"))
    biases: Any = {"gate_up": own.get(f"{form.first}_bias"), "down": own.get("down_proj_bias")}
    return packed_experts(_core.Experts(first, down, activation, biases), form.identities > 0, twin)


def _worst_error(got: Tensor, wanted: Tensor) -> float:
    errors = (got - wanted).norm(dim=-1) / wanted.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf).max())
