"""What `save_pretrained` writes, and the formats by part and from FP8 of `turnout quantize`."""

import json
import shutil

import pytest
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from compressed_tensors.utils.match import is_match

import turnout as tn
from models import FAMILIES, by_module, pack_model, read_config, save_model, write_model
from moe_types import save_shrunk
from producers import KFirst, Mlx, ModelOpt
from support import random, values_of
from test_written_models import (
    MISREAD,
    SMALL,
    TOKENS,
    assert_same_as_at_load,
    assert_same_logits,
    assert_transformers_reads,
    quantized,
    save_small,
    tensors_in,
)
from turnout._core import Importer
from turnout.cli import main

# A matrix whose rows are one group is packed in another way when it is loaded, which may change the
# last bits of a product.
WIDE = SMALL | {
    "hidden_size": 256,
    "head_dim": 128,
    "intermediate_size": 256,
    "num_experts_per_tok": 2,
}
BY_PART = {
    "layers.0.*.experts": ("fp8", -1),
    "experts": "mxfp4",
    "layers.1.*.q_proj": ("w4", 64),
    "k_proj": "fp8",
    "v_proj": "mxfp8",
    "o_proj": None,
    "lm_head": "nvfp4",
    "embed_tokens": "w8",
    "*": ("w8", -1),
}
AS_WORDS = (
    "layers.0.*.experts=fp8:-1,experts=mxfp4,layers.1.*.q_proj=w4:64,k_proj=fp8,v_proj=mxfp8,"
    "o_proj=none,lm_head=nvfp4,embed_tokens=w8,*=w8:-1"
)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    root = tmp_path_factory.mktemp("sources")
    save_small(root / "wide", "llama", **WIDE)
    save_small(root / "wide-moe", "mixtral", **WIDE, num_local_experts=4)
    return lambda name: root / name if (root / name).exists() else save_model(root / name, name)


def load(folder, quantize=None, device="cpu"):
    return tn.hf.from_pretrained(folder, quantize, device)


def assert_saves(model, out, **options):
    model.save_pretrained(out, **options)
    again, tokens = load(out, device=model.device), TOKENS.to(model.device)
    assert [type(one) for one in again.modules()] == [type(one) for one in model.modules()]
    state = again.state_dict()
    for name, tensor in model.state_dict().items():
        assert torch.equal(state.pop(name), tensor), name
    assert not state
    assert torch.equal(again(tokens).logits, model(tokens).logits)
    return out


def assert_compressed_tensors_reads(out):
    """Its own matching finds each module's one scheme, and its decoder gives Turnout's values."""
    settings, tensors = read_config(out)["quantization_config"], tensors_in(out)
    settings.pop("quantization_config", None)
    config, checkpoint = QuantizationConfig.model_validate(settings), tn.Checkpoint(out)
    names = [key.removesuffix(".weight_scale") for key in tensors if key.endswith(".weight_scale")]
    assert names
    for name in names:
        module = torch.nn.Linear(1, 1, bias=False)
        found = [
            (target == "Linear", number)
            for number, scheme in config.config_groups.items()
            for target in scheme.targets
            if is_match(name, module, target, config.ignore)
        ]
        (group,) = {number for by_class, number in found if by_class == min(found)[0]}
        scheme = config.config_groups[group]
        own = {k[len(name) + 1 :]: v for k, v in tensors.items() if k.startswith(f"{name}.weight")}
        values = BaseCompressor.get_value_from_registry(scheme.format).decompress(own, scheme)
        expected = values_of(checkpoint.weight(name))
        assert (values["weight"] - expected).norm() <= 2**-8 * expected.norm(), name


@pytest.mark.parametrize("family", [*sorted(set(FAMILIES) - {"qwen3-plain"}), "dense", "neox"])
def test_every_family_loads_again_to_the_same_bits(tmp_path, source, family):
    assert_saves(load(source(family), "mixed"), tmp_path)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("phimoe", {"num_local_experts": 4, "intermediate_size": 160}),
        ("granitemoeshared", {"num_local_experts": 4, "shared_intermediate_size": 160}),
        ("hunyuan_v1_moe", {"num_experts": 4, "moe_topk": 2}),
        (
            "qwen2_moe",
            {
                "num_experts": 4,
                "moe_intermediate_size": 160,
                "shared_expert_intermediate_size": 160,
            },
        ),
    ],
)
@pytest.mark.parametrize("format", [None, "fp8", "nvfp4"])
def test_other_types_and_padded_widths(tmp_path, model_type, settings, format):
    model = save_small(tmp_path / "model", model_type, **WIDE | settings)
    assert_saves(load(model, format), tmp_path / "out")


