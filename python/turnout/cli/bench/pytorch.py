"""PyTorch's part in the benchmark: its graphs, its ceilings and its activations."""

from functools import cache
from typing import NamedTuple

import torch
from torch.nn.functional import gelu, relu, silu

import turnout as tn
from turnout.cli.measure.timing import Call, Timer, Work


def activate(first: torch.Tensor, kind: str) -> torch.Tensor:
    """As a model in PyTorch would, for the peers."""
    if kind == "relu2":
        return relu(first).square()
    gate, up = first.chunk(2, dim=-1)
    if kind == "swiglu":
        return silu(gate) * up
    return gelu(gate, approximate="tanh" if kind == "geglu_tanh" else "none") * up


class Scaled(NamedTuple):
    """E4M3 codes and float32 scales."""

    codes: torch.Tensor
    scales: torch.Tensor


def to_e4m3(values: torch.Tensor, group: int) -> Scaled:
    """With a flat list of scales, one for each `group` consecutive values."""
    groups = values.float().reshape(-1, group)
    scales = groups.abs().amax(1).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
    return Scaled((groups / scales[:, None]).to(torch.float8_e4m3fn).view(values.shape), scales)


def scaled_product(a: Scaled, b: Scaled, dtype: torch.dtype) -> torch.Tensor:
    """a @ b.T by cuBLAS, for one scale each, with its sums left in the tensor cores' precision."""
    scales = a.scales[0], b.scales[0]
    return torch._scaled_mm(a.codes, b.codes.T, *scales, out_dtype=dtype, use_fast_accum=True)


class TorchTimer(Timer):
    """For calls that allocate from PyTorch, which only its own graphs can capture."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(str(device))

    def capture(self, work: Work) -> Work:
        return _captured(work, *_stream_and_first_graph(torch.cuda.current_device())).replay


def _captured(
    work: Work, stream: torch.cuda.Stream, earlier: torch.cuda.CUDAGraph | None
) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        graph.capture_begin(None if earlier is None else earlier.pool())
        try:
            work()
        finally:
            graph.capture_end()
    return graph


@cache
def _stream_and_first_graph(device: int) -> tuple[torch.cuda.Stream, torch.cuda.CUDAGraph]:
    """All graphs share the first one's memory pool: a new pool takes longer than the timing."""
    stream: torch.cuda.Stream = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
    return stream, _captured(lambda: torch.zeros(1, device="cuda"), stream, None)


class TorchLibrary:
    """For `measure_ceilings`."""

    read_bytes = 1 << 30

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def random(self, rows: int, columns: int) -> torch.Tensor:
        return torch.randn(rows, columns, dtype=torch.bfloat16, device=self._device)

    def linear(self, x: torch.Tensor, weight: tn.Weight, activation_bits: int) -> Call:
        return lambda _: tn.linear(x, weight, activation_bits=activation_bits)

    def reads(self, matrix: torch.Tensor) -> dict[str, Call]:
        return {"PyTorch's sum": lambda _: matrix.view(torch.float32).sum()}

    def products(self, a: torch.Tensor, b: torch.Tensor, bits: int) -> dict[str, Call]:
        if bits == 8 and torch.cuda.get_device_capability(self._device) >= (8, 9):
            left, right = to_e4m3(a, a.numel()), to_e4m3(b, b.numel())
            return {"cuBLAS in FP8": lambda _: scaled_product(left, right, a.dtype)}
        return {"PyTorch's matmul": lambda _: a @ b.T}
