"""The importers on plain tensors from the producers' own packers, used as an engine does."""

import json

import pytest
import torch

import turnout as tn
from models import write_model
from producers import PRODUCERS, pack_gpt_oss
from support import random, values_of
from turnout._core import Importer

NAME = "model.layers.0.mlp.experts.0.up_proj"
SHAPE = (256, 512)


def assert_holds(arguments, values, producer):
    # compressed-tensors rounds the NVFP4 values that it reads back to bfloat16.
    precision = 2**-8 if producer == "ct-nvfp4" else 2**-22
    found = values_of(tn.Weight.from_codes(**arguments))
    torch.testing.assert_close(found, values.double(), rtol=precision, atol=0)


def packed(producer, shape=SHAPE, device="cpu", gain=1):
    """The importer, the producer's tensors in the parameters that it declares, and their values."""
    importer = Importer(PRODUCERS[producer].config())
    stored, values = PRODUCERS[producer].pack(random(*shape, seed=gain) * gain)
    wanted = importer.tensors(NAME, shape)
    assert {k for k, entry in wanted.items() if entry["required"]} <= set(stored) <= set(wanted)
    tensors = {}
    for suffix, tensor in stored.items():
        entry = wanted[suffix]
        if tensor.numel() > 1:
            assert tensor.shape == entry["shape"], suffix
        parameter = tensor.reshape(entry["shape"]).to(device, getattr(torch, entry["dtype"]))
        assert torch.equal(parameter.cpu().double().flatten(), tensor.double().flatten()), suffix
        tensors[suffix] = torch.nn.Parameter(parameter, requires_grad=False)
    return importer, tensors, values


@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_whole_matrix_is_viewed_where_it_lies(device, producer):
    importer, tensors, values = packed(producer, device=device)
    arguments = importer.codes(NAME, tensors, SHAPE)
    if "qweight" not in tensors:  # That one has to be transposed.
        codes = tensors.get("weight_packed", tensors.get("weight"))
        assert arguments["codes"].ptr == codes.data_ptr()
    assert arguments["scales"].ptr in {tensor.data_ptr() for tensor in tensors.values()}
    assert {view.device for key, view in arguments.items() if key != "format"} == {device}
    del tensors
    assert_holds(arguments, values, producer)
    assert importer.scheme(NAME) == {
        "format": PRODUCERS[producer].format,
        "group_size": tn.Weight.from_codes(**arguments).group_size,
        "zero_points": "zero_points" in arguments,
    }


@pytest.mark.parametrize(("axis", "key"), [(0, "output_dim"), (1, "input_dim")])
@pytest.mark.parametrize("producer", PRODUCERS)
def test_a_tensor_parallel_slice(device, producer, axis, key):
    importer, tensors, values = packed(producer, device=device)
    half = values.chunk(2, axis)[1]
    wanted = importer.tensors(NAME, half.shape)
    for suffix, tensor in tensors.items():
        if (dim := wanted[suffix][key]) is not None:
            assert tensor.shape[dim] * wanted[suffix]["block"][axis] == SHAPE[axis]
            tensors[suffix] = tensor.chunk(2, dim)[1]
        assert tensors[suffix].shape == wanted[suffix]["shape"]
    assert_holds(importer.codes(NAME, tensors, half.shape), half, producer)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_merged_projections_keep_their_own_scales(device, producer):
    rows = [256, 128, 128]
    parts = [
        packed(producer, (n, 256), device, gain) for n, gain in zip(rows, (1, 9, 3), strict=True)
    ]
    importers, tensors, values = zip(*parts, strict=True)
    wanted = importers[0].tensors(NAME, (512, 256))
    merged = {
        k: torch.cat([torch.atleast_1d(t[k]) for t in tensors], wanted[k]["output_dim"] or 0)
        for k in tensors[0]
    }
    arguments = importers[0].codes(NAME, merged, (512, 256), parts=rows)
    assert_holds(arguments, torch.cat(values), producer)


