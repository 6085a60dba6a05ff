"""Checks a checkpoint's layer, and its routing, against the reference."""

import math
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from turnout import _core
from turnout.cli.measure import reference
from turnout.cli.measure.reference import Expert, sigmoid
from turnout.cli.run.arrays import random_tokens
from turnout.cli.run.source import Source

Layer: TypeAlias = _core.MoE | _core.ParallelMoE
_Floats: TypeAlias = npt.NDArray[np.float64]
_Ids: TypeAlias = npt.NDArray[np.integer[Any]]

_CHECKED_TOKENS = 256
# The error of a logit summed in float32, as a share of the sum of its terms' magnitudes.
_NEAR_TIE = 2**-18


def check(
    source: Source, layer: Layer, y: npt.NDArray[Any], layer_ids: _Ids, activation_bits: int
) -> dict[str, Any]:
    """`y` and `layer_ids` are the layer's result and routing on `random_tokens`."""
    rows = reference.checked_rows(len(y), _CHECKED_TOKENS)
    x = random_tokens(len(y), layer.hidden_size)[rows].astype(np.float64)
    views, shared = source.extras()
    arrays = {name: np.asarray(view).astype(np.float64) for name, view in views.items()}

    def expert(index: int) -> Expert:
        biases = (arrays[name][index] if name in arrays else 0 for name in ("gate_up", "down"))
        return Expert(*_values(source.expert(index)), *biases)

    router = np.asarray(source.router()).astype(np.float64)
    ids, weights, misrouted = _route(x, router, arrays, layer.routing, layer_ids[rows])
    expected = reference.routed_experts(
        x, ids, weights, expert, layer.activation, layer.routing.kind == "sigmoid_input"
    )
    if shared:
        gate = sigmoid(x @ arrays["shared_gate"].T) if "shared_gate" in arrays else 1
        expected += gate * Expert(*_values(shared))(x, layer.activation)

    actual = y[rows].astype(np.float64)
    relative_l2 = reference.relative_l2(actual, expected)
    worst = reference.worst_element(actual, expected)
    tolerance = reference.TOLERANCES[activation_bits]
    return {
        # JSON has no NaN.
        "relative_l2": relative_l2 if math.isfinite(relative_l2) else None,
        "worst_element": worst if math.isfinite(worst) else None,
        "checked_tokens": len(rows),
        "misrouted_tokens": misrouted,
        "within_tolerance": relative_l2 <= tolerance.moe
        and worst <= tolerance.worst_element
        and misrouted == 0,
    }


def _values(weights: list[_core.Weight]) -> list[npt.NDArray[Any]]:
    return [np.asarray(weight.dequantize()) for weight in weights]


def _route(
    x: _Floats, router: _Floats, arrays: dict[str, _Floats], routing: _core.Routing, layer_ids: _Ids
) -> tuple[_Ids, _Floats, int]:
    """The ids, their weights, and how many tokens the layer sent to other experts.

    In a tie that float32 cannot resolve, it follows `layer_ids`.
    """
    logits = x @ router.T + arrays.get("router", 0)
    slack = _NEAR_TIE * (np.abs(x) @ np.abs(router).T).max(axis=1, keepdims=True)
    scores = logits
    if routing.kind == "sigmoid_groups":
        scores = _in_top_groups(sigmoid(logits) + arrays["selection"], routing, layer_ids, slack)
    ids = np.argsort(-scores, axis=1, kind="stable")[:, : layer_ids.shape[1]]
    gaps = np.take_along_axis(scores, layer_ids, 1) - np.take_along_axis(scores, ids, 1)
    distinct = np.diff(np.sort(layer_ids, axis=1), axis=1).all(axis=1)
    agrees = (np.abs(gaps) <= slack).all(axis=1) & distinct
    ids = np.where(agrees[:, None], layer_ids, ids)
    scales = arrays["expert_scales"][ids] if "expert_scales" in arrays else 1
    return ids, _routing_weights(logits, ids, routing) * scales, int(np.count_nonzero(~agrees))


def _in_top_groups(
    scores: _Floats, routing: _core.Routing, layer_ids: _Ids, slack: _Floats
) -> _Floats:
    """The scores, with -inf for the experts outside the best groups."""
    groups = scores.reshape(len(scores), routing.groups, -1)
    sums = np.sort(groups, axis=2)[..., -2:].sum(axis=2)
    # In a near tie, a group that the layer has used wins.
    used = np.zeros_like(sums)
    np.put_along_axis(used, layer_ids // groups.shape[2], 1, axis=1)
    dropped = np.argsort(-sums - used * slack, axis=1, kind="stable")[:, routing.top_groups :]
    np.put_along_axis(groups, dropped[..., None], -np.inf, axis=1)
    return groups.reshape(scores.shape)


def _routing_weights(logits: _Floats, ids: _Ids, routing: _core.Routing) -> _Floats:
    is_sigmoid = routing.kind in ("sigmoid_groups", "sigmoid_input")
    scores = sigmoid(logits) if is_sigmoid else np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen: _Floats = np.take_along_axis(scores, ids, 1)
    if routing.kind == "sigmoid_input":
        return chosen
    if routing.renormalize or routing.kind == "topk_softmax":
        chosen /= chosen.sum(axis=1, keepdims=True)
    elif not is_sigmoid:
        chosen /= scores.sum(axis=1, keepdims=True)
    return chosen * routing.scale
