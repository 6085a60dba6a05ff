"""Translates between the checkpoint's names and vLLM's."""

from collections.abc import Callable, Mapping
from typing import Any

# vLLM rewrites these in the config that it passes on.
_QUANT_METHODS = {"modelopt_fp4": "modelopt", "gpt_oss_mxfp4": "mxfp4"}
_MODULE_LISTS = {"ignore", "exclude_modules", "ignored_layers", "modules_to_not_convert", "targets"}
_MODULE_KEYS = {"quantized_layers", "extra_config"}
_BLOCK_LISTS = {"block_name_to_quantize", "to_quant_block_names"}
# Some models merge these without saying so in their `packed_modules_mapping`.
_MERGED = {"qkv_proj": ["q_proj", "k_proj", "v_proj"], "gate_up_proj": ["gate_proj", "up_proj"]}

Rename = Callable[[list[str]], list[str]]


def importer_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The quantization_config as its producer wrote it."""
    others = {key: value for key, value in settings.items() if key != "quant_method"}
    method = settings.get("quant_method")
    return others | {"quant_method": _QUANT_METHODS.get(method, method)} if method else others


def with_vllm_names(settings: dict[str, Any], rename: Rename) -> dict[str, Any]:
    """A config that lists each module under vLLM's name too."""
    result = dict(settings)
    for key, value in settings.items():
        if key in _MODULE_LISTS and isinstance(value, list):
            result[key] = [name for entry in value for name in _spellings(entry, rename)]
        elif key in _BLOCK_LISTS and value:
            result[key] = [name for block in _blocks(value) for name in _spellings(block, rename)]
        elif key in _MODULE_KEYS and value:
            result[key] = {name: value[old] for old in value for name in _spellings(old, rename)}
        elif isinstance(value, dict):
            result[key] = with_vllm_names(value, rename)
    return result


def _blocks(names: str | list[Any]) -> list[str]:
    """AutoRound joins them with commas, or nests them in lists."""
    if isinstance(names, str):
        return names.split(",")
    return [block for entry in names for block in _blocks(entry)]


def _spellings(entry: str, rename: Rename) -> list[str]:
    if entry.startswith("re:"):
        return [entry]
    # vLLM's rules are for the names of tensors, where a dot follows the module's.
    stem = entry.rstrip(".*")
    renamed = [name.removesuffix(".") + entry[len(stem) :] for name in rename([f"{stem}."])]
    return list(dict.fromkeys([entry, *renamed]))


def merged_modules(prefix: str, merged: Mapping[str, list[str]]) -> list[str]:
    """The checkpoint's modules that make up one of vLLM's."""
    parent, dot, leaf = prefix.rpartition(".")
    return [parent + dot + part for part in {**_MERGED, **merged}.get(leaf, [leaf])]
