"""MLX's checkpoints, packed and decoded by MLX itself."""

import re

import pytest
import torch
from safetensors.torch import load_file

import turnout as tn
from models import assert_matches_transformers, read_config, save_model, write_model
from moe_types import errors, load, own_model, save_shrunk
from producers import pack_mlx
from support import random, values_of
from turnout._core import Importer, model_contents
from turnout.cli import main

NAME = "model.layers.0.self_attn.q_proj"
AFFINE = [(2, 64), (3, 32), (4, 64), (5, 128), (6, 64), (8, 32)]
SCHEMES = [
    *({"bits": bits, "group_size": group, "mode": "affine"} for bits, group in AFFINE),
    {"bits": 4, "group_size": 32, "mode": "mxfp4"},
    {"bits": 8, "group_size": 32, "mode": "mxfp8"},
    {"bits": 4, "group_size": 16, "mode": "nvfp4"},
]


def save(folder, settings, stored):
    tensors = {f"{NAME}.{suffix}": tensor for suffix, tensor in stored.items()}
    config = {"model_type": "llama", "num_hidden_layers": 1, "quantization_config": settings}
    return tn.Checkpoint(write_model(folder, tensors, config))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("scheme", SCHEMES, ids=lambda s: "{mode}-{bits}".format(**s))
def test_values_are_those_of_mlx(tmp_path, device, scheme, dtype):
    stored, values = pack_mlx(random(70, 384), scheme, dtype)
    weight = save(tmp_path, scheme, stored).weight(NAME, device=device)
    assert (weight.format, weight.bits) == (scheme["mode"], scheme["bits"])
    assert torch.equal(values_of(weight), values.double())

    importer = Importer(scheme)
    wanted = importer.tensors(NAME, (70, 384), dtype=dtype)
    assert {k: (e["shape"], getattr(torch, e["dtype"])) for k, e in wanted.items()} == {
        k: (t.shape, t.dtype) for k, t in stored.items()
    }
    scale_dtype = dtype if scheme["mode"] == "affine" else None
    layout = tn.WeightLayout(shape=(70, 384), scale_dtype=scale_dtype, **importer.scheme(NAME))
    assert layout.nbytes == weight.nbytes
    arguments = importer.codes(NAME, {k: t.to(device) for k, t in stored.items()}, (70, 384))
    assert torch.equal(values_of(tn.Weight.from_codes(**arguments)), values.double())


def test_the_config_tells_schemes_of_one_shape_apart(tmp_path):
    usual, wide = {"bits": 4, "group_size": 64}, {"bits": 8, "group_size": 32}
    stored, values = pack_mlx(random(8, 128), wide)
    # An entry's mode is "affine" unless it says otherwise, whatever the model's is.
    for settings in (usual, SCHEMES[6]):
        weight = save(tmp_path, settings | {NAME: wide}, stored).weight(NAME)
        assert torch.equal(values_of(weight), values.double())
    merged = Importer(usual | {NAME: wide}).codes("qkv_proj", stored, (8, 128))
    assert torch.equal(values_of(tn.Weight.from_codes(**merged)), values.double())
    assert Importer(usual | {NAME: False}).scheme(NAME) is None


def test_a_model_with_stacked_experts_and_mixed_widths(tmp_path, device):
    plain = save_model(tmp_path / "plain", "qwen3")
    tensors, stored, stacks = load_file(plain / "model.safetensors"), {}, {}
    settings = dict(SCHEMES[1])
    for name, tensor in sorted(tensors.items()):
        module = re.sub(r"experts\.\d+", "switch_mlp", name.removesuffix(".weight"))
        if not module.endswith(("_proj", "mlp.gate")):
            stored[name] = tensor
            continue
        for end, scheme in (("down_proj", SCHEMES[4]), ("mlp.gate", SCHEMES[5])):
            if module.endswith(end):
                settings[module] = scheme
        parts, tensors[name] = pack_mlx(tensor, settings.get(module, SCHEMES[1]))
        for key, part in parts.items():
            stacks.setdefault(f"{module}.{key}", []).append(part)
    stored |= {k: torch.stack(v) if "switch_mlp" in k else v[0] for k, v in stacks.items()}
    config = read_config(plain)
    write_model(plain, tensors, config)
    folder = write_model(tmp_path / "mlx", stored, config | {"quantization_config": settings})

    checkpoint = tn.Checkpoint(folder)
    assert_matches_transformers(checkpoint.moe(1, device=device), plain)
    down = checkpoint.weight("model.layers.1.mlp.switch_mlp.down_proj")
    assert (len(down.shape), down.bits) == (3, 6)
    assert NAME in model_contents(checkpoint, None, None)["quantized"]
    tokens = torch.arange(9)[None]
    found, expected = (
        tn.hf.from_pretrained(path, device="cpu", dtype=torch.float32)(tokens).logits
        for path in (folder, plain)
    )
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_gpt_oss_has_separate_stacks_with_biases(tmp_path):
    plain = save_model(tmp_path / "plain", "gpt-oss")
    tensors = load_file(plain / "model.safetensors")
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        parts, values = pack_mlx(tensors[name].mT.contiguous(), SCHEMES[6])
        tensors[name], parts["bias"] = values.mT, tensors[f"{name}_bias"]
        halves = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
        for first, half in enumerate(halves):
            module = f"{name.rpartition('.')[0]}.{half}_proj"
            stored |= {f"{module}.{key}": t[:, first :: len(halves)] for key, t in parts.items()}
    config = read_config(plain)
    write_model(plain, tensors, config)
    folder = write_model(tmp_path / "mlx", stored, config | {"quantization": SCHEMES[6]})
    assert_matches_transformers(tn.Checkpoint(folder).moe(1), plain)


