"""Turnout as a quantization method of transformers, through its Auto classes."""

import gc
import json
import pickle
import shutil
import weakref

import pytest
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import turnout as tn
from models import by_module, edit_json, pack_model, read_config, save_model, write_model
from moe_types import TOKENS, errors, load, own_model, save_shrunk
from producers import PRODUCERS
from turnout.hf import TurnoutConfig


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen3"), "qwen3", max_shard_size="2MB")


@pytest.fixture
def enabled():
    tn.hf.enable()
    yield
    tn.hf.enable(False)


def auto(path, quantize=None, kind=AutoModelForCausalLM, **options):
    options = {"dtype": torch.float32, "quantization_config": TurnoutConfig(quantize)} | options
    return kind.from_pretrained(path, **options)


def unasked(path):
    return AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)


def formats_of(model):
    """By the name of each packed weight."""
    stems = [key.removesuffix(".codes") for key in model.state_dict() if key.endswith(".codes")]
    return dict(stem.removeprefix("model.layers.").rsplit(".", 1) for stem in stems)


def published(tmp_path, producer):
    plain, packer = save_model(tmp_path / "plain", "qwen2"), PRODUCERS[producer]
    pack_model(plain, tmp_path / "packed", packer.config(), by_module(packer))
    return tmp_path / "packed", own_model(plain)


def test_it_is_the_model_that_from_pretrained_gives(folder):
    model, reference = auto(folder, "w8"), own_model(folder)
    assert errors(model, load(folder, quantize="w8")).max() == 0 < errors(model, reference).max()
    assert model.num_parameters() == reference.num_parameters()
    assert model.model.num_parameters() == reference.model.num_parameters()
    assert model.num_parameters(only_trainable=True) == 0
    assert errors(pickle.loads(pickle.dumps(model)), model).max() == 0
    settings = json.loads(model.config.to_json_string())["quantization_config"]
    assert errors(auto(folder, quantization_config=settings), model).max() == 0


def test_a_dropped_model_is_freed_at_once(folder):
    gc.disable()
    try:
        block = weakref.ref(auto(folder, "w8").model.layers[0].mlp)
        assert block() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("producer", ["modelopt", "ct-w8a16"])
def test_a_published_layout_with_a_config_or_after_enable(tmp_path, enabled, producer):
    packed, reference = published(tmp_path, producer)
    for model in (auto(packed), unasked(packed)):
        assert formats_of(model)["0.mlp.gate_up"] == PRODUCERS[producer].format
        assert errors(model, reference).max() < 1e-4
    assert not formats_of(unasked(tmp_path / "plain"))


def test_enable_finds_the_file_of_modelopt_and_leaves_other_methods(tmp_path, enabled):
    packed, reference = published(tmp_path, "modelopt")
    edit_json(packed / "config.json", {"quantization_config": None})
    (packed / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert errors(unasked(packed), reference).max() < 1e-4
    edit_json(tmp_path / "plain/config.json", {"quantization_config": {"quant_method": "other"}})
    assert not formats_of(unasked(tmp_path / "plain"))


def test_without_enable_transformers_keeps_its_own_methods(tmp_path):
    packed, _ = published(tmp_path, "ct-w8a16")
    assert unasked(packed).quantization_method == "compressed-tensors"


def test_formats_by_part(folder):
    patterns = {"layers.1.*.experts": "mxfp4", "experts": ("w4", 64), "o_proj": None}
    model = auto(folder, patterns | {"[qk]_proj": "fp8", "lm_head": "w8"})
    assert formats_of(model) == {
        **{f"0.mlp.{name}": "w4" for name in ("gate_up", "down")},
        **{f"1.mlp.{name}": "mxfp4" for name in ("gate_up", "down")},
        **{f"{layer}.self_attn.{name}_proj.weight": "fp8" for layer in "01" for name in "qk"},
        "lm_head.weight": "w8",
    }
    assert model.state_dict()["model.layers.0.mlp.down.w4.scales"].shape[-1] == 128 // 64


def test_mixed(folder, tmp_path):
    dense = auto(save_model(tmp_path, "dense"), "mixed")
    for model, each_layer in ((load(folder, quantize="mixed"), 6), (dense, 7)):
        formats = formats_of(model)
        assert len(formats) == 2 * each_layer
        assert all(one == ("nvfp4" if ".mlp." in name else "w8") for name, one in formats.items())


@pytest.mark.parametrize(
    ("quantize", "error", "cause"),
    [
        ({"expert": "w8"}, ValueError, "pattern 'expert'"),
        ({"*": "w8", "experts": "nvfp4"}, ValueError, "pattern 'experts'"),
        ({"experts": "w8", "norm": "w8"}, ValueError, "pattern 'norm'"),
        ({"experts": "int3"}, ValueError, "int3"),
        ({"experts": ("nvfp4", 64)}, ValueError, "64"),
        ({"experts": 4}, TypeError, "maps 'experts' to 4"),
        (["w8"], TypeError, r"quantize is \['w8'\]"),
    ],
)
def test_a_request_that_cannot_be_honoured(folder, quantize, error, cause):
    with pytest.raises(error, match=cause):
        auto(folder, quantize)


def test_options_that_would_be_ignored_are_refused(folder, tmp_path):
    for key in ("num_experts_per_tok", "num_experts", "moe_intermediate_size"):
        with pytest.raises(ValueError, match=f"{key} is 1,"):
            auto(folder, **{key: 1})
    config = read_config(short := shutil.copytree(folder, tmp_path / "short"))
    del config["norm_topk_prob"]
    (short / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="norm_topk_prob is True"):
        auto(short, norm_topk_prob=True)
    own_model(folder).save_pretrained(shutil.copytree(folder, tmp_path / "two"), variant="other")
    with pytest.raises(tn.CheckpointError, match=r"model\.other\.safetensors"):
        auto(tmp_path / "two", variant="other")
    with pytest.raises(ValueError, match="device_map is 'auto'"):
        load(folder, device_map="auto")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"batch_invariant": 1}, "batch_invariant is 1"),
        ({"cpu_experts": "no"}, "cpu_experts is 'no'"),
        ({"group_size": "64"}, "w4 has no group size '64'"),
    ],
)
def test_an_option_of_another_type_is_refused_before_loading(options, cause):
    with pytest.raises(TypeError, match=cause):
        TurnoutConfig("w4", **options)


