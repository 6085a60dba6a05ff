"""The quantizers that published checkpoints come from, as outside oracles.

Each takes a matrix, and gives the tensors that it stores and the values that it reads back.
"""

import torch
from compressed_tensors import compressors
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam


class ModelOpt:
    format = "nvfp4"

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}

    def pack(self, matrix):
        from modelopt.torch.quantization.qtensor import NVFP4QTensor  # It takes seconds.

        codes, scales, global_scale = NVFP4QTensor.quantize(matrix, 16)
        values = codes.dequantize(
            torch.float32, scale=scales, double_scale=global_scale, block_sizes={-1: 16}
        )
        stored = {
            "weight": codes._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": global_scale,
            "input_scale": torch.tensor(0.5),
        }
        return stored, values


class CompressedTensors:
    def __init__(self, preset, storage, compressor):
        self.format = "nvfp4" if preset.startswith("NVFP4") else "w8"
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.storage = storage
        self.compressor = compressor

    def config(self):
        return QuantizationConfig(
            config_groups={"group_0": self.scheme},
            format=self.storage,
            quantization_status="compressed",
        ).model_dump(mode="json")

    def pack(self, matrix):
        weights = self.scheme.weights
        groups = matrix.unflatten(1, (-1, weights.group_size or matrix.shape[1]))
        state = {"weight": matrix}
        if self.format == "nvfp4":
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        state["weight_scale"], _ = calculate_qparams(
            groups.amin(2), groups.amax(2), weights, state.get("weight_global_scale")
        )
        stored = self.compressor.compress(state, self.scheme)
        wide = {**stored, "weight_scale": stored["weight_scale"].float()}
        return stored, self.compressor.decompress(wide, self.scheme)["weight"].float()


PRODUCERS = {
    "modelopt": ModelOpt(),
    "ct-nvfp4": CompressedTensors(
        "NVFP4A16", "nvfp4-pack-quantized", compressors.NVFP4PackedCompressor
    ),
    "ct-w8a16": CompressedTensors(
        "W8A16", "pack-quantized", compressors.PackedQuantizationCompressor
    ),
    "ct-w8a8": CompressedTensors("W8A8", "int-quantized", compressors.IntQuantizationCompressor),
}
