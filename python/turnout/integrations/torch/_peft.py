"""Makes PEFT's LoRA wrap Turnout's linear layers. It is imported once PEFT is.

Any other model's call passes through these wrappers unchanged.
"""

import copy
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from peft import PeftModel, PeftType
from peft.tuners import lora, tuners_utils
from transformers.integrations.peft import PeftAdapterMixin

from turnout.integrations.torch._packed import PackedModule, without_packed_state
from turnout.integrations.torch._wrapping import wraps

# The other initializations read the weight as a tensor, or change it.
_INITIALIZATIONS = (True, False, "gaussian", "eva")
# What transformers and checkpoints call the parts of a module that Turnout holds whole.
_PROJECTIONS = ("gate_up_proj", "gate_proj", "up_proj", "down_proj", "w1", "w2", "w3")
_EXPERT_PARTS = (*_PROJECTIONS, *(f"0.{name}" for name in _PROJECTIONS))
_BLOCK_PARTS = (
    *("gate", "router", "input_linear", "output_linear"),
    *("experts", "shared_expert", "shared_experts", "shared_expert_gate"),
    *(f"experts.{name}" for name in _EXPERT_PARTS),
    *(f"shared_{word}.{name}" for word in ("expert", "experts") for name in _PROJECTIONS),
)


class PackedLoraLinear(lora.Linear):  # type: ignore[misc]
    """PEFT's own layer, without the steps at which it takes the weight for a tensor."""

    def _get_base_layer_device_and_dtype(self, base_layer: Any) -> tuple[torch.device, None]:
        return torch.device(base_layer.weight.device), None

    def merge(self, *_: object, **_keywords: object) -> NoReturn:
        raise NotImplementedError(
            "an adapter cannot be merged into Turnout's packed weights: keep it beside them, or "
            "merge it into the unquantized model and quantize that"
        )


def _is_ours(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("turnout.") for kind in type(module).__mro__)


def _has_packed(model: torch.nn.Module) -> bool:
    return any(map(_is_ours, model.modules()))


def _refuse_target(target: str) -> NoReturn:
    raise ValueError(
        f"the adapter targets {target!r}, but of Turnout's modules only linear layers take one: "
        "experts, their routers and embeddings stay packed and frozen"
    )


def _hidden_parts(model: torch.nn.Module) -> Iterator[str]:
    """Names that an adapter may have for what lies within a packed module."""
    for name, module in model.named_modules():
        if isinstance(module, PackedModule) and "gate_up" in module._STATE_NAMES:
            parts = _BLOCK_PARTS if "router" in module._STATE_NAMES else _EXPERT_PARTS
            yield from (f"{name}.{part}" for part in parts)


def _check_targets(config: Any, model: torch.nn.Module) -> None:
    """PEFT would skip a target that it does not find, and adapt less than was asked."""
    parameters = [name.replace(".base_layer", "") for name, _ in model.named_parameters()]
    for target in config.target_parameters or ():
        if not any(f".{name}".endswith(f".{target}") for name in parameters):
            _refuse_target(target)
    hidden, modules = list(_hidden_parts(model)), dict(model.named_modules())
    targets, probe = config.target_modules or (), copy.copy(config)
    for target in [targets] if isinstance(targets, str) else sorted(targets):
        probe.target_modules = targets if isinstance(targets, str) else {target}
        if any(tuners_utils.check_target_module_exists(probe, name) for name in hidden) and (
            isinstance(targets, str)
            or not any(tuners_utils.check_target_module_exists(probe, name) for name in modules)
        ):
            _refuse_target(target)
    for name, module in modules.items():
        is_whole = isinstance(module, PackedModule) and not isinstance(module, torch.nn.Linear)
        if is_whole and targets and tuners_utils.check_target_module_exists(config, name):
            _refuse_target(name)