def test_a_mixture_of_every_format(tmp_path, source, device):
    saved = assert_saves(load(source("qwen2"), BY_PART, device), tmp_path / "saved")
    written = quantized(source("qwen2"), tmp_path / "written", AS_WORDS)
    assert_same_as_at_load(written, source("qwen2"), BY_PART)
    for out in (saved, written):
        assert_compressed_tensors_reads(out)
    with pytest.raises(KeyError, match=MISREAD):
        transformers.AutoModelForCausalLM.from_pretrained(saved)


def test_mixed_gives_a_deep_model_8_bits_at_both_ends(tmp_path):
    sizes = SMALL | {"num_hidden_layers": 16, "num_local_experts": 2}
    folder = save_small(tmp_path / "model", "mixtral", **sizes)
    written = quantized(folder, tmp_path / "written", "mixed")
    assert_same_as_at_load(written, folder, "mixed")
    assert_compressed_tensors_reads(written)
    name = "model.layers.{}.block_sparse_moe.experts.0.w2"
    groups = read_config(written)["quantization_config"]["config_groups"].values()
    assert ["Linear" in group["targets"] for group in groups] == [False, True]
    formats = [tn.Checkpoint(written).weight(name.format(layer)).format for layer in range(16)]
    assert formats == ["w8", *["nvfp4"] * 14, "w8"]


def test_a_packed_table_stays_tied(tmp_path, source):
    assert_saves(load(source("dense"), {"embed_tokens": "w8"}), tmp_path)
    assert not any("lm_head" in name for name in tensors_in(tmp_path))


def test_zero_points_are_saved(tmp_path, source):
    written = quantized(source("mixtral"), tmp_path / "written", "w4 --zero-points")
    saved = tensors_in(assert_saves(load(written), tmp_path / "saved"))
    assert all(torch.equal(saved[name], one) for name, one in tensors_in(written).items())


@pytest.mark.parametrize(
    ("family", "words", "quantize"),
    [
        ("wide", "fp8", "fp8"),
        ("dense", "mxfp4", "mxfp4"),
        ("dense", "mxfp8", "mxfp8"),
        ("dense", "mlp=nvfp4,q_proj=fp8,*=w8", {"mlp": "nvfp4", "q_proj": "fp8", "*": "w8"}),
        ("qwen3", "mxfp4", "mxfp4"),
        ("qwen3", "*=fp8:-1", {"*": ("fp8", -1)}),
        ("qwen2", "experts=w4,*=w8", {"experts": "w4", "*": "w8"}),
        ("mixtral", "experts=w8,*=w4", {"experts": "w8", "*": "w4"}),
    ],
)
def test_transformers_reads_both_writers(tmp_path, source, family, words, quantize):
    written = quantized(source(family), tmp_path / "written", words)
    assert_same_as_at_load(written, source(family), quantize)
    load(source(family), quantize).save_pretrained(tmp_path / "saved")
    for out in (written, tmp_path / "saved"):
        assert_same_logits(assert_transformers_reads(out, source(family)), out)


@pytest.mark.parametrize("format", ["mixed", "fp8"])
def test_transformers_raises_for_experts_that_it_would_misread(tmp_path, source, format):
    out = quantized(source("wide-moe"), tmp_path, format)
    assert_same_as_at_load(out, source("wide-moe"), format)
    assert_compressed_tensors_reads(out)
    with pytest.raises(KeyError, match=MISREAD):
        transformers.AutoModelForCausalLM.from_pretrained(out)