def test_only_plain_tables_are_resized(folder):
    model = auto(folder, {"lm_head": "w8"})
    with pytest.raises(ValueError, match="'lm_head' is packed"):
        model.resize_token_embeddings(40)
    assert model.get_input_embeddings().num_embeddings == 32
    model = auto(folder, "w8")
    model.resize_token_embeddings(40, mean_resizing=False)
    assert model(TOKENS).logits.shape[-1] == 40


def test_a_model_built_around_it_leaves_its_weights(folder):
    model = auto(folder, {"embed_tokens": "w8", "*": "w8"})
    expected = model(TOKENS).logits
    outer = transformers.PreTrainedModel(transformers.PreTrainedConfig())
    outer.inner = model
    outer.post_init()
    assert torch.equal(model(TOKENS).logits, expected)


def test_models_with_another_head_or_none(folder):
    expected = auto(folder, "w8").model(TOKENS).last_hidden_state
    assert torch.equal(auto(folder, "w8", transformers.AutoModel)(TOKENS)[0], expected)
    classifier = auto(folder, "w8", transformers.AutoModelForSequenceClassification)
    assert torch.equal(classifier.model(TOKENS)[0], expected)


def test_a_device_map_counts_packed_bytes(folder, tmp_path):
    model = auto(folder, "nvfp4")
    size = model.get_memory_footprint()
    options = {"device_map": "auto", "offload_folder": tmp_path}
    assert errors(auto(folder, "nvfp4", max_memory={"cpu": 2 * size}, **options), model).max() == 0
    with pytest.raises(ValueError, match="the place 'disk'"):
        auto(folder, "nvfp4", max_memory={"cpu": int(0.9 * size)}, **options)
    with pytest.raises(ValueError, match=r"'model\.layers\.0\.mlp' is one module"):
        auto(folder, device_map={"": "cpu", "model.layers.0.mlp.experts": "cpu"})
    places = {"model": "cpu", "lm_head": "disk"}
    spread = load(folder, quantize="nvfp4", device=None, **options | {"device_map": places})
    assert spread.lm_head.weight.is_meta
    assert errors(spread, model).max() < 1e-5


@pytest.mark.gpu
@pytest.mark.parametrize("second", [0, "cpu"])
def test_a_device_map_with_a_gpu(folder, second):
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "lm_head"], 0)
    places |= {"model.rotary_emb": 0, "model.layers.1": second}
    model = auto(folder, "w8", dtype=torch.float16, device_map=places)
    assert model.model.layers[1].mlp.layer.device == ("cpu" if second else "cuda:0")
    assert errors(model, auto(folder, "w8")).median() < 0.01
    with pytest.raises(ValueError, match=r"dtype is torch\.float32"):
        auto(folder, "w8", device_map=places)


