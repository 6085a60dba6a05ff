"""Random quantized checkpoints with real models' shapes, and the engines to compare on them."""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file

VOCABULARY = 4096
CONTENDERS: dict[str, dict[str, Any]] = {
    "turnout": {"quantization": "turnout"},
    "turnout8": {
        "quantization": "turnout",
        "additional_config": {"turnout": {"activation_bits": 8}},
    },
    "marlin": {"moe_backend": "marlin", "linear_backend": "marlin"},
    "humming": {"moe_backend": "humming", "linear_backend": "humming"},
    "default": {},  # vLLM's choice, which for FP8 also quantizes the activations.
}
Tensors = dict[str, torch.Tensor]


class Model(NamedTuple):
    """A config, and one layer's modules: those that are quantized, and those in bfloat16."""

    config: dict[str, Any]
    quantized: dict[str, tuple[int, int]]
    floats: dict[str, tuple[int, ...]]


def mlp(module: str, hidden: int, width: int) -> dict[str, tuple[int, int]]:
    shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
    return {f"{module}.{name}_proj": shape for name, shape in shapes.items()}


def experts(count: int, hidden: int, width: int) -> dict[str, tuple[int, int]]:
    each = (mlp(f"mlp.experts.{index}", hidden, width) for index in range(count))
    return {name: shape for expert in each for name, shape in expert.items()}


