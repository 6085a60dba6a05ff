"""Whole models from turnout.hf, against transformers on the decoded weights."""

import copy
import json
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode

import turnout as tn
from at_load import values_at_load
from models import (
    FAMILIES,
    by_module,
    edit_json,
    pack_model,
    read_config,
    save_model,
    save_tokenizer,
    write_model,
)
from producers import PRODUCERS, pack_gpt_oss
from support import LINEAR, assert_close
from turnout.cli import main

TOKENS = torch.randint(2, 32, (2, 24), generator=torch.Generator().manual_seed(0))


def reference_logits(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(TOKENS).logits


def assert_logits_match(model, folder, rounded=False):
    """In 16 bits, a near tie in a router may fall the other way, and change a few tokens."""
    expected = reference_logits(folder)
    errors = (model(TOKENS.to(model.device)).logits.cpu() - expected).norm(dim=-1)
    errors /= expected.norm(dim=-1)
    if model.dtype == torch.float32 and not rounded:
        assert errors.max() < 1e-4
    else:
        assert errors.quantile(0.75) < (3e-2 if model.dtype == torch.bfloat16 else 1e-2)


def load(folder, device, **options):
    dtype = torch.float32 if device == "cpu" else torch.float16
    return tn.hf.from_pretrained(folder, device=device, **{"dtype": dtype} | options)


class RecordedOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        self.names.append(str(operator))
        return operator(*args, **kwargs or {})


def kinds(model, kind):
    return [name for name, module in model.named_modules() if isinstance(module, kind)]


def plain_linear(model):
    return [name for name, module in model.named_modules() if type(module) is torch.nn.Linear]


def test_float32_experts_round_only_for_16_bit_activations(tmp_path):
    save_model(tmp_path / "halves", "mixtral")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "halves").float()
    for parameter in model.requires_grad_(False).parameters():
        parameter *= 1 + torch.rand_like(parameter) / 100
    model.save_pretrained(tmp_path)
    wide, narrow = load(tmp_path, "cpu"), load(tmp_path, "cpu", dtype=torch.bfloat16)
    assert_logits_match(wide, tmp_path)
    assert_logits_match(narrow, tmp_path)
    assert narrow.get_memory_footprint() < 0.6 * wide.get_memory_footprint()


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, device, family):
    model = load(save_model(tmp_path, family), device)
    assert type(model).__module__.startswith("transformers.models.")
    assert len(kinds(model, tn.torch.MoE)) == len(tn.Checkpoint(tmp_path).moe_layers)
    assert_logits_match(model, tmp_path)
    assert_logits_match(load(tmp_path, device, dtype=None), tmp_path)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_every_producer(tmp_path, device, producer):
    plain, packer = save_model(tmp_path / "plain", "qwen2"), PRODUCERS[producer]
    pack_model(plain, tmp_path / "packed", packer.config(), by_module(packer))
    model = load(tmp_path / "packed", device)
    assert kinds(model, tn.torch.Linear) == [f"model.layers.{n}.self_attn.q_proj" for n in (0, 1)]
    assert_logits_match(model, plain, rounded=producer == "ct-nvfp4")


def test_gpt_oss_in_mxfp4(tmp_path, device):
    plain = save_model(tmp_path / "plain", "gpt-oss")
    pack_model(plain, tmp_path / "packed", {"quant_method": "mxfp4"}, pack_gpt_oss)
    assert_logits_match(load(tmp_path / "packed", device), plain)


@pytest.mark.parametrize(
    ("family", "format"),
    [("dense", "nvfp4"), ("dense", "fp8"), ("mixtral", "w4"), ("glm", "w8"), ("olmoe", "mxfp4")],
)
def test_quantized_at_load(tmp_path, device, family, format):
    model = load(save_model(tmp_path, family), device, quantize=format)
    assert plain_linear(model) == ["lm_head"]
    tensors = dict(stored := load_file(tmp_path / "model.safetensors"))
    for name in stored:
        if name.endswith(("proj.weight", "w1.weight", "w2.weight", "w3.weight")):
            tensors[name] = values_at_load(stored, name, format)
    assert_logits_match(model, write_model(tmp_path, tensors, read_config(tmp_path)))


