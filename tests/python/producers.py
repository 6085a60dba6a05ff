"""The quantizers that published checkpoints come from, as outside oracles.

Each takes a matrix, and gives the tensors that it stores and the values that it reads back.
AWQ's and GPTQ's libraries are too heavy to depend on, so `KFirst` follows their descriptions.
"""

import re
import zlib
from types import SimpleNamespace

import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors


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


class ModelOptFp8:
    format = "fp8"

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "FP8"}

    def pack(self, matrix):
        from modelopt.torch.quantization.qtensor import FP8QTensor

        codes, scale = FP8QTensor.quantize(matrix.float())
        values = codes.dequantize(torch.float32, scale=scale)
        return {"weight": codes._quantized_data, "weight_scale": scale}, values


class ModelOptBlocks:
    format = "fp8"

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": "FP8_PB_WO", "group_size": 128}

    def pack(self, matrix):
        from modelopt.torch.quantization.qtensor import FP8QTensor

        blocks = {-1: 128, -2: 128}
        codes, scales = FP8QTensor.quantize(matrix.float(), block_sizes=blocks)
        values = codes.dequantize(torch.float32, scale=scales, block_sizes=blocks)
        return {"weight": codes._quantized_data, "weight_scale": scales[:, None, :, None]}, values


class ModelOptMx:
    def __init__(self, format):
        self.format = format

    def config(self):
        return {"quant_method": "modelopt", "quant_algo": self.format.upper()}

    def pack(self, matrix):
        from modelopt.torch.quantization.qtensor import MXFP4QTensor, MXFP8QTensor

        four = self.format == "mxfp4"
        codes, scales = MXFP4QTensor.quantize(matrix, 32) if four else MXFP8QTensor.quantize(matrix)
        values = codes.dequantize(torch.float32, scale=scales, block_sizes={-1: 32})
        stored = {"weight": codes._quantized_data, "weight_scale": scales.view(len(matrix), -1)}
        return stored, values


def shuffled(columns, seed=0):
    return torch.randperm(columns, generator=torch.Generator().manual_seed(seed))


def order_for(name, matrix):
    """As desc_act gives them: the same for modules with one input, and different otherwise."""
    shared = re.sub(r"\b([qkv]_proj|gate_proj|up_proj|w1|w3)\b", "", name)
    return shuffled(matrix.shape[1], zlib.crc32(shared.encode()))


