"""The one way in which everything is timed."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import TypeAlias

import torch

from turnout._run.timing import cpu_cache_bytes

# Makes the call with this number. The number chooses the weights and the input.
Call: TypeAlias = Callable[[int], object]

_ROUNDS = 7


def cache_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return cpu_cache_bytes()
    return int(torch.cuda.get_device_properties(device).L2_cache_size)


def median_seconds(device: torch.device, calls: Mapping[str, Call], count: int) -> dict[str, float]:
    """The time per call of each contender. They take turns, so that all meet the same clocks."""
    rounds = (_cpu_rounds if device.type == "cpu" else _gpu_rounds)(calls, count)
    return {name: statistics.median(seconds[1:]) / count for name, seconds in rounds.items()}


def _repeat(call: Call, count: int) -> None:
    for number in range(count):
        call(number)


def _cpu_rounds(calls: Mapping[str, Call], count: int) -> dict[str, list[float]]:
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for name, call in calls.items():
            # The last contender's threads spin for a while after its work, and would take cores.
            time.sleep(0.05)
            start = time.perf_counter()
            _repeat(call, count)
            rounds[name].append(time.perf_counter() - start)
    return rounds


def _gpu_rounds(calls: Mapping[str, Call], count: int) -> dict[str, list[float]]:
    graphs = {}
    for name, call in calls.items():
        _repeat(call, count)
        graphs[name] = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graphs[name]):
            _repeat(call, count)

    # Every round is queued before any is awaited, so the GPU never waits for the host.
    spans: dict[str, list[tuple[torch.Event, torch.Event]]] = {name: [] for name in calls}
    for _ in range(1 + _ROUNDS):
        for name, graph in graphs.items():
            start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
            start.record()
            graph.replay()
            end.record()
            spans[name].append((start, end))
    torch.cuda.synchronize()
    return {name: [a.elapsed_time(b) / 1e3 for a, b in pairs] for name, pairs in spans.items()}