@pytest.mark.parametrize("family", ["neox", "recurrent"])
def test_projections_under_any_name_are_quantized(tmp_path, family):
    model = load(save_model(tmp_path, family), "cpu", quantize="w8")
    assert len(plain_linear(model)) == 1
    expected = reference_logits(tmp_path)
    assert (model(TOKENS).logits - expected).norm() < 0.02 * expected.norm()


def test_quantizing_nothing_is_an_error(tmp_path):
    assert_logits_match(load(save_model(tmp_path, "gpt2"), "cpu"), tmp_path)
    with pytest.raises(ValueError, match=r"GPT2LMHeadModel have no torch\.nn\.Linear"):
        load(tmp_path, "cpu", quantize="w8")


def test_infinity_as_transformers_writes_it(tmp_path):
    assert "__float__" in (save_model(tmp_path, "bamba") / "config.json").read_text()
    assert_logits_match(load(tmp_path, "cpu"), tmp_path)


def test_quantize_leaves_what_is_stored_quantized(tmp_path):
    plain, packer = save_model(tmp_path / "plain", "dense"), PRODUCERS["ct-w8a16"]
    tensors = load_file(plain / "model.safetensors")
    parts, _ = packer.pack(tensors["model.embed_tokens.weight"])
    tensors |= {f"lm_head.{key}": part for key, part in parts.items()}
    write_model(tmp_path, tensors, read_config(plain) | {"quantization_config": packer.config()})
    model = load(tmp_path, "cpu", quantize="nvfp4")
    assert model.lm_head.weight.format == "w8"
    assert model.model.layers[0].mlp.up_proj.weight.format == "nvfp4"


def test_a_tied_head_stays_tied(tmp_path):
    model = load(save_model(tmp_path, "dense"), "cpu", quantize="w8")
    assert model.lm_head.weight is model.model.embed_tokens.weight


@pytest.mark.parametrize(
    ("family", "prefix", "model_type"),
    [
        ("qwen3.5", "model.language_model.", "qwen3_5_moe_text"),
        ("llama4", "language_model.model.", "llama4_text"),
        ("deepseek", "language_model.model.", "kimi_k2"),
    ],
)
def test_the_language_model_of_a_multimodal_checkpoint(tmp_path, family, prefix, model_type):
    plain = save_model(tmp_path / "plain", family)
    tensors = {"vision_tower.proj.weight": torch.ones(4, 4)}
    for name, tensor in load_file(plain / "model.safetensors").items():
        inner = name.removeprefix("model.").removeprefix("language_model.")
        head = "language_model." * prefix.startswith("language") + name
        tensors[head if name == "lm_head.weight" else prefix + inner] = tensor
    config = {"model_type": "vlm", "text_config": read_config(plain) | {"model_type": model_type}}
    model = load(
        write_model(tmp_path / "nested", tensors, config | {"eos_token_id": [1, 9]}), "cpu"
    )
    assert_logits_match(model, plain)
    assert model.generation_config.eos_token_id == [1, 9]


@pytest.mark.parametrize("nested", [True, False])
@pytest.mark.parametrize("tied", [True, False])
def test_a_quantized_head_beside_a_tower_that_would_not_load(tmp_path, nested, tied):
    plain, packer = save_model(tmp_path / "plain", "qwen3.5"), PRODUCERS["modelopt"]
    values = load_file(plain / "model.safetensors")
    parts, values["lm_head.weight"] = packer.pack(values["lm_head.weight"])
    write_model(plain, values, read_config(plain))
    tensors = {
        "model.language_model." + name.removeprefix("model.").removeprefix("language_model."): value
        for name, value in values.items()
        if name != "lm_head.weight"
    }
    tensors |= {f"lm_head.{key}": part for key, part in parts.items()}
    tensors["model.visual.fc.weight"] = torch.ones(8, 64).to(torch.float8_e4m3fn)
    tensors["model.visual.fc.weight_scale"] = torch.ones(8, 2, dtype=torch.uint8)
    tensors["model.visual.fc.pre_quant_scale"] = torch.ones(64)
    text = read_config(plain) | {"tie_word_embeddings": tied}
    config = {"model_type": "vlm", "text_config": text} if nested else text
    write_model(tmp_path, tensors, config | {"quantization_config": packer.config()})
    assert_logits_match(load(tmp_path, "cpu"), plain)
    assert "model.layers.1.self_attn.o_proj" in kinds(
        load(tmp_path, "cpu", quantize="w8"), tn.torch.Linear
    )


