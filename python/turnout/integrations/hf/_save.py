"""`save_pretrained`: hands a model's parts to the writer of `turnout quantize`."""

import copy
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import core_model_loading, modeling_utils
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils import logging
from transformers.utils.hub import convert_file_size_to_int

from turnout import _core
from turnout.integrations.hf._packed_experts import PackedExperts
from turnout.integrations.torch._packed import PackedModule, without_packed_state
from turnout.torch import MoE

# As safetensors spells them.
_DTYPES = {
    **{torch.bfloat16: "BF16", torch.float16: "F16", torch.float32: "F32", torch.float64: "F64"},
    **{torch.int8: "I8", torch.int16: "I16", torch.int32: "I32", torch.int64: "I64"},
    **{torch.uint8: "U8", torch.bool: "BOOL"},
}
_REFUSED_OPTIONS = ("state_dict", "variant", "push_to_hub", "distributed_checkpoint")


def save(model: Any, options: dict[str, Any]) -> None:
    """`options` are the arguments of `save_pretrained` that were given."""
    for name in _REFUSED_OPTIONS:
        if options.get(name):
            raise ValueError(
                f"save_pretrained: {name} is given, but Turnout's models do not take it"
            )
    if not options.get("is_main_process", True):
        return
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.dtype, config.architectures = model.dtype, [type(model).__name__]
    writer = _core.ModelWriter(config.to_json_string())
    _add_plain(writer, model)
    _add_packed(writer, model)

    files = {}
    if model.can_generate():
        # transformers leaves this key out too, and refuses a file that has it.
        text = model.generation_config.to_json_string(keys_to_pop=["compile_config"])
        files["generation_config.json"] = text
    out = Path(os.fspath(options["save_directory"]))
    size = convert_file_size_to_int(options.get("max_shard_size") or "50GB")
    out.parent.mkdir(parents=True, exist_ok=True)
    if fault := writer.write(out, files, size):
        logging.get_logger("transformers").warning(
            f"Load {out} with Turnout: transformers alone will refuse it, as {fault}."
        )
    if model.is_remote_code():
        custom_object_save(model, out)


def _add_plain(writer: _core.ModelWriter, model: Any) -> None:
    with without_packed_state():
        state = model.state_dict()
    for name, tensor in state.items():
        if ".base_layer." in name or ".lora_" in name:
            raise ValueError(
                f"save_pretrained: {name!r} belongs to an adapter; save the PeftModel, or unload it"
            )
        if tensor.is_meta:
            raise ValueError(f"save_pretrained: {name!r} is offloaded, so it has no values")
    for name in model._keys_to_ignore_on_save or ():
        state.pop(name, None)
    state = modeling_utils.remove_tied_weights_from_state_dict(state, model)
    for name, tensor in core_model_loading.revert_weight_conversion(model, state).items():
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"save_pretrained: {name!r} is {tensor.dtype}, which is not written")
        writer.add_tensor(name, _DTYPES[tensor.dtype], tensor.shape, tensor.nbytes, _reader(tensor))


def _reader(tensor: Tensor) -> Any:
    return lambda: tensor.cpu().contiguous().view(-1).view(torch.uint8)


def _add_packed(writer: _core.ModelWriter, model: Any) -> None:
    packed = {name: one for name, one in model.named_modules() if isinstance(one, PackedModule)}
    for device in {module._packed()[0].device for module in packed.values()}:
        if device.type == "cuda":
            torch.cuda.synchronize(device)  # The writer reads on a stream of its own.
    for name, module in packed.items():
        native = module._over(module._packed(), module._descriptor)
        if isinstance(module, MoE):
            writer.add_layer(_stored_name(model, name).rpartition(".")[0], native)
        elif isinstance(module, PackedExperts):
            if module.from_flat_stacks:
                raise ValueError(
                    f"save_pretrained: {name!r} loads only from flat stacks, which are never packed"
                )
            writer.add_experts(_stored_name(model, name), native)
        else:
            writer.add_matrix(_stored_name(model, name), native)


def _stored_name(model: Any, module: str) -> str:
    """What checkpoints call a module, which transformers may have renamed."""
    state = {f"{module}.weight": torch.empty(0)}
    (name,) = core_model_loading.revert_weight_conversion(model, state)
    return str(name).removesuffix(".weight")
