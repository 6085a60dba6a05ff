"""Chooses what runs each of a model's layers."""

import functools
import json
import re
from typing import Any
from weakref import WeakValueDictionary

import torch
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, ReplicatedLinear
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from turnout import _core
from turnout.integrations.vllm import _engine, _mlx, _models
from turnout.integrations.vllm._experts import TurnoutMoEMethod, is_interleaved
from turnout.integrations.vllm._linear import TurnoutLinearMethod, UnquantizedLinearMethod
from turnout.integrations.vllm._names import merged_modules
from turnout.integrations.vllm._pieces import (
    TurnoutEmbeddingMethod,
    TurnoutHeadMethod,
    TurnoutMixedMethod,
    TurnoutTiedHeadMethod,
)
from turnout.integrations.vllm._source import Source

_BY_CLASS = "compressed-tensors"
_ENCODERS = re.compile("visual|vision|audio|projector")
# A model's first packed embedding, by its config, for a tied head that comes later.
_EMBEDDINGS: WeakValueDictionary[int, Any] = WeakValueDictionary()
_logger = init_logger("vllm.turnout")


def method_for(quantization: Any, layer: Any, prefix: str) -> Any:
    # Attention asks again during a reload, when there is no current config.
    if isinstance(layer, (Attention, MLAAttention)):
        has_scales = is_quantized_kv_cache(layer.kv_cache_dtype)
        return BaseKVCacheMethod(quantization) if has_scales else None
    config = get_current_vllm_config()
    _engine.check_supported(config)
    _engine.reload_by_layer()
    importer = _importer(json.dumps(quantization.settings))
    encode = _engine.format_to_encode(config, is_quantized=importer.quant_method != "none")
    if encode is not None:
        _logger.info_once("Turnout quantizes this checkpoint to %s while it loads.", encode)
    dtype = config.model_config.dtype
    if is_mlx := _mlx.is_mlx(importer):
        _mlx.translate_while_loading()

    def source_of(module: str, module_class: str = "Linear") -> Source:
        if importer.scheme(module, module_class=module_class) is not None:
            return Source(importer, module, _engine.stored_dtype(config), None, module_class)
        floats = "bf16" if dtype == torch.bfloat16 else "fp16"
        return Source(importer, module, dtype, encode or floats, module_class)

    def are_alike(modules: list[str]) -> bool:
        """One format may still be stored in two ways, such as FP8 by row and by tensor."""
        kinds = [(importer.scheme(m), importer.tensors(m, (128, 128))) for m in modules]
        return all(kind == kinds[0] for kind in kinds)

    if isinstance(layer, LinearBase):
        if is_mlx and _mlx.is_gate(prefix):
            return UnquantizedLinearMethod()
        modules = merged_modules(prefix, quantization.packed_modules_mapping)
        sources, is_encoder = list(map(source_of, modules)), _ENCODERS.search(prefix)
        if not is_encoder:
            _models.check_rotary_order(config, layer, sources)
        if not are_alike(modules):
            return TurnoutMixedMethod(config, prefix, sources)
        source = sources[0]
        # Routers and other gates are the replicated layers.
        is_sensitive = isinstance(layer, ReplicatedLinear) or is_encoder
        if source.encode is None or (source.is_online and not is_sensitive):
            return TurnoutLinearMethod(config, source)
        return UnquantizedLinearMethod()
    if isinstance(layer, RoutedExperts):
        _models.check_experts(layer, prefix)
        first, down = _expert_modules(layer, prefix)
        if is_mlx and not is_interleaved(layer):
            first, down = _mlx.expert_modules(prefix, layer.activation.is_gated)
        if not are_alike(first):
            raise ValueError(
                f"Turnout cannot load {prefix}: the checkpoint quantizes {' and '.join(first)} "
                "differently, but an expert's gate and up projections are one product"
            )
        return TurnoutMoEMethod(config, layer, source_of(first[0]), source_of(down))
    is_tied = getattr(config.model_config.hf_text_config, "tie_word_embeddings", False)
    has_packed_tables = is_mlx or importer.quant_method == _BY_CLASS
    if isinstance(layer, ParallelLMHead):
        if is_tied and (embedding := _EMBEDDINGS.pop(id(quantization), None)) is not None:
            return TurnoutTiedHeadMethod(embedding)
        source = source_of(prefix or "lm_head")
        if source.encode is None and not is_tied:
            return TurnoutHeadMethod(config, source.module, [source])
    # The other producers' configs describe linear layers alone.
    elif isinstance(layer, VocabParallelEmbedding) and has_packed_tables:
        source = source_of(prefix or "embed_tokens", "Embedding")
        if source.encode is None:
            if is_tied:
                _EMBEDDINGS.setdefault(id(quantization), layer)
            return TurnoutEmbeddingMethod(config, source.module, [source])
    return None


@functools.cache
def _importer(settings: str) -> _core.Importer:
    return _core.Importer(json.loads(settings))


def _expert_modules(layer: Any, prefix: str) -> tuple[list[str], str]:
    """The modules of the first weight and of the down weight. One expert stands for all."""
    if is_interleaved(layer):
        return [f"{prefix}.gate_up_proj"], f"{prefix}.down_proj"
    first = [layer.ckpt_gate_proj_name]
    if layer.activation.is_gated:
        first.append(layer.ckpt_up_proj_name)
    return [f"{prefix}.0.{name}" for name in first], f"{prefix}.0.{layer.ckpt_down_proj_name}"