def test_the_scales_of_activations_and_of_the_cache_are_not_needed(tmp_path):
    plain = save_model(tmp_path / "plain", "mixtral")
    ends = ("kv_scale", "k_zero_point", "prob_output_scale", "k_bmm_quantizer._amax")
    scales = {f"model.layers.0.self_attn.{end}": torch.ones(1) for end in ends}
    write_model(tmp_path, load_file(plain / "model.safetensors") | scales, read_config(plain))
    assert_logits_match(load(tmp_path, "cpu"), plain)


def test_loads_on_threads_leave_the_process_as_it_was(tmp_path):
    def state():
        logging = transformers.utils.logging
        patched = transformers.PreTrainedModel.tie_weights, torch.linspace, torch.nn.init.normal_
        return torch.get_default_dtype(), patched, logging.get_verbosity(), sys.stdout

    dtypes = [torch.bfloat16, torch.float16, torch.float32] * 3
    save_model(tmp_path, "qwen3")
    expected = {dtype: load(tmp_path, "cpu", dtype=dtype)(TOKENS).logits for dtype in dtypes[:3]}
    before = state()
    with ThreadPoolExecutor(len(dtypes)) as pool:
        models = list(pool.map(lambda dtype: load(tmp_path, "cpu", dtype=dtype), dtypes))
    assert state() == before
    for model, dtype in zip(models, dtypes, strict=True):
        assert torch.equal(model(TOKENS).logits, expected[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "cuda", torch.device("cuda")])
def test_the_current_gpu_is_the_default(tmp_path, name):
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last):
        model = tn.hf.from_pretrained(save_model(tmp_path, "qwen3"), device=name)
    assert {tensor.device.index for tensor in (*model.parameters(), *model.buffers())} == {last}


def test_generate_with_either_cache_and_compiled(tmp_path, device):
    model = load(save_model(tmp_path, "qwen3"), device, quantize="nvfp4")
    options = {"max_new_tokens": 6, "min_new_tokens": 6, "do_sample": False}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    backend = {"backend": "aot_eager", "mode": None} if device == "cpu" else {}
    compile_config = transformers.CompileConfig(fullgraph=True, **backend)
    compile_config._compile_all_devices = True
    torch.compiler.reset()
    counters.clear()
    for more in (
        {},
        {"cache_implementation": "static", "disable_compile": True},
        {"cache_implementation": "static", "compile_config": compile_config},
    ):
        result = model.generate(TOKENS[:1, :4].to(device), **options, **more)
        at_once = model(result.sequences).logits[0, 3:-1].float()
        assert (torch.cat(result.logits) - at_once).norm() < 1e-2 * at_once.norm()
    assert counters["stats"]["unique_graphs"] > 0
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_q_k_and_v_are_one_call_and_stay_modules(tmp_path, device):
    model = load(save_model(tmp_path, "qwen3"), device, quantize="nvfp4")
    attention, tokens, seen = model.model.layers[0].self_attn, TOKENS.to(device), []
    attention.k_proj.register_forward_hook(lambda _, x, y: seen.append((x[0], y)))
    with RecordedOperators() as operators:
        logits = model(tokens).logits
    assert operators.names.count("turnout.linear_three.default") == 2
    assert operators.names.count("turnout.linear.default") == 2
    x, k = seen[0]
    assert_close(k, tn.linear(x, attention.k_proj.weight).cpu(), LINEAR)
    assert not attention.k_proj(x.zero_()).any()
    assert torch.equal(copy.deepcopy(model)(tokens).logits, logits)

    attention.k_proj.register_forward_pre_hook(lambda _, x: x[0].mul_(0))
    model(tokens)
    assert not seen[-1][1].any()


