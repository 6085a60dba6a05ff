"""Times `linear` and the MoE layer on the CPU against llama.cpp's CPU back end, ggml.

Both round activations to 8 bits. ggml runs in this process, on as many threads, with its weights
repacked wherever llama.cpp would repack them. Build it with -DGGML_NATIVE=ON and shared libraries:
a packaged build may use nothing beyond SSE. The first line of the output shows what it uses.
"""

import argparse
import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

import turnout as tn
from turnout import _core
from turnout.cli.bench.contenders import TurnoutLinear, TurnoutMoe
from turnout.cli.bench.problems import Batch, LinearProblem, MoeProblem, Setting
from turnout.cli.bench.pytorch import TorchLibrary, TorchTimer
from turnout.cli.bench.shapes import LinearShape, parse_shape
from turnout.cli.measure.floor import measure_ceilings
from turnout.cli.measure.timing import call_count

# From ggml.h. The nearest formats have the same group sizes, and as many bits for each weight.
F32, I32, BF16 = 0, 26, 30
NEAREST = {"nvfp4": 40, "mxfp4": 39, "w4": 2, "w8": 8}  # NVFP4, MXFP4, Q4_0 and Q8_0
FEATURES = ("avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx_int8", "neon", "llamafile")
CONTEXT_BYTES = 1 << 20
# ggml quantizes Turnout's values again, which can cost a layer a fifth of its norm.
TOLERANCES = {"turnout": 0.05, "turnout, 16 bits": 0.01, "ggml": 0.3}
SILENCE = ctypes.CFUNCTYPE(None)(lambda: None)

Handle = int
Run = Callable[[], torch.Tensor]


