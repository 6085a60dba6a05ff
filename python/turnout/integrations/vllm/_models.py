"""Refuses the models whose own code would spoil what the plug-in computes."""

from collections.abc import Sequence
from typing import Any

from turnout.integrations.vllm._source import Source

# Any other subclass has arithmetic or loaders of its own, written for vLLM's methods.
_EXPERTS = ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
_REORDERED_BY_LLAMA4 = ("weight", "weight_packed", "weight_scale")


def check_experts(layer: Any, prefix: str) -> None:
    if (kind := type(layer).__name__) not in _EXPERTS:
        raise ValueError(f"Turnout cannot load {prefix}: vLLM's {kind} is not supported")


def check_rotary_order(config: Any, layer: Any, sources: Sequence[Source]) -> None:
    """Llama-4 reorders each head's rows of q and k while it loads, but only in some tensors."""
    model = config.model_config
    if model.hf_text_config.model_type != "llama4_text" or model.using_transformers_backend():
        return
    for source in sources:
        if not source.module.endswith(("self_attn.q_proj", "self_attn.k_proj")):
            continue
        for suffix, tensor in source.tensors((128, 128)).items():
            if not tensor["required"] or tensor["output_dim"] is None:
                continue
            rows = tensor["block"][0]  # What whole heads share need not move.
            is_right = rows == 1 if suffix in _REORDERED_BY_LLAMA4 else rows % layer.head_size == 0
            if not is_right:
                raise ValueError(
                    f"Turnout cannot load {source.module}: vLLM reorders the rows of Llama-4's q "
                    f"and k, but cannot do so in {suffix}; use a checkpoint that has them in "
                    "floats, NVFP4, or FP8 by row or by tensor"
                )
