"""Gives MLX's tensors the names and the forms that vLLM's models load."""

import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from turnout import _core
from turnout.integrations.torch._memory import as_tensor
from turnout.integrations.vllm._config import NAME
from turnout.integrations.vllm._names import importer_settings
from turnout.integrations.vllm._pieces import TurnoutEmbeddingMethod
from turnout.integrations.vllm._source import naming

Named = Iterable[tuple[str, Tensor]]

_STACK = re.compile(r"(.*)\.switch_mlp\.(gate_proj|up_proj|down_proj|fc1|fc2)\.(\w+)")
_GATES = ("gate", "router", "shared_expert_gate")
_ROLES = {"gate_proj": "gate", "up_proj": "up", "down_proj": "down", "fc1": "gate", "fc2": "down"}


def is_mlx(importer: _core.Importer) -> bool:
    return importer.quant_method == "mlx"


def is_gate(module: str) -> bool:
    """Gates are decoded while they load: the config does not say which of them are packed."""
    return module.rpartition(".")[2] in _GATES


def expert_modules(prefix: str, is_gated: bool) -> tuple[list[str], str]:
    """The stacks that the config names, for vLLM's layer of experts at `prefix`."""
    *first, down = ("gate_proj", "up_proj", "down_proj") if is_gated else ("fc1", "fc2")
    stem = f"{prefix.rpartition('.')[0]}.switch_mlp"
    return [f"{stem}.{name}" for name in first], f"{stem}.{down}"


@functools.cache
def translate_while_loading() -> None:
    """vLLM has no hook between a checkpoint's files and a model's `load_weights`."""
    read = DefaultModelLoader.get_all_weights

    @functools.wraps(read)
    def get_all_weights(loader: Any, model_config: Any, model: torch.nn.Module) -> Named:
        tensors: Named = read(loader, model_config, model)
        settings = getattr(model_config.hf_config, "quantization_config", None)
        if model_config.quantization != NAME or not settings:
            return tensors
        if not is_mlx(importer := _core.Importer(importer_settings(settings))):
            return tensors
        # Some models do not ask the plug-in about their embeddings, and so hold them in floats.
        methods = [getattr(module, "quant_method", None) for module in model.modules()]
        has_table = any(isinstance(method, TurnoutEmbeddingMethod) for method in methods)
        floats = _GATES if has_table else (*_GATES, "embed_tokens")
        decoded = _with_decoded(_with_plain_norms(tensors), floats, importer)
        return _with_experts_apart(decoded, model)

    DefaultModelLoader.get_all_weights = get_all_weights


def _with_plain_norms(tensors: Named) -> Iterator[tuple[str, Tensor]]:
    """mlx-lm marks the norms that it has shifted only by the order of a convolution's axes."""
    for name, tensor in tensors:
        if name.endswith("linear_attn.conv1d.weight") and tensor.shape[-1] == 1:
            raise ValueError(
                f"Turnout cannot load {name}: it is in mlx-lm's order, and for Qwen3-Next and "
                "Qwen3.5 mlx-lm also adds 1 to the norms' weights, which vLLM would add again"
            )
        yield name, tensor


def _with_experts_apart(tensors: Named, model: torch.nn.Module) -> Iterator[tuple[str, Tensor]]:
    layer = next((m for m in model.modules() if isinstance(m, RoutedExperts)), None)
    for name, tensor in tensors:
        if (match := _STACK.fullmatch(name)) is None:
            yield name, tensor
        elif layer is not None:  # Otherwise they are another pipeline rank's.
            block, projection, suffix = match.groups()
            own = getattr(layer, f"ckpt_{_ROLES[projection]}_proj_name")
            for expert, part in enumerate(tensor):
                yield f"{block}.experts.{expert}.{own}.{suffix}", part


def _with_decoded(
    tensors: Named, leaves: tuple[str, ...], importer: _core.Importer
) -> Iterator[tuple[str, Tensor]]:
    """`leaves` are the last words of the modules to decode."""
    waiting: dict[str, dict[str, Any]] = {}
    for name, tensor in tensors:
        module, _, suffix = name.rpartition(".")
        is_codes = suffix == "weight" and not tensor.is_floating_point()
        if module.rpartition(".")[2] not in leaves or not (
            is_codes or suffix in ("scales", "biases")
        ):
            yield name, tensor
            continue
        parts = waiting.setdefault(module, {})
        parts[suffix] = tensor.clone()  # The file may be closed before the rest comes.
        is_affine = "scales" not in parts or parts["scales"].is_floating_point()
        if len(parts) == 2 + is_affine:
            yield f"{module}.weight", _decoded(module, waiting.pop(module), importer)
    for module, parts in waiting.items():
        raise ValueError(f"Turnout cannot load {module}: it has only {' and '.join(parts)}")


def _decoded(module: str, parts: dict[str, Any], importer: _core.Importer) -> Tensor:
    # Without an entry of its own, a packed module has the scheme of any projection.
    scheme = importer.scheme(module) or importer.scheme("model.layers.0.any_proj") or {}
    shape = len(parts["weight"]), parts["scales"].shape[-1] * scheme.get("group_size", 1)
    with naming(module):
        weight = _core.Weight.from_codes(**importer.codes(module, parts, shape))
    return as_tensor(weight.dequantize())
