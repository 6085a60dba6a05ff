"""Moves a model's gate, top-k, routed scale and shared expert into Turnout's call."""

from types import MethodType
from typing import Any

import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.vllm import _engine
from turnout.integrations.vllm._expert_weights import PANEL_ROWS
from turnout.integrations.vllm._gates import GateMethod, RouterParts, is_in_floats
from turnout.integrations.vllm._layer import Layer
from turnout.integrations.vllm._linear import TurnoutLinearMethod

_DEEPSEEK, _GLM = "deepseek_v2.DeepseekV2MoE", "glm4_moe.Glm4MoE"
# Blocks that give their gate the experts' input, and the experts its logits, with no other use.
# Any shared expert of theirs is a SwiGLU with no biases.
_GATES = {
    _DEEPSEEK: "gate",
    _GLM: "gate",
    "gpt_oss.MLPBlock": "router",
    "granitemoe.GraniteMoeMoE": "gate",
    "mixtral.MixtralMoE": "gate",
    "modeling_olmoe.OlmoeSparseMoeBlock": "gate",
    "modeling_qwen2_moe.Qwen2MoeSparseMoeBlock": "gate",
    "olmoe.OlmoeMoE": "gate",
    "qwen2_moe.Qwen2MoeSparseMoeBlock": "gate",
    "qwen3_moe.Qwen3MoeSparseMoeBlock": "gate",
}
# These do what a layer's routing settings say, and no more.
_ROUTERS = ("CPURouter", "FusedTopKBiasRouter", "FusedTopKRouter", "GroupedTopKRouter")


def take_over_block(config: Any, block: Any, runner: Any, native: Layer) -> None:
    """Leaves to vLLM whatever Turnout cannot compute in the same way."""
    kind = f"{type(block).__module__.rpartition('.')[2]}.{type(block).__name__}"
    if kind not in _GATES or _engine.reports_routing(config):
        return
    # Each rank computes its own tokens' logits and shared expert, before all are gathered.
    if config.parallel_config.data_parallel_size > 1:
        return
    layer, gate = runner.routed_experts, getattr(block, _GATES[kind])
    # In float16 DeepSeek's decoder wants the shared expert divided by the routed scale.
    divides = kind == _DEEPSEEK and config.model_config.dtype == torch.float16
    folds_scale = layer.scoring_func == "sigmoid" and not (divides and runner.shared_experts)
    routing = _routing_of(runner, runner.routed_scaling_factor if folds_scale else 1)
    if routing is None or not is_in_floats(gate):
        return
    if folds_scale:
        runner.routed_scaling_factor = 1.0
    parts = RouterParts(
        layer.top_k, routing, layer.e_score_correction_bias, native.expect("router")
    )
    gate.quant_method = GateMethod(config, parts.set_gate)
    if kind == _GLM:  # It would still cast the gate's input.
        block.forward = MethodType(_experts_alone, block)
    else:
        gate.forward = _no_logits_or_bias if gate.return_bias else _no_logits
    if runner.shared_experts is not None and runner.routed_scaling_factor == 1:
        _take_over_shared(config, runner, native)


def _routing_of(runner: Any, scale: float) -> _core.Routing | None:
    layer = runner.routed_experts
    if type(runner.router).__name__ not in _ROUTERS or layer.custom_routing_function:
        return None
    groups, is_biased = layer.num_expert_group or 1, layer.e_score_correction_bias is not None
    scale *= layer.routed_scaling_factor
    if layer.scoring_func == "softmax" and (groups, is_biased, scale) == (1, False, 1):
        return _core.Routing("softmax_topk", renormalize=layer.renormalize)
    if layer.scoring_func == "sigmoid" and is_biased:
        return _core.Routing(
            "sigmoid_groups",
            renormalize=layer.renormalize,
            groups=groups,
            top_groups=layer.topk_group or 1,
            scale=scale,
        )
    return None


def _take_over_shared(config: Any, runner: Any, native: Layer) -> None:
    """A rank has a slice of it, so the runner's sum over the ranks completes it too."""
    mlp = runner.shared_experts._layer
    if not hasattr(mlp, "gate_up_proj"):  # It is still transformers' own.
        return
    first, down = mlp.gate_up_proj.quant_method, mlp.down_proj.quant_method
    if not isinstance(first, TurnoutLinearMethod) or not isinstance(down, TurnoutLinearMethod):
        return
    if mlp.down_proj.input_size_per_partition % PANEL_ROWS:
        return
    native.shared = first.hand_over(), down.hand_over()
    if (gate := getattr(mlp, "expert_gate", None)) is not None:
        use = native.expect("shared_gate")
        gate.quant_method = GateMethod(config, lambda weight, _: use(weight))
    runner._shared_experts = None


def _experts_alone(block: Any, hidden_states: Tensor) -> Tensor:
    result: Tensor = block.experts(hidden_states=hidden_states, router_logits=hidden_states)
    return result


def _no_logits(x: Tensor) -> Tensor:
    return x


def _no_logits_or_bias(x: Tensor) -> tuple[Tensor, None]:
    return x, None
