"""Registers `torch.ops.turnout`. Weights arrive as their packed bytes and a descriptor of those."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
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
    x = tensors[0]
    return bool(
        type(x) is not Tensor
        or x.is_meta
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


class _NoGradient(torch.autograd.Function):
    """Results that require grad as their inputs do, so that `backward` gets here and raises."""

    @staticmethod
    def forward(ctx: Any, name: str, compute: Callable[[], Any], *_inputs: Tensor) -> Any:
        ctx.operation = name
        return compute()

    @staticmethod
    def backward(ctx: Any, *_: object) -> NoReturn:
        raise RuntimeError(
            f"{ctx.operation} has no gradient, since Turnout is for inference; "
            "use torch.no_grad(), or detach its inputs"
        )


def _register(schema: str, compute: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = schema.partition("(")[0]
    operation = f"turnout.{name}"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.turnout, name).default

    # The kernel that `torch.library.register_autograd` makes drops forward-mode tangents.
    def autograd(keys: Any, *arguments: Any) -> Any:
        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        for tensor in inputs:
            _core.check_no_tangent(tensor, operation)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return _NoGradient.apply(operation, below_autograd, *inputs)  # type: ignore[no-untyped-call]
        return below_autograd()

    # One meta tensor among real ones leads here too, and the result would be uninitialized.
    def checked_fake(x: Tensor, *others: Any) -> Any:
        for argument in others:
            for tensor in argument if isinstance(argument, list) else [argument]:
                if isinstance(tensor, Tensor) and tensor.device != x.device:
                    raise ValueError(
                        f"{operation}: x is on {x.device}, but a buffer or another input is on "
                        f"the {tensor.device} device"
                    )
        return fake(x, *others)

    _LIBRARY.impl(name, compute, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    _LIBRARY.impl(name, autograd, "Autograd", with_keyset=True)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"turnout::{name}", checked_fake, lib=_LIBRARY)
    return operator


def _result_shape(x: Tensor, descriptor: str) -> tuple[int, ...]:
    return (*x.shape[:-1], int(descriptor.partition(" ")[0]))


# The last arguments of an operator on packed weights.
_NUMERICS = "int activation_bits=16, bool batch_invariant=False"


def _named(numerics: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out those at the end that have their defaults."""
    return dict(zip(("activation_bits", "batch_invariant"), numerics, strict=False))


linear = _register(
    f"linear(Tensor x, Tensor[] packed, str descriptor, Tensor? bias, {_NUMERICS}) -> Tensor",
    lambda x, packed, descriptor, bias, *numerics: _core.linear(
        x, _core.weight_over(packed, descriptor), bias, **_named(numerics)
    ),
    lambda x, packed, descriptor, *_: x.new_empty(_result_shape(x, descriptor)),
)
linear_three = _register(
    f"linear_three(Tensor x, Tensor[] packed, str q, str k, str v, {_NUMERICS})"
    " -> (Tensor, Tensor, Tensor)",
    lambda x, packed, q, k, v, *numerics: _core.linear_three(
        x,
        *(
            _core.weight_over([one], descriptor)
            for one, descriptor in zip(packed, (q, k, v), strict=True)
        ),
        **_named(numerics),
    ),
    lambda x, packed, q, k, v, *_: tuple(x.new_empty(_result_shape(x, one)) for one in (q, k, v)),
)
moe = _register(
    f"moe(Tensor x, Tensor[] packed, str descriptor, {_NUMERICS}) -> Tensor",
    lambda x, packed, descriptor, *numerics: _core.layer_over(packed, descriptor)(
        x, **_named(numerics)
    ),
    lambda x, *_: x.new_empty(x.shape),
)
route = _register(
    f"route(Tensor x, Tensor[] packed, str descriptor, {_NUMERICS}) -> (Tensor, Tensor)",
    lambda x, packed, descriptor, *numerics: _core.layer_over(packed, descriptor).route(
        x, **_named(numerics)
    ),
    lambda x, packed, descriptor, *_: (
        x.new_empty(_result_shape(x, descriptor), dtype=torch.int32),
        x.new_empty(_result_shape(x, descriptor), dtype=torch.float32),
    ),
)
_CHOSEN = f"(Tensor x, Tensor ids, Tensor weights, Tensor[] packed, str descriptor, {_NUMERICS})"
experts = _register(
    f"experts{_CHOSEN} -> Tensor",
    lambda x, ids, weights, packed, descriptor, *numerics: _core.layer_over(
        packed, descriptor
    ).experts(x, ids, weights, **_named(numerics)),
    lambda x, *_: x.new_empty(x.shape),
)
experts_alone = _register(
    f"experts_alone{_CHOSEN} -> Tensor",
    lambda x, ids, weights, packed, descriptor, *numerics: _core.experts_over(packed, descriptor)(
        x, ids, weights, **_named(numerics)
    ),
    lambda x, *_: x.new_empty(x.shape),
)
embedding = _register(
    "embedding(Tensor ids, Tensor[] packed, str descriptor, int width, ScalarType dtype) -> Tensor",
    lambda ids, packed, descriptor, width, dtype: _core.embedding(
        ids, _core.weight_over(packed, descriptor), dtype
    ),
    lambda ids, packed, descriptor, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)


def multiply_runs(x: Tensor, ids: Tensor, stack: _core.Weight, **numerics: Any) -> Tensor:
    """Each row of x [rows, K] by the matrix that its id names. The ids are in order."""
    return _core.gather_qmm(x[:, None], stack, rhs_indices=ids, sorted_indices=True, **numerics)[
        :, 0
    ]


grouped_linear = _register(
    f"grouped_linear(Tensor x, Tensor ids, Tensor[] packed, str descriptor, {_NUMERICS}) -> Tensor",
    lambda x, ids, packed, descriptor, *numerics: multiply_runs(
        x, ids, _core.weight_over(packed, descriptor), **_named(numerics)
    ),
    lambda x, ids, packed, descriptor, *_: x.new_empty(_result_shape(x, descriptor)),
)
