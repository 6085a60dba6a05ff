"""From config.json to the class and the config of a checkpoint's language model."""

import re
from typing import Any

import transformers

from turnout import _core
from turnout._arguments import family_of

# Published with code of their own, for a function that transformers has under another name.
_SAME_AS = {"kimi_k2": "deepseek_v3"}
_MULTIMODAL_PREFIX = re.compile(r"(model\.)?language_model\.(model\.)?")


def language_model(checkpoint: _core.Checkpoint) -> tuple[Any, Any]:
    """No code that comes with a checkpoint is run."""
    outer = checkpoint.config
    fields = dict(outer.get("text_config") or outer)
    model_type = fields.pop("model_type", None)
    model_type = _SAME_AS.get(str(model_type), str(model_type))
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    known = transformers.CONFIG_MAPPING
    if model_type not in known or known[model_type] not in classes:
        raise _core.CheckpointError(
            f"config.json: transformers {transformers.__version__} has no causal language model "
            f"of the model_type {family_of(checkpoint)!r}"
        )
    for key in ("tie_word_embeddings", "dtype", "torch_dtype"):
        if key in outer:
            fields.setdefault(key, outer[key])
    for key in ("quantization_config", "compression_config", "auto_map", "output_router_logits"):
        fields.pop(key, None)
    config = known[model_type].from_dict(fields)
    return classes[type(config)], config


def name_in_model(stored: str, multimodal: bool) -> str | None:
    """None for what belongs to another part of a multimodal model, such as its vision tower."""
    if not multimodal or stored.startswith(("lm_head.", "model.layers.")):
        return stored
    prefix = _MULTIMODAL_PREFIX.match(stored)
    if prefix is None:
        return None
    rest = stored[prefix.end() :]
    return rest if rest.startswith("lm_head") else f"model.{rest}"
