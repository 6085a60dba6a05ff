"""Registers `torch.ops.turnout`. Weights arrive as their packed bytes and a descriptor of those."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from turnout import _core
from turnout.integrations.torch import _gradients
from turnout.integrations.torch._registration import Gradient, register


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
        or (x.dtype is torch.float32 and x.is_cuda)  # Autocast may narrow it.
        or forward_ad._current_level >= 0
        or is_in_torch_dispatch_mode()
        or torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    )


def _result_shape(x: Tensor, descriptor: str) -> tuple[int, ...]:
    return (*x.shape[:-1], int(descriptor.partition(" ")[0]))


# The last arguments of an operator on packed weights.
_NUMERICS = "int activation_bits=16, bool batch_invariant=False"


def _named(numerics: tuple[Any, ...]) -> dict[str, Any]:
    """The dispatcher leaves out those at the end that have their defaults."""
    return dict(zip(("activation_bits", "batch_invariant"), numerics, strict=False))


# The operators that `backward` calls. Their first argument is the gradient of a result.
linear_backward = register(
    "linear_backward(Tensor grad, Tensor? ids, Tensor[] packed, str descriptor, SymInt columns)"
    " -> Tensor",
    lambda grad, ids, packed, descriptor, _: _gradients.through_weight(
        grad, _core.weight_over(packed, descriptor), ids
    ),
    lambda grad, ids, packed, descriptor, columns: grad.new_empty((*grad.shape[:-1], columns)),
)
moe_backward = register(
    f"moe_backward(Tensor grad, Tensor x, Tensor[] packed, str descriptor, {_NUMERICS}) -> Tensor",
    lambda grad, x, packed, descriptor, *numerics: _gradients.through_layer(
        grad, x, _core.layer_over(packed, descriptor), packed, _named(numerics)
    ).contiguous(),
    lambda grad, x, *_: x.new_empty(x.shape),
)
route_backward = register(
    f"route_backward(Tensor grad, Tensor x, Tensor[] packed, str descriptor, {_NUMERICS})"
    " -> Tensor",
    lambda grad, x, packed, descriptor, *numerics: _gradients.through_router(
        grad, x, _core.layer_over(packed, descriptor).parts[0], packed, _named(numerics)
    ).contiguous(),
    lambda grad, x, *_: x.new_empty(x.shape),
)


def _through_experts(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    packed: list[Tensor],
    descriptor: str,
    alone: bool,
) -> tuple[Tensor, Tensor]:
    own = (
        _core.experts_over(packed, descriptor)
        if alone
        else _core.layer_over(packed, descriptor).parts[1]
    )
    grad_x, grad_weights = _gradients.through_experts(grad, x, ids, weights, own, packed)
    return grad_x.contiguous(), grad_weights.contiguous()


experts_backward = register(
    "experts_backward(Tensor grad, Tensor x, Tensor ids, Tensor weights, Tensor[] packed,"
    " str descriptor, bool alone) -> (Tensor, Tensor)",
    _through_experts,
    lambda grad, x, ids, weights, *_: (x.new_empty(x.shape), weights.new_empty(weights.shape)),
)


def _linear_gradient(
    grads: tuple[Tensor],
    columns: int,
    packed: list[Tensor],
    descriptor: str,
    bias: Tensor | None,
    *_: object,
) -> tuple[Tensor | None, ...]:
    grad_x = linear_backward(grads[0], None, packed, descriptor, columns)
    if bias is None:
        return (grad_x,)
    return grad_x, grads[0].sum_to_size(bias.shape) if bias.requires_grad else None


def _three_gradient(
    grads: tuple[Tensor, ...], columns: int, packed: list[Tensor], *descriptors: Any
) -> tuple[Tensor]:
    q, k, v = (
        linear_backward(grads[i], None, [packed[i]], descriptors[i], columns) for i in range(3)
    )
    return (q + k + v,)


def _experts_gradient(alone: bool) -> Gradient:
    def compute(grads: tuple[Tensor], *arguments: Any) -> tuple[Tensor, None, Tensor]:
        grad_x, grad_weights = experts_backward(grads[0], *arguments[:5], alone)
        return grad_x, None, grad_weights

    return Gradient(compute)


linear = register(
    f"linear(Tensor x, Tensor[] packed, str descriptor, Tensor? bias, {_NUMERICS}) -> Tensor",
    lambda x, packed, descriptor, bias, *numerics: _core.linear(
        x, _core.weight_for_call(packed, descriptor), bias, **_named(numerics)
    ),
    lambda x, packed, descriptor, *_: x.new_empty(_result_shape(x, descriptor)),
    Gradient(_linear_gradient, keeps_x=False),
)
linear_three = register(
    f"linear_three(Tensor x, Tensor[] packed, str q, str k, str v, {_NUMERICS})"
    " -> (Tensor, Tensor, Tensor)",
    lambda x, packed, q, k, v, *numerics: _core.linear_three(
        x,
        *(
            _core.weight_for_call([one], descriptor)
            for one, descriptor in zip(packed, (q, k, v), strict=True)
        ),
        **_named(numerics),
    ),
    lambda x, packed, q, k, v, *_: tuple(x.new_empty(_result_shape(x, one)) for one in (q, k, v)),
    Gradient(_three_gradient, keeps_x=False),
)
moe = register(
    f"moe(Tensor x, Tensor[] packed, str descriptor, {_NUMERICS}) -> Tensor",
    lambda x, packed, descriptor, *numerics: _core.layer_for_call(packed, descriptor)(
        x, **_named(numerics)
    ),
    lambda x, *_: x.new_empty(x.shape),
    Gradient(lambda grads, *arguments: (moe_backward(grads[0], *arguments),)),
)
route = register(
    f"route(Tensor x, Tensor[] packed, str descriptor, {_NUMERICS}) -> (Tensor, Tensor)",
    lambda x, packed, descriptor, *numerics: _core.layer_for_call(packed, descriptor).route(
        x, **_named(numerics)
    ),
    lambda x, packed, descriptor, *_: (
        x.new_empty(_result_shape(x, descriptor), dtype=torch.int32),
        x.new_empty(_result_shape(x, descriptor), dtype=torch.float32),
    ),
    Gradient(lambda grads, *arguments: (route_backward(grads[1], *arguments),)),
)
_CHOSEN = f"(Tensor x, Tensor ids, Tensor weights, Tensor[] packed, str descriptor, {_NUMERICS})"
experts = register(
    f"experts{_CHOSEN} -> Tensor",
    lambda x, ids, weights, packed, descriptor, *numerics: _core.layer_for_call(
        packed, descriptor
    ).experts(x, ids, weights, **_named(numerics)),
    lambda x, *_: x.new_empty(x.shape),
    _experts_gradient(alone=False),
)
experts_alone = register(
    f"experts_alone{_CHOSEN} -> Tensor",
    lambda x, ids, weights, packed, descriptor, *numerics: _core.experts_for_call(
        packed, descriptor
    )(x, ids, weights, **_named(numerics)),
    lambda x, *_: x.new_empty(x.shape),
    _experts_gradient(alone=True),
)
embedding = register(
    "embedding(Tensor ids, Tensor[] packed, str descriptor, int width, ScalarType dtype) -> Tensor",
    lambda ids, packed, descriptor, width, dtype: _core.embedding(
        ids, _core.weight_for_call(packed, descriptor), dtype
    ),
    lambda ids, packed, descriptor, width, dtype: ids.new_empty((*ids.shape, width), dtype=dtype),
)


def multiply_runs(x: Tensor, ids: Tensor, stack: _core.Weight, **numerics: Any) -> Tensor:
    """Each row of x [rows, K] by the matrix that its id names. The ids are in order."""
    return _core.gather_qmm(x[:, None], stack, rhs_indices=ids, sorted_indices=True, **numerics)[
        :, 0
    ]


grouped_linear = register(
    f"grouped_linear(Tensor x, Tensor ids, Tensor[] packed, str descriptor, {_NUMERICS}) -> Tensor",
    lambda x, ids, packed, descriptor, *numerics: multiply_runs(
        x, ids, _core.weight_for_call(packed, descriptor), **_named(numerics)
    ),
    lambda x, ids, packed, descriptor, *_: x.new_empty(_result_shape(x, descriptor)),
    Gradient(
        lambda grads, columns, *others: (linear_backward(grads[0], *others[:3], columns), None),
        keeps_x=False,
    ),
)
