"""Wraps the steps of transformers at which a quantizer has no say.

Each wrapper passes any other model's call on unchanged. They are installed on import.
"""

import inspect
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers
from transformers import modeling_utils

from turnout import _core
from turnout.integrations.hf._load import PACKED_COUNT, Request
from turnout.integrations.hf._quantizer import METHOD, TurnoutConfig, TurnoutQuantizer
from turnout.integrations.hf._save import save
from turnout.integrations.torch._packed import PackedModule
from turnout.integrations.torch._wrapping import wraps
from turnout.torch import Embedding

# Where a config says how its checkpoint is quantized. ModelOpt may say so in a file instead.
_SETTINGS_KEYS = ("quantization_config", "compression_config", "quantization")
_SETTINGS_FILE = "hf_quant_config.json"

_enabled = False


@dataclass(frozen=True)
class Requested:
    """A `quantization_config` that carries a request to the quantizer."""

    config: TurnoutConfig
    request: Request


def enable(enabled: bool = True) -> None:
    """Makes transformers load quantized checkpoints through Turnout, in this process.

    It applies to the layouts that `turnout.Checkpoint` reads, when `from_pretrained` is given no
    `quantization_config`. Any other checkpoint loads as before. `enable(False)` undoes it.

    Example:
        turnout.hf.enable()
        model = transformers.AutoModelForCausalLM.from_pretrained("Qwen/Qwen3-30B-A3B-FP8")
    """
    global _enabled
    _enabled = enabled


@wraps(modeling_utils, "get_hf_quantizer")
def _choose_quantizer(
    original: Any, config: Any, quantization_config: Any, *more: Any, **keywords: Any
) -> Any:
    """transformers lets a checkpoint's own method win, and refuses to pair it with another."""
    given, request = quantization_config, None
    if isinstance(quantization_config, Requested):
        given, request = quantization_config.config, quantization_config.request
    elif isinstance(given, dict) and given.get("quant_method") == METHOD:
        given = TurnoutConfig.from_dict(given)
    elif given is None and _enabled and not keywords.get("gguf_file") and _is_importable(config):
        given = TurnoutConfig()
    if not isinstance(given, TurnoutConfig):
        return original(config, given, *more, **keywords)
    if getattr(config, "distributed_config", None) is not None:
        raise ValueError(
            "distributed_config or tp_plan is given, but Turnout divides a model only by "
            "device_map, or by turnout.hf.from_pretrained(comm=...)"
        )
    for part in _config_and_text(config):
        for key in _SETTINGS_KEYS:
            vars(part).pop(key, None)
    quantizer, config, device_map = original(config, given, *more, **keywords)
    quantizer.request = request
    # transformers would ask for accelerate, had it been given this map.
    return quantizer, config, {"": request.device} if request and request.device else device_map


@wraps(modeling_utils, "_get_resolved_checkpoint_files")
def _fetch_files(original: Any, *arguments: Any, **keywords: Any) -> Any:
    """`Checkpoint` reads these beside the weights."""
    found = original(*arguments, **keywords)
    name = keywords.get("pretrained_model_name_or_path")
    if name is not None and (keywords.get("user_agent") or {}).get("quant") == METHOD:
        for file in ("config.json", _SETTINGS_FILE):
            transformers.utils.hub.cached_file(
                name,
                file,
                _raise_exceptions_for_missing_entries=False,
                _raise_exceptions_for_connection_errors=False,
                **keywords["download_kwargs"],
            )
    return found


@wraps(transformers.PreTrainedModel, "_load_pretrained_model")
def _read_tensors(
    original: Any,
    model: Any,
    state_dict: Any,
    checkpoint_files: Any,
    load_config: Any,
    *more: Any,
    **keywords: Any,
) -> Any:
    """transformers would map every shard, and try to place each tensor of every expert."""
    quantizer = load_config.hf_quantizer
    if not isinstance(quantizer, TurnoutQuantizer) or quantizer.load is None:
        return original(model, state_dict, checkpoint_files, load_config, *more, **keywords)
    return quantizer.load.read_plain(
        lambda tensors: original(model, tensors, None, load_config, *more, **keywords), load_config
    )


@wraps(modeling_utils.ModuleUtilsMixin, "num_parameters")
def _count_parameters(
    original: Any, model: Any, only_trainable: bool = False, exclude_embeddings: bool = False
) -> Any:
    """transformers knows the packed weights of bitsandbytes alone."""
    packed = sum(
        vars(module).get(PACKED_COUNT, 0)
        for module in model.modules()
        if not only_trainable and not (exclude_embeddings and isinstance(module, Embedding))
    )
    return original(model, only_trainable, exclude_embeddings) + packed


@wraps(transformers.PreTrainedModel, "save_pretrained")
def _save(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """transformers would write the state_dict. With an adapter loaded, it writes that alone."""
    is_ours = isinstance(getattr(model, "hf_quantizer", None), TurnoutQuantizer)
    if not is_ours or model._hf_peft_config_loaded:
        return original(model, *arguments, **keywords)
    return save(model, inspect.signature(original).bind(model, *arguments, **keywords).arguments)


@wraps(transformers.PreTrainedModel, "resize_token_embeddings")
def _resize(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """transformers would resize a plain embedding, and only then fail on a packed head."""
    if isinstance(getattr(model, "hf_quantizer", None), TurnoutQuantizer):
        tables = model.get_input_embeddings(), model.get_output_embeddings()
        for name, module in model.named_modules():
            if isinstance(module, PackedModule) and module in tables:
                raise ValueError(
                    f"resize_token_embeddings: {name!r} is packed, so its size is fixed"
                )
    return original(model, *arguments, **keywords)


def _config_and_text(config: Any) -> tuple[Any, Any]:
    return config, config.get_text_config(decoder=True)


def _is_importable(config: Any) -> bool:
    found = (
        getattr(part, key, None) for key in _SETTINGS_KEYS for part in _config_and_text(config)
    )
    settings = next(filter(None, found), None)
    if not isinstance(settings, dict):
        return (
            settings is None
            and bool(config.name_or_path)
            and Path(config.name_or_path, _SETTINGS_FILE).exists()
        )
    try:
        _core.Importer(json.dumps(settings))
    except _core.CheckpointError:
        return False
    return True