class InitParams(ctypes.Structure):
    _fields_ = (("size", ctypes.c_size_t), ("buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


class Ggml:
    """`ggml("add", a, b)` calls `ggml_add`. Its arguments and results all fit a 64-bit register."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml-cpu.so"))
        self._owned: list[tuple[str, Handle]] = []
        self("log_set", SILENCE, None)
        self.backend = self("backend_cpu_init")
        self("backend_cpu_set_n_threads", self.backend, threads)
        self._device = self("backend_get_device", self.backend)
        name = b"ggml_backend_dev_get_extra_bufts"
        address = self("backend_reg_get_proc_address", self("backend_cpu_reg"), name)
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)
        self._buffer_types = [*iter(iter(extras(self._device)).__next__, None)]
        self._buffer_types.append(self("backend_cpu_buffer_type"))

    def __call__(self, name: str, *arguments: Any, result: Any = ctypes.c_void_p) -> Handle:
        function = self._library[f"ggml_{name}"]
        function.restype = result
        return function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments)) or 0

    def context(self) -> Handle:
        self._owned.append(("free", self("init", InitParams(CONTEXT_BYTES, None, True))))
        return self._owned[-1][1]

    def allocate(self, context: Handle, buffer_type: Handle | None = None) -> None:
        buffer_type = buffer_type or self._buffer_types[-1]
        buffer = self("backend_alloc_ctx_tensors_from_buft", context, buffer_type)
        self._owned.append(("backend_buffer_free", buffer))

    def free_all(self) -> None:
        while self._owned:
            self(*self._owned.pop())

    def quantize(self, values: torch.Tensor, kind: int) -> torch.Tensor:
        rows, columns = values.shape
        floats = values.float().contiguous()
        stored = torch.empty(rows * self("row_size", kind, columns), dtype=torch.uint8)
        self("quantize_chunk", kind, floats.data_ptr(), stored.data_ptr(), 0, rows, columns, None)
        return stored

    def weight(self, matrices: Sequence[torch.Tensor], kind: int) -> Handle:
        """In the first type of buffer that can multiply it, as llama.cpp loads a weight."""
        rows, columns = matrices[0].shape
        if columns % (block := self("blck_size", kind)) != 0:
            raise SystemExit(f"K is {columns}, but ggml's format needs a multiple of {block}")
        for buffer_type in self._buffer_types:
            context = self.context()
            weight = self("new_tensor_3d", context, kind, columns, rows, len(matrices))
            self.allocate(context, buffer_type)
            x = self("new_tensor_2d", context, F32, columns, 1)
            if len(matrices) == 1:
                product = self("mul_mat", context, weight, x)
            else:
                ids = self("new_tensor_2d", context, I32, 1, 1)
                product = self("mul_mat_id", context, weight, x, ids)
            if self("backend_dev_supports_op", self._device, product, result=ctypes.c_bool):
                break
        distinct = {matrix: self.quantize(matrix, kind) for matrix in set(matrices)}
        stored = torch.cat([distinct[matrix] for matrix in matrices])
        self("backend_tensor_set", weight, stored.data_ptr(), 0, stored.nbytes)
        return weight

    def graph(self, x: torch.Tensor, width: int, build: Callable[..., Handle]) -> Run:
        """`build(op, x)` gives the result, where `op` is this object within one context."""
        context = self.context()
        source = self("new_tensor_2d", context, F32, *x.shape[::-1])
        result = build(lambda name, *arguments: self(name, context, *arguments), source)
        graph = self("new_graph", context)
        self("build_forward_expand", graph, result)
        self.allocate(context)
        floats = x.float()
        self("backend_tensor_set", source, floats.data_ptr(), 0, floats.nbytes)
        memory = (ctypes.c_float * (len(x) * width)).from_address(self("get_data", result))
        out = torch.frombuffer(memory, dtype=torch.float32).view(len(x), width)

        def run() -> torch.Tensor:
            self("backend_graph_compute", self.backend, graph)
            return out

        return run


def ggml_linear(ggml: Ggml, problem: LinearProblem, kind: int) -> Callable[[torch.Tensor], Run]:
    weight = ggml.weight([problem.matrix.values], kind)
    return lambda x: ggml.graph(x, problem.shape.rows, lambda op, x: op("mul_mat", weight, x))


def ggml_layer(ggml: Ggml, problem: MoeProblem, kind: int) -> Callable[[torch.Tensor], Run]:
    _, hidden, _, experts, top_k = problem.shape
    router = ggml.weight([problem.router], BF16)
    first = ggml.weight([matrix.values for matrix in problem.firsts], kind)
    down = ggml.weight([matrix.values for matrix in problem.downs], kind)

    def build(tokens: int, op: Callable[..., Handle], x: Handle) -> Handle:
        logits = op("mul_mat", router, x)
        ids = op("argsort_top_k", logits, top_k)
        best = op("get_rows", op("reshape_3d", logits, 1, experts, tokens), ids)
        shares = op(
            "reshape_3d", op("soft_max", op("reshape_2d", best, top_k, tokens)), 1, top_k, tokens
        )
        middle = op("swiglu", op("mul_mat_id", first, op("reshape_3d", x, hidden, 1, tokens), ids))
        terms = op("mul", op("mul_mat_id", down, middle, ids), shares)
        total, *others = (
            op("view_2d", terms, hidden, tokens, 4 * hidden * top_k, 4 * hidden * rank)
            for rank in range(top_k)
        )
        for other in others:
            total = op("add", total, other)
        return total

    return lambda x: ggml.graph(x, hidden, partial(build, len(x)))


def contenders(
    ggml: Ggml, problem: LinearProblem | MoeProblem
) -> dict[str, list[Callable[[torch.Tensor], Run]]]:
    """For each copy of the weights, what binds it to an input."""
    kind = NEAREST[problem.setting.format]
    own: list[Callable[..., torch.Tensor]]
    if isinstance(problem, LinearProblem):
        own = [partial(tn.linear, w=weight) for weight in TurnoutLinear(problem).copies]
        theirs = [ggml_linear(ggml, problem, kind) for _ in own]
    else:
        own = list(TurnoutMoe(problem).copies)
        theirs = [ggml_layer(ggml, problem, kind) for _ in own]
    return {
        "turnout, 16 bits": [partial(partial, call) for call in own],
        "turnout": [partial(partial, call, activation_bits=8) for call in own],
        "ggml": theirs,
    }


def check(name: str, run: Run, problem: LinearProblem | MoeProblem, batch: Batch) -> None:
    expected = problem.expected(batch)
    error = (run()[batch.checked_rows()] - expected).norm() / expected.norm()
    if not error <= TOLERANCES[name]:
        raise ArithmeticError(f"{name} is off by {error:.3f} on {problem.shape.name}")


def in_turn(runs: Sequence[Run], number: int) -> object:
    return runs[number % len(runs)]()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the folder of libggml-cpu.so")
    parser.add_argument("shapes", nargs="+", type=parse_shape, help="as for turnout bench")
    parser.add_argument("--formats", nargs="+", choices=NEAREST, default=list(NEAREST))
    parser.add_argument("--tokens", nargs="+", type=int, default=[1, 16, 256])
    args = parser.parse_args()

    torch.manual_seed(0)
    device, threads = torch.device("cpu"), _core.system_report()["cpu"]["threads"]
    ggml, timer = Ggml(args.folder, threads), TorchTimer(device)
    used = [name for name in FEATURES if ggml(f"cpu_has_{name}", result=ctypes.c_int)]
    print(f"ggml uses {', '.join(used) or 'no wide vectors'}, on {threads} threads")
    ceilings = measure_ceilings(timer, TorchLibrary(device))
    print(f"Reads reach {ceilings.bandwidth.per_second / 1e9:.0f} GB/s. Times are in microseconds.")
    print("| Shape | Format | Tokens | Floor | Default | 8 bits | ggml | ggml / 8 bits |")
    print("|---" * 8 + "|")
    for shape in args.shapes:
        for format in args.formats:
            setting = Setting(format, torch.bfloat16, device, 0, tn.Activation("swiglu"))
            problem = (
                LinearProblem(shape, setting)
                if isinstance(shape, LinearShape)
                else MoeProblem(shape, setting)
            )
            binders = contenders(ggml, problem)
            for tokens in args.tokens:
                batches, copies = problem.batches(tokens), len(binders["ggml"])
                floor = ceilings.floor_seconds(batches[0].cost)
                count = call_count("cpu", batches[0].cost.moved_bytes, floor, len(batches), copies)
                calls = {}
                for name, binds in binders.items():
                    runs = [binds[i % copies](batches[i % len(batches)].x) for i in range(count)]
                    check(name, runs[0], problem, batches[0])
                    calls[name] = partial(in_turn, runs)
                seconds = timer.median_seconds(calls, count)
                times = " | ".join(f"{time * 1e6:.0f}" for time in (floor, *seconds.values()))
                lead = seconds["ggml"] / seconds["turnout"]
                print(f"| {shape.name} | {format} | {tokens} | {times} | {lead:.2f} |", flush=True)
            ggml.free_all()


if __name__ == "__main__":
    main()