def qwen3() -> Model:
    """Qwen3-30B-A3B."""
    hidden, width, count, heads, kv_heads, head = 2048, 768, 128, 32, 4, 128
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "num_experts": count,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
    }
    attention = {
        "self_attn.q_proj": (heads * head, hidden),
        "self_attn.k_proj": (kv_heads * head, hidden),
        "self_attn.v_proj": (kv_heads * head, hidden),
        "self_attn.o_proj": (hidden, heads * head),
    }
    floats = {"mlp.gate": (count, hidden), "self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    return Model(config, attention | experts(count, hidden, width), floats)


def deepseek() -> Model:
    """What one of eight tensor-parallel ranks has of DeepSeek-V3. MLA's inputs stay in floats."""
    hidden, width, count, heads, q_rank, kv_rank = 7168, 256, 256, 16, 1536, 512
    plain, rotary = 128, 64
    config = {
        "architectures": ["DeepseekV3ForCausalLM"],
        "model_type": "deepseek_v3",
        "hidden_size": hidden,
        "moe_intermediate_size": width,
        "n_routed_experts": count,
        "n_shared_experts": 1,
        "first_k_dense_replace": 0,
        "n_group": 8,
        "topk_group": 4,
        "topk_method": "noaux_tc",
        "scoring_func": "sigmoid",
        "routed_scaling_factor": 2.5,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": q_rank,
        "kv_lora_rank": kv_rank,
        "qk_nope_head_dim": plain,
        "qk_rope_head_dim": rotary,
        "v_head_dim": plain,
    }
    quantized = experts(count, hidden, width) | mlp("mlp.shared_experts", hidden, width)
    floats = {
        "mlp.gate": (count, hidden),
        "self_attn.q_a_proj": (q_rank, hidden),
        "self_attn.q_a_layernorm": (q_rank,),
        "self_attn.q_b_proj": (heads * (plain + rotary), q_rank),
        "self_attn.kv_a_proj_with_mqa": (kv_rank + rotary, hidden),
        "self_attn.kv_a_layernorm": (kv_rank,),
        "self_attn.kv_b_proj": (heads * 2 * plain, kv_rank),
    }
    return Model(config, quantized | {"self_attn.o_proj": (hidden, heads * plain)}, floats)


def random_words(rows: int, count: int, generator: torch.Generator) -> torch.Tensor:
    return torch.empty(rows, count, dtype=torch.int64).random_(-(2**63), None, generator=generator)


# In each format, the weights' deviation is about 0.6 / sqrt(columns).
def nvfp4(rows: int, columns: int, generator: torch.Generator) -> Tensors:
    scales = random_words(rows, columns // 128, generator).view(torch.uint8) & 0x0F | 0x30
    return {
        "weight": random_words(rows, columns // 16, generator).view(torch.uint8),
        "weight_scale": scales.view(torch.float8_e4m3fn),
        "weight_scale_2": torch.tensor(columns**-0.5 / 6),
        "input_scale": torch.tensor(1.0),
    }


def fp8(rows: int, columns: int, generator: torch.Generator) -> Tensors:
    below_two = random_words(rows, columns // 8, generator).view(torch.uint8) & 0xBF
    scales = torch.rand(rows // 128, columns // 128, generator=generator) + 0.5
    return {
        "weight": below_two.view(torch.float8_e4m3fn),
        "weight_scale_inv": scales * columns**-0.5,
    }


def w4(rows: int, columns: int, generator: torch.Generator) -> Tensors:
    words = random_words(rows, columns // 16, generator).view(torch.int32)
    # The code for -8 becomes that for 0. With a mean, all tokens would go to the same experts.
    words |= (~(words | words >> 1 | words >> 2) & 0x11111111) << 3
    scales = torch.rand(rows, columns // 128, generator=generator) + 0.5
    return {
        "weight_packed": words,
        "weight_scale": (scales * columns**-0.5 / 7).bfloat16(),
        "weight_shape": torch.tensor([rows, columns]),
    }


def quantization_config(format: str, kept: list[str]) -> dict[str, Any]:
    if format == "nvfp4":
        return {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": kept}
    if format == "fp8":
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {"quant_method": "fp8", "modules_to_not_convert": kept, **blocks}
    weights = {
        "type": "int",
        "num_bits": 4,
        "symmetric": True,
        "strategy": "group",
        "group_size": 128,
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": kept,
    }


MODELS = {"qwen3": qwen3, "deepseek": deepseek}
FORMATS = {"nvfp4": nvfp4, "fp8": fp8, "w4": w4}


def write_model(folder: Path, name: str, format: str, layers: int) -> None:
    config, quantized, floats = MODELS[name]()
    hidden = config["hidden_size"]
    norms = dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (hidden,))

    def in_floats(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
        if len(shape) == 1:
            return torch.ones(shape, dtype=torch.bfloat16)
        return torch.randn(shape, generator=generator).mul(shape[1] ** -0.5).bfloat16()

    def write_layer(index: int) -> None:
        generator = torch.Generator().manual_seed(1 + index)
        tensors = {f"{m}.weight": in_floats(s, generator) for m, s in (floats | norms).items()}
        if "topk_method" in config:
            tensors["mlp.gate.e_score_correction_bias"] = torch.zeros(config["n_routed_experts"])
        for module, shape in quantized.items():
            tensors |= {f"{module}.{s}": t for s, t in FORMATS[format](*shape, generator).items()}
        named = {f"model.layers.{index}.{name}": tensor for name, tensor in tensors.items()}
        save_file(named, folder / f"layer-{index}.safetensors")

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_layer, range(layers)))
    generator = torch.Generator().manual_seed(0)
    ends = {
        "model.embed_tokens.weight": in_floats((VOCABULARY, hidden), generator) * hidden**0.5,
        "model.norm.weight": in_floats((hidden,), generator),
        "lm_head.weight": in_floats((VOCABULARY, hidden), generator),
    }
    save_file(ends, folder / "ends.safetensors")
    kept = [f"model.layers.{i}.{m}" for i in range(layers) for m in floats if len(floats[m]) == 2]
    config |= {
        "dtype": "bfloat16",
        "vocab_size": VOCABULARY,
        "num_hidden_layers": layers,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
        "quantization_config": quantization_config(format, ["lm_head", *kept]),
    }
    (folder / "config.json").write_text(json.dumps(config))


def model_options(description: str | None, layers: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", choices=MODELS, default="qwen3")
    parser.add_argument("--format", choices=FORMATS, default="nvfp4")
    parser.add_argument("--layers", type=int, default=layers)
    peers = ["turnout", "turnout8", "marlin", "humming"]
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=peers)
    return parser
