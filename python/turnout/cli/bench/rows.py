"""A row of the table, which is one shape in one format: its set-up, its checks and its timing."""

import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, wait
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from turnout.cli.bench import contenders
from turnout.cli.bench.comparison import one_line
from turnout.cli.bench.contenders import Bound, Contender
from turnout.cli.bench.peers import PEERS, contender_class
from turnout.cli.bench.problems import Batch, LinearProblem, MoeProblem, Setting
from turnout.cli.bench.pytorch import TorchTimer
from turnout.cli.bench.shapes import LinearShape, Shape
from turnout.cli.measure import reference, timing
from turnout.cli.measure.floor import Ceilings, Cost

# The peers whose kernels compile ahead. The others take memory only while their row is timed.
_COMPILED_AHEAD = ("humming",)
_NORMS = "the norms alone"
_TARGET_TOKENS = 16


class Row:
    def __init__(self, shape: Shape, setting: Setting, tokens: list[int], peers: list[str]) -> None:
        self.title = f"{shape.name} {setting.format}"
        self._setting, self._tokens = setting, tokens
        self._problem = (
            LinearProblem(shape, setting)
            if isinstance(shape, LinearShape)
            else MoeProblem(shape, setting)
        )
        self._is_linear = isinstance(shape, LinearShape)
        bits = setting.activation_bits
        self._peers = [name for name in peers if setting.format in PEERS[name].formats[bits]]
        self._entered: dict[str, Contender[Any, Any]] = {}
        self._absent: dict[str, str] = {}
        self._jobs: list[Future[None]] = []

    @property
    def held_bytes(self) -> int:
        """About how much memory it holds from `start` until it is measured."""
        nbytes = self._problem.nbytes
        rotation = nbytes * self._setting.copy_count(nbytes)
        return self._problem.float_bytes + (2 + len(_COMPILED_AHEAD)) * rotation

    def start(self, pool: Executor) -> None:
        """Makes the weights, and has the pool compile each token count's kernels."""
        problem = self._problem
        own = (
            contenders.TurnoutLinear(problem)
            if isinstance(problem, LinearProblem)
            else contenders.TurnoutMoe(problem)
        )
        self._enter("turnout", own, pool)
        if own.numerics != contenders.DEFAULT_NUMERICS:
            self._enter("default", own.by_default(), pool)
        for name in self._peers:
            if name in _COMPILED_AHEAD:
                self._enter_peer(name, pool)

    def wait_until_compiled(self) -> None:
        """A job that fails here fails again in its cell, which reports it."""
        wait(self._jobs)
        self._jobs.clear()

    def cells(self, ceilings: Ceilings) -> Iterator[dict[str, Any]]:
        for name in self._peers:
            if name not in _COMPILED_AHEAD:
                self._enter_peer(name, None)
        label = {
            "op": "linear" if self._is_linear else "moe",
            "shape": self._problem.shape.name,
            "format": self._setting.format,
        }
        for tokens in self._tokens:
            yield {**label, "tokens": tokens, **self._cell(tokens, ceilings)}

    def release(self) -> None:
        """PyTorch would keep this row's memory, and Turnout's weights do not come from its pool."""
        self._entered.clear()
        del self._problem
        torch.cuda.empty_cache()

    def _enter(self, name: str, contender: Contender[Any, Any], pool: Executor | None) -> None:
        self._entered[name] = contender
        if pool is not None and self._setting.device.type == "cuda":
            self._jobs += [pool.submit(contender.compile, tokens) for tokens in self._tokens]

    def _enter_peer(self, name: str, pool: Executor | None) -> None:
        with _noting_failure(name, self._absent):
            self._enter(name, contender_class(name, self._is_linear)(self._problem), pool)

    def _cell(self, tokens: int, ceilings: Ceilings) -> dict[str, Any]:
        problem, timer = self._problem, TorchTimer(self._setting.device)
        batches = problem.batches(tokens)
        moved = statistics.mean(batch.cost.moved_bytes for batch in batches)
        floor = ceilings.floor_seconds(Cost(moved, batches[0].cost.flops))
        copies = len(self._entered["turnout"].copies)
        count = timing.call_count(timer.device, moved, floor, len(batches), copies)

        expected = problem.expected(batches[0])
        calls, errors, failures = {}, {}, dict(self._absent)
        for name, contender in self._entered.items():
            with _noting_failure(name, failures):
                bound = _bound_calls(contender, batches, count)
                error = reference.relative_l2(
                    bound[0].result()[batches[0].checked_rows()], expected
                )
                if not error <= contender.tolerance:
                    failures[name] = f"wrong result, relative L2 {error:.1e}"
                    continue
                if timer.device != "cpu":
                    timer.capture(bound[0].timed)  # A peer may be unable to run in a graph.
                calls[name], errors[name] = _numbered(bound), error
        cell = {"floor_seconds": floor, "relative_l2": errors, "failures": failures}
        if not self._setting.after_norm:
            return cell | {"seconds": timer.median_seconds(calls, count)}

        seconds = seconds_after(_norms(batches), timer, calls, count)
        for name in [name for name in seconds if seconds[name] <= 0]:
            del seconds[name]
            failures[name] = f"no slower than {_NORMS}, so the timing is too noisy"
        if timer.device != "cpu" and tokens <= _TARGET_TOKENS:
            cell["target_seconds"] = 1.25 * floor + 3e-6 if self._is_linear else 1.1 * floor + 7e-6
        return cell | {"seconds": seconds}


def seconds_after(
    norm: timing.Call, timer: timing.Timer, calls: dict[str, timing.Call], count: int
) -> dict[str, float]:
    """Each call's time when it alternates with `norm`, less that of the norms alone."""

    def pair(call: timing.Call) -> timing.Call:
        return lambda number: (norm(number), call(number))

    pairs = {name: pair(call) for name, call in calls.items()}
    seconds = timer.median_seconds({**pairs, _NORMS: norm}, count)
    return {name: seconds[name] - seconds[_NORMS] for name in calls}


def _norms(batches: list[Batch]) -> timing.Call:
    gain = torch.ones_like(batches[0].x[0])
    return lambda number: torch.nn.functional.rms_norm(
        batches[number % len(batches)].x, gain.shape, gain
    )


def _bound_calls(contender: Contender[Any, Any], batches: list[Batch], count: int) -> list[Bound]:
    bind: Callable[[int, int], Bound] = cache(
        lambda copy, batch: contender.bind(contender.copies[copy], batches[batch])
    )
    return [bind(call % len(contender.copies), call % len(batches)) for call in range(count)]


def _numbered(bound: list[Bound]) -> timing.Call:
    return lambda number: bound[number].timed()


@contextmanager
def _noting_failure(name: str, failures: dict[str, str]) -> Iterator[None]:
    """A contender that cannot take a shape must not end the run."""
    try:
        yield
    except Exception as error:
        failures[name] = one_line(error)