def test_it_writes_the_model_as_it_now_is(tmp_path, source):
    model = load(source("qwen3"), "w8")
    model.model.norm.weight.mul_(2)
    model.model.layers[0].mlp.load_state_dict(model.model.layers[1].mlp.state_dict())
    model.generation_config.max_new_tokens = 7
    (tmp_path / "tokenizer.json").write_text("kept")
    assert_saves(model, tmp_path, max_shard_size="1MB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    assert_saves(load(tmp_path), tmp_path)
    files = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {file.name for file in tmp_path.iterdir()} == files
    assert load(tmp_path).generation_config.max_new_tokens == 7


def test_it_makes_the_folders_above_and_leaves_out_how_to_compile(tmp_path, source):
    model = load(source("qwen3"), "w8")
    model.generation_config.compile_config = transformers.CompileConfig()
    assert_saves(model, tmp_path / "runs" / "first" / "model")


# The reciprocals of floats just above one skip every other float below it.
NO_RECIPROCAL = 1 - 2**-24


class ModelOptWithoutReciprocal(ModelOpt):
    def pack(self, matrix):
        stored, values = super().pack(matrix)
        return stored | {"weight_scale_2": torch.tensor(NO_RECIPROCAL * 2**-14)}, values


@pytest.mark.parametrize(
    "producer",
    [
        ModelOptWithoutReciprocal(),
        KFirst("gptq", group=32, desc_act=True),
        KFirst("gptq_v2", bits=3, group=64, symmetric=False, desc_act=True),
        KFirst("gptq", bits=2, symmetric=False),
        KFirst("gptq_v2", bits=8, group=32, symmetric=False),
        Mlx(bits=3, group_size=64),
        Mlx(bits=6, group_size=32),
    ],
    ids=lambda one: "-".join(str(value) for value in one.config().values())[:40],
)
def test_a_producers_own_tensors_come_back(tmp_path, source, producer):
    plain, packed = shutil.copytree(source("wide-moe"), tmp_path / "plain"), tmp_path / "packed"
    pack_model(plain, packed, producer.config(), by_module(producer))
    out = assert_saves(load(packed), tmp_path / "out")
    stored, saved = tensors_in(packed), tensors_in(out)
    assert set(saved) == {name for name in stored if not name.endswith("input_scale")}
    for name, tensor in saved.items():
        assert (tensor.dtype, tensor.shape) == (stored[name].dtype, stored[name].shape), name
        assert torch.equal(*(one.flatten().view(torch.uint8) for one in (tensor, stored[name])))
    assert_its_config_declares(out)


def assert_its_config_declares(out):
    """An engine allocates by the config alone."""
    importer, checkpoint = Importer(read_config(out)["quantization_config"]), tn.Checkpoint(out)
    tensors = tensors_in(out)
    for module in {name.rpartition(".")[0] for name in tensors if "norm" not in name}:
        weight = checkpoint.weight(module)
        kind = "Embedding" if "embed" in module else "Linear"
        scheme = importer.scheme(module, module_class=kind)
        assert (scheme or {"format": "bf16"})["format"] == weight.format, module
        wanted = importer.tensors(module, weight.shape, module_class=kind) if scheme else {}
        for suffix, entry in wanted.items():
            assert suffix == "input_scale" or tensors[f"{module}.{suffix}"].shape == entry["shape"]


def with_unwritable_reciprocal():
    codes = tn.quantize(random(256, 256), "nvfp4").to_codes()
    return tn.Weight.from_codes("nvfp4", **codes | {"global_scale": torch.tensor(NO_RECIPROCAL)})


def with_column_order():
    codes = tn.quantize(random(256, 256), "w4").to_codes()
    order = torch.arange(256).view(32, 8).T.flatten()
    return tn.Weight.from_codes("w4", **codes, column_order=order)


@pytest.mark.parametrize(
    ("method", "odd_one", "formats"),
    [
        ("modelopt", with_unwritable_reciprocal, ["fp8", ("fp8", -1), "mxfp8", "mxfp4"]),
        ("gptq", with_column_order, [("w8", 64), ("w4", -1), ("w8", -1), "w4"]),
        (None, None, ["affine5", "mxfp4", "mxfp8", ("affine2", 128)]),
    ],
)
def test_mixtures_in_the_other_layouts(tmp_path, source, device, method, odd_one, formats):
    parts = dict(zip(("lm_head", "q_proj", "v_proj", "experts"), formats, strict=True))
    model = load(source("wide-moe"), parts, device)
    if odd_one:
        model.model.layers[0].self_attn.o_proj = tn.torch.Linear(odd_one().to(device))
    model.save_pretrained(tmp_path)
    assert read_config(tmp_path)["quantization_config"].get("quant_method") == method
    tokens = TOKENS.to(device)
    again, logits = load(tmp_path, device=device)(tokens).logits, model(tokens).logits
    # Under desc_act the experts load with a column order, for which a GPU has other kernels.
    share = 0.02 if method == "gptq" and device != "cpu" else 0
    assert (again - logits).float().norm() <= share * logits.float().norm()
    assert_its_config_declares(tmp_path)


def test_what_cannot_be_exact_is_refused_before_anything_is_written(tmp_path, source):
    model, out = load(source("dense"), {"mlp": "mxfp4", "*": "w8"}), tmp_path / "out"
    parts = [tn.quantize(random(128, 256) * factor, "nvfp4") for factor in (1, 3)]
    rows = tn.Weight.from_codes("fp8", torch.zeros(256, 256).byte(), random(256, 2).abs())
    for weight, cause in (
        (tn.quantize(random(256, 256), "affine3"), "is affine.*For MLX, .* is w8"),
        (with_unwritable_reciprocal(), "reciprocal of no float.*For ModelOpt, .* is w8"),
        (tn.Weight.concat(parts), "different global scales"),
        (rows, "128x128 blocks"),
        (with_column_order(), "desc_act.*For GPTQ, .* is mxfp4"),
    ):
        model.model.layers[1].self_attn.o_proj = tn.torch.Linear(weight)
        with pytest.raises(ValueError, match=rf"layers\.1\.self_attn\.o_proj.*{cause}"):
            model.save_pretrained(out)
    with pytest.raises(ValueError, match="variant"):
        model.save_pretrained(out, variant="small")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("model_type", ["dbrx", "jetmoe"])
def test_stacks_that_have_no_layout_are_refused(tmp_path, model_type):
    model = load(save_shrunk(tmp_path / "model", model_type), "w8")
    with pytest.raises(ValueError, match=r"\.0\..*stack"):
        model.save_pretrained(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def as_published_fp8(folder, out):
    """DeepSeek's layout, and a model of the values that it stands for."""
    written = quantized(folder, out / "written", "fp8")
    checkpoint, config = tn.Checkpoint(written), read_config(folder)
    stored, values = {}, {}
    for name, tensor in tensors_in(written).items():
        stored[name + "_inv" * name.endswith("_scale")] = tensor
        if not name.endswith("_scale"):
            is_fp8 = tensor.dtype == torch.float8_e4m3fn
            values[name] = values_of(checkpoint.weight(name)).float() if is_fp8 else tensor
    settings = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
    return write_model(out / "fp8", stored, settings | config), write_model(
        out / "plain", values, config
    )


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "w4"])
def test_fp8_is_quantized_again_as_its_values_would_be(tmp_path, source, format):
    fp8, plain = as_published_fp8(source("deepseek"), tmp_path)
    out = quantized(fp8, tmp_path / "out", format)
    expected = quantized(plain, tmp_path / "expected", format)
    assert (out / "model.safetensors").read_bytes() == (expected / "model.safetensors").read_bytes()
    assert read_config(out) == read_config(expected)
    assert "weight_block_size" not in (out / "config.json").read_text()


