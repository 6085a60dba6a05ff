"""vLLM's fused MoE layers."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_module_registration_hook
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.model_executor.model_loader.reload.layerwise import initialize_online_processing

from turnout import _core
from turnout.integrations.vllm import _engine
from turnout.integrations.vllm._blocks import take_over_block
from turnout.integrations.vllm._expert_weights import ExpertStack, bias_parameter
from turnout.integrations.vllm._gates import on_host
from turnout.integrations.vllm._layer import Layer
from turnout.integrations.vllm._source import Source, naming

_ACTIVATIONS = {
    "silu": "swiglu",
    "gelu": "geglu",
    "gelu_tanh": "geglu_tanh",
    "relu2_no_mul": "relu2",
    "swigluoai": "clamped_swiglu",
    "swigluoai_uninterleave": "clamped_swiglu",
}
_BIASES = {"gate_up": "w13_bias", "down": "w2_bias"}


def is_interleaved(layer: Any) -> bool:
    """Whether gate and up rows alternate, as in gpt-oss."""
    return bool(layer.activation.value == "swigluoai")


class TurnoutMoEMethod(FusedMoEMethodBase):
    def __init__(self, config: Any, layer: Any, first: Source, down: Source) -> None:
        super().__init__(layer.moe_config)
        self._config = config
        self._sources = first, down
        self.uses_meta_device = first.is_online
        self.native = Layer(self.moe, _engine.max_expert_tokens(config), _engine.numerics(config))
        self._set_experts = self.native.expect("experts")

    def create_weights(
        self,
        layer: Any,
        num_experts: int,
        hidden_size: int,
        intermediate_size_per_partition: int,
        params_dtype: torch.dtype,
        **_: object,
    ) -> None:
        first, down = self._sources
        width, parts = intermediate_size_per_partition, 2 if layer.activation.is_gated else 1
        cut = [width] if self.moe.tp_size > 1 else []
        interleaved = is_interleaved(layer)
        with naming(layer.layer_name):
            self._activation = _activation_of(layer)
            if interleaved and first.encode is None and first.importer.quant_method != "mxfp4":
                raise ValueError(
                    "experts whose gate and up rows alternate load only from MXFP4 or from floats"
                )
            first.check_slice((width, hidden_size), rows=cut, columns=())
            down.check_slice((hidden_size, width), rows=(), columns=cut)
            self._stacks = (
                ExpertStack(layer, "w13_", first, (width, hidden_size), parts, interleaved),
                ExpertStack(layer, "w2_", down, (hidden_size, width), 1, False),
            )
        if self.moe.has_bias:
            for name, size in zip(_BIASES.values(), (parts * width, hidden_size), strict=True):
                layer.register_parameter(name, bias_parameter(layer, size, parts))
        if self.uses_meta_device:
            initialize_online_processing(layer)

        # vLLM tells a method neither its runner nor the model's block, which holds the gate.
        def when_placed(block: torch.nn.Module, _name: str, runner: Any) -> None:
            if getattr(runner, "routed_experts", None) is layer:
                hook.remove()
                self._attach(block, runner)

        hook = register_module_module_registration_hook(when_placed)

    def _attach(self, block: torch.nn.Module, runner: Any) -> None:
        take_over_block(self._config, block, runner, self.native)
        # On the CPU too, so that the compiler does not trace the layer.
        ops, alone = torch.ops.vllm, runner.shared_experts is None
        runner._forward_entry = ops.moe_forward if alone else ops.moe_forward_shared
        _engine.add_to_cache_key(self._config, f"routes={self.native.routes} alone={alone}")

    def process_weights_after_loading(self, layer: Any) -> None:
        first, down = self._stacks
        if first.staging.is_packed(layer):
            return
        with naming(layer.layer_name):
            for stack in self._stacks:
                stack.pack(layer, may_be_empty=_engine.is_dummy(self._config))
            biases = None
            if self.moe.has_bias:
                biases = {key: on_host(getattr(layer, name)) for key, name in _BIASES.items()}
            if biases and is_interleaved(layer):
                biases["gate_up"] = torch.unflatten(biases["gate_up"], 1, (-1, 2)).mT.flatten(1)
            self._set_experts(
                {
                    "first": first.weight,
                    "down": down.weight,
                    "activation": self._activation,
                    "biases": biases,
                    "weights_on_input": layer.apply_router_weight_on_input,
                }
            )

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    @property
    def is_monolithic(self) -> bool:
        return self.native.routes

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: object
    ) -> Tensor:
        """The runner adds any shared expert, and sums over the ranks."""
        return self.native.experts(x, topk_ids, topk_weights, layer.expert_map)

    def apply_monolithic(self, layer: Any, x: Tensor, **_: object) -> Tensor:
        return self.native(x, layer.expert_map)


def _activation_of(layer: Any) -> _core.Activation:
    name = layer.activation.value
    if name not in _ACTIVATIONS:
        raise ValueError(f"the activation {name} is not supported")
    options = {key: getattr(layer, f"swiglu_{key}") for key in ("limit", "alpha", "beta")}
    given = {key: value for key, value in options.items() if value is not None}
    if not given and name != "swigluoai_uninterleave":
        return _core.Activation(_ACTIVATIONS[name])
    # Turnout's clamp adds 1 to the up projection, and vLLM's adds beta.
    if _ACTIVATIONS[name] != "clamped_swiglu" or len(given) < 3 or given["beta"] != 1:
        raise ValueError(f"the activation {name} with {given} is not supported")
    return _core.Activation("clamped_swiglu", limit=given["limit"], alpha=given["alpha"])
