"""What is particular to AWQ, GPTQ and AutoRound, whose tensors have K as their first axis."""

import pytest
import torch
from safetensors.torch import load_file

import turnout as tn
from models import by_module, pack_model, read_config, save_model, write_model
from producers import PRODUCERS, KFirst
from support import MOE, assert_close, random, values_of
from turnout._core import Importer, model_contents

NAME = "model.layers.0.self_attn.q_proj"


def save(folder, config, stored):
    tensors = {f"{NAME}.{suffix}": tensor for suffix, tensor in stored.items()}
    config = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": config}
    return tn.Checkpoint(write_model(folder, tensors, config))


def schemes_of(config, *modules):
    schemes = map(Importer(config).scheme, modules)
    return [scheme and (scheme["format"], scheme["group_size"]) for scheme in schemes]


# The shapes end within the transposition's tiles and tasks, and on their edges.
@pytest.mark.parametrize(
    ("shape", "group"), [((8, 8), -1), ((136, 200), -1), ((520, 160), 32), ((256, 128), 128)]
)
@pytest.mark.parametrize(
    ("packing", "bits", "symmetric", "settings"),
    [
        ("awq", 4, False, {}),
        ("awq", 4, True, {"packing_format": "auto_round:auto_awq"}),
        ("gptq", 4, False, {}),
        ("gptq", 8, True, {"packing_format": "auto_round:auto_gptq"}),
        ("gptq_v2", 4, False, {}),
    ],
)
def test_values_are_exact(device, shape, group, packing, bits, symmetric, settings):
    producer = KFirst(packing, bits, group, symmetric, **settings)
    stored, values = producer.pack(random(*shape))
    tensors = {suffix: tensor.to(device) for suffix, tensor in stored.items()}
    arguments = Importer(producer.config()).codes(NAME, tensors, shape)
    assert ("zero_points" in arguments) != symmetric
    assert torch.equal(values_of(tn.Weight.from_codes(**arguments)), values.double())


@pytest.mark.parametrize(("columns", "group"), [(160, 32), (128, 128), (384, 128), (96, -1)])
@pytest.mark.parametrize("symmetric", [False, True])
@pytest.mark.parametrize("bits", [2, 3, 8])
@pytest.mark.parametrize(
    ("packing", "settings"),
    [("gptq", {}), ("gptq_v2", {}), ("gptq", {"packing_format": "auto_round:auto_gptq"})],
)
def test_other_widths_are_exact(device, columns, group, symmetric, bits, packing, settings):
    producer, shape = KFirst(packing, bits, group, symmetric, **settings), (96, columns)
    stored, values = producer.pack(random(*shape))
    importer = Importer(producer.config())
    wanted = importer.tensors(NAME, shape)
    assert all(tensor.shape == wanted[suffix]["shape"] for suffix, tensor in stored.items())
    arguments = importer.codes(NAME, {k: t.to(device) for k, t in stored.items()}, shape)
    layout = tn.WeightLayout(shape=shape, scale_dtype="float16", **importer.scheme(NAME))
    assert arguments.pop("format") == layout.format == producer.format
    memory = torch.zeros(layout.nbytes, dtype=torch.uint8, device=device)
    layout.pack(memory, **arguments)
    assert torch.equal(values_of(layout.view(memory)), values.double())


@pytest.mark.parametrize("columns", [256, 768])
@pytest.mark.parametrize(
    "producer",
    [
        KFirst("awq", group=256, symmetric=False),
        KFirst("gptq", 8, 256),
        KFirst("gptq", 3, 256, symmetric=False, desc_act=True),
    ],
)
def test_larger_groups_repeat_their_scales(device, producer, columns):
    shape, importer = (32, columns), Importer(producer.config())
    stored, values = producer.pack(random(*shape))
    arguments = importer.codes(NAME, {k: t.to(device) for k, t in stored.items()}, shape)
    weight = tn.Weight.from_codes(**arguments)
    assert weight.group_size == importer.scheme(NAME)["group_size"] == 128
    assert torch.equal(values_of(weight), values.double())


def test_narrow_experts(tmp_path, device):
    producer = KFirst("gptq_v2", 3, 32, symmetric=False)
    plain, folder = save_model(tmp_path / "plain", "qwen3"), tmp_path / "packed"
    pack_model(plain, folder, producer.config(), by_module(producer))
    x = random(9, 256, dtype=torch.bfloat16).to(device)
    found, expected = (tn.Checkpoint(path).moe(1, device=device)(x) for path in (folder, plain))
    assert_close(found, expected.double().cpu(), MOE)


