"""PyTorch's FP8 products: cuBLAS for `linear`, and its grouped CUTLASS kernel for a layer.

The weights are quantized again, to the coarse scales with which these are fastest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from turnout.cli.bench.contenders import Bound, Contender, whole
from turnout.cli.bench.fp8 import GroupedMoe
from turnout.cli.bench.problems import Batch, LinearProblem, Matrix
from turnout.cli.bench.pytorch import Scaled, scaled_product, to_e4m3


class CublasLinear(Contender[LinearProblem, Scaled]):
    def make_weights(self) -> Scaled:
        values = self.problem.matrix.values
        return to_e4m3(values, values.numel())

    def bind(self, weights: Scaled, batch: Batch) -> Bound:
        x = to_e4m3(batch.x, batch.x.numel())
        return whole(lambda: scaled_product(x, weights, batch.x.dtype))


class CublasMoe(GroupedMoe):
    # It keeps each run's scales aligned.
    alignment = 16

    def encode(self, matrix: Matrix) -> Scaled:
        return to_e4m3(matrix.values, matrix.values.shape[1])

    def product(self, x: Tensor, stack: Scaled, ends: Tensor) -> Callable[[], Tensor]:
        codes, scales = to_e4m3(x, x.shape[1])
        operands = codes, stack.codes.mT, scales, stack.scales, ends
        return lambda: torch._scaled_grouped_mm(
            *operands, out_dtype=torch.bfloat16, use_fast_accum=True
        )
