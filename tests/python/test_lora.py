"""PEFT's adapters on Turnout's models, against the same adapters on transformers' own."""

import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers

import turnout as tn
from models import FAMILIES, save_model
from test_written_models import SMALL, TOKENS, save_small
from turnout.integrations.torch._packed import PackedModule

ATTENTION = ["q_proj", "v_proj", "o_proj"]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    return lambda name: root / name if (root / name).exists() else save_model(root / name, name)


def ours(folder, device="cpu", dtype=torch.float32, quantize="fp32"):
    """Packed without loss."""
    return tn.hf.from_pretrained(folder, quantize, device, dtype)


def theirs(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **options)


def adapted(model, targets=ATTENTION, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=targets, **options))
    generator = torch.Generator().manual_seed(0)
    for parameter in trained(model).values():
        parameter.data.copy_(torch.randn(parameter.shape, generator=generator) / 16)
    return model


def trained(model):
    return dict(sorted((n, one) for n, one in model.named_parameters() if one.requires_grad))


def gradient_of(model):
    tokens = TOKENS.to(model.device)
    model.train()(tokens, labels=tokens, use_cache=False).loss.backward()
    return torch.cat([one.grad.flatten().cpu() for one in trained(model).values()])


def assert_near(actual, expected, error):
    assert (actual - expected).norm() <= error * expected.norm()


@pytest.mark.parametrize("family", [*FAMILIES, "dense"])
def test_gradients_match_transformers(source, family):
    expected = gradient_of(adapted(theirs(source(family))))
    assert_near(gradient_of(adapted(ours(source(family)))), expected, 1e-4)


@pytest.mark.parametrize("model_type", ["phimoe", "jetmoe"])
def test_gradients_match_where_transformers_routes(tmp_path, model_type):
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_jitter_noise": 0.0}
    save_small(tmp_path, model_type, **SMALL, **sizes, initializer_range=0.1)
    targets = ["kv_proj" if model_type == "jetmoe" else "v_proj"]
    gradients = []
    for load in (ours, theirs):
        model = adapted(load(tmp_path), targets).eval()
        model(TOKENS, use_cache=False).logits.square().sum().backward()
        gradients.append(torch.cat([one.grad.flatten() for one in trained(model).values()]))
    assert_near(*gradients, 1e-4)


@pytest.mark.parametrize("targets", [["o_proj"], ["lm_head", "up_proj"]])
def test_gradients_pass_joined_projections_and_a_tied_head(tmp_path, targets):
    save_small(tmp_path, "llama", **SMALL | {"num_hidden_layers": 2}, tie_word_embeddings=True)
    model = ours(tmp_path, quantize={"embed_tokens": "fp32", "*": "fp32"})
    expected = gradient_of(adapted(theirs(tmp_path), targets))
    assert_near(gradient_of(adapted(model, targets)), expected, 1e-4)


def test_a_quantized_model_learns_with_checkpointing(source, device):
    plain, model = (
        adapted(ours(source("deepseek"), device, torch.bfloat16, "mixed"), "all-linear")
        for _ in range(2)
    )
    assert any("layers.0.mlp.down_proj" in name for name in trained(model))
    model.gradient_checkpointing_enable()
    assert_near(gradient_of(model), gradient_of(plain), 1e-2)
    optimizer, losses = torch.optim.Adam(trained(model).values(), 1e-2), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := model(TOKENS.to(device), labels=TOKENS.to(device)).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.95 * losses[0]


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapter_is_saved_and_loaded(tmp_path, source, monkeypatch, beside):
    base, folder = source("qwen3"), tmp_path / "adapter"
    monkeypatch.setattr(PackedModule, "_public_state", lambda _: pytest.fail("it was unpacked"))
    if beside:
        shutil.copytree(base, folder)
    adapted(ours(base)).save_pretrained(folder)
    config = tn.hf.TurnoutConfig("fp32")
    models = [
        ours(folder),
        theirs(folder, quantization_config=config),
        peft.PeftModel.from_pretrained(ours(base), folder),
    ]
    models[0].save_pretrained(tmp_path / "again")
    expected = theirs(folder)(TOKENS).logits
    assert (expected - theirs(base)(TOKENS).logits).norm() > 0.01 * expected.norm()
    for model in [*models, ours(tmp_path / "again")]:
        assert any(isinstance(module, tn.torch.MoE) for module in model.modules())
        assert_near(model(TOKENS).logits, expected, 1e-4)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        (peft.LoraConfig(target_modules=["q_proj", "down_proj"]), "targets 'down_proj'"),
        (peft.LoraConfig(target_modules=["q_proj", "gate"]), "targets 'gate'"),
        (peft.LoraConfig(target_modules=".*_proj"), r"targets '\.\*_proj'"),
        (peft.LoraConfig(target_modules=["mlp"]), "layers.0.mlp"),
        (
            peft.LoraConfig(target_modules=ATTENTION, target_parameters=["experts.down_proj"]),
            "experts.down",
        ),
        (peft.LoraConfig(target_modules=ATTENTION, use_dora=True), "use_dora"),
        (peft.LoraConfig(target_modules=ATTENTION, init_lora_weights="pissa"), "pissa"),
        (peft.LoraConfig(target_modules=["q_proj", "shared_expert_gate"]), "shared_expert_gate"),
        (peft.LoraConfig(target_modules=ATTENTION, modules_to_save=["k_proj"]), "save.*k_proj"),
        (peft.LoraConfig(target_modules=ATTENTION, modules_to_save=["gate"]), "save.*mlp.gate"),
        (peft.LoraConfig(target_modules=["o_proj"], modules_to_save=["layers.1"]), "layers.1'"),
        (peft.IA3Config(target_modules=ATTENTION, feedforward_modules=[]), "IA3"),
    ],
)
def test_other_adapters_are_refused_by_name(source, config, cause):
    model = ours(source("qwen3"))
    with pytest.raises(ValueError, match=cause):
        peft.get_peft_model(model, config)
    assert not any("base_layer" in name for name, _ in model.named_modules())


