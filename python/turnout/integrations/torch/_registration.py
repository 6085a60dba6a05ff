"""Defines one of `torch.ops.turnout`, with its fake implementation and its gradient."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout import _core

_LIBRARY = torch.library.Library("turnout", "DEF")  # type: ignore[no-untyped-call]


class Gradient(NamedTuple):
    """`compute(grads, *arguments)` gives one for each argument that is a tensor.

    `grads` are those of the results. Without `keeps_x`, the first argument is its last size.
    """

    compute: Callable[..., tuple[Tensor | None, ...]]
    keeps_x: bool = True


class _Call(torch.autograd.Function):
    """The kernel that `torch.library.register_autograd` makes would drop forward-mode tangents."""

    @staticmethod
    def forward(
        ctx: Any,
        operation: str,
        gradient: Gradient | None,
        compute: Callable[[], Any],
        arguments: list[Any],
        *_inputs: Tensor,
    ) -> Any:
        ctx.operation, ctx.gradient = operation, gradient
        if gradient is not None:
            if not gradient.keeps_x:
                arguments[0] = arguments[0].shape[-1]
            ctx.save_for_backward(*(one if isinstance(one, Tensor) else None for one in arguments))
            # Packed buffers are not saved, or a hook that offloads activations would copy them.
            ctx.others = [None if isinstance(one, Tensor) else one for one in arguments]
            ctx.versions = _versions(arguments)
        return compute()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.gradient is None:
            raise RuntimeError(f"{ctx.operation} has no gradient: Turnout gives only the first")
        if _versions(ctx.others) != ctx.versions:
            raise RuntimeError(
                f"{ctx.operation}: its packed weights were changed in place after the forward pass"
            )
        pairs = zip(ctx.saved_tensors, ctx.others, strict=True)
        arguments = [other if saved is None else saved for saved, other in pairs]
        return None, None, None, None, *ctx.gradient.compute(grads, *arguments)


def _versions(arguments: list[Any]) -> list[int]:
    buffers = (buffer for one in arguments if isinstance(one, list) for buffer in one)
    return [buffer._version for buffer in buffers if not buffer.is_inference()]


def register(
    schema: str,
    compute: Callable[..., Any],
    fake: Callable[..., Any],
    gradient: Gradient | None = None,
) -> Any:
    name = schema.partition("(")[0]
    operation = f"turnout.{name}"
    _LIBRARY.define(schema, tags=[torch.Tag.pt2_compliant_tag])  # type: ignore[no-untyped-call]
    operator = getattr(torch.ops.turnout, name).default

    def autograd(keys: Any, *arguments: Any) -> Any:
        def below_autograd() -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

        inputs = [argument for argument in arguments if isinstance(argument, Tensor)]
        for tensor in inputs:
            _core.check_no_tangent(tensor, operation)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
            return _Call.apply(operation, gradient, below_autograd, list(arguments), *inputs)  # type: ignore[no-untyped-call]
        return below_autograd()

    # A GPU takes no float32 activations, which a model that trains under autocast may have.
    def autocast(x: Tensor, *others: Any) -> Any:
        if gradient is not None and x.dtype == torch.float32:
            x = x.to(torch.get_autocast_dtype("cuda"))
        with torch.autocast("cuda", enabled=False):
            return operator(x, *others)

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
    _LIBRARY.impl(name, autocast, "AutocastCUDA")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"turnout::{name}", checked_fake, lib=_LIBRARY)
    return operator
