"""vLLM's handle on the plug-in. Every release of vLLM must be able to import this file."""

from typing import Any

import torch
import vllm
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from turnout import _core
from turnout.integrations.vllm._names import importer_settings, with_vllm_names

NAME = "turnout"
_RELEASES = ("0.26.0", "0.35.0", "0.36.0")


class TurnoutConfig(QuantizationConfig):
    """`settings` is the checkpoint's quantization_config, or None if it is not quantized."""

    def __init__(self, settings: dict[str, Any] | None = None) -> None:
        super().__init__()
        if vllm.__version__.partition("+")[0] not in _RELEASES:
            raise ValueError(
                f"Turnout does not support vLLM {vllm.__version__}; "
                f"install vLLM {' or '.join(_RELEASES)}"
            )
        self.settings = None if settings is None else importer_settings(settings)
        _core.Importer(self.settings)  # It refuses a producer before any worker starts.

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "TurnoutConfig":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        """vLLM asks this about every checkpoint, and takes the first answer."""
        return NAME if user_quant == NAME else None

    def get_name(self) -> str:
        return NAME

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @staticmethod
    def get_checkpoint_weight_mapper() -> Any:
        """From 0.35 on, vLLM's own drops GPTQ's g_idx, without which columns are out of order."""
        from vllm.model_executor.models.utils import WeightsMapper

        return WeightsMapper()

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        if self.settings is not None:
            self.settings = with_vllm_names(self.settings, hf_to_vllm_mapper.apply_list)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        from turnout.integrations.vllm._methods import method_for

        return method_for(self, layer, prefix)