class KFirst:
    """`packing` is "awq", "gptq" or "gptq_v2", and `settings` go into the config."""

    def __init__(self, packing, bits=4, group=128, symmetric=True, **settings):
        self.packing, self.bits, self.group, self.symmetric = packing, bits, group, symmetric
        self.format, self.settings = f"w{bits}", settings
        if bits < 4 or (bits == 8 and not symmetric):
            self.format = "affine"

    def config(self):
        config = {"bits": self.bits, "group_size": self.group}
        if "packing_format" in self.settings:
            config |= {"quant_method": "auto-round", "sym": self.symmetric, "data_type": "int"}
        elif self.packing == "awq":
            config |= {"quant_method": "awq", "version": "GEMM", "zero_point": not self.symmetric}
        else:
            config |= {"quant_method": "gptq", "sym": self.symmetric, "format": self.packing}
        return config | self.settings

    def words(self, codes):
        """Packs the last axis as one stream of bits."""
        if self.packing == "awq":
            codes = codes.unflatten(-1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(-2)
        bits = (codes.long()[..., None] >> torch.arange(self.bits) & 1).flatten(-2)
        return (bits.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int().contiguous()

    def pack(self, matrix, order=None):
        """Column order[k] is the k-th to be grouped. Under desc_act it is random by default."""
        if order is None and self.settings.get("desc_act"):
            order = shuffled(matrix.shape[1])
        top, size = 2**self.bits - 1, self.group if self.group > 0 else matrix.shape[1]
        group_of = torch.arange(matrix.shape[1]) // size
        if order is not None:
            group_of = group_of[order.argsort()]
        scales = (matrix.float().T.unflatten(0, (-1, size)).abs().amax(1) * 2 / top).half()
        zeros = torch.full(scales.shape, (top + 1) // 2)
        if not self.symmetric:  # Any zero that can be stored, whatever that does to the values.
            lowest, generator = int(self.packing == "gptq"), torch.Generator().manual_seed(top)
            zeros = torch.randint(lowest, top + 1, scales.shape, generator=generator)
        codes = (matrix.float().T / scales[group_of] + zeros[group_of]).round().clamp(0, top)
        stored = {
            "qweight": self.words(codes) if self.packing == "awq" else self.words(codes.T).T,
            "qzeros": self.words(zeros - int(self.packing == "gptq")),
            "scales": scales,
        }
        if self.config()["quant_method"] == "gptq":
            stored["g_idx"] = group_of.int()
        values = ((codes - zeros[group_of]) * scales[group_of]).T
        return {k: t.contiguous() for k, t in stored.items()}, values.contiguous()


def pack_mlx(matrix, scheme, dtype="bfloat16"):
    """The tensors as MLX saves them, and the float32 values that it decodes from them."""
    import mlx.core as mx

    codes, *rest = mx.quantize(
        mx.array(matrix.float().numpy()).astype(getattr(mx, dtype)), **scheme
    )
    affine = len(rest) == 2
    rest = [part.astype(mx.float32) if affine else part for part in rest]
    values = mx.dequantize(codes, *rest, **scheme, dtype=mx.float32)
    stored = {"weight": torch.from_numpy(np.array(codes))}
    for key, part in zip(("scales", "biases"), rest, strict=False):
        stored[key] = torch.from_numpy(np.array(part)).to(
            getattr(torch, dtype if affine else "uint8")
        )
    return stored, torch.from_numpy(np.array(values))


class Mlx:
    def __init__(self, **scheme):
        self.scheme = scheme

    def config(self):
        return dict(self.scheme)

    def pack(self, matrix):
        return pack_mlx(matrix, self.scheme)


class Fp8Blocks:
    """transformers' own, in the layout of DeepSeek and Qwen."""

    format = "fp8"

    def config(self):
        return FineGrainedFP8Config().to_dict()

    def pack(self, matrix):
        quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config())
        parts = Fp8Quantize(quantizer).convert({"m.weight": matrix})
        stored = {name.removeprefix("m."): part for name, part in parts.items()}
        scales = stored["weight_scale_inv"].repeat_interleave(128, 0).repeat_interleave(128, 1)
        return stored, stored["weight"].float() * scales


class CompressedTensors:
    def __init__(self, format, preset, storage, **changes):
        self.format = format
        self.scheme = preset_name_to_scheme(preset, ["Linear"])
        self.scheme.weights = self.scheme.weights.model_copy(update=changes)
        self.storage = storage

    def config(self):
        return QuantizationConfig(
            config_groups={"group_0": self.scheme},
            format=self.storage,
            quantization_status="compressed",
        ).model_dump(mode="json")

    def groups(self, matrix):
        """[rows of scales, columns of scales, the values under one]."""
        weights = self.scheme.weights
        if weights.strategy == "tensor":
            return matrix.view(1, 1, -1)
        rows, columns = weights.block_structure or (1, weights.group_size or matrix.shape[1])
        return (
            matrix.unflatten(0, (-1, rows)).unflatten(2, (-1, columns)).transpose(1, 2).flatten(2)
        )

    def pack(self, matrix):
        groups, state = self.groups(matrix), {"weight": matrix}
        if self.format == "nvfp4":
            state["weight_global_scale"] = generate_gparam(matrix.min(), matrix.max())
        state["weight_scale"], state["weight_zero_point"] = calculate_qparams(
            groups.amin(2), groups.amax(2), self.scheme.weights, state.get("weight_global_scale")
        )
        compressor = BaseCompressor.get_value_from_registry(self.storage)
        stored = compressor.compress(state, self.scheme)
        wide = {**stored, "weight_scale": stored["weight_scale"].float()}
        return stored, compressor.decompress(wide, self.scheme)["weight"].float()


def pack_gpt_oss(name, stack):
    """ModelOpt's MXFP4 in gpt-oss's blocks, as transformers reads them back."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    if not name.endswith("_proj"):
        return None
    codes, scales = MXFP4QTensor.quantize(stack.mT.contiguous(), 32)
    blocks = codes._quantized_data.view(len(stack), stack.shape[2], -1, 16)
    scales = scales.view(blocks.shape[:3])
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    return {f"{name}_blocks": blocks, f"{name}_scales": scales}, values


PRODUCERS = {
    "modelopt": ModelOpt(),
    "modelopt-fp8": ModelOptFp8(),
    "modelopt-blocks": ModelOptBlocks(),
    "modelopt-mxfp4": ModelOptMx("mxfp4"),
    "modelopt-mxfp8": ModelOptMx("mxfp8"),
    "awq": KFirst("awq", symmetric=False),
    "gptq": KFirst("gptq"),
    "gptq-8": KFirst("gptq_v2", bits=8, group=64),
    "auto-round": KFirst("gptq_v2", group=32, symmetric=False, packing_format="auto_round"),
    "fp8-blocks": Fp8Blocks(),
    "ct-nvfp4": CompressedTensors("nvfp4", "NVFP4A16", "nvfp4-pack-quantized"),
    "ct-mxfp4": CompressedTensors("mxfp4", "MXFP4A16", "mxfp4-pack-quantized"),
    "ct-w4a16": CompressedTensors("w4", "W4A16", "pack-quantized"),
    "ct-w4a16-zeros": CompressedTensors("w4", "W4A16_ASYM", "pack-quantized"),
    "ct-mxfp8": CompressedTensors("mxfp8", "MXFP8A16", "mxfp8-quantized"),
    "ct-w4a8": CompressedTensors("w4", "W4A8", "int-quantized"),
    "ct-w4a8-zeros": CompressedTensors("w4", "W4A8", "int-quantized", symmetric=False),
    "ct-w8a16": CompressedTensors("w8", "W8A16", "pack-quantized"),
    "ct-w8a8": CompressedTensors("w8", "W8A8", "int-quantized"),
    "ct-fp8-tensor": CompressedTensors("fp8", "FP8", "float-quantized"),
    "ct-fp8-row": CompressedTensors("fp8", "FP8_DYNAMIC", "float-quantized"),
    "ct-fp8-blocks": CompressedTensors("fp8", "FP8_BLOCK", "float-quantized"),
}
