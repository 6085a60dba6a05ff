"""Humming, the quantized peer. It has no router, so its MoE time is its two GEMMs alone."""

import json
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from humming.kernel.humming import HummingKernel
from humming.layer import HummingLayer
from humming.testing.data import generate_moe_tensors
from humming.tune import get_heuristics_config

from turnout.cli.bench.contenders import Bound, Contender, whole
from turnout.cli.bench.problems import FP8_BLOCK, Batch, LinearProblem, Matrix, MoeProblem, Setting
from turnout.cli.bench.pytorch import activate, to_e4m3

_Pair: TypeAlias = tuple[Any, Any]
_CONFIGS: dict[str, dict[str, object]] = {
    "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"},
    "mxfp4": {"quant_method": "mxfp4"},
    "fp8": {"quant_method": "fp8", "weight_block_size": (FP8_BLOCK, FP8_BLOCK)},
    "w8": {"dtype": "int8", "group_size": 32},
}


def _tensors(matrix: Matrix, setting: Setting) -> dict[str, torch.Tensor]:
    """Turnout's codes and scales, under Humming's names."""
    parts = matrix.parts
    if setting.format == "fp8":
        return dict(zip(("weight", "weight_scale_inv"), matrix.fp8_blocks, strict=True))
    if setting.format == "mxfp4":
        return {"weight": parts["codes"], "weight_scale": parts["scales"]}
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


def _layer(matrices: Sequence[Matrix], setting: Setting, stacked: bool) -> Any:
    rows, columns = matrices[0].values.shape
    with setting.device:
        layer = HummingLayer(
            shape_n=rows,
            shape_k=columns,
            weight_config=dict(_CONFIGS[setting.format]),
            input_config={"dtype": "float8e4m3"} if setting.activation_bits == 8 else None,
            num_experts=len(matrices) if stacked else None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=setting.dtype,
        )
    tensors = {matrix: _tensors(matrix, setting) for matrix in set(matrices)}
    for index, matrix in enumerate(matrices):
        for name, tensor in tensors[matrix].items():
            parameter = getattr(layer, name)
            place = parameter[index] if stacked else parameter
            place.copy_(tensor.view(place.shape))
    layer.transform()
    return layer


def _inputs(x: torch.Tensor, setting: Setting) -> dict[str, torch.Tensor]:
    if setting.activation_bits == 16:
        return {"inputs": x}
    codes, scales = to_e4m3(x, x.shape[1])
    return {"inputs": codes, "input_scale": scales.view(-1, 1)}


def _tuning(layer: Any, rows: int, gemm_type: str) -> dict[str, Any]:
    """Humming's config for this many rows. By default it would compile all its configs."""
    return dict(get_heuristics_config(layer.humming_config, rows, gemm_type=gemm_type))


def _compile(layer: Any, rows: int, gemm_type: str) -> None:
    compute, tuning = {"gemm_type": gemm_type}, _tuning(layer, rows, gemm_type)
    config = layer.humming_config.to_str()
    HummingKernel.prepare_kernels(
        config, json.dumps(compute), json.dumps([[rows - 1, rows, tuning]]), layer.weight.device
    )


class HummingLinear(Contender[LinearProblem, Any]):
    def make_weights(self) -> Any:
        return _layer([self.problem.matrix], self.problem.setting, stacked=False)

    def compile(self, tokens: int) -> None:
        _compile(self.copies[0], tokens, "dense")

    def bind(self, weights: Any, batch: Batch) -> Bound:
        tuning = json.dumps(_tuning(weights, len(batch.x), "dense"))
        inputs = _inputs(batch.x, self.problem.setting)
        return whole(lambda: weights(**inputs, tuning_config=tuning))


class HummingMoe(Contender[MoeProblem, _Pair]):
    def make_weights(self) -> _Pair:
        problem, setting = self.problem, self.problem.setting
        return _layer(problem.firsts, setting, True), _layer(problem.downs, setting, True)

    def compile(self, tokens: int) -> None:
        for layer in self.copies[0]:
            _compile(layer, tokens * self.problem.shape.top_k, "indexed")

    def bind(self, weights: _Pair, batch: Batch) -> Bound:
        ids, shares = batch.ids, batch.weights
        assert ids is not None
        assert shares is not None

        def options(layer: Any, x: torch.Tensor, top_k: int) -> dict[str, Any]:
            tuning = _tuning(layer, ids.numel(), "indexed")
            *_, sorted_ids, expert_ids, padded = generate_moe_tensors(
                ids, self.problem.shape.experts, "indexed", tuning["block_shape"][0]
            )
            return {
                **_inputs(x, self.problem.setting),
                "sorted_ids": sorted_ids,
                "expert_ids": expert_ids,
                "num_tokens_padded": padded,
                "top_k": top_k,
                "compute_config": json.dumps({"gemm_type": "indexed"}),
                "tuning_config": json.dumps(tuning),
            }

        gate_up, down = weights
        first = options(gate_up, batch.x, ids.shape[1])
        second = options(down, activate(gate_up(**first), self.problem.setting.activation.kind), 1)
        return Bound(
            timed=lambda: (gate_up(**first), down(**second)),
            result=lambda: (down(**second).view(*ids.shape, -1) * shares[..., None]).sum(1),
        )
