"""The arrays of `run`, which must work without PyTorch."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from turnout import _core
from turnout.cli.measure.timing import Call, Timer, uncached_bytes

_DISTINCT_ROWS = 256


def random_tokens(tokens: int, width: int, seed: int = 0) -> npt.NDArray[Any]:
    values = np.random.default_rng(seed).standard_normal((tokens, width), np.float32)
    return values.astype(ml_dtypes.bfloat16)


def to_numpy(tensor: _core.StridedView) -> npt.NDArray[Any]:
    _core.synchronize(tensor.device)
    return np.asarray(_core.copy_to(tensor, "cpu"))


class NumpyLibrary:
    """For `measure_ceilings`. NumPy competes only on the CPU."""

    def __init__(self, timer: Timer) -> None:
        self._timer = timer
        self.read_bytes = 2 * uncached_bytes(timer.device)

    def random(self, rows: int, columns: int) -> npt.NDArray[Any]:
        # Rows repeat, since drawing them all would take seconds.
        return random_tokens(_DISTINCT_ROWS, columns)[np.arange(rows) % _DISTINCT_ROWS]

    def linear(self, x: npt.NDArray[Any], weight: _core.Weight, activation_bits: int) -> Call:
        timer, device = self._timer, weight.device
        tokens = _core.copy_to(x, device)
        out = _core.empty((len(x), weight.shape[0]), "bfloat16", device)
        size = _core.linear_workspace_bytes(weight, len(x), activation_bits=activation_bits)
        workspace = _core.empty((size,), "uint8", device)
        return lambda _: _core.linear(
            tokens,
            weight,
            out=out,
            stream=timer.stream,
            workspace=workspace,
            activation_bits=activation_bits,
        )

    def reads(self, matrix: npt.NDArray[Any]) -> dict[str, Call]:
        if self._timer.device != "cpu":
            return {}
        parts = np.array_split(matrix.view(np.int32).ravel(), len(os.sched_getaffinity(0)))
        pool = ThreadPoolExecutor(len(parts))  # Its threads end when the call is dropped.
        return {"a threaded NumPy read": lambda _: list(pool.map(np.max, parts))}

    def products(self, a: npt.NDArray[Any], b: npt.NDArray[Any], bits: int) -> dict[str, Call]:
        if self._timer.device != "cpu":
            return {}
        left, right = a.astype(np.float32), b.astype(np.float32)
        return {"NumPy's float32 matmul": lambda _: left @ right.T}
