"""The expert-parallel layer with ranks that share one GPU, against one rank with all the tokens."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import turnout as tn
from turnout import _core
from turnout.cli.bench.contenders import TurnoutMoe
from turnout.cli.bench.problems import Batch, MoeProblem, Setting
from turnout.cli.bench.shapes import MoeShape
from turnout.cli.measure import timing
from turnout.cli.measure.reference import relative_l2
from turnout.cli.run.ranks import on_threads

NOTE = (
    "Ranks sharing one GPU, which says nothing of NVLink. Tokens are those of all the ranks.\n"
    "single is one rank with them all; unfused is dispatch, the experts and combine in turn."
)
TOKENS = [128, 512, 1024, 4096]

_CALLS = 8

# One rank's call. Its number chooses the copy of the weights.
_Call = Callable[[int], torch.Tensor]


def _seconds(calls: Sequence[_Call], streams: Sequence[torch.cuda.Stream]) -> float:
    """Each rank replays a graph of its own. The median of the slowest rank's time for a call."""
    graphs = [torch.cuda.CUDAGraph() for _ in calls]
    for call, graph, stream in zip(calls, graphs, streams, strict=False):
        with torch.cuda.stream(stream):
            graph.capture_begin()
            for number in range(_CALLS):
                call(number)
            graph.capture_end()
    rounds = []
    for _ in range(timing.ROUNDS):
        spans = [[torch.Event("cuda", enable_timing=True) for _ in range(2)] for _ in graphs]
        # The first replay lines the ranks up, and keeps them busy while the second is queued.
        for turn in range(2):
            for graph, stream, span in zip(graphs, streams, spans, strict=False):
                with torch.cuda.stream(stream):
                    graph.replay()
                    span[turn].record()
        torch.cuda.synchronize()
        rounds.append(max(start.elapsed_time(end) for start, end in spans) / 1e3 / _CALLS)
    return timing.median(rounds)


def _share(
    problem: MoeProblem, max_tokens: int, copies: int, world: tn.comm.Communicator
) -> dict[str, list[tn.ParallelMoE]]:
    own = tn.experts_of(world.rank, world.world_size, problem.shape.experts) or [0]
    layers: dict[str, list[tn.ParallelMoE]] = {"turnout": [], "unfused": []}
    for _ in range(copies):
        gate_up, down = (
            tn.Weight.stack([matrices[expert].weight for expert in own])
            for matrices in (problem.firsts, problem.downs)
        )
        for made in layers.values():
            made.append(
                tn.ParallelMoE(
                    problem.router,
                    gate_up,
                    down,
                    problem.shape.top_k,
                    comm=world,
                    max_tokens=max_tokens,
                    dtype=problem.setting.dtype,
                )
            )
        _core.unfuse(layers["unfused"][-1])
    return layers


def _bind(layers: Sequence[Any], x: torch.Tensor, workspace: torch.Tensor, **options: int) -> _Call:
    out = torch.empty_like(x)
    return lambda number: layers[number % len(layers)](x, out=out, workspace=workspace, **options)


def _cell(
    problem: MoeProblem,
    batch: Batch,
    entries: dict[str, list[_Call]],
    streams: Sequence[torch.cuda.Stream],
) -> dict[str, Any]:
    seconds, errors, failures = {}, {}, {}
    expected = problem.expected(batch)
    for name, calls in entries.items():
        torch.cuda.synchronize()
        results = []
        for call, stream in zip(calls, streams, strict=False):
            with torch.cuda.stream(stream):
                results.append(call(0))
        torch.cuda.synchronize()
        errors[name] = relative_l2(torch.cat(results)[batch.checked_rows()], expected)
        if errors[name] <= problem.tolerance(16):
            seconds[name] = _seconds(calls, streams)
        else:
            failures[name] = f"wrong result, relative L2 {errors.pop(name):.1e}"
    return {"seconds": seconds, "relative_l2": errors, "failures": failures}


def cells(
    shape: MoeShape, setting: Setting, tokens: Sequence[int], rank_counts: Sequence[int]
) -> Iterator[dict[str, Any]]:
    if setting.device.type != "cuda":
        raise ValueError("the parallel suite needs a GPU")
    problem = MoeProblem(shape, setting)
    singles = TurnoutMoe(problem).copies
    torch.cuda.synchronize()
    for ranks in rank_counts:
        make = partial(_share, problem, -(-max(tokens) // ranks), len(singles))
        shares = on_threads([str(setting.device)] * ranks, make)
        streams = [torch.cuda.Stream() for _ in shares]  # type: ignore[no-untyped-call]
        sizes = [share["unfused"][0].workspace_bytes() for share in shares]
        sizes[0] = max(sizes[0], singles[0].workspace_bytes(max(tokens)))
        memory = [torch.empty(size, dtype=torch.uint8, device=setting.device) for size in sizes]
        for count in tokens:
            batch = problem.batches(count)[0]
            parts = list(zip(shares, batch.x.tensor_split(ranks), memory, strict=True))
            entries = {
                "single": [_bind(singles, batch.x, memory[0])],
                **{
                    name: [
                        _bind(share[name], x, own, total_tokens=count) for share, x, own in parts
                    ]
                    for name in shares[0]
                },
            }
            label = {"op": f"{ranks} ranks", "shape": shape.name, "format": setting.format}
            yield {**label, "tokens": count, **_cell(problem, batch, entries, streams)}
