"""The families whose configs or tensors depart from the usual, against transformers' own code."""

import copy

import pytest
import torch
import transformers
from safetensors.torch import load_file

import turnout as tn
from models import edit_json, read_config, write_model
from moe_types import check, errors, load, own_model, save_shrunk
from support import random
from turnout.cli import main

GROUPS = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2}
ROWS = {
    "deepseek_v32": GROUPS,
    "glm_moe_dsa": {"mlp_layer_types": ["sparse", "dense"]},
    "glm4_moe_lite": {"n_shared_experts": 2},
    "minimax_m2": {"routed_scaling_factor": 3.0},  # Its code does not read this.
    "nemotron_h": GROUPS | {"routed_scaling_factor": 2.5, "moe_intermediate_size": 96},
}


def assert_layers_match(folder, decoder, device="cpu"):
    blocks = {
        number: block
        for number, layer in enumerate(decoder.layers)
        for block in layer.children()
        if hasattr(block, "experts")
    }
    checkpoint = tn.Checkpoint(folder)
    assert checkpoint.moe_layers == list(blocks) != []
    x = random(1, 20, decoder.config.hidden_size, dtype=torch.float16)
    for number, block in blocks.items():
        given = x.float() if device == "cpu" else x.to(device)
        got, expected = checkpoint.moe(number, device=device)(given).cpu(), block(x.float())
        assert (got - expected).norm() < (1e-5 if device == "cpu" else 1e-2) * expected.norm()


@pytest.mark.parametrize("model_type", ROWS)
def test_a_row_matches_the_block_and_the_model(tmp_path, device, model_type):
    model = check(tmp_path, model_type, **ROWS[model_type])
    assert any(isinstance(module, tn.torch.MoE) for module in model.modules())
    assert_layers_match(tmp_path / "packed", own_model(tmp_path / "plain").model, device)


def save_gemma4(folder):
    model = own_model(save_shrunk(folder, "gemma4_text")).requires_grad_(False)
    layer = model.model.layers[1]
    for seed, tensor in enumerate((layer.pre_feedforward_layernorm_2.weight, layer.router.scale)):
        tensor.copy_(3 * random(128, seed=seed))
    layer.router.per_expert_scale.copy_(torch.tensor([0.5, 2, -1, 1.25]))
    model.save_pretrained(folder)
    return model, layer


def test_a_gemma4_layer_routes_on_the_experts_input(tmp_path, device):
    _, own = save_gemma4(tmp_path)
    residual = 5 * random(20, 128).float()
    _, weights, ids = own.router(residual)
    x = own.pre_feedforward_layernorm_2(residual)
    expected = own.experts(x, ids, weights)
    module = tn.torch.MoE(tn.Checkpoint(tmp_path).moe(1, device=device))
    for one in (module, copy.deepcopy(module)):
        got = one(x if device == "cpu" else x.to(device, torch.float16)).cpu()
        assert (got - expected).norm() < (1e-5 if device == "cpu" else 1e-2) * expected.norm()


def test_gemma4_through_the_commands(tmp_path):
    folder, out = tmp_path / "plain", tmp_path / "out"
    model, layer = save_gemma4(folder)
    assert main(["quantize", str(folder), str(out), "--format", "w8"]) == 0
    assert main(["run", str(out), "--layer", "1", "--device", "cpu", "--tokens", "4"]) == 0
    assert errors(load(out), load(folder, quantize="w8")).max() == 0

    layer.pre_feedforward_layernorm_2.weight[7] = 0
    model.save_pretrained(folder)
    with pytest.raises(tn.CheckpointError, match=r"layernorm_2\.weight' is 0 at element 7"):
        tn.Checkpoint(folder).moe(1)
    assert errors(load(folder), model).max() < 1e-4
    edit_json(folder / "config.json", {"enable_moe_block": False})
    with pytest.raises(tn.CheckpointError, match="does not set enable_moe_block"):
        tn.Checkpoint(folder).moe(1)


def test_the_rotary_dim_of_minimax_counts(tmp_path):
    rope = {"rope_type": "default", "rope_theta": 100.0}
    partial = rope | {"partial_rotary_factor": 0.25}
    folder = save_shrunk(tmp_path, "minimax_m2", head_dim=64, rope_parameters=partial)
    reference, config = own_model(folder), read_config(folder) | {"rope_parameters": rope}
    config.pop("partial_rotary_factor", None)
    tensors = load_file(folder / "model.safetensors")
    whole = write_model(tmp_path / "whole", tensors, config)
    published = write_model(tmp_path / "published", tensors, config | {"rotary_dim": 16})
    assert errors(load(published), reference).max() < 1e-4 < errors(load(whole), reference).max()


def test_nemotron_as_published_through_the_commands(tmp_path):
    folder, out = save_shrunk(tmp_path / "plain", "nemotron_h"), tmp_path / "out"
    reference, config = own_model(folder), read_config(folder)
    del config["layers_block_type"]
    tensors = load_file(folder / "model.safetensors")
    assert "backbone.layers.1.mixer.experts.0.up_proj.weight" in tensors
    write_model(folder, tensors, config | {"hybrid_override_pattern": "ME*-"})
    assert_layers_match(folder, reference.model)
    assert main(["quantize", str(folder), str(out), "--format", "w8"]) == 0
    assert main(["run", str(out), "--device", "cpu", "--tokens", "4"]) == 0
    assert errors(load(out), load(folder, quantize="w8")).max() == 0


def test_nemotron_with_latent_experts_or_none_has_no_layer_but_loads(tmp_path):
    check(tmp_path, "nemotron_h", moe_latent_size=64)
    with pytest.raises(tn.CheckpointError, match="has moe_latent_size 64"):
        tn.Checkpoint(tmp_path / "plain").moe(1)
    dense = save_shrunk(tmp_path / "dense", "nemotron_h", hybrid_override_pattern="M*-")
    assert errors(load(dense), own_model(dense)).max() < 1e-4
    edit_json(tmp_path / "plain/config.json", {"moe_latent_size": None, "mlp_hidden_act": "silu"})
    with pytest.raises(tn.CheckpointError, match=r"mlp_hidden_act.*relu2"):
        tn.Checkpoint(tmp_path / "plain").moe(1)


@pytest.mark.parametrize("published", [True, False], ids=["EKN", "ENK"])
@pytest.mark.parametrize("width", [32, 64], ids=["square-gate-up", "square-down"])
def test_qwen3_vl_in_either_order(tmp_path, published, width):
    text = {"hidden_size": 64, "moe_intermediate_size": width, "num_experts": 4, "vocab_size": 32}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
    text |= {"num_experts_per_tok": 2, "rope_parameters": rope, "initializer_range": 0.1}
    tower = {"depth": 1, "hidden_size": 16, "num_heads": 2, "intermediate_size": 16}
    tower |= {"out_hidden_size": 64, "deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=tower)
    torch.manual_seed(0)
    reference = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    reference.model.language_model.layers[0].mlp.gate.weight.data.normal_()
    own = reference.state_dict()
    tensors = {k: (v.mT if published and ".experts." in k else v).clone() for k, v in own.items()}
    write_model(tmp_path, tensors, config.to_dict())
    assert_layers_match(tmp_path, reference.model.language_model)
    assert errors(load(tmp_path), reference).max() < 1e-4
    for name in (name for name in own if ".experts." in name):
        weight = tn.Checkpoint(tmp_path).weight(name)
        assert torch.equal(torch.from_dlpack(weight.dequantize()), own[name])
