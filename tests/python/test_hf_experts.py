"""Models of types that have no row: transformers' own blocks, around Turnout's experts."""

import copy
import io

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import conversion_mapping, core_model_loading
from transformers.models.phimoe.modeling_phimoe import PhimoeExperts

import turnout as tn
from models import edit_json, read_config, write_model
from moe_types import TOKENS, check, errors, load, own_model, save_shrunk
from support import random
from turnout.cli import main
from turnout.integrations.hf._packed_experts import PackedExperts


@pytest.fixture(scope="module")
def phimoe(tmp_path_factory):
    return save_shrunk(tmp_path_factory.mktemp("phimoe"), "phimoe")


def experts_of(model):
    return [module for module in model.modules() if isinstance(module, PackedExperts)]


@pytest.mark.parametrize(
    ("model_type", "settings", "activation"),
    [
        ("gemma4_text", {}, "geglu_tanh"),  # Stacks, beside a dense MLP.
        ("phimoe", {"hidden_act": "gelu"}, "geglu"),  # w1, w3 and w2, in a renamed block.
        ("minimax_m3_vl_text", {}, "clamped_swiglu"),
        ("longcat_flash", {}, "swiglu"),  # Some experts are the identity.
        ("jamba", {}, "swiglu"),  # Its code reads a projection's weight.
        ("inkling_text", {}, "swiglu"),  # Its router has more tensors.
        ("deepseek_v4", {"swiglu_limit": 0.5}, "clamped_swiglu"),  # With alpha 1 and beta 0.
        ("inkling2_text", {"mlp_gate_softcap": 0.5}, "softcapped_swiglu"),  # Interleaved stacks.
        ("ergo", {}, "relu2"),  # Transposed stacks, and a norm after each expert.
    ],
)
def test_a_type_matches_transformers(tmp_path, model_type, settings, activation):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {model_type}")
    model = check(tmp_path, model_type, **settings)
    assert experts_of(model)[0].extra_repr().endswith(f"activation={activation}")
    assert errors(copy.deepcopy(model), model).max() == 0
    assert "gate_up.fp8.codes" in experts_of(model)[0].state_dict()
    assert main(["inspect", str(tmp_path / "packed")]) == 0


@pytest.mark.parametrize("model_type", ["aria_text", "dbrx", "jetmoe"])
def test_experts_in_a_layout_of_their_own(tmp_path, device, model_type):
    check(tmp_path, model_type)
    reference = own_model(tmp_path / "plain")
    model = load(tmp_path / "plain", quantize={"experts": "w8"}, dtype=torch.float16, device=device)
    assert sum(".w8.codes" in name for name in model.state_dict()) >= 4
    assert all(one.dim() < 3 for one in model.parameters())
    assert model.num_parameters() == reference.num_parameters()
    assert errors(copy.deepcopy(model), reference).median() < 0.04


def test_biases_and_transposed_interleaved_stacks(tmp_path, monkeypatch):
    """gpt-oss has them all, so it stands in for a type without a row."""
    reference = own_model(save_shrunk(tmp_path, "gpt_oss"))
    edit_json(tmp_path / "config.json", {"model_type": "new"})
    traits = tn._core.family_traits("gpt_oss")
    monkeypatch.setattr(tn._core, "family_traits", lambda _: traits)
    model = load(tmp_path)
    assert "down.bias" in experts_of(model)[0].state_dict()
    assert errors(copy.deepcopy(model), reference).max() < 1e-4


def test_it_moves_and_generates_in_16_bits(phimoe, device):
    model = load(phimoe, quantize="w8", dtype=torch.float16).to(device)
    assert errors(model, own_model(phimoe)).median() < 0.04
    tokens = model.generate(TOKENS[:1].to(device), max_new_tokens=2, min_new_tokens=2)
    assert tokens.shape == (1, 11)


def test_its_state_dict_and_its_pickle(phimoe):
    source, target = load(phimoe, quantize="nvfp4"), load(phimoe, quantize="w8")
    target.load_state_dict(source.state_dict())
    assert errors(target, source).max() == 0
    torch.save(source, file := io.BytesIO())
    assert errors(torch.load(io.BytesIO(file.getvalue()), weights_only=False), source).max() == 0
    experts = experts_of(source)[0]
    with pytest.raises(RuntimeError, match="the state has"):
        experts.load_state_dict({key: value[:2] for key, value in experts.state_dict().items()})


