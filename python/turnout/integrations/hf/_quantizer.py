"""Turnout as one of transformers' quantization methods."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from turnout import _core
from turnout.integrations.hf._adapter import base_checkpoint
from turnout.integrations.hf._formats import Formats, Quantize
from turnout.integrations.hf._load import Load, Request
from turnout.integrations.torch._packed import PackedModule

METHOD = "turnout"


@register_quantization_config(METHOD)
class TurnoutConfig(QuantizationConfigMixin):
    """Makes transformers load a model with Turnout's MoE blocks and linear layers.

    What the checkpoint stores quantized stays as it is, and stays packed.

    Args:
        quantize: For the experts and the decoder layers' projections that are stored unquantized:
            a format such as "nvfp4" or "w8"; "mixed", which is NVFP4 for experts and dense MLPs and
            "w8" for the rest, and in a model of 16 layers or more for all of the first and the last
            layer; or a mapping from patterns to formats. By default nothing is quantized.

            A pattern is a glob for whole words of a module's name, such as "experts" or
            "layers.0.*.o_proj". A module takes the first that matches, and its value is a format,
            (format, group_size) or None. An embedding or the head is quantized only by a pattern
            that ends with its name. A pattern that decides no module is an error.
        group_size: How many weights share a scale, as in `turnout.quantize`.
        rounding: "search" or "plain", as in `turnout.quantize`. Here the search also counts for
            more the columns whose inputs the checkpoint shows to be large.
        activation_bits, batch_invariant: As for `turnout.linear`, in all of Turnout's modules.
        cpu_experts: Keeps the MoE blocks in host memory, and runs them on the CPU, so that a model
            larger than the GPU still runs.

    Example:
        config = TurnoutConfig({"experts": "nvfp4", "o_proj": None, "*": "w8"})
        model = transformers.AutoModelForCausalLM.from_pretrained(name, quantization_config=config)
    """

    quantize: Quantize = None
    group_size: int | None = None
    rounding: str = "search"
    activation_bits: int = 16
    batch_invariant: bool = False
    cpu_experts: bool = False

    def __init__(
        self,
        quantize: Quantize = None,
        group_size: int | None = None,
        *,
        rounding: str = "search",
        activation_bits: int = 16,
        batch_invariant: bool = False,
        cpu_experts: bool = False,
    ) -> None:
        Formats(quantize, group_size, rounding)
        for name, flag in (("batch_invariant", batch_invariant), ("cpu_experts", cpu_experts)):
            if not isinstance(flag, bool):
                raise TypeError(f"TurnoutConfig: {name} is {flag!r}, but must be True or False")
        _core.check_numerics("TurnoutConfig", activation_bits)
        self.quant_method = METHOD  # type: ignore[assignment]
        self.quantize = dict(quantize) if isinstance(quantize, Mapping) else quantize
        self.group_size = group_size
        self.rounding = rounding
        self.activation_bits, self.batch_invariant = activation_bits, batch_invariant
        self.cpu_experts = cpu_experts

    @classmethod
    def from_dict(cls, config_dict: Any, return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        """The inverse of `to_dict`."""
        fields = {key: value for key, value in config_dict.items() if key != "quant_method"}
        return super().from_dict(fields, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]


@register_quantizer(METHOD)
class TurnoutQuantizer(HfQuantizer):
    """It stays with the model, so it holds the request and the load only while they run."""

    quantization_config: TurnoutConfig
    request: Request | None = None
    load: Load | None = None

    def _process_model_before_weight_loading(self, model: Any, **given: Any) -> None:
        request = self.request or Request(_checkpoint_of(given["checkpoint_files"]))
        config = self.quantization_config
        # transformers calls this under the meta device.
        with torch.device("cpu"):
            formats = Formats(config.quantize, config.group_size, config.rounding)
            self.load = Load(request, formats, model, config.cpu_experts)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        load, self.load, self.request = self.load, None, None
        assert load is not None
        load.finish()
        config = self.quantization_config
        for module in model.modules():
            if isinstance(module, PackedModule):
                module.activation_bits = config.activation_bits
                module.batch_invariant = config.batch_invariant

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return not self.quantization_config.cpu_experts


def _checkpoint_of(files: list[str] | None) -> _core.Checkpoint:
    """The folder of the files that transformers has found or fetched."""
    if not files:
        raise ValueError("Turnout loads a model from its files, and not from a state_dict")
    first = Path(files[0])
    folder = next((one for one in first.parents if (one / "config.json").exists()), first.parent)
    own = {folder / name for name in _core.tensor_files(folder)}
    for file in files:
        if Path(file) not in own:
            raise _core.CheckpointError(
                f"{file}: Turnout reads only model.safetensors, or the shards that its index lists"
            )
    return base_checkpoint(folder)