def test_a_models_state_dict_loads_into_another(tmp_path):
    source = load(save_model(tmp_path, "gpt-oss"), "cpu", quantize="nvfp4")
    target = load(tmp_path, "cpu", quantize="w8")
    target.load_state_dict(source.state_dict())
    assert torch.equal(target(TOKENS).logits, source(TOKENS).logits)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.norm.weight": None}, r"'model\.norm\.weight' is missing"),
        ({"model.layers.0.self_attn.q_proj.weight": None}, r"q_proj\.weight' is missing"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(256)}, r"q_proj\.bias' may change"),
        ({"model.layers.0.extra": torch.ones(2)}, "extra' may change"),
        ({"model.norm.weight_scale": torch.ones(1)}, r"norm\.weight_scale' would change"),
        ({"model.norm.weight": torch.ones(1)}, r"shape \[1\].*\[256\]"),
        ({"model.layers.0.self_attn.q_proj.weight": torch.ones(8, 256)}, r"shape \[8, 256\]"),
        ({"model.layers.1.mlp.experts.2.up_proj.weight": None}, r"experts\.2\.up_proj"),
    ],
)
def test_no_tensor_is_made_up_or_dropped(tmp_path, change, cause):
    tensors = load_file(save_model(tmp_path, "olmoe") / "model.safetensors") | change
    write_model(
        tmp_path, {k: v for k, v in tensors.items() if v is not None}, read_config(tmp_path)
    )
    with pytest.raises(tn.CheckpointError, match=cause):
        load(tmp_path, "cpu", quantize="w8")


def test_what_it_cannot_do_is_refused_by_name(tmp_path):
    model = load(save_model(tmp_path, "mixtral"), "cpu")
    for part in (model, model.model):
        with pytest.raises(ValueError, match="output_router_logits"):
            part(TOKENS, output_router_logits=True)
    with pytest.raises(ValueError, match="int8"):
        load(tmp_path, "cpu", dtype=torch.int8)
    with pytest.raises(ValueError, match="int3"):
        load(tmp_path, "cpu", quantize="int3")
    edit_json(tmp_path / "config.json", {"model_type": "unheard_of"})
    with pytest.raises(tn.CheckpointError, match="unheard_of"):
        load(tmp_path, "cpu")


def test_generate_with_a_config_that_transformers_cannot_read(tmp_path, capsys):
    save_tokenizer(save_model(tmp_path, "deepseek"))
    yarn = {"type": "yarn", "factor": 1, "original_max_position_embeddings": 4096}
    edit_json(tmp_path / "config.json", {"rope_parameters": yarn})
    command = ["generate", str(tmp_path), "--prompt", "w5", "--max-tokens", "3", "--device", "cpu"]
    assert main(command) == 0
    expected = capsys.readouterr().out
    own_code = {"model_type": "kimi_k2", "auto_map": {"AutoConfig": "absent.Config"}}
    edit_json(tmp_path / "config.json", own_code)
    assert main(command) == 0
    assert capsys.readouterr().out == expected


def test_the_generate_command(tmp_path, capsys):
    folder = save_model(tmp_path, "mixtral")
    command = [
        "generate",
        str(folder),
        "--prompt",
        "w5 w6",
        "--device",
        "cpu",
        "--dtype",
        "float32",
    ]
    assert main(command) == 1
    assert "has no tokenizer" in capsys.readouterr().err

    tokenizer = save_tokenizer(folder)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    for flags, prompt in (([], [30, 5, 6, 31]), (["--raw"], [5, 6])):
        tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=5)[0, len(prompt) :]
        capsys.readouterr()
        assert main([*command, *flags, "--max-tokens", "5"]) == 0
        printed = capsys.readouterr()
        assert printed.out.strip() == tokenizer.decode(tokens)
        assert f"{len(prompt)} read, 5 written" in printed.err
        assert "tokens/s" in printed.err

    assert main([*command, "--max-tokens", "1", "--quantize", "nvfp4", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["new_tokens"], report["tokens_per_second"]) == (1, None)
    assert 0 < report["weight_bytes"] < reference.get_memory_footprint() / 4
    assert main([*command, "--max-tokens", "9999999"]) == 1
    assert "the model's context" in capsys.readouterr().err