def test_the_experts_compile_whole(phimoe, device):
    experts = experts_of(load(phimoe, quantize="w8", dtype=torch.float16, device=device))[0]
    x, weights = (random(5, size, dtype=torch.float16).to(device) for size in (128, 2))
    ids = torch.arange(10, device=device).view(5, 2) % 4
    compiled = torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(x, ids, weights), experts(x, ids, weights))
    arguments = (x, ids, weights, experts._packed(), experts._descriptor)
    torch.library.opcheck(torch.ops.turnout.experts_alone.default, arguments)


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("phimoe", {"hidden_act": "quick_gelu"}, "PhimoeExperts: on random inputs"),
        ("jamba", {"hidden_act": "relu"}, "JambaExperts: on random inputs"),
    ],
)
def test_other_functions_are_refused_by_name(tmp_path, model_type, settings, cause):
    with pytest.raises(tn.CheckpointError, match=cause):
        load(save_shrunk(tmp_path, model_type, **settings))


def test_a_small_change_to_one_expert_is_noticed(phimoe, monkeypatch):
    own = PhimoeExperts.forward.__wrapped__

    def forward(self, x, ids, weights):
        return own(self, x, ids, weights * (1 + (ids == 3) / 500))

    monkeypatch.setattr(PhimoeExperts, "forward", forward)
    with pytest.raises(tn.CheckpointError, match="match none"):
        load(phimoe)


@pytest.mark.parametrize(
    ("order", "more", "cause"),
    [
        (("w3", "w1"), [], r"takes '.*w1' for another projection"),
        (("w1", "w3"), [core_model_loading.Transpose(1, 2)], r"applies Transpose to '.*w1'"),
        (("u", "v"), [], r"does not say which projection '.*w1' is"),
    ],
)
def test_tensors_that_transformers_reads_otherwise(phimoe, monkeypatch, order, more, cause):
    def rules(*_):
        operations = [core_model_loading.MergeModulelist(0), core_model_loading.Concatenate(1)]
        sources = [f".experts.*.{name}.weight" for name in order]
        return [
            core_model_loading.WeightRenaming(".block_sparse_moe.", ".mlp."),
            core_model_loading.WeightConverter(sources, ".experts.gate_up_proj", operations + more),
        ]

    monkeypatch.setattr(conversion_mapping, "get_model_conversion_mapping", rules)
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", lambda _: None)
    with pytest.raises(tn.CheckpointError, match=cause):
        load(phimoe)


@pytest.mark.parametrize(
    ("name", "tensor", "cause"),
    [
        ("experts.2.w3.weight", None, r"experts\.2\.w3"),
        ("experts.2.w3.weight", torch.ones(64, 128), r"config\.json calls for"),
        ("experts.2.w3.bias", torch.ones(128), r"w3\.bias' may change"),
        ("experts.4.w3.weight", torch.ones(128, 128), "may change"),
        ("gate.extra", torch.ones(1), "extra' may change"),
    ],
)
def test_no_tensor_is_made_up_or_dropped(phimoe, tmp_path, name, tensor, cause):
    tensors = load_file(phimoe / "model.safetensors")
    tensors[f"model.layers.1.block_sparse_moe.{name}"] = tensor
    write_model(tmp_path, {k: v for k, v in tensors.items() if v is not None}, read_config(phimoe))
    with pytest.raises(tn.CheckpointError, match=cause):
        load(tmp_path, quantize="w8")


def test_what_turnout_quantize_writes_loads(phimoe, tmp_path):
    assert main(["quantize", str(phimoe), str(tmp_path / "out"), "--format", "nvfp4"]) == 0
    assert errors(load(tmp_path / "out"), load(phimoe, quantize="nvfp4")).max() < 1e-5


def test_expert_parallelism_is_refused(phimoe):
    with pytest.raises(ValueError, match="comm is given, but a phimoe model"):
        load(phimoe, comm=object())
