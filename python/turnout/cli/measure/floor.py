"""The floor: the least time of a call, at the device's read bandwidth and tensor rate."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol

from turnout import _core
from turnout.cli.measure.timing import Call, Timer

_READ_COLUMNS = 8192


class Cost(NamedTuple):
    moved_bytes: float
    flops: float


def linear_cost(tokens: int, rows: int, columns: int, weight_bytes: int) -> Cost:
    return Cost(weight_bytes + 2 * tokens * (rows + columns), 2 * tokens * rows * columns)


def moe_cost(tokens: int, hidden: int, experts: int, read_bytes: float, token_weights: int) -> Cost:
    """`read_bytes` is the size of the chosen experts. One token meets `token_weights` of theirs."""
    return Cost(
        read_bytes + 2 * hidden * (experts + 2 * tokens),
        2 * tokens * (hidden * experts + token_weights),
    )


class Ceiling(NamedTuple):
    per_second: float
    source: str


class Ceilings(NamedTuple):
    bandwidth: Ceiling
    rate: Ceiling

    def floor_seconds(self, cost: Cost) -> float:
        return max(cost.moved_bytes / self.bandwidth.per_second, cost.flops / self.rate.per_second)


class ArrayLibrary(Protocol):
    """What makes the operands, and competes with Turnout for each ceiling."""

    read_bytes: int

    def random(self, rows: int, columns: int) -> Any:
        """A bfloat16 matrix."""

    def linear(self, x: Any, weight: _core.Weight, activation_bits: int) -> Call:
        """Turnout's linear."""

    def reads(self, matrix: Any) -> Mapping[str, Call]:
        """The library's own ways to read every byte, by name."""

    def products(self, a: Any, b: Any, bits: int) -> Mapping[str, Call]:
        """The library's own ways to compute a @ b.T with operands of these bits, by name."""


def measure_ceilings(timer: Timer, library: ArrayLibrary, activation_bits: int = 16) -> Ceilings:
    """Each is the best of Turnout's figure and the library's, since a low one would flatter."""

    def best(
        amount: int, peers: Mapping[str, Call], x: Any, matrix: Any, count: int, bits: int = 16
    ) -> Ceiling:
        weight = (
            _core.quantize(matrix, "bf16")
            if bits == 16
            else _core.quantize(matrix, "fp8", group_size=-1)
        )
        own = library.linear(x, weight.to(timer.device), bits)
        seconds = timer.median_seconds(
            {**peers, f"Turnout's own {weight.format} linear": own}, count
        )
        fastest = min(seconds, key=seconds.__getitem__)
        return Ceiling(amount / seconds[fastest], f"measured with {fastest}")

    rows = library.read_bytes // (2 * _READ_COLUMNS)
    matrix, token = library.random(rows, _READ_COLUMNS), library.random(1, _READ_COLUMNS)
    bandwidth = best(2 * rows * _READ_COLUMNS, library.reads(matrix), token, matrix, 2)

    size, bits = (1024, 16) if timer.device == "cpu" else (8192, activation_bits)
    a, b = library.random(size, size), library.random(size, size)
    return Ceilings(bandwidth, best(2 * size**3, library.products(a, b, bits), a, b, 1, bits))