@pytest.mark.parametrize("family", ["qwen3", "deepseek"])
def test_a_stored_adapter_of_the_experts_is_refused(tmp_path, source, family):
    adapted(theirs(source(family)), ["q_proj", "down_proj"]).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="down_proj"):
        peft.PeftModel.from_pretrained(ours(source(family)), tmp_path)
    with pytest.raises(tn.CheckpointError, match="down_proj"):
        ours(tmp_path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head"),
        ({"trainable_token_indices": [5]}, "trainable_token_indices.*embed_tokens"),
        ({"targets": ["lm_head"]}, r"lm_head\.base_layer\.weight"),  # PEFT saves the head too.
    ],
)
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_what_an_adapter_holds_for_a_table_applies_or_is_refused(tmp_path, source, options, cause):
    reference = adapted(theirs(source("qwen3")), **options)
    reference.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(ours(source("qwen3")), tmp_path)
    assert_near(model(TOKENS).logits, reference(TOKENS).logits, 1e-4)
    tables = {"lm_head": "fp32", "embed_tokens": "fp32"}
    with pytest.raises((ValueError, RuntimeError), match=cause):
        peft.PeftModel.from_pretrained(ours(source("qwen3"), quantize=tables), tmp_path)
    with pytest.raises(ValueError, match=cause):
        theirs(tmp_path, quantization_config=tn.hf.TurnoutConfig(tables))


@pytest.mark.filterwarnings("ignore")
def test_a_trained_head_is_loaded_or_refused_but_never_dropped(tmp_path, source):
    reference = adapted(theirs(source("qwen3")), modules_to_save=["lm_head"])
    expected = reference(TOKENS).logits
    reference.save_pretrained(tmp_path, save_embedding_layers=True)  # It then has the head twice.
    model = peft.PeftModel.from_pretrained(ours(source("qwen3")), tmp_path)
    assert_near(model(TOKENS).logits, expected, 1e-4)
    reference.save_pretrained(tmp_path)
    config = tn.hf.TurnoutConfig("fp32")
    if torch.allclose(theirs(tmp_path)(TOKENS).logits, expected):
        assert_near(theirs(tmp_path, quantization_config=config)(TOKENS).logits, expected, 1e-4)
    else:  # transformers 5.17 leaves it out.
        with pytest.raises(ValueError, match=r"lm_head.*was not loaded"):
            theirs(tmp_path, quantization_config=config)


def test_dora_takes_the_layers_that_are_not_packed_or_none(source):
    model = ours(source("qwen3"), quantize={"layers.1": "fp32"})
    with pytest.raises(ValueError, match=r"use_dora.*layers\.1"):
        adapted(model, use_dora=True)
    assert not any("base_layer" in name for name, _ in model.named_modules())
    options = {"use_dora": True, "layers_to_transform": [0]}
    expected = adapted(theirs(source("qwen3")), **options)(TOKENS).logits
    assert_near(adapted(model, **options)(TOKENS).logits, expected, 1e-4)


def test_merging_is_refused_and_unloading_is_not(tmp_path, source):
    # PEFT comes to the first layer first, and could merge that.
    quantize = {"layers.1": "fp32"}
    model = adapted(ours(source("qwen3"), quantize=quantize))
    for merge in (model.merge_and_unload, model.merge_adapter):
        with pytest.raises(NotImplementedError, match="cannot be merged"):
            merge()
    with pytest.raises(ValueError, match="belongs to an adapter"):
        model.get_base_model().save_pretrained(tmp_path)
    expected = ours(source("qwen3"), quantize=quantize)(TOKENS).logits
    assert torch.equal(model.unload()(TOKENS).logits, expected)


def test_peft_may_be_imported_after_turnout():
    script = """if True:
        import sys, importlib.util, torch, turnout as tn
        layer = tn.torch.Linear(tn.quantize(torch.ones(8, 32), "w8"), torch.ones(8))
        model = torch.nn.Sequential(layer)
        assert importlib.util.find_spec("peft") and "peft" not in sys.modules
        import peft
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
        model(torch.ones(32)).sum().backward()"""
    subprocess.run([sys.executable, "-c", script], check=True)
