"""Reads the engine's settings, and refuses those that the plug-in does not support."""

from typing import Any

import torch
from vllm import envs

from turnout import _core

_DEFAULT_FORMAT = "w8"


def check_supported(config: Any) -> None:
    parallel, kernels, offload = config.parallel_config, config.kernel_config, config.offload_config
    drafter = config.speculative_config and config.speculative_config.method
    asked = {
        "LoRA (--enable-lora)": config.lora_config is not None,
        f"speculative decoding by {drafter}": drafter not in (None, "ngram"),
        f"--all2all-backend {parallel.all2all_backend}": (
            parallel.data_parallel_size > 1
            and parallel.all2all_backend != "allgather_reducescatter"
        ),
        "--enable-elastic-ep": parallel.enable_elastic_ep,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--enable-eplb": parallel.enable_eplb,
        "--enable-dbo": parallel.enable_dbo,
        "--cpu-offload-gb": offload.uva.cpu_offload_gb > 0,
        "--offload-group-size": offload.prefetch.offload_group_size > 0,
        f"--moe-backend {kernels.moe_backend}": kernels.moe_backend != "auto",
        f"--linear-backend {kernels.linear_backend}": kernels.linear_backend != "auto",
        "linear_backend_per_quant": getattr(kernels, "linear_backend_per_quant", None),
        "--quantization-config": config.model_config.quantization_config is not None,
        "VLLM_RELOAD_MODE=direct": getattr(envs, "VLLM_RELOAD_MODE", None) == "direct",
    }
    if refused := [name for name, is_on in asked.items() if is_on]:
        raise ValueError(f"--quantization turnout does not support {' or '.join(refused)}")


def reload_by_layer() -> None:
    """Newer releases would load over a layer's final tensors, which here are packed bytes."""
    if hasattr(envs, "VLLM_RELOAD_MODE"):
        envs.VLLM_RELOAD_MODE = "layerwise"


def _options(config: Any) -> dict[str, Any]:
    options = config.additional_config.get("turnout", {})
    if not isinstance(options, dict) or options.keys() - {"quantize", "activation_bits"}:
        raise ValueError(
            f'--additional-config: "turnout" is {options!r}, but must be an object whose keys are '
            '"quantize" or "activation_bits"'
        )
    return options


def numerics(config: Any) -> dict[str, Any]:
    """The keywords for every operator, and for preparing it."""
    bits = _options(config).get("activation_bits", 16)
    if not isinstance(bits, int) or bits not in (16, 8):
        raise ValueError(f'--additional-config: "activation_bits" is {bits!r}, but must be 16 or 8')
    return {"activation_bits": bits, "batch_invariant": bool(envs.VLLM_BATCH_INVARIANT)}


def format_to_encode(config: Any, is_quantized: bool) -> str | None:
    """The format that an unquantized checkpoint gets while it loads."""
    options = _options(config)
    if is_quantized:
        if "quantize" in options:
            raise ValueError(
                f"--additional-config asks Turnout for {options['quantize']!r}, but the checkpoint "
                "is already quantized; leave it out"
            )
        return None
    name = options.get("quantize", _DEFAULT_FORMAT)
    if name not in _core.quantized_formats:
        raise ValueError(
            f'--additional-config: "quantize" is {name!r}, but must be one of '
            f"{', '.join(_core.quantized_formats)}"
        )
    return str(name)


def max_tokens(config: Any) -> int:
    """The most rows that a layer sees, padding included."""
    captured = config.compilation_config.max_cudagraph_capture_size or 0
    return int(max(config.scheduler_config.max_num_batched_tokens, captured))


def max_expert_tokens(config: Any) -> int:
    """Experts see all data-parallel ranks' tokens, which may be padded for tensor parallelism."""
    parallel, tokens = config.parallel_config, max_tokens(config)
    if parallel.data_parallel_size == 1:
        return tokens
    return int(parallel.data_parallel_size * (tokens + -tokens % parallel.tensor_parallel_size))


def reports_routing(config: Any) -> bool:
    """Whether requests get their tokens' experts, which vLLM notes in its own top-k."""
    outputs = getattr(config, "aux_output_config", config.model_config)
    return bool(outputs.enable_return_routed_experts)


def is_dummy(config: Any) -> bool:
    """Whether the weights are loaded from no checkpoint."""
    return bool(config.load_config.load_format == "dummy")


def stored_dtype(config: Any) -> torch.dtype:
    """The type of the checkpoint's scales, which --dtype must not round."""
    dtype = config.model_config.hf_config.dtype
    result: torch.dtype = dtype if isinstance(dtype, torch.dtype) else config.model_config.dtype
    return result


def add_to_cache_key(config: Any, descriptor: str) -> None:
    """A compiled graph holds descriptors, which change with Turnout's kernels, and the options."""
    config.additional_config["turnout_numerics"] = numerics(config)
    known = config.additional_config.get("turnout_descriptors", [])
    config.additional_config["turnout_descriptors"] = sorted({*known, descriptor})