@pytest.mark.parametrize("producer", PRODUCERS)
def test_one_expert_of_a_stack(device, producer):
    experts = [packed(producer, (128, 256), device, gain) for gain in (1, 5, 2)]
    importers, tensors, values = zip(*experts, strict=True)
    stack = {k: torch.stack([t[k] for t in tensors]) for k in tensors[0]}
    wanted = importers[0].tensors(NAME, (3, 128, 256))
    assert all(tensor.shape == wanted[k]["shape"] for k, tensor in stack.items())
    assert_holds(importers[0].codes(NAME, stack, (3, 128, 256), expert=1), values[1], producer)


def test_gpt_oss_blocks(device):
    name, importer = "model.layers.0.mlp.experts.down_proj", Importer({"quant_method": "mxfp4"})
    stored, values = pack_gpt_oss(name, random(3, 96, 64))
    tensors = {key.removeprefix(name): tensor.to(device) for key, tensor in stored.items()}
    wanted = importer.tensors(name, (3, 64, 96))
    assert {k: t.shape for k, t in tensors.items()} == {k: e["shape"] for k, e in wanted.items()}
    assert_holds(importer.codes(name, tensors, (3, 64, 96), expert=2), values[2].T, "")
    sliced = {key: tensor[1, :, 1:] for key, tensor in tensors.items()}
    assert_holds(importer.codes(name, sliced, (64, 64)), values[1].T[:, 32:], "")
    assert importer.scheme("model.layers.0.self_attn.q_proj") is None


def test_fp8_scales_that_are_exponents(device):
    importer, tensors, _ = packed("fp8-blocks", device=device)
    powers = 2.0 ** torch.arange(-4, 4).view(2, 4)
    tensors["weight_scale_inv"] = powers.to(torch.float8_e8m0fnu).to(device)
    values = tensors["weight"].cpu().float() * torch.kron(powers, torch.ones(128, 128))
    assert_holds(importer.codes(NAME, tensors, SHAPE), values, "")


@pytest.mark.parametrize(
    "config", [None, *(PRODUCERS[p].config() for p in ("modelopt", "fp8-blocks"))]
)
def test_an_unquantized_module(config):
    importer, matrix = Importer(config), random(8, 32, dtype=torch.float16)
    assert importer.scheme("lm_head") is None
    wanted = importer.tensors("lm_head", (8, 32), dtype=torch.float16)
    assert {k: (e["dtype"], e["shape"]) for k, e in wanted.items()} == {
        "weight": ("float16", (8, 32))
    }
    tensors = {"weight": matrix, "bias": random(8)}
    assert_holds(importer.codes("lm_head", tensors, (8, 32)), matrix, "")


def formats_of(config, *modules):
    schemes = map(Importer(json.dumps(config)).scheme, modules)
    return [scheme and scheme["format"] for scheme in schemes]


def test_compressed_tensors_chooses_the_group_that_its_library_does():
    from compressed_tensors.utils import is_match, match_targets

    targets = {
        "ct-w4a16": ["Linear"],
        "ct-fp8-row": [r"re:.*self_attn\.[qk]"],
        "ct-w8a16": ["a.self_attn.k"],
    }
    groups = {
        p: PRODUCERS[p].config()["config_groups"]["group_0"] | {"targets": t, "format": None}
        for p, t in targets.items()
    }
    config = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    config |= {"config_groups": groups, "ignore": ["re:(?!a).*gate$", "a.mlp.up", "re:self"]}
    modules = ["a.self_attn.q", "a.self_attn.k", "a.self_attn.v", "a.mlp.up", "a.mlp.up_proj"]
    modules += ["a.gate", "b.gate", "b.gate_proj"]
    format_for = {t[0]: PRODUCERS[p].format for p, t in targets.items()}
    linear = torch.nn.Linear(1, 1)
    assert formats_of(config, *modules) == [
        None
        if is_match(name, linear, config["ignore"])
        else format_for[match_targets(name, linear, format_for)[0]]
        for name in modules
    ]
    assert Importer(config).scheme("a.embed", module_class="Embedding") is None


