"""Random weights and inputs that every contender shares, with the expected results."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch.utils.dlpack import from_dlpack

import turnout as tn
from turnout.cli.bench.pytorch import Scaled
from turnout.cli.bench.shapes import LinearShape, MoeShape
from turnout.cli.measure import reference, timing
from turnout.cli.measure.floor import Cost, linear_cost, moe_cost

# Experts repeat after this many. Each has its own memory, so only the set-up is faster for it.
_DISTINCT_EXPERTS = 7
_CHECKED_TOKENS = 64
FP8_BLOCK = 128


@dataclass(frozen=True)
class Setting:
    format: str
    dtype: torch.dtype
    device: torch.device
    skew: float
    activation: tn.Activation
    zipf: bool = False
    activation_bits: int = 16
    batch_invariant: bool = False
    after_norm: bool = False

    def copy_count(self, nbytes: int) -> int:
        return timing.copy_count(str(self.device), nbytes)


class Matrix:
    """One quantized matrix and its exact values."""

    def __init__(self, rows: int, columns: int, setting: Setting) -> None:
        self._dense = torch.randn(rows, columns, device=setting.device) * columns**-0.5
        self._format = setting.format
        self.weight = self.quantize()
        self.values = from_dlpack(self.weight.dequantize())

    def quantize(self) -> tn.Weight:
        return tn.quantize(self._dense, self._format)

    @property
    def float_bytes(self) -> int:
        return int(self._dense.nbytes + self.values.nbytes)

    @cached_property
    def parts(self) -> dict[str, torch.Tensor]:
        """Its codes and scales, for the peers."""
        codes = self.weight.to_codes()
        return {name: from_dlpack(view).to(self.values.device) for name, view in codes.items()}

    @property
    def fp8_blocks(self) -> Scaled:
        """Of an `fp8` matrix, as checkpoints store it."""
        codes, scales = self.parts["codes"], self.parts["scales"]
        return Scaled(codes.view(torch.float8_e4m3fn), scales[::FP8_BLOCK].contiguous())


@dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    cost: Cost
    ids: torch.Tensor | None = None
    weights: torch.Tensor | None = None

    def checked_rows(self) -> list[int]:
        return reference.checked_rows(len(self.x), _CHECKED_TOKENS)


class LinearProblem:
    def __init__(self, shape: LinearShape, setting: Setting) -> None:
        self.shape, self.setting = shape, setting
        self.matrix = Matrix(shape.rows, shape.columns, setting)
        self.nbytes = self.matrix.weight.nbytes
        self.float_bytes = self.matrix.float_bytes

    def tolerance(self, activation_bits: int) -> float:
        return reference.TOLERANCES[activation_bits].linear

    def batches(self, tokens: int) -> list[Batch]:
        _, rows, columns = self.shape
        x = torch.randn(tokens, columns, dtype=self.setting.dtype, device=self.setting.device)
        return [Batch(x, linear_cost(tokens, rows, columns, self.nbytes))]

    def expected(self, batch: Batch) -> torch.Tensor:
        x = batch.x[batch.checked_rows()].double()
        y: torch.Tensor = reference.project(x, self.matrix.values)
        return y


class MoeProblem:
    def __init__(self, shape: MoeShape, setting: Setting) -> None:
        self.shape, self.setting = shape, setting
        _, hidden, intermediate, experts, _ = shape
        distinct = range(min(experts, _DISTINCT_EXPERTS))
        first_rows = intermediate if setting.activation.kind == "relu2" else 2 * intermediate
        firsts = [Matrix(first_rows, hidden, setting) for _ in distinct]
        downs = [Matrix(hidden, intermediate, setting) for _ in distinct]
        self.firsts = [firsts[expert % len(distinct)] for expert in range(experts)]
        self.downs = [downs[expert % len(distinct)] for expert in range(experts)]
        router = torch.randn(experts, hidden, device=setting.device) * hidden**-0.5
        self.router = router.to(setting.dtype)
        self._expert_bytes = firsts[0].weight.nbytes + downs[0].weight.nbytes
        self._expert_weights = hidden * (first_rows + intermediate)
        self.nbytes = experts * self._expert_bytes
        self.float_bytes = sum(matrix.float_bytes for matrix in firsts + downs)

    def tolerance(self, activation_bits: int) -> float:
        return reference.TOLERANCES[activation_bits].moe

    def batches(self, tokens: int) -> list[Batch]:
        count = timing.batch_count(self.shape.experts, self.shape.top_k, tokens)
        return [self._batch(tokens) for _ in range(count)]

    def _batch(self, tokens: int) -> Batch:
        _, hidden, _, experts, top_k = self.shape
        x = self._tokens(tokens)
        logits, ids = (x.double() @ self.router.double().T).topk(top_k)
        read_bytes = len(ids.unique()) * self._expert_bytes
        cost = moe_cost(tokens, hidden, experts, read_bytes, top_k * self._expert_weights)
        return Batch(x, cost, ids, logits.softmax(1).float())

    def _tokens(self, tokens: int) -> torch.Tensor:
        """Redraws tokens near a tie, which float32 and the reference might route differently."""
        top_k, device = self.shape.top_k, self.setting.device
        x = torch.empty(tokens, self.shape.hidden, dtype=self.setting.dtype, device=device)
        pull = (
            8 * self.router[0].float() * (torch.rand(tokens, 1, device=device) < self.setting.skew)
        )
        redraw = torch.arange(tokens, device=device)
        while len(redraw) > 0:
            drawn = torch.randn_like(pull[redraw]) + pull[redraw]
            x[redraw] = (self._with_zipf_logits(drawn) if self.setting.zipf else drawn).to(x.dtype)
            if top_k == self.shape.experts:
                break
            best = (x[redraw].double() @ self.router.double().T).topk(top_k + 1).values
            redraw = redraw[best[:, -2] - best[:, -1] < 1e-4]
        return x

    def _with_zipf_logits(self, x: torch.Tensor) -> torch.Tensor:
        """The top k of log(p) plus Gumbel noise are k draws from p, without replacement."""
        ranks = torch.arange(1, self.shape.experts + 1, device=x.device)
        logits = -(ranks * x.new_empty(len(x), len(ranks)).exponential_()).log()
        change = logits - logits.mean(1, keepdim=True) - x @ self.router.float().T
        return torch.addmm(x, change, self._router_inverse)

    @cached_property
    def _router_inverse(self) -> torch.Tensor:
        inverse: torch.Tensor = torch.linalg.pinv(self.router.cpu().float().T)
        return inverse.to(self.setting.device)

    def expected(self, batch: Batch) -> torch.Tensor:
        assert batch.ids is not None
        assert batch.weights is not None
        rows = batch.checked_rows()
        y: torch.Tensor = reference.routed_experts(
            batch.x[rows].double(),
            batch.ids[rows],
            batch.weights[rows],
            lambda index: reference.Expert(self.firsts[index].values, self.downs[index].values),
            self.setting.activation,
        )
        return y
