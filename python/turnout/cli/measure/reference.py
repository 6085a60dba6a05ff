"""An MoE layer in float64, on dequantized weights, with none of Turnout's kernels.

It takes NumPy arrays for `run`, and PyTorch tensors for `bench`, whose layers are large enough to
need the GPU. So it uses only functions that both libraries have.
"""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from turnout import _core

Array: TypeAlias = Any

_ROWS_AT_ONCE = 1024


class Tolerance(NamedTuple):
    """The largest relative L2 of a product and of a layer, and a layer's `worst_element`."""

    linear: float
    moe: float
    worst_element: float


# By the activations' bits.
TOLERANCES = {16: Tolerance(2**-8, 1e-2, 2**-5), 8: Tolerance(0.05, 0.08, 2**-2)}


def checked_rows(tokens: int, limit: int) -> list[int]:
    """The reference is slow, so it checks at most `limit` tokens, spread over the batch."""
    return [round(row) for row in np.linspace(0, tokens - 1, min(tokens, limit))]


def relative_l2(actual: Array, expected: Array) -> float:
    return _ratio(_norm(actual - expected), _norm(expected))


def worst_element(actual: Array, expected: Array) -> float:
    """The largest error, as a share of the largest expected value."""
    return _ratio(float(abs(actual - expected).max()), float(abs(expected).max()))


def project(x: Array, values: Array) -> Array:
    """x @ values.T. NumPy's matrices go in blocks, to bound the memory of the float64 copy."""
    if not isinstance(values, np.ndarray):
        return x @ values.double().T
    blocks = np.split(values, range(_ROWS_AT_ONCE, len(values), _ROWS_AT_ONCE))
    return np.concatenate([x @ block.astype(np.float64).T for block in blocks], axis=1)


def activate(first: Array, activation: _core.Activation) -> Array:
    """From the first GEMM's result, which is the gate and then up, or for relu2 up alone."""
    kind: str = activation.kind
    if kind == "relu2":
        return first.clip(0, None) ** 2
    half, library = first.shape[1] // 2, _library(first)
    gate, up = first[:, :half], first[:, half:]
    if kind == "clamped_swiglu":
        gate, up = gate.clip(None, activation.limit), up.clip(-activation.limit, activation.limit)
        return gate * sigmoid(activation.alpha * gate) * (up + activation.beta)
    if kind == "softcapped_swiglu":
        gate_cap, up_cap = activation.gate_cap, activation.up_cap
        capped = gate_cap * library.tanh(gate / gate_cap) * up_cap * library.tanh(up / up_cap)
        return capped * sigmoid(gate)
    if kind == "geglu":
        erf = np.vectorize(math.erf) if library is np else library.erf
        return gate * (1 + erf(gate / math.sqrt(2))) / 2 * up
    if kind == "geglu_tanh":
        inner = math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)
        return gate * (1 + library.tanh(inner)) / 2 * up
    return gate * sigmoid(gate) * up


def sigmoid(x: Array) -> Array:
    library = _library(x)
    return library.exp(-library.logaddexp(library.zeros_like(x), -x))


class Expert(NamedTuple):
    first: Array
    down: Array
    first_bias: Array = 0
    down_bias: Array = 0

    def __call__(self, x: Array, activation: _core.Activation) -> Array:
        hidden = activate(project(x, self.first) + self.first_bias, activation)
        return project(hidden, self.down) + self.down_bias


def routed_experts(
    x: Array,
    ids: Array,
    weights: Array,
    expert: Callable[[int], Expert],
    activation: _core.Activation,
    scale_input: bool = False,
) -> Array:
    """Asks for one expert at a time, so that a large layer need not fit in memory as floats."""
    library = _library(x)
    y = library.zeros_like(x)
    for index in sorted(set(ids.flatten().tolist())):
        tokens, slots = library.where(ids == index)
        weight = weights[tokens, slots, None]
        before, after = (weight, 1) if scale_input else (1, weight)
        y[tokens] += after * expert(index)(before * x[tokens], activation)
    return y


def _library(array: Array) -> Any:
    return np if isinstance(array, np.ndarray) else sys.modules["torch"]


def _norm(array: Array) -> float:
    return float(_library(array).linalg.norm(array))


def _ratio(error: float, size: float) -> float:
    return error / size if size > 0 else error
