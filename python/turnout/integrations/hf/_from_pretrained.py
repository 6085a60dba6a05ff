"""`turnout.hf.from_pretrained`: chooses the class and the config, and lets transformers load."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import transformers

from turnout import _core
from turnout._devices import chosen_device
from turnout.integrations.hf._adapter import apply_adapter, base_and_adapter, base_checkpoint
from turnout.integrations.hf._config import (
    errors_about,
    generation_config,
    language_model,
    own_model,
)
from turnout.integrations.hf._formats import Quantize
from turnout.integrations.hf._hooks import Requested
from turnout.integrations.hf._load import Request
from turnout.integrations.hf._placement import require_dtype
from turnout.integrations.hf._quantizer import TurnoutConfig
from turnout.integrations.hf._ranks import Lockstep
from turnout.integrations.hf._same_model import failing_together

# While it builds a model, transformers changes PyTorch's default dtype and patches classes, and
# overlapping builds would restore each other's changes. Never wait for a rank while holding it.
_BUILDING = threading.RLock()


@failing_together
def from_pretrained(
    path: str | os.PathLike[str],
    quantize: Quantize = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    group_size: int | None = None,
    rounding: str = "search",
    activation_bits: int = 16,
    batch_invariant: bool = False,
    cpu_experts: bool = False,
    attn_implementation: str | None = None,
    comm: Any = None,
    max_tokens: int = 4096,
    placement: Sequence[int] | None = None,
    device_map: Any = None,
    max_memory: dict[int | str, int | str] | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    revision: str | None = None,
    token: str | bool | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    local_files_only: bool = False,
    trust_remote_code: bool = False,
) -> transformers.PreTrainedModel:
    """Loads a causal language model, with Turnout's MoE blocks and linear layers.

    It is transformers' `from_pretrained` with a `TurnoutConfig`, which also takes the language
    model out of a multimodal checkpoint, chooses a device, and can spread experts over ranks.

    Args:
        path: A Hugging Face folder, or a hub name such as "owner/model". It holds a dense model or
            an MoE model, quantized or not. If Turnout has no layer for the MoE family, the model
            keeps transformers' own router and block, and only its experts are replaced. A LoRA
            adapter in it is applied, to the model beside it or to the one that it names.
        quantize: As in `TurnoutConfig`: a format such as "nvfp4" or "w8", "mixed", or a mapping
            from module patterns to formats. By default nothing is quantized.
        device: By default the current GPU, or else the CPU.
        dtype: Of activations: bfloat16, float16, or on the CPU float32. By default float16 for a
            float16 checkpoint, and otherwise bfloat16.
        group_size: How many weights share a scale, as in `turnout.quantize`.
        rounding: "search" or "plain", as in `turnout.quantize`.
        activation_bits, batch_invariant: As for `turnout.linear`, in all of Turnout's modules.
        cpu_experts: Keeps the MoE blocks in host memory, and runs them on the CPU, so that a model
            larger than the GPU still runs.
        attn_implementation: As in transformers, such as "sdpa".
        comm: A `turnout.comm.Communicator` or a `torch.distributed` process group, for expert
            parallelism. Every rank calls this function, and loads only its own experts.
        max_tokens: With `comm`, the most tokens that a rank gives a layer at once. A longer batch
            is split.
        placement: With `comm`, the rank of each expert, as in `Checkpoint.moe`.
        device_map, max_memory, offload_folder: As in transformers, in place of `device`.
        revision, token, cache_dir, local_files_only, trust_remote_code: As in transformers.

    Returns:
        transformers' own model class, in eval mode. Its `save_pretrained` writes a checkpoint
        that loads again to the same bits.

    Raises:
        turnout.CheckpointError: The experts compute something that Turnout does not, or a tensor
            is missing, has the wrong shape or would not be applied.

    Example:
        model = from_pretrained("ibm-granite/granite-3.1-1b-a400m-instruct", quantize="nvfp4")
        logits = model(torch.tensor([[1, 2, 3]], device=model.device)).logits  # [1, 3, vocabulary]
    """
    method = TurnoutConfig(
        quantize,
        group_size,
        rounding=rounding,
        activation_bits=activation_bits,
        batch_invariant=batch_invariant,
        cpu_experts=cpu_experts,
    )
    if cpu_experts and comm is not None:
        raise ValueError("cpu_experts is True, but comm decides where the experts are")
    if batch_invariant and comm is not None:
        raise ValueError("batch_invariant is True, but layers that are spread over comm lack it")
    if device_map is not None and (device is not None or comm is not None):
        raise ValueError(f"device_map is {device_map!r}, so device and comm must be left out")
    if device is None and isinstance(comm, _core.Communicator):
        device = comm.device
    place = _device(device) if device_map is None else None
    folder, adapter = base_and_adapter(
        path, revision, token=token, cache_dir=cache_dir, local_files_only=local_files_only
    )
    checkpoint = base_checkpoint(folder)
    with ExitStack() as turn:
        turn.enter_context(_BUILDING)
        turn.enter_context(_quiet())
        own = own_model(checkpoint, folder) if trust_remote_code else None
        model_class, config = own or language_model(checkpoint)
        generation = generation_config(checkpoint, folder)
        float_type = _dtype(dtype, config, place or "cpu")
        ranks = None
        if comm is not None and place is not None:
            ranks = Lockstep(comm, place, float_type, max_tokens, placement, activation_bits)
        try:
            model: transformers.PreTrainedModel = model_class.from_pretrained(
                None,
                config=config,
                state_dict={},
                dtype=float_type,
                attn_implementation=attn_implementation,
                quantization_config=Requested(
                    method, Request(checkpoint, place, ranks, turn.close)
                ),
                device_map=device_map,
                max_memory=max_memory,
                offload_folder=offload_folder,
            )
        except Exception:
            # If no model can be built from the config, the fault is that file's.
            with _BUILDING, torch.device("meta"), errors_about("config.json"):
                model_class(config)
            raise
    if adapter is not None:
        apply_adapter(model, adapter)
    model.generation_config = generation
    model.name_or_path = model.config.name_or_path = os.fspath(path)
    return model


def _device(device: torch.device | str | int | None) -> str:
    if str(device) == "cpu":
        return "cpu"
    # PyTorch's choice need not have reached the driver yet.
    current = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_available() else None
    if device is None:
        return chosen_device(None, current) if current else "cpu"
    name = f"cuda:{device}" if isinstance(device, int) else str(device)
    return chosen_device(current if name == "cuda" and current else name)


def _dtype(given: torch.dtype | str | None, config: Any, device: str) -> torch.dtype:
    if given is None or given == "auto":
        return torch.float16 if config.dtype == torch.float16 else torch.bfloat16
    return require_dtype(given, device)


@contextmanager
def _quiet() -> Iterator[None]:
    """Hides transformers' progress bar, which counts few tensors, and its loading warnings."""
    logging: Any = transformers.utils.logging
    was_enabled, verbosity = logging.is_progress_bar_enabled(), logging.get_verbosity()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if was_enabled:
            logging.enable_progress_bar()