def test_fp8_stays_where_it_would_get_8_bits(capsys, tmp_path, source):
    fp8, _ = as_published_fp8(source("qwen3"), tmp_path)
    capsys.readouterr()
    out = quantized(fp8, tmp_path / "out", "experts=nvfp4,*=w8 --json")
    assert json.loads(capsys.readouterr().out)["formats"] == {"fp8": 8, "nvfp4": 36}
    name = "model.layers.1.self_attn.q_proj"
    assert torch.equal(*(values_of(tn.Checkpoint(one).weight(name)) for one in (out, fp8)))
    assert load(out)(TOKENS).logits.isfinite().all()
    assert main(["quantize", str(fp8), str(tmp_path / "no"), "--format", "w8"]) == 1
    assert "only to 4 bits" in capsys.readouterr().err


def test_a_pattern_that_decides_nothing_is_refused(capsys, tmp_path, source):
    words = ["quantize", str(source("qwen3")), str(tmp_path / "out"), "--format"]
    assert main([*words, "exprets=w4,*=w8"]) == 1
    assert "'exprets'" in capsys.readouterr().err
    for bad in ("experts=int3", "w9", "a=w4,a=w8", "a=none:4"):
        with pytest.raises(SystemExit):
            main([*words, bad])
        assert bad.split(",")[-1] in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
