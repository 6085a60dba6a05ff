"""From config.json to the class and the config of a checkpoint's language model."""

import dataclasses
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_class_from_dynamic_module

from turnout import _core
from turnout._terminal import without_controls


def language_model(checkpoint: _core.Checkpoint) -> tuple[Any, Any]:
    """No code that comes with a checkpoint is run."""
    outer = _with_floats(checkpoint.config)
    fields = dict(outer.get("text_config") or outer)
    model_type = fields.pop("model_type", None)
    model_type = _core.family_traits(str(model_type))["model_type"]
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    known = transformers.CONFIG_MAPPING
    if model_type not in known or known[model_type] not in classes:
        raise _core.CheckpointError(
            f"config.json: transformers {transformers.__version__} has no causal language model "
            f"of the model_type {_core.family_of(checkpoint)!r}"
        )
    for key in ("tie_word_embeddings", "dtype", "torch_dtype"):
        if key in outer:
            fields.setdefault(key, outer[key])
    if outer.get("tie_word_embeddings") and not any(
        "lm_head" in n for n in checkpoint.tensor_names()
    ):
        fields["tie_word_embeddings"] = True
    for key in ("quantization_config", "compression_config", "auto_map", "output_router_logits"):
        fields.pop(key, None)
    # MiniMax-M2 is published with this key, which transformers 5.17 would ignore.
    if model_type == "minimax_m2" and fields.get("rotary_dim"):
        with errors_about("config.json"):
            width = fields.get("head_dim", transformers.MiniMaxM2Config.head_dim)
            fields.setdefault("partial_rotary_factor", fields["rotary_dim"] / width)
    with errors_about("config.json"):
        config = known[model_type].from_dict(_with_declared_numbers(fields, known[model_type]))
    return classes[type(config)], config


def stored_text_config(checkpoint: _core.Checkpoint, config_class: Any) -> Any:
    """The language model's config by config.json alone, with the defaults for keys left out."""
    outer = _with_floats(checkpoint.config)
    fields = outer.get("text_config") or outer
    return config_class.from_dict(_with_declared_numbers(fields, config_class))


def own_model(checkpoint: _core.Checkpoint, folder: Path) -> tuple[Any, Any] | None:
    """The class and the config in the code that comes with a checkpoint, which this runs."""
    reference = (checkpoint.config.get("auto_map") or {}).get("AutoModelForCausalLM")
    if reference is None:
        return None
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=True)
    return get_class_from_dynamic_module(reference, folder), config


def generation_config(checkpoint: _core.Checkpoint, folder: Path) -> Any:
    configs: Any = transformers.GenerationConfig
    if (file := folder / "generation_config.json").exists():
        with errors_about(str(file)):
            fields = json.loads(file.read_bytes())
            config = configs.from_dict(_with_generation_numbers(fields))
        # `generate` uses this to tell whether the user has changed it.
        config._original_object_hash = hash(config)
        return config
    outer = checkpoint.config
    given = {key: value for key, value in outer.items() if value is not None}
    with errors_about("config.json"):
        fields = (outer.get("text_config") or {}) | given
        return configs.from_model_config(_with_generation_numbers(fields))


@contextmanager
def errors_about(file: str) -> Iterator[None]:
    """Turns transformers' errors about a file into a CheckpointError without control codes."""
    try:
        yield
    except (ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(f"{file}: {type(error).__name__}: {error}".split())
        raise _core.CheckpointError(without_controls(cause)) from None


def _with_declared_numbers(fields: dict[str, Any], config_class: Any) -> dict[str, Any]:
    """JSON has one type of number, so tools write 1.0 as 1 and 1 as 1.0. transformers has two."""
    result = dict(fields)
    for field in dataclasses.fields(config_class):
        aliases = [old for old, new in config_class.attribute_map.items() if new == field.name]
        kinds = set(re.findall(r"\b(?:int|float)\b", str(field.type)))
        for key in fields.keys() & {field.name, *aliases}:
            if len(kinds) == 1:
                result[key] = _as_number(fields[key], int if kinds == {"int"} else float)
    return result


def _with_generation_numbers(fields: dict[str, Any]) -> dict[str, Any]:
    """GenerationConfig declares no types, though sampling checks them."""
    floats = ("temperature", "_penalty", "_p", "_cutoff", "_scale", "_alpha")
    integers = ("_id", "_ids", "_k", "_length", "_tokens", "_size", "_beams", "_sequences")
    return fields | {
        key: _as_number(value, float if key.endswith(floats) else int)
        for key, value in fields.items()
        if key.endswith(floats + integers)
    }


def _as_number(value: Any, kind: type) -> Any:
    if isinstance(value, list):
        return [_as_number(item, kind) for item in value]
    return kind(value) if type(value) in (int, float) and value % 1 == 0 else value


def _with_floats(value: Any) -> Any:
    """transformers writes infinity and NaN as {"__float__": "Infinity"}."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if list(value) == ["__float__"]:
        return float(value["__float__"])
    return {key: _with_floats(item) for key, item in value.items()}