def test_globs_match_whole_words():
    modules = ["lm_head", "m.1.mlp.gate", "m.1.mlp.gate_proj", "m.2.attn.q", "m.20.attn.q"]
    globs = ["lm_head", "m.*.mlp.gate", "m.2"]
    side_file = {"quantization": {"quant_algo": "FP8", "exclude_modules": globs}}
    fp8 = {"quant_method": "fp8", "modules_to_not_convert": globs}
    for config in (side_file, fp8):
        assert formats_of(config, *modules) == [None, None, "fp8", None, "fp8"]


def test_modelopt_in_mixed_precision():
    layers = {"m.experts": {"quant_algo": "NVFP4"}, "m.q": {"quant_algo": "FP8"}}
    config = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    assert formats_of(config, "m.experts.3.up", "m.q", "m.k") == ["nvfp4", "fp8", None]
    layers["m.k"] = {"quant_algo": "INT4_AWQ"}
    with pytest.raises(tn.CheckpointError, match=r"m\.k\.quant_algo is \"INT4_AWQ\""):
        formats_of(config, "m.k")


def test_modelopt_blocks_of_another_size_are_refused():
    entry = {"quant_algo": "fp8_pb_wo", "group_size": 100}
    for config in (entry, {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"m": entry}}):
        with pytest.raises(tn.CheckpointError, match="group_size is 100"):
            Importer(config)


def test_bytes_load_at_8_bits_if_the_config_has_both_widths():
    _, tensors, values = packed("ct-w4a8")
    config = PRODUCERS["ct-w4a8"].config()
    wider = PRODUCERS["ct-w8a16"].config()["config_groups"]["group_0"]
    config["config_groups"]["wider"] = wider | {"targets": ["other"]}
    arguments = Importer(config).codes(NAME, tensors, SHAPE)
    assert [arguments["format"]] == formats_of(config, NAME) == ["w8"]
    assert_holds(arguments, values, "")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"actorder": "group"}, 'actorder "group"'),
        ({"type": "float", "num_bits": 8, "group_size": 32}, "group_size 32"),
        ({"num_bits": 3}, "num_bits 3"),
        ({"group_size": 48}, "group_size 48"),
    ],
)
def test_a_scheme_that_does_not_load_is_refused_before_any_tensor(change, cause):
    config = PRODUCERS["ct-w4a16"].config()
    config["config_groups"]["group_0"]["weights"] |= change
    with pytest.raises(tn.CheckpointError, match=f"{NAME}.*{cause}"):
        Importer(config).scheme(NAME)


@pytest.mark.parametrize("producer", ["modelopt", "awq", "gptq", "fp8-blocks", "ct-w4a16"])
def test_rotations_are_refused_under_any_quant_method(producer):
    config = PRODUCERS[producer].config()
    for change, key in [
        ({"rotation_config": {"block_size": 32}}, "rotation_config"),
        ({"transform_config": {"config_groups": {}}}, "transform_config"),
        ({"rotation": "hadamard"}, "rotation"),
        ({"spinquant_config": {"r4": True}}, "spinquant_config.r4"),
        ({"spinquant_config": {"r1": True, "online_r1_rotation": True}}, "online_r1_rotation"),
    ]:
        with pytest.raises(tn.CheckpointError, match=f"{key} changes what the weights compute"):
            Importer(config | change)
    folded = {"r1": True, "r2": True, "r3": True, "r4": False, "online_r1_rotation": False}
    unset = {"spinquant_config": folded, "transform_config": {}, "rotation": None}
    assert Importer(config | unset).scheme(NAME) == Importer(config).scheme(NAME)


