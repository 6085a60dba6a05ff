"""Turnout and unquantized PyTorch, as the benchmark calls them."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import torch

import turnout as tn
from turnout.cli.bench.problems import Batch, LinearProblem, MoeProblem
from turnout.cli.bench.pytorch import activate
from turnout.cli.measure.floor import Cost

_Problem = TypeVar("_Problem", LinearProblem, MoeProblem)
_Weights = TypeVar("_Weights")
_Pair: TypeAlias = tuple[torch.Tensor, torch.Tensor]

DEFAULT_NUMERICS = {"activation_bits": 16, "batch_invariant": False}
# A peer may round its weights again, so it gets a multiple of the tolerance, by activation bits.
_LEEWAY = {16: 3, 8: 1.5}


class Bound(NamedTuple):
    """A contender's call on one batch and one copy of the weights."""

    timed: Callable[[], object]
    result: Callable[[], torch.Tensor]


class Contender(ABC, Generic[_Problem, _Weights]):
    def __init__(self, problem: _Problem) -> None:
        self.problem: _Problem = problem
        count = problem.setting.copy_count(problem.nbytes)
        self.copies: Sequence[_Weights] = [self.make_weights() for _ in range(count)]

    @property
    def tolerance(self) -> float:
        bits = self.problem.setting.activation_bits
        return _LEEWAY[bits] * self.problem.tolerance(bits)

    @abstractmethod
    def make_weights(self) -> _Weights:
        """A copy of the weights, in new memory."""

    def compile(self, tokens: int) -> None:
        """Compiles the kernels for this many tokens. Many threads call it at once."""

    @abstractmethod
    def bind(self, weights: _Weights, batch: Batch) -> Bound: ...


def whole(call: Callable[[], torch.Tensor]) -> Bound:
    return Bound(call, call)


class _Turnout(Contender[_Problem, _Weights]):
    @cached_property
    def numerics(self) -> dict[str, Any]:
        return {name: getattr(self.problem.setting, name) for name in DEFAULT_NUMERICS}

    @property
    def tolerance(self) -> float:
        return self.problem.tolerance(self.numerics["activation_bits"])

    def by_default(self) -> Contender[_Problem, _Weights]:
        """The same weights, called without the options."""
        twin = copy.copy(self)
        twin.numerics = DEFAULT_NUMERICS
        return twin

    def _compile_by_calling(self, tokens: int, width: int) -> None:
        """`prepare` would also compile the kernels for every smaller count."""
        setting = self.problem.setting
        x = torch.zeros(tokens, width, dtype=setting.dtype, device=setting.device)
        self.bind(self.copies[0], Batch(x, Cost(0, 0))).timed()


class TurnoutLinear(_Turnout[LinearProblem, tn.Weight]):
    def compile(self, tokens: int) -> None:
        self._compile_by_calling(tokens, self.problem.shape.columns)

    def make_weights(self) -> tn.Weight:
        return self.problem.matrix.quantize()

    def bind(self, weights: tn.Weight, batch: Batch) -> Bound:
        return whole(lambda: tn.linear(batch.x, weights, **self.numerics))


class TurnoutMoe(_Turnout[MoeProblem, tn.MoE]):
    def compile(self, tokens: int) -> None:
        self._compile_by_calling(tokens, self.problem.shape.hidden)

    def make_weights(self) -> tn.MoE:
        problem = self.problem
        first, down = (
            tn.Weight.stack([matrix.weight for matrix in matrices])
            for matrices in (problem.firsts, problem.downs)
        )
        top_k, activation = problem.shape.top_k, problem.setting.activation
        return tn.MoE(problem.router, first, down, top_k, activation=activation)

    def bind(self, weights: tn.MoE, batch: Batch) -> Bound:
        return whole(lambda: weights(batch.x, **self.numerics))


class TorchLinear(Contender[LinearProblem, torch.Tensor]):
    def make_weights(self) -> torch.Tensor:
        return self.problem.matrix.values.to(self.problem.setting.dtype)

    def bind(self, weights: torch.Tensor, batch: Batch) -> Bound:
        return whole(lambda: torch.nn.functional.linear(batch.x, weights))


class TorchMoe(Contender[MoeProblem, _Pair]):
    """The whole layer around PyTorch's grouped GEMM, with no read-back, so a graph can hold it."""

    def make_weights(self) -> _Pair:
        problem = self.problem
        stacks = []
        for matrices in (problem.firsts, problem.downs):
            stacks.append(problem.router.new_empty(len(matrices), *matrices[0].values.shape))
            for expert, matrix in zip(stacks[-1], matrices, strict=True):
                expert.copy_(matrix.values)
        return stacks[0].mT, stacks[1].mT

    def bind(self, weights: _Pair, batch: Batch) -> Bound:
        x, router, top_k = batch.x, self.problem.router, self.problem.shape.top_k
        experts = torch.arange(len(router), device=x.device)

        def layer() -> torch.Tensor:
            if x.is_cuda:
                logits = torch.mm(x, router.T, torch.float32)
            else:
                logits = x.float() @ router.float().T
            best, ids = logits.topk(top_k)
            sorted_ids, order = ids.flatten().sort()
            ends = torch.searchsorted(sorted_ids, experts, right=True, out_int32=True)
            first = torch.nn.functional.grouped_mm(x[order // top_k], weights[0], offs=ends)
            hidden = activate(first, self.problem.setting.activation.kind)
            rows = torch.nn.functional.grouped_mm(hidden, weights[1], offs=ends)
            slots = torch.empty_like(rows).index_copy_(0, order, rows).view(len(x), top_k, -1)
            return (best.softmax(1).to(x.dtype).unsqueeze(1) @ slots).squeeze(1)

        return whole(layer)
