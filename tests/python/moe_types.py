"""Every causal MoE type of the installed transformers, shrunk and random, against turnout.hf.

    python tests/python/moe_types.py [MODEL_TYPE ...]

prints a line for each type, and exits with 1 if any gives a wrong number or an unnamed error. It
takes a few minutes, so the test suite runs only some of the types.
"""

import dataclasses
import re
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import turnout as tn
from models import read_config, write_model
from producers import PRODUCERS

TOKENS = torch.randint(3, 32, (2, 9), generator=torch.Generator().manual_seed(0))
# Each applies to the configs that have the key.
SMALL = {
    **dict.fromkeys(["hidden_size", "moe_intermediate_size", "expert_ffn_hidden_size"], 128),
    **dict.fromkeys(["intermediate_size", "ffn_hidden_size", "intermediate_size_mlp"], 128),
    **dict.fromkeys(["shared_intermediate_size", "shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["dense_intermediate_size", "moe_shared_expert_intermediate_size"], 64),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "moe_topk", "moe_k", "top_k_experts"], 2),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "index_n_heads"], 2),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "linear_num_heads"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace", "num_dense_layers"], 1),
    **dict.fromkeys(["kv_lora_rank", "q_lora_rank", "o_lora_rank", "vocab_size"], 32),
    **dict.fromkeys(["mamba_d_state", "mamba_chunk_size", "ssm_state_size", "chunk_size"], 8),
    **dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], 1),
    "num_hidden_layers": 2,
    "unpadded_vocab_size": 32,
}
TRANSPOSED = ("aria_text", "ergo")
HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
SPECIAL = {
    "dbrx": {
        "d_model": 128, "n_heads": 2, "n_layers": 2,
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 128, "ffn_hidden_size": 128, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "gemma4_text": {
        "enable_moe_block": True, "hidden_size_per_layer_input": 0, "head_dim": 32,
        "global_head_dim": 32,
    },
    "granitemoehybrid": HYBRID | {"mamba_n_heads": 4},
    "hunyuan_v1_moe": {"head_dim": 64},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_dt_rank": 32,
        "use_mamba_kernels": False},
    "kimi_linear": HYBRID,
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"num_layers": 1, "zero_expert_num": 2},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "nemotron_h": {"mamba_num_heads": 4, "n_groups": 2, "use_mamba_kernels": False},
    "qwen3_5_moe_text": HYBRID,
    "qwen3_next": HYBRID,
    "qwen4_exp_text": HYBRID | {
        "head_dim": 32, "indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32,
        "indexer_budget": 8, "indexer_compress_ratio": 2,
    },
    "zaya": {"num_experts_per_tok": 1},
}  # fmt: skip


def all_types():
    """A multimodal type is left out, as its language model is a type of its own."""
    for model_type in sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        folder = (
            Path(transformers.__file__).parent / "models" / model_type_to_module_name(model_type)
        )
        code = "".join(file.read_text() for file in folder.glob("modeling_*.py"))
        has_experts = re.search(r"^class \w+Experts\(", code, re.MULTILINE)
        if has_experts and "text_config" not in transformers.CONFIG_MAPPING[model_type].sub_configs:
            yield model_type


def save_shrunk(folder, model_type, **settings):
    config_class = transformers.CONFIG_MAPPING[model_type]
    keys = {field.name for field in dataclasses.fields(config_class)}
    small = {key: value for key, value in SMALL.items() if key in keys}
    config = config_class(**small | SPECIAL.get(model_type, {}) | settings)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, tensor in model.state_dict().items():
        if "expert" in name or name.endswith(("gate.weight", "router.weight", "correction_bias")):
            tensor.normal_(1 if name.endswith("scale") else 0, 0.1)
    model.save_pretrained(folder)
    return folder


def own_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def load(folder, **options):
    return tn.hf.from_pretrained(folder, **{"device": "cpu", "dtype": torch.float32} | options)


@torch.no_grad()
def errors(model, reference):
    """Of each token's logits, relative to their norm."""
    got = model(TOKENS.to(model.device), use_cache=False).logits.cpu()
    expected = reference(TOKENS, use_cache=False).logits
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1)


def pack_experts(plain, packed, producer="ct-fp8-row"):
    """Writes a folder with quantized experts, and leaves the values they stand for in `plain`."""
    packer, values, stored = PRODUCERS[producer], load_file(plain / "model.safetensors"), {}
    config = read_config(plain)
    for name, tensor in values.items():
        stem = name.removesuffix("weight")
        is_stack = tensor.dim() == 3 and re.search(
            r"\.experts\.|put_linear\.weight$|forward\.\w+_proj$", name
        )
        if re.search(r"\.experts\.\d+\.\w+\.weight$", name):
            parts, values[name] = packer.pack(tensor)
            stored |= {stem + key: part for key, part in parts.items()}
        elif is_stack and config["model_type"] not in ("gpt_oss", "llama4_text"):
            turn = torch.t if config["model_type"] in TRANSPOSED else torch.clone
            each, matrices = zip(*(packer.pack(turn(one)) for one in tensor), strict=True)
            values[name] = torch.stack([turn(matrix) for matrix in matrices])
            for key in each[0]:
                own = stem + key if stem != name else f"{name}_{key}".removesuffix("_weight")
                stored[own] = torch.stack([turn(parts[key]) for parts in each])
        else:
            stored[name] = tensor
    write_model(plain, values, config)
    return write_model(packed, stored, config | {"quantization_config": packer.config()})


def check(folder, model_type, **settings):
    """As stored, quantized at load, and stored quantized. Returns the last model."""
    plain = save_shrunk(folder / "plain", model_type, **settings)
    reference = own_model(plain)
    assert errors(load(plain), reference).max() < 1e-4, "as stored"
    # Rounding may turn a router's near tie, which changes a few tokens.
    assert 0 < errors(load(plain, quantize="w8"), reference).median() < 0.04, "quantized at load"
    model = load(pack_experts(plain, folder / "packed"))
    assert errors(model, own_model(plain)).max() < 1e-4, "stored quantized"
    return model


def main(types):
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    status = 0
    for model_type in types or all_types():
        with tempfile.TemporaryDirectory() as folder:
            try:
                model = check(Path(folder), model_type)
                whole = any(isinstance(module, tn.torch.MoE) for module in model.modules())
                result = "passes, as whole layers" if whole else "passes, as experts"
            except tn.CheckpointError as error:
                result = f"is refused: {error}"
            except Exception as error:
                result, status = f"FAILS: {type(error).__name__}: {error}", 1
        print(model_type, " ".join(result.split()), flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
