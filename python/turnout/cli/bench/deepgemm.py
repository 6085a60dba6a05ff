"""DeepGEMM, on Turnout's FP8 codes. Tokens have a scale for each 128 columns."""

from collections.abc import Callable

import deep_gemm
import torch
from torch import Tensor

from turnout.cli.bench.contenders import Bound, Contender, whole
from turnout.cli.bench.fp8 import GroupedMoe
from turnout.cli.bench.problems import FP8_BLOCK, Batch, LinearProblem, Matrix
from turnout.cli.bench.pytorch import Scaled, to_e4m3


def _tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    """The scales are column-major, in columns of whole 16 bytes, or each call would copy them."""
    codes, scales = to_e4m3(x, FP8_BLOCK)
    columns = scales.new_zeros(x.shape[1] // FP8_BLOCK, len(x) + -len(x) % 4)
    return codes, columns.T[: len(x)].copy_(scales.view(len(x), -1))


class DeepGemmLinear(Contender[LinearProblem, Scaled]):
    def make_weights(self) -> Scaled:
        return Scaled(*(part.clone() for part in self.problem.matrix.fp8_blocks))

    def bind(self, weights: Scaled, batch: Batch) -> Bound:
        x, y = (
            _tokens(batch.x),
            batch.x.new_empty(len(batch.x), len(weights.codes), dtype=torch.bfloat16),
        )

        def call() -> Tensor:
            deep_gemm.fp8_gemm_nt(x, tuple(weights), y)
            return y

        return whole(call)


class DeepGemmMoe(GroupedMoe):
    alignment = deep_gemm.get_mk_alignment_for_contiguous_layout()

    def encode(self, matrix: Matrix) -> Scaled:
        return matrix.fp8_blocks

    def product(self, x: Tensor, stack: Scaled, ends: Tensor) -> Callable[[], Tensor]:
        tokens, y = _tokens(x), x.new_zeros(len(x), stack.codes.shape[1], dtype=torch.bfloat16)
        rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
        experts = torch.searchsorted(ends, rows, right=True, out_int32=True)
        # It skips the padding, which is zeros, if its expert is -1.
        experts.masked_fill_(~x.any(1), -1)

        def call() -> Tensor:
            deep_gemm.m_grouped_fp8_gemm_nt_contiguous(tokens, tuple(stack), y, experts)
            return y

        return call
