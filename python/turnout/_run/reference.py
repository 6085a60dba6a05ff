"""The layer in NumPy float64, on its dequantized weights. It uses none of the library's kernels."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from turnout import _core
from turnout._run.source import Source

Floats: TypeAlias = npt.NDArray[np.float64]
Ids: TypeAlias = npt.NDArray[np.integer[Any]]

MAX_RELATIVE_L2 = 1e-2
MAX_WORST_ELEMENT = 2**-5
# What summing in float32 may cost a logit, as a share of the magnitudes of its terms.
_NEAR_TIE = 2**-18
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class Routes:
    ids: Ids
    weights: Floats
    misrouted: int
    """How many tokens the layer sent elsewhere, other than in a near tie."""


def route(x: Floats, router: Floats, routing: _core.Routing, layer_ids: Ids) -> Routes:
    """Routes `x` afresh, but follows `layer_ids` where float32 cannot tell experts apart."""
    logits = x @ router.T
    ids = np.argsort(-logits, axis=1, kind="stable")[:, : layer_ids.shape[1]]
    slack = _NEAR_TIE * (np.abs(x) @ np.abs(router).T).max(axis=1, keepdims=True)
    gaps = np.take_along_axis(logits, layer_ids, 1) - np.take_along_axis(logits, ids, 1)
    distinct = np.diff(np.sort(layer_ids, axis=1), axis=1).all(axis=1)
    agrees = (np.abs(gaps) <= slack).all(axis=1) & distinct
    ids = np.where(agrees[:, None], layer_ids, ids)

    scores = np.exp(logits - logits.max(axis=1, keepdims=True))
    chosen = np.take_along_axis(scores, ids, 1)
    over_all = routing.kind == "softmax_topk" and not routing.renormalize
    weights = chosen / (scores if over_all else chosen).sum(axis=1, keepdims=True)
    return Routes(ids, weights, misrouted=int(np.count_nonzero(~agrees)))


def run_experts(x: Floats, source: Source, routes: Routes) -> Floats:
    """Reads one expert at a time, so that a large layer need not fit in memory as floats."""
    y = np.zeros_like(x)
    for expert in np.unique(routes.ids):
        tokens, slots = np.nonzero(routes.ids == expert)
        gate_up, down = source.expert(int(expert))
        gate, up = np.split(_project(x[tokens], gate_up), 2, axis=1)
        silu = gate * np.exp(-np.logaddexp(0, -gate))
        y[tokens] += routes.weights[tokens, slots, None] * _project(silu * up, down)
    return y


def _project(x: Floats, weight: _core.Weight) -> Floats:
    values = np.asarray(weight.dequantize())
    blocks = np.split(values, range(_ROWS_AT_ONCE, len(values), _ROWS_AT_ONCE))
    return np.concatenate([x @ block.astype(np.float64).T for block in blocks], axis=1)


def relative_l2(actual: Floats, expected: Floats) -> float:
    return _ratio(float(np.linalg.norm(actual - expected)), float(np.linalg.norm(expected)))


def worst_element(actual: Floats, expected: Floats) -> float:
    """The largest error, as a share of the largest right value."""
    return _ratio(float(np.abs(actual - expected).max()), float(np.abs(expected).max()))


def _ratio(error: float, size: float) -> float:
    return error / size if size > 0 else error