@pytest.mark.parametrize("kind", ["qwen2", "phimoe"])
def test_experts_stay_in_host_memory(tmp_path, device, kind):
    source = save_model(tmp_path, kind) if kind == "qwen2" else save_shrunk(tmp_path, kind)
    model = load(source, quantize="w8", device=device, dtype=torch.float16, cpu_experts=True)
    places = {(".mlp." in name, str(buffer.device)) for name, buffer in model.named_buffers()}
    assert places == {(True, "cpu"), (False, device)}
    assert errors(model, auto(source, "w8")).median() < 0.01
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape[1] == TOKENS.shape[1] + 2


def test_a_dense_model_has_no_experts_for_the_host(tmp_path):
    with pytest.raises(ValueError, match=r"cpu_experts.*no experts"):
        load(save_model(tmp_path, "dense"), quantize="w8", cpu_experts=True)


def test_a_revision_in_a_cache_of_its_own(folder, tmp_path):
    entry = tmp_path / "models--some--model"
    (entry / "refs").mkdir(parents=True)
    (entry / "refs/tuned").write_text("c" * 40)
    shutil.copytree(folder, entry / "snapshots" / ("c" * 40))
    options = {"cache_dir": tmp_path, "local_files_only": True, "token": False}
    expected = auto(folder, "w8")
    assert errors(auto("some/model", "w8", revision="tuned", **options), expected).max() == 0
    model = load("some/model", quantize="w8", revision="tuned", **options)
    assert errors(model, expected).max() == 0
    with pytest.raises(tn.CheckpointError, match="some/model"):
        load("some/model", **options)


OWN_CODE = """
import transformers

class Doubled(transformers.LlamaForCausalLM):
    def forward(self, *arguments, **keywords):
        result = super().forward(*arguments, **keywords)
        result.logits = 2 * result.logits
        return result
"""


def test_a_models_own_code_runs_only_if_it_is_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "c"))
    monkeypatch.syspath_prepend(tmp_path / "c")
    folder = save_model(tmp_path / "model", "dense")
    (folder / "own.py").write_text(OWN_CODE)
    edit_json(folder / "config.json", {"auto_map": {"AutoModelForCausalLM": "own.Doubled"}})
    plain = load(folder, quantize="w8")(TOKENS).logits
    assert torch.equal(load(folder, quantize="w8", trust_remote_code=True)(TOKENS)[0], 2 * plain)
    # The Auto class would keep the model's own class for the rest of the process.
    monkeypatch.setattr(AutoModelForCausalLM, "register", lambda *_, **__: None)
    assert torch.equal(auto(folder, "w8", trust_remote_code=True)(TOKENS)[0], 2 * plain)


def test_a_multimodal_model_loads_whole(tmp_path):
    text = {"hidden_size": 128, "moe_intermediate_size": 64, "num_experts": 4, "vocab_size": 32}
    text |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [12, 10, 10]}
    text |= {"num_experts_per_tok": 2, "rope_parameters": rope, "initializer_range": 0.1}
    tower = {"depth": 1, "hidden_size": 128, "num_heads": 2, "intermediate_size": 128}
    tower |= {"out_hidden_size": 128, "deepstack_visual_indexes": [], "patch_size": 2}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=tower, image_token_id=2)
    torch.manual_seed(0)
    reference = transformers.Qwen3VLMoeForConditionalGeneration(config).eval()
    reference.model.language_model.layers[0].mlp.gate.weight.data.normal_()
    packer, name = PRODUCERS["ct-w8a16"], "model.visual.blocks.0.attn.qkv"
    weight = reference.get_submodule(name).weight
    parts, weight.data[:] = packer.pack(weight.data)
    reference.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors[f"{name}.weight"]
    tensors |= {f"{name}.{key}": part for key, part in parts.items()}
    write_model(tmp_path, tensors, read_config(tmp_path) | {"quantization_config": packer.config()})

    ids = torch.tensor([[5, 2, 7, 9]])
    inputs = {"pixel_values": torch.randn(4, 24), "image_grid_thw": torch.tensor([[1, 2, 2]])}
    inputs |= {"input_ids": ids, "mm_token_type_ids": (ids == 2).int()}
    expected = reference(**inputs).logits
    for quantize, tolerance in ((None, 1e-5), ("w8", 0.03)):
        model = auto(tmp_path, quantize, transformers.AutoModelForImageTextToText)
        assert (model(**inputs).logits - expected).norm() < tolerance * expected.norm()
    assert isinstance(model.model.language_model.layers[0].mlp, tn.torch.MoE)
    assert [one for one in formats_of(model) if "visual" in one] == [f"{name}.weight"]
    assert model.num_parameters() == reference.num_parameters()