def _check_options(config: Any, model: torch.nn.Module) -> None:
    """It runs before PEFT changes the first layer, which may be one that is not packed."""
    if not config.use_dora and config.init_lora_weights in _INITIALIZATIONS:
        return
    option = "use_dora" if config.use_dora else "init_lora_weights"
    for name, module in model.named_modules():
        if _is_ours(module) and (
            not config.target_modules or tuners_utils.check_target_module_exists(config, name)
        ):
            raise ValueError(
                f"{option}={getattr(config, option)!r} needs the weight of {name!r} as a tensor, "
                "but Turnout keeps it packed"
            )


def _check_trained_whole(config: Any, model: torch.nn.Module) -> None:
    """PEFT would neither train such a module nor load what an adapter holds for it, silently."""
    packed = [name for name, module in model.named_modules() if _has_packed(module)]
    tokens = config.trainable_token_indices
    if isinstance(tokens, list):
        table = model.get_input_embeddings()  # type: ignore[operator]
        tokens = [name for name, module in model.named_modules() if module is table]
    wanted = {"modules_to_save": config.modules_to_save, "trainable_token_indices": tokens}
    for name in (*packed, *_hidden_parts(model)):
        for option, targets in wanted.items():
            if any(f".{name}".endswith(f".{target}") for target in targets or ()):
                raise ValueError(
                    f"{option} takes in {name!r}, whose weights Turnout keeps packed and frozen"
                )


@wraps(tuners_utils.BaseTuner, "inject_adapter")
def _inject(
    original: Any, tuner: Any, model: Any, adapter_name: str, *more: Any, **keywords: Any
) -> Any:
    if _has_packed(model):
        config = tuner.peft_config[adapter_name]
        if config.peft_type != PeftType.LORA:
            kind = PeftType(config.peft_type).value
            raise ValueError(f"the adapter is {kind}, but Turnout's layers take only LoRA")
        # Left as a word, "all-linear" would take in the experts.
        tuners_utils._maybe_include_all_linear_layers(config, model)
        _check_targets(config, model)
        _check_options(config, model)
        _check_trained_whole(config, model)
    return original(tuner, model, adapter_name, *more, **keywords)


@wraps(lora.LoraModel, "_check_merge_allowed")
def _check_merge(original: Any, tuner: Any) -> None:
    """PEFT merges layer by layer, so a refusal on the way would lose a part of the adapter."""
    for module in tuner.modules():
        if isinstance(module, PackedLoraLinear):
            module.merge()  # It raises.
    original(tuner)


@wraps(lora.LoraModel, "_create_new_module")
def _create(original: Any, config: Any, adapter_name: str, target: Any, **keywords: Any) -> Any:
    if not _is_ours(target) or not isinstance(target, torch.nn.Linear):
        return original(config, adapter_name, target, **keywords)
    return PackedLoraLinear(target, adapter_name, config=config, **keywords)


def _load(original: Any, model: Any, *arguments: Any, **keywords: Any) -> Any:
    """PEFT and transformers would only warn of tensors that found no place."""
    if not _has_packed(model):
        return original(model, *arguments, **keywords)
    with without_packed_state():
        report = original(model, *arguments, **keywords)
    # Other keys may be left over, as PEFT saves a resized table twice.
    packed = {f"{name}.weight" for name, module in model.named_modules() if _is_ours(module)}
    for key in sorted(getattr(report, "unexpected_keys", ())):
        if "lora_" in key or key in packed:
            _refuse_target(key)
    for key in sorted(getattr(report, "missing_keys", ())):
        if ".modules_to_save." in key or ".trainable_tokens_delta." in key:
            raise ValueError(
                f"the adapter's tensor {key!r} was not loaded; with transformers 5.17, use "
                "peft.PeftModel.from_pretrained"
            )
    return report


def _save(original: Any, *arguments: Any, **keywords: Any) -> Any:
    """They pick an adapter out of the state_dict, for which every weight would be unpacked."""
    with without_packed_state():
        return original(*arguments, **keywords)


wraps(PeftModel, "load_adapter")(_load)
wraps(PeftAdapterMixin, "load_adapter")(_load)
wraps(PeftModel, "save_pretrained")(_save)
wraps(PeftAdapterMixin, "get_adapter_state_dict")(_save)
