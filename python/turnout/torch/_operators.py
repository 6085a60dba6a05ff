"""Registers `torch.ops.turnout`. Weights arrive as their packed bytes and the recipe of those."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from turnout import _core

_LIBRARY = torch.library.Library("turnout", "DEF")  # type: ignore[no-untyped-call]


def needs_dispatch(*tensors: Tensor | None) -> bool:
    """Whether PyTorch must see a call. Going round its dispatcher saves most of the host's time."""
    if torch.compiler.is_compiling():
        return True
    for tensor in tensors:
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            return True
    return bool(
        type(tensors[0]) is not Tensor or is_in_torch_dispatch_mode() or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _register(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]

    def backward(*_: object) -> NoReturn:
        raise RuntimeError(
            f"turnout.{name} has no gradient, since Turnout is for inference; "
            "use torch.no_grad(), or detach its inputs"
        )

    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"turnout::{name}", fake, lib=_LIBRARY)
    torch.library.register_autograd(f"turnout::{name}", backward, lib=_LIBRARY)
    return getattr(torch.ops.turnout, name).default


def _result_shape(x: Tensor, recipe: str) -> tuple[int, ...]:
    return (*x.shape[:-1], int(recipe.partition(" ")[0]))


linear = _register(
    "linear(Tensor x, Tensor[] packed, str recipe, Tensor? bias) -> Tensor",
    lambda x, packed, recipe, bias: _core.linear(x, _core.weight_over(packed, recipe), bias),
    lambda x, packed, recipe, bias: x.new_empty(_result_shape(x, recipe)),
)
linear_three = _register(
    "linear_three(Tensor x, Tensor[] packed, str q, str k, str v) -> (Tensor, Tensor, Tensor)",
    lambda x, packed, *recipes: _core.linear_three(
        x, *(_core.weight_over([one], recipe) for one, recipe in zip(packed, recipes, strict=True))
    ),
    lambda x, packed, *recipes: tuple(x.new_empty(_result_shape(x, one)) for one in recipes),
)
moe = _register(
    "moe(Tensor x, Tensor[] packed, str recipe) -> Tensor",
    lambda x, packed, recipe: _core.layer_over(packed, recipe)(x),
    lambda x, packed, recipe: x.new_empty(x.shape),
)
route = _register(
    "route(Tensor x, Tensor[] packed, str recipe) -> (Tensor, Tensor)",
    lambda x, packed, recipe: _core.layer_over(packed, recipe).route(x),
    lambda x, packed, recipe: (
        x.new_empty(_result_shape(x, recipe), dtype=torch.int32),
        x.new_empty(_result_shape(x, recipe), dtype=torch.float32),
    ),
)
experts = _register(
    "experts(Tensor x, Tensor ids, Tensor weights, Tensor[] packed, str recipe) -> Tensor",
    lambda x, ids, weights, packed, recipe: _core.layer_over(packed, recipe).experts(
        x, ids, weights
    ),
    lambda x, ids, weights, packed, recipe: x.new_empty(x.shape),
)
