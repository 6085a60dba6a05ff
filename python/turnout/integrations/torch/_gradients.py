"""Gradients with respect to the inputs of packed layers. Nothing here waits for a GPU.

No kernel multiplies by a transposed packed weight, so a weight is decoded a piece at a time. A
piece is some columns of every expert: it gives those columns of the result, whatever the routing.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from turnout import _core

# The most that is decoded at once, unless `_COLUMN_STEP` columns take more.
PIECE_BYTES = 256 << 20
_COLUMN_STEP = 64

# A function's values, and what takes their gradient to its input's.
_Differentiated = tuple[Tensor, Callable[[Tensor], Tensor]]


def through_weight(grad: Tensor, weight: _core.Weight, ids: Tensor | None = None) -> Tensor:
    """grad [..., N] times a weight [N, K], or times the matrices `ids` [...] of a stack."""
    *matrices, columns = weight.shape
    column_bytes = max(torch.Size(matrices).numel() * grad.element_size(), 1)
    width = max(PIECE_BYTES // column_bytes // _COLUMN_STEP, 1) * _COLUMN_STEP
    result = grad.new_empty((*(grad.shape[:-1] if ids is None else ids.shape), columns))
    if result.numel() == 0:
        return result
    grad = grad.contiguous()  # That of a sum has no strides, which the fast kernels refuse.
    if ids is None:
        grad = grad.view(result.numel() // columns, -1)
    for start in range(0, columns, width):
        stop = min(start + width, columns)
        piece = _core.decode_columns(grad, weight, start, stop)
        if ids is None:
            torch.mm(grad, piece, out=result.view(-1, columns)[:, start:stop])
        else:
            out = result[..., None, start:stop]
            _core.gather_mm(grad[..., None, :], piece, rhs_indices=ids, out=out)
        del piece  # The next takes its memory.
    return result


def through_layer(
    grad: Tensor, x: Tensor, layer: _core.MoE, packed: list[Tensor], numerics: dict[str, Any]
) -> Tensor:
    """The gradient of x. It routes x again, which gives the experts that the layer chose."""
    router, experts = layer.parts
    ids, weights = layer.route(x, **numerics)
    grad_x, grad_weights = through_experts(grad, x, ids, weights, experts, packed)
    logits = _Logits(x, router, packed)
    grad_logits = logits.gradient(grad_weights, ids)
    if shared := _core.experts_parts(experts).get("shared"):
        gate = logits.values[..., router.num_experts :].sigmoid()
        factors = gate if gate.shape[-1] else weights.new_ones((*x.shape[:-1], 1))
        from_shared, grad_gate = _through_pair(grad, x, None, factors, shared, experts.activation)
        grad_x += from_shared
        grad_logits[..., router.num_experts :] = grad_gate * gate * (1 - gate)
    return (grad_x + grad_logits @ logits.rows).to(x.dtype)


def through_router(
    grad: Tensor, x: Tensor, router: _core.Router, packed: list[Tensor], numerics: dict[str, Any]
) -> Tensor:
    """The gradient of x, from that of the routing weights."""
    logits, (ids, _) = _Logits(x, router, packed), router(x, **numerics)
    return (logits.gradient(grad, ids) @ logits.rows).to(x.dtype)


def through_experts(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    weights: Tensor,
    experts: _core.Experts,
    packed: list[Tensor],
) -> tuple[Tensor, Tensor]:
    """The gradients of x and of the routing weights, through the routed experts."""
    parts, count = _core.experts_parts(experts), experts.num_experts
    used = (ids >= 0) & (ids < count)
    ids = ids.where(used, 0).long()
    if (first_bias := _floats(parts, "first_bias", packed)) is not None:
        rows = parts["routed"][0].shape[1]
        first_bias = first_bias.view(count + 1, -1)[:, :rows].to(x.dtype)[ids]
    grad_x, grad_weights = _through_pair(
        grad,
        x,
        ids,
        weights.where(used, 0).float(),
        parts["routed"],
        experts.activation,
        first_bias,
        experts.weights_on_input,
    )
    down_bias = _floats(parts, "down_bias", packed)
    if down_bias is not None and not experts.weights_on_input:
        biases = down_bias.view(count + 1, -1)[:count, : x.shape[-1]]
        grad_weights += (grad.float() @ biases.T).gather(-1, ids)
    return grad_x, grad_weights.where(used, 0).to(weights.dtype)


def _through_pair(
    grad: Tensor,
    x: Tensor,
    ids: Tensor | None,
    weights: Tensor,
    pair: tuple[_core.Weight, _core.Weight],
    activation: _core.Activation,
    bias: Tensor | None = None,
    weights_on_input: bool = False,
) -> tuple[Tensor, Tensor]:
    """For weights * down(activation(first x + bias)), summed over the last axis of `weights`."""
    first, down = pair
    if ids is None:
        product = _core.linear(x, first)[..., None, :]
    else:
        product = _core.gather_qmm(x[..., None, None, :], first, rhs_indices=ids)[..., 0, :]
    factors = weights[..., None]
    inputs = (product * factors).to(x.dtype) if weights_on_input else product
    hidden, through_activation = _activate(inputs if bias is None else inputs + bias, activation)

    grad_hidden = through_weight(grad[..., None, :], down, ids)
    if padding := hidden.shape[-1] - grad_hidden.shape[-1]:
        grad_hidden = torch.nn.functional.pad(grad_hidden, (0, padding))
    if weights_on_input:
        grad_product = through_activation(grad_hidden)
        grad_weights = (grad_product * product).sum(-1, dtype=torch.float32)
        grad_product *= factors
    else:
        grad_weights = (grad_hidden * hidden).sum(-1, dtype=torch.float32)
        grad_product = through_activation(grad_hidden.mul_(factors))
    del product, inputs, hidden, through_activation, grad_hidden
    return through_weight(grad_product.to(x.dtype), first, ids).sum(-2), grad_weights


def _activate(inputs: Tensor, activation: _core.Activation) -> _Differentiated:
    if activation.kind == "relu2":
        positive = inputs.relu()
        return positive.square(), lambda grad: 2 * grad * positive
    g, u = inputs.chunk(2, -1)
    (gate, through_gate), (up, through_up) = _factors(g, u, activation)
    return gate * up, lambda grad: torch.cat([through_gate(grad * up), through_up(grad * gate)], -1)


def _factors(
    g: Tensor, u: Tensor, activation: _core.Activation
) -> tuple[_Differentiated, _Differentiated]:
    """A gated activation is a function of g times one of u."""
    aten, functional, kind = torch.ops.aten, torch.nn.functional, activation.kind
    same = (u, lambda grad: grad)
    if kind == "swiglu":
        return (functional.silu(g), lambda grad: aten.silu_backward(grad, g)), same
    if kind in ("geglu", "geglu_tanh"):
        form = "none" if kind == "geglu" else "tanh"
        gelu = functional.gelu(g, approximate=form)
        return (gelu, lambda grad: aten.gelu_backward(grad, g, approximate=form)), same
    if kind == "clamped_swiglu":
        limit, capped = activation.limit, g.clamp(max=activation.limit)
        scaled = activation.alpha * capped
        return (
            (
                capped * scaled.sigmoid(),
                lambda grad: aten.silu_backward(grad, scaled) * (g <= limit),
            ),
            (u.clamp(-limit, limit) + activation.beta, lambda grad: grad * (u.abs() <= limit)),
        )
    assert kind == "softcapped_swiglu"
    gate_cap, up_cap, sigmoid = activation.gate_cap, activation.up_cap, g.float().sigmoid()
    gate_tanh, up_tanh = (g.float() / gate_cap).tanh(), (u.float() / up_cap).tanh()
    gate = gate_cap * gate_tanh * sigmoid
    return (
        (gate, lambda grad: grad * ((1 - gate_tanh.square()) * sigmoid + gate * (1 - sigmoid))),
        (up_cap * up_tanh, lambda grad: grad * (1 - up_tanh.square())),
    )


class _Logits:
    """A router's logits in float32. That of a shared expert's gate comes after the experts'."""

    def __init__(self, x: Tensor, router: _core.Router, packed: list[Tensor]) -> None:
        parts, wide = _core.router_parts(router), x.float()
        self._routing, self._count = router.routing, router.num_experts
        self._scales = _floats(parts, "expert_scales", packed)
        addends = _core.decode_columns(wide, parts["weight"], 0, x.shape[-1])
        self.rows: Tensor = addends.view(-1, parts["logits"], x.shape[-1]).sum(0)
        self.values = wide @ self.rows.T
        if (bias := _floats(parts, "bias", packed)) is not None:
            self.values[..., : self._count] += bias[: self._count]

    def gradient(self, grad: Tensor, ids: Tensor) -> Tensor:
        """From that of the weights of the experts `ids`."""
        routing, ids = self._routing, ids.long()
        if self._scales is not None:
            grad = grad * self._scales[ids]
        result, chosen = torch.zeros_like(self.values), self.values.gather(-1, ids)
        if routing.kind == "softmax_topk" and not routing.renormalize:
            scores = self.values[..., : self._count].softmax(-1)
            own = grad * scores.gather(-1, ids)
            result[..., : self._count] = -scores * own.sum(-1, keepdim=True)
            return result.scatter_add_(-1, ids, own)
        if routing.kind in ("softmax_topk", "topk_softmax"):
            return result.scatter_(-1, ids, _through_softmax(grad, chosen))
        grouped = routing.kind == "sigmoid_groups"
        if grouped and routing.renormalize:
            # Scores over their sum are the softmax of their logarithms.
            own = _through_softmax(grad, torch.nn.functional.logsigmoid(chosen))
        else:
            own = grad * chosen.sigmoid()
        return result.scatter_(
            -1, ids, own * (-chosen).sigmoid() * (routing.scale if grouped else 1)
        )


def _through_softmax(grad: Tensor, logits: Tensor) -> Tensor:
    weights = logits.softmax(-1)
    return weights * (grad - (grad * weights).sum(-1, keepdim=True))


def _floats(parts: dict[str, Any], name: str, packed: list[Tensor]) -> Tensor | None:
    """The buffer that a layer has this part in."""
    if name not in parts:
        return None
    return next(one for one in packed if one.data_ptr() == parts[name].ptr).view(torch.float32)