def test_gemma4_has_its_stacks_under_switch_glu(tmp_path):
    plain = save_shrunk(tmp_path / "plain", "gemma4_text")
    tensors = load_file(plain / "model.safetensors")
    stored = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for name in tensors.keys() - stored.keys():
        parts, tensors[name] = pack_mlx(tensors[name], SCHEMES[1])
        halves = ["gate", "up"] if name.endswith("gate_up_proj") else ["down"]
        for index, half in enumerate(halves):
            module = f"{name.rpartition('.')[0]}.switch_glu.{half}_proj"
            stored |= {f"{module}.{k}": t.chunk(len(halves), 1)[index] for k, t in parts.items()}
    config = read_config(plain)
    write_model(plain, tensors, config)
    folder = write_model(tmp_path / "mlx", stored, config | {"quantization": SCHEMES[1]})
    assert errors(load(folder), own_model(plain)).max() < 1e-4


@pytest.mark.parametrize(
    ("family", "name", "shape", "cause"),
    [
        ("qwen3.5", "linear_attn.conv1d", (256, 4, 1), "transposed the convolutions"),
        ("deepseek", "self_attn.unembed_out", (2, 128, 128), "split kv_b_proj"),
        ("qwen3-next", "mlp.switch_mlp.down_proj", (6, 256, 128), "added 1 to the norms"),
    ],
)
def test_a_model_that_mlx_has_rewritten_is_refused(tmp_path, capsys, family, name, shape, cause):
    folder = save_model(tmp_path / "model", family)
    tensors = load_file(folder / "model.safetensors")
    tensors[f"model.layers.0.{name}.weight"] = random(*shape)
    write_model(folder, tensors, read_config(folder))
    with pytest.raises(tn.CheckpointError, match=cause):
        load(folder)
    for words in (["inspect", folder], ["quantize", folder, tmp_path / "out", "--format", "w8"]):
        assert main([str(word) for word in words]) == 1
        assert name in capsys.readouterr().err
    assert tn.Checkpoint(folder).moe(1).hidden_size == 256


@pytest.mark.parametrize(
    ("settings", "change", "cause"),
    [
        ({"bits": 7}, {}, "has bits 7"),
        ({"group_size": 16}, {}, "has group_size 16"),
        ({"mode": "nf4"}, {}, 'mode is "nf4"'),
        ({"mode": "mxfp4"}, {}, "but mxfp4 has 4 and 32"),
        ({NAME: {"bits": 9}}, {}, "q_proj has bits 9"),
        ({NAME: False}, {}, "says that it is not quantized"),
        ({"bits": 3}, {}, "no whole groups of 64 codes of 3 bits"),
        ({"group_size": 32}, {}, "one scale per 32 columns"),
        ({}, {"biases": None}, "no tensor.*biases"),
        ({}, {"biases": torch.zeros(8, 1)}, "biases' has the shape"),
        ({}, {"biases": torch.full((8, 2), torch.nan)}, r"bias at \[0, 0\] is NaN"),
        ({}, {"global_scale": torch.ones(1)}, "global_scale' would change the result"),
        ({}, {"lora_a": torch.ones(128, 2)}, "lora_a' would change the result"),
    ],
)
def test_what_cannot_be_applied_is_refused_by_name(tmp_path, settings, change, cause):
    stored = pack_mlx(random(8, 128), SCHEMES[2])[0] | change
    stored = {key: tensor for key, tensor in stored.items() if tensor is not None}
    with pytest.raises(tn.CheckpointError, match=cause):
        save(tmp_path, SCHEMES[2] | settings, stored).weight(NAME)