def test_narrow_zeros_in_the_wrong_convention_are_refused(tmp_path):
    stored, _ = KFirst("gptq", 2).pack(random(16, 256))
    with pytest.raises(tn.CheckpointError, match=r"gives a zero of 1.*zeros of 2"):
        save(tmp_path, KFirst("gptq_v2", 2).config(), stored).weight(NAME)


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_desc_act_keeps_its_column_order(tmp_path, device, bits):
    producer = KFirst("gptq", bits, 32, symmetric=False, desc_act=True)
    shape = (64 if bits == 3 else 80, 160)
    stored, values = producer.pack(random(*shape))
    weight = save(tmp_path, producer.config(), stored).weight(NAME, device=device)
    order = torch.from_dlpack(weight.to_codes()["column_order"])
    assert torch.equal(order, stored["g_idx"].argsort(stable=True).int())
    assert not torch.equal(order, order.sort().values)
    assert torch.equal(values_of(weight), values.double())

    importer, tensors = Importer(producer.config()), {k: t.to(device) for k, t in stored.items()}
    arguments = importer.codes(NAME, tensors, shape)
    assert torch.equal(values_of(tn.Weight.from_codes(**arguments)), values.double())


@pytest.mark.parametrize(
    ("order", "cause"),
    [
        (torch.arange(256) // 129, "more than 128 columns in group 0"),
        (torch.arange(256) % 3, "column 2 in group 2, but"),
        (torch.arange(256) % 2 - 1, "column 0 in group -1, but"),
        (None, "no tensor.*g_idx"),
    ],
)
def test_groups_that_cannot_be_sorted_are_refused(tmp_path, order, cause):
    producer = KFirst("gptq", desc_act=True)
    stored = producer.pack(random(16, 256))[0] | {"g_idx": order}
    checkpoint = save(
        tmp_path, producer.config(), {k: t for k, t in stored.items() if t is not None}
    )
    with pytest.raises(tn.CheckpointError, match=cause):
        checkpoint.weight(NAME)
    with pytest.raises(tn.CheckpointError, match=cause):
        model_contents(checkpoint, None, None)


def test_awq_as_compressed_tensors_reads_it():
    from compressed_tensors.entrypoints.convert import AutoAWQConverter as Reader

    generator = torch.Generator().manual_seed(0)
    words, zeros = (
        torch.randint(-(2**31), 2**31, (rows, 5), generator=generator).int() for rows in (256, 2)
    )
    scales = random(2, 40, dtype=torch.float16)
    codes, points = (
        t & 15 for t in Reader.reverse_awq_order(*Reader.unpack_awq(words, zeros, 4), 4)
    )
    values = (codes - points.repeat_interleave(128, 0)) * scales.double().repeat_interleave(128, 0)
    tensors = {"qweight": words, "qzeros": zeros, "scales": scales}
    arguments = Importer(PRODUCERS["awq"].config()).codes(NAME, tensors, (40, 256))
    assert torch.equal(values_of(tn.Weight.from_codes(**arguments)), values.T)


@pytest.mark.parametrize(("group", "static"), [(128, False), (128, True), (-1, False)])
def test_desc_act_loads_if_the_columns_stayed_in_their_groups(tmp_path, group, static):
    producer = KFirst("gptq", group=group, desc_act=True, static_groups=static)
    stored, values = producer.pack(random(16, 256), torch.arange(256))
    checkpoint = save(tmp_path, producer.config(), stored)
    assert model_contents(checkpoint, None, None)["quantized"] == [NAME]
    assert torch.equal(values_of(checkpoint.weight(NAME)), values.double())
    assert "column_order" not in checkpoint.weight(NAME).to_codes()


def test_a_short_last_group_is_refused(tmp_path):
    stored, _ = KFirst("gptq", group=96).pack(random(16, 192))
    with pytest.raises(tn.CheckpointError, match=r"scales'.*192 inputs"):
        save(tmp_path, KFirst("gptq").config(), stored).weight(NAME)


def test_mixed_bits_and_a_bias_of_zeros_on_every_module(tmp_path, device):
    narrow, wide = (KFirst("gptq", bits, packing_format="auto_round:auto_gptq") for bits in (4, 8))
    config = narrow.config() | {"extra_config": {".*(self_attn|shared_expert).*": {"bits": 8}}}

    def pack(name, tensor):
        packed = by_module(narrow if ".experts." in name else wide)(name, tensor)
        if packed:
            packed[0][name.removesuffix("weight") + "bias"] = torch.zeros(len(tensor)).half()
        return packed

    plain, folder = save_model(tmp_path / "plain", "qwen3"), tmp_path / "packed"
    pack_model(plain, folder, config, pack)
    assert tn.Checkpoint(folder).weight(NAME).format == "w8"
    tokens = torch.arange(9)[None]
    found, expected = (
        tn.hf.from_pretrained(path, device="cpu", dtype=torch.float32)(tokens).logits
        for path in (folder, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)

    tensors = load_file(folder / "model.safetensors")
    for module in (NAME, "model.layers.1.mlp.experts.2.up_proj"):
        bias = {f"{module}.bias": tensors[f"{module}.bias"] + 1}
        changed = write_model(tmp_path / "changed", tensors | bias, read_config(folder))
        with pytest.raises(tn.CheckpointError, match=rf"{module}\.bias.*change the result"):
            tn.hf.from_pretrained(changed, device=device)


def test_awq_skips_modules_by_any_part_of_their_name():
    config = PRODUCERS["awq"].config() | {"modules_to_not_convert": ["layers.0.", "shared"]}
    modules = ["m.layers.0.q", "m.layers.1.shared_expert.up", "m.layers.1.mlp.gate", "lm_head"]
    assert schemes_of(config, *modules, "visual.blocks.1.qkv") == [None] * 5
    assert schemes_of(config, "m.layers.10.q") == [("w4", 128)]


def test_gptq_chooses_by_dynamic():
    dynamic = {r"+:.*\.1\.": {"bits": 8}, r".*\.2\.": {"group_size": 32}, "-:.*k$": {}}
    config = KFirst("gptq", dynamic=dynamic, lm_head=True).config()
    modules = ["m.0.q", "m.1.q", "m.2.q", "m.1.k", "lm_head"]
    assert schemes_of(config, *modules) == [("w4", 128), ("w8", 128), ("w4", 32), None, ("w4", 128)]
    with pytest.raises(tn.CheckpointError, match=r"both match 'm\.1\.2\.q'"):
        schemes_of(config, "m.1.2.q")
    config["modules_in_block_to_quantize"] = [["attn.q"], ["mlp.up"]]
    assert schemes_of(config, "m.0.attn.q", "m.0.attn.v") == [("w4", 128), None]


def test_auto_round_chooses_by_extra_config():
    extra = {"m.0.gate": {"bits": 8}, "m.0.experts": {"group_size": 64}, "lm_head": {}}
    extra |= {r"shared\.": {"bits": 16, "data_type": "float"}, "m.0.shared.up": {"bits": 8}}
    config = PRODUCERS["auto-round"].config() | {"sym": True, "extra_config": extra}
    expected = {
        "m.0.gate": ("w8", 32),
        "m.0.gate_proj": ("w4", 32),
        "m.0.experts.7.up": ("w4", 64),
        "m.0.shared.up": ("w8", 32),
        "m.0.shared.down": None,
        "lm_head": ("w4", 32),
        "other.0.q": None,
    }
    for blocks in ("n,m", ["n", "m"]):
        config["block_name_to_quantize"] = blocks
        assert schemes_of(config, *expected) == list(expected.values())


def test_a_symmetric_module_among_asymmetric_ones_keeps_its_zero_points():
    producer = KFirst("gptq", dynamic={"other": {"sym": False}})
    stored, values = producer.pack(random(8, 256))
    importer = Importer(producer.config())
    arguments = importer.codes(NAME, stored, (8, 256))
    assert importer.scheme(NAME)["zero_points"]
    assert "zero_points" in arguments
    assert torch.equal(values_of(tn.Weight.from_codes(**arguments)), values.double())


@pytest.mark.parametrize(
    ("producer", "change", "cause"),
    [
        ("awq", {"version": "gemv_fast"}, 'version is "gemv_fast"'),
        ("awq", {"backend": "llm-awq"}, 'backend is "llm-awq"'),
        ("awq", {"pack_method": "order"}, 'pack_method is "order"'),
        ("awq", {"export": {"pack_method": "order"}}, 'export.pack_method is "order"'),
        ("awq", {"bits": 8, "zero_point": False}, "has bits 8"),
        ("gptq", {"bits": 6}, "has bits 6"),
        ("gptq", {"group_size": 16}, "group_size 16"),
        ("gptq", {"format": "marlin"}, 'format is "marlin"'),
        ("gptq", {"is_marlin_format": True}, "is_marlin_format"),
        ("gptq", {"checkpoint_format": "gptq_v2"}, "contradicts checkpoint_format"),
        ("gptq", {"adapter": {"name": "lora"}}, "adapter changes"),
        ("gptq", {"dynamic": {"up": {"bits": 1}}}, "dynamic.up has bits 1"),
        ("auto-round", {"packing_format": "auto_round:fp8"}, 'is "auto_round:fp8"'),
        ("auto-round", {"data_type": "mx_fp"}, 'data_type is "mx_fp"'),
        ("auto-round", {"rotation_config": {"block_size": 32}}, "rotation_config changes"),
        ("auto-round", {"extra_config": {"up": {"bits": 5}}}, "extra_config.up has bits 5"),
    ],
)
def test_what_no_format_holds_is_refused_by_name(producer, change, cause):
    with pytest.raises(tn.CheckpointError, match=cause):
        Importer(PRODUCERS[producer].config() | change)
