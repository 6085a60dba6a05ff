"""Checkpoints saved by transformers and packed by their producers, against transformers' block."""

import json
import re

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import turnout as tn
from producers import PRODUCERS
from support import LINEAR, MOE, assert_close, random, values_of

SIZES = {
    "vocab_size": 32,
    "hidden_size": 256,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 3,
    "eos_token_id": 1,
}
FAMILIES = {
    "qwen3": (
        "qwen3_moe",
        {"num_experts": 6, "moe_intermediate_size": 128, "norm_topk_prob": True},
    ),
    "qwen3-plain": ("qwen3_moe", {"num_experts": 6, "moe_intermediate_size": 128}),
    "mixtral": ("mixtral", {"num_local_experts": 6}),
    "olmoe": ("olmoe", {"num_experts": 6}),
    "granite": ("granitemoe", {"num_local_experts": 6}),
}
QUANTIZED = re.compile(r"experts\.\d+\.|(in|out)put_linear|q_proj")


def save_model(folder, family, **options):
    model_type, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(model_type, **SIZES, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = random(*parameter.shape, seed=seed) / 16
    model.save_pretrained(folder, **options)
    return folder


def pack_model(plain, packed, producer):
    """Writes the quantized model to `packed`, and leaves the values it stands for in `plain`."""
    tensors = load_file(plain / "model.safetensors")
    stored = {}
    for number, (name, tensor) in enumerate(tensors.items()):
        if not QUANTIZED.search(name):
            stored[name] = tensor
            continue
        # Neighbouring matrices get global scales that lie far apart.
        parts, tensors[name] = producer.pack(tensor * [0.25, 1, 3][number % 3])
        stored |= {name.removesuffix("weight") + key: part for key, part in parts.items()}
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    packed.mkdir()
    save_file(stored, packed / "model.safetensors", {"format": "pt"})
    config = json.loads((plain / "config.json").read_text())
    config["quantization_config"] = producer.config()
    (packed / "config.json").write_text(json.dumps(config))
    return tensors


def assert_matches_transformers(layer, folder, dtype=torch.bfloat16, tolerance=MOE):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    decoder = model.model.layers[1]
    block = decoder.block_sparse_moe if hasattr(decoder, "block_sparse_moe") else decoder.mlp
    router = block.router if hasattr(block, "router") else block.gate
    for tokens in (3, 200):
        x = random(1, tokens, 256, dtype=dtype)
        with torch.no_grad():
            expected = block(x.float())
            best = (x.float() @ router.weight.T).topk(4).values
        clear = best[..., 2] - best[..., 3] > 1e-4
        assert clear.float().mean() > 0.9
        assert_close(layer(x.to(layer.device)).cpu()[clear], expected[clear], tolerance)


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_unquantized(tmp_path, device, family, original_names):
    folder = save_model(tmp_path, family, save_original_format=original_names)
    assert_matches_transformers(tn.Checkpoint(folder).moe(1, device=device), folder)


# The producers quantize matrices, and Granite stores its experts as stacks.
@pytest.mark.parametrize("family", ["qwen3", "mixtral", "olmoe"])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_quantized_by_its_producer(tmp_path, device, family, producer):
    plain = save_model(tmp_path / "plain", family)
    values = pack_model(plain, tmp_path / "packed", PRODUCERS[producer])
    checkpoint = tn.Checkpoint(tmp_path / "packed")
    for dtype in (torch.bfloat16, torch.float16):
        assert_matches_transformers(checkpoint.moe(1, device=device), plain, dtype)

    name = "model.layers.0.self_attn.q_proj"
    weight = checkpoint.weight(name, device=device)
    assert weight.format == PRODUCERS[producer].format
    # compressed-tensors rounds the NVFP4 values that it reads back to bfloat16.
    precision = 2**-8 if producer == "ct-nvfp4" else 2**-22
    expected = values[f"{name}.weight"].double()
    torch.testing.assert_close(values_of(weight), expected, rtol=precision, atol=0)
    x = random(20, 256, device=device)
    assert_close(tn.linear(x, weight), x.cpu().double() @ expected.T, LINEAR)


@pytest.mark.parametrize("format", ["nvfp4", "w8"])
@pytest.mark.parametrize("family", ["qwen3", "granite"])
def test_quantized_at_load(tmp_path, device, family, format):
    folder = save_model(tmp_path, family)
    layer = tn.Checkpoint(folder).moe(1, device=device, quantize=format)
    tensors = load_file(folder / "model.safetensors")
    for name in filter(QUANTIZED.search, tensors):
        tensors[name] = values_of(tn.quantize(tensors[name], format)).float()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    assert_matches_transformers(layer, folder)


def test_shards_and_float32_activations(tmp_path):
    folder = save_model(tmp_path, "mixtral", max_shard_size="300KB")
    assert len(list(folder.glob("*.safetensors"))) > 4
    layer = tn.Checkpoint(folder).moe(1)
    assert_matches_transformers(layer, folder, torch.float32, (1e-5, 1e-5))


def test_config_and_tensors(tmp_path):
    checkpoint = tn.Checkpoint(str(save_model(tmp_path, "olmoe")))
    tensors = load_file(tmp_path / "model.safetensors")
    assert checkpoint.config == json.loads((tmp_path / "config.json").read_text())
    assert checkpoint.moe_layers == [0, 1]
    assert checkpoint.tensor_names() == sorted(tensors)
    for name, tensor in tensors.items():
        assert torch.equal(torch.from_dlpack(checkpoint.tensor(name)), tensor)
    name = "model.layers.0.self_attn.k_proj"
    assert checkpoint.weight(name, quantize="w8", group_size=128).group_size == 128


def test_errors_name_their_cause(tmp_path):
    with pytest.raises(tn.CheckpointError, match="nowhere"):
        tn.Checkpoint(tmp_path / "nowhere")
    checkpoint = tn.Checkpoint(save_model(tmp_path, "olmoe"))
    with pytest.raises(ValueError, match="layer 2"):
        checkpoint.moe(2)
    with pytest.raises(ValueError, match="int3"):
        checkpoint.moe(0, quantize="int3")
    with pytest.raises(tn.CheckpointError, match="absent"):
        checkpoint.tensor("absent")
    file = tmp_path / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1000])
    with pytest.raises(tn.CheckpointError, match=r"model\.safetensors"):
        tn.Checkpoint(tmp_path).moe(1)
