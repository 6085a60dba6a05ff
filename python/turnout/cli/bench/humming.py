"""Humming, the quantized peer. It has no router, so its MoE time is its two GEMMs alone."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeAlias

import torch
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config
from torch.utils.dlpack import from_dlpack

from turnout.cli.bench.contenders import Bound, Contender, whole
from turnout.cli.bench.problems import Batch, LinearProblem, Matrix, MoeProblem, Setting
from turnout.cli.bench.pytorch import activate

_Pair: TypeAlias = tuple[Any, Any]
_CONFIGS: dict[str, dict[str, object]] = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "w8": {"dtype": "int8", "group_size": 32},
}


def _tensors(matrix: Matrix, setting: Setting) -> dict[str, torch.Tensor]:
    """Turnout's codes and scales, under Humming's names."""
    parts = {
        name: from_dlpack(view).to(setting.device)
        for name, view in matrix.weight.to_codes().items()
    }
    if setting.format == "w8":
        offset_codes = parts["codes"].view(torch.uint8) ^ 0x80
        return {
            "weight": offset_codes.view(torch.int32),
            "weight_scale": parts["scales"].to(setting.dtype),
        }
    return {
        "weight": parts["codes"],
        "weight_scale": parts["scales"].view(torch.float8_e4m3fn),
        "weight_scale_2": parts["global_scale"].flatten()[:1],
    }


class _LayerMaker:
    def __init__(self, setting: Setting) -> None:
        if setting.format not in _CONFIGS:
            raise ValueError(f"it is compared in {' and '.join(_CONFIGS)} only")
        self._setting = setting
        self._tensors = cache(lambda matrix: _tensors(matrix, setting))

    def __call__(self, matrices: Sequence[Matrix], stacked: bool) -> Any:
        rows, columns = matrices[0].values.shape
        with self._setting.device:
            layer = HummingLayer(
                shape_n=rows,
                shape_k=columns,
                weight_config=dict(_CONFIGS[self._setting.format]),
                num_experts=len(matrices) if stacked else None,
                pad_n_to_multiple=256,
                pad_k_to_multiple=128,
                torch_dtype=self._setting.dtype,
            )
        for index, matrix in enumerate(matrices):
            for name, tensor in self._tensors(matrix).items():
                parameter = getattr(layer, name)
                place = parameter[index] if stacked else parameter
                place.copy_(tensor.view(place.shape))
        layer.transform()
        return layer


def _tuning(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """Humming's config for this many rows. By default it would compile all its configs."""
    return dict(get_heuristics_config(layer.humming_config, rows, gemm_type=gemm_type))


def _compile(layer: Any, row_counts: Sequence[int], gemm_type: str) -> None:
    """Humming compiles a list of configs in parallel."""
    choices = [[rows - 1, rows, _tuning(layer, rows, gemm_type)] for rows in row_counts]
    compute = json.dumps({"gemm_type": gemm_type})
    config = layer.humming_config.to_str()
    HummingKernel.prepare_kernels(config, compute, json.dumps(choices), layer.weight.device)


class HummingLinear(Contender[LinearProblem, Any]):
    def __init__(self, problem: LinearProblem) -> None:
        self._make = _LayerMaker(problem.setting)
        super().__init__(problem)

    def make_weights(self) -> Any:
        return self._make([self.problem.matrix], stacked=False)

    def prepare(self, token_counts: Sequence[int]) -> None:
        _compile(self.copies[0], token_counts, "dense")

    def bind(self, weights: Any, batch: Batch) -> Bound:
        tuning = json.dumps(_tuning(weights, len(batch.x), "dense"))
        return whole(lambda: weights(batch.x, tuning_config=tuning))


class HummingMoe(Contender[MoeProblem, _Pair]):
    def __init__(self, problem: MoeProblem) -> None:
        self._make = _LayerMaker(problem.setting)
        super().__init__(problem)

    def make_weights(self) -> _Pair:
        return self._make(self.problem.firsts, True), self._make(self.problem.downs, True)

    def prepare(self, token_counts: Sequence[int]) -> None:
        slots = [tokens * self.problem.shape.top_k for tokens in token_counts]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda layer: _compile(layer, slots, "indexed"), self.copies[0]))

    def bind(self, weights: _Pair, batch: Batch) -> Bound:
        ids, shares = batch.ids, batch.weights
        assert ids is not None
        assert shares is not None

        def options(layer: Any, top_k: int) -> dict[str, Any]:
            tuning = _tuning(layer, ids.numel(), "indexed")
            *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
                ids, self.problem.shape.experts, "indexed", tuning["block_shape"][0]
            )
            return {
                "sorted_ids": sorted_ids,
                "expert_ids": expert_ids,
                "num_tokens_padded": padded,
                "top_k": top_k,
                "compute_config": json.dumps({"gemm_type": "indexed"}),
                "tuning_config": json.dumps(tuning),
            }

        gate_up, down = weights
        first, second = options(gate_up, ids.shape[1]), options(down, 1)
        hidden = activate(gate_up(batch.x, **first), self.problem.setting.activation.kind)
        return Bound(
            timed=lambda: (gate_up(batch.x, **first), down(hidden, **second)),
            result=lambda: (down(hidden, **second).view(*ids.shape, -1) * shares[..., None]).sum(1),
        )