def test_the_rotation_of_an_unquantized_model_is_refused(tmp_path):
    config = {"model_type": "llama", "rotation_config": {"block_size": 32}}
    checkpoint = tn.Checkpoint(write_model(tmp_path, {f"{NAME}.weight": random(8, 32)}, config))
    with pytest.raises(tn.CheckpointError, match="rotation_config changes"):
        checkpoint.weight(NAME)


def test_fp8_scales_that_divide_are_refused():
    config = PRODUCERS["fp8-blocks"].config() | {"weight_scale_semantics": "multiplier"}
    assert Importer(config | {"dynamic": {"-:up": False}}).scheme(NAME)["format"] == "fp8"
    divide = {"weight_scale_semantics": "inverse"}
    for change, cause in [
        (divide, 'weight_scale_semantics is "inverse"'),
        ({"dynamic": {"up": divide}}, 'up.weight_scale_semantics is "inverse"'),
        ({"dynamic": {"up": {"weight_block_size": [96, 128]}}}, r"is \[96,128\]"),
    ]:
        with pytest.raises(tn.CheckpointError, match=cause):
            Importer(config | change)


@pytest.mark.parametrize(("key", "value"), [("expert_dtype", "fp4"), ("store_dtype", "mxfp4")])
def test_4_bit_experts_of_an_fp8_model_are_refused_by_name(key, value):
    importer = Importer(PRODUCERS["fp8-blocks"].config() | {key: value})
    assert importer.scheme("model.layers.0.self_attn.q_proj")["format"] == "fp8"
    with pytest.raises(tn.CheckpointError, match=f'{key} is "{value}"'):
        importer.scheme(NAME)
    with pytest.raises(tn.CheckpointError, match=f'{key} is "{value}"'):
        importer.codes(NAME, {"weight": torch.ones(256, 256).char()}, SHAPE)


def test_other_spellings_of_a_config():
    nested = {"quant_method": "modelopt", "quantization": {"quant_algo": "MXFP8"}}
    assert Importer(nested).scheme(NAME)["format"] == "mxfp8"
    config = PRODUCERS["ct-fp8-blocks"].config()
    expected = Importer(config).scheme(NAME)
    config["config_groups"]["group_0"]["weights"]["block_structure"] = "128x128"
    assert Importer(config).scheme(NAME) == expected


def test_bad_configs_are_refused():
    with pytest.raises(tn.CheckpointError, match='quant_method is "gguf"'):
        Importer({"quant_method": "gguf"})
    with pytest.raises(tn.CheckpointError, match="JSON is invalid"):
        Importer("{")
    with pytest.raises(tn.CheckpointError, match=r"pattern '\(' is invalid"):
        Importer({"quant_method": "compressed-tensors", "ignore": ["re:("]}).scheme(NAME)


@pytest.mark.parametrize(
    ("producer", "change", "options", "cause"),
    [
        ("modelopt", {"pre_quant_scale": torch.ones(512)}, {}, "pre_quant_scale' would change"),
        ("modelopt", {"weight_scale": None}, {}, "weight_scale' is missing"),
        ("modelopt", {"weight_scale_2": torch.ones(3)}, {"parts": [128, 128]}, "one global scale"),
        ("modelopt", {"weight_scale_2": torch.eye(2)[0]}, {"parts": [64, 192]}, "scale_2' is 0"),
        ("modelopt-fp8", {"weight_scale": torch.eye(2)[0]}, {"parts": [64, 192]}, "scale' is 0"),
        ("modelopt", {"weight_scale_2": torch.tensor(torch.nan)}, {}, "scale_2' holds NaN"),
        ("fp8-blocks", {}, {"parts": [64, 192]}, "64 rows cannot be merged"),
        ("ct-w4a16-zeros", {}, {"parts": [4, 252]}, "4 rows cannot be merged"),
        ("ct-w4a8", {"weight_zero_point": torch.ones(256, 4).char()}, {}, "point' would change"),
        ("ct-w4a8-zeros", {"weight_zero_point": None}, {}, "zero_point' is missing"),
        ("modelopt-mxfp8", {"weight_scale": torch.ones(256, 8).byte()}, {}, "per 32 columns"),
        ("modelopt-blocks", {"weight_scale": torch.ones(4, 1, 2, 1)}, {}, "128x128 block"),
        ("awq", {}, {"parts": [4, 252]}, "4 rows cannot be merged"),
        ("awq", {"qzeros": None}, {}, "qzeros' is missing"),
        ("awq", {"qweight": None}, {}, "qweight' is missing"),
        ("awq", {"qzeros": torch.ones(2, 32).int()}, {}, r"qzeros'.*must be \[4, 32\]"),
        ("awq", {"scales": torch.ones(4, 128)}, {}, r"scales'.*must be \[4, 256\]"),
        ("awq", {"lora_A.weight": torch.ones(4, 512)}, {}, "lora_A.weight' would change"),
        ("gptq", {"qzeros": torch.ones(4, 24).int()}, {}, "no whole codes of 3 bits"),
        ("gptq", {"scales": torch.ones(8, 256)}, {}, "no 4-bit scheme"),
        ("gptq", {"g_idx": torch.arange(512) % 4}, {}, "g_idx' puts column 1 in group 1"),
        ("gptq", {"g_idx": torch.arange(4)}, {}, r"g_idx'.*must be \[512\]"),
        ("gptq", {"qzeros": torch.full((4, 32), -1).int()}, {}, "zero of 0 or of 16"),
        ("gptq", {"qzeros": torch.full((4, 32), 0x77778777).int()}, {}, "zero of 9.*symmetric"),
        ("gptq-8", {"qzeros": torch.full((8, 64), 0x7F7F7F7F).int()}, {}, "zero of 127"),
        ("ct-w4a16", {"weight_g_idx": torch.arange(512)}, {}, "g_idx' would change"),
        ("ct-w4a16", {"weight_packed": torch.ones(64, 256).int().T}, {}, "must be contiguous"),
    ],
)
def test_bad_tensors_are_refused_by_name(device, producer, change, options, cause):
    importer, tensors, _ = packed(producer)
    tensors = {k: t.to(device) for k, t in (tensors | change).items() if t is not None}
    with pytest.raises(tn.CheckpointError, match=cause):
        importer.codes(NAME, tensors, SHAPE, **options)


def test_bad_arguments_are_refused():
    importer, tensors, _ = packed("modelopt")
    with pytest.raises(ValueError, match=r"24 columns.*group of 16"):
        importer.tensors(NAME, (8, 24))
    with pytest.raises(ValueError, match=r"shape is \[8\]"):
        importer.tensors(NAME, (8,))
    with pytest.raises(tn.CheckpointError, match=r"\[256, 512\].*\[256, 256\]"):
        importer.codes(NAME, tensors, (256, 256))
    with pytest.raises(ValueError, match=r"parts is \[1, 2\]"):
        importer.codes(NAME, tensors, SHAPE, parts=[1, 2])
    with pytest.raises(ValueError, match="expert is 2"):
        importer.codes(NAME, tensors, (2, *SHAPE), expert=2)


def test_family_traits_name_what_transformers_has():
    from transformers import CONFIG_MAPPING

    assert tn._core.family_traits("kimi_k2")["model_type"] == "deepseek_v3" in CONFIG_MAPPING
    types = ["llama", "gemma2", "gpt_oss", "llama4_text", "qwen3_5_moe_text"]
    traits = [tn._core.family_traits(name) for name in types]
    assert [t["model_type"] for t in traits] == types
    assert [t["shares_qkv_input"] for t in traits] == [True, False, False, True, True]
    assert [t["returns_scores"] for t in traits] == [False, False, True, True, False]
    assert tn._core.block_names() == {"mlp", "block_sparse_moe", "feed_forward", "mixer"}
