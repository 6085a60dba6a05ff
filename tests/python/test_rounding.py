"""The search for each group's scale, against plain rounding and against an exhaustive search."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import turnout as tn
from models import read_config, save_model, write_model
from producers import PRODUCERS
from support import random, values_of
from turnout import hf
from turnout.cli import main

# A format, its options, and the most squared error that is left, as a share of plain rounding's.
SEARCHED = [
    ("nvfp4", {}, 0.76),
    ("w4", {}, 0.77),
    ("w4", {"group_size": 128}, 0.83),
    ("w4", {"zero_points": True}, 0.96),
    ("affine2", {}, 0.66),
    ("affine3", {"group_size": 64, "zero_points": True}, 0.88),
    ("affine4", {}, 0.87),
    ("affine6", {"group_size": 64}, 0.93),
]
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6]).double()


def errors(matrix, format, **options):
    """Each group's squared error."""
    weight = tn.quantize(matrix, format, **options)
    squares = (values_of(weight) - matrix.cpu().double()) ** 2
    return squares.unflatten(-1, (-1, weight.group_size)).sum(-1)


@pytest.mark.parametrize(("format", "options", "share"), SEARCHED)
def test_the_search_gains_and_both_devices_agree(device, format, options, share):
    matrix = random(64, 512, device=device)
    plain = errors(matrix, format, rounding="plain", **options)
    assert errors(matrix, format, **options).sum() < share * plain.sum()
    here, on_cpu = (tn.quantize(one, format, **options) for one in (matrix, matrix.cpu()))
    assert torch.equal(values_of(here), values_of(on_cpu))


@given(st.sampled_from(SEARCHED), st.sampled_from(DTYPES), st.integers(0, 2**31))
def test_no_group_loses_whatever_its_values(device, kind, dtype, seed):
    """Groups differ in size, and some have outliers, one sign, or nothing but zeros."""
    format, options, _ = kind
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator)

    groups = draw(16, 8, 32) * (draw(16, 8, 32) * draw(16, 8, 1).clamp(0, 1)).exp()
    groups = (groups + 50 * (draw(16, 8, 1) > 1)) * (draw(16, 8, 1) > -1)
    size = 2.0 ** (seed % 20 - 16 if dtype == torch.float16 else seed % 220 - 120)
    matrix = (groups * draw(16, 8, 1).clamp(-2, 2).exp() * size).flatten(1).to(dtype).to(device)
    plain = errors(matrix, format, rounding="plain", **options)
    # The search measures in fixed point, whose last place is 1/64 of a step at 6 bits.
    assert (errors(matrix, format, **options) <= 1.1 * plain).all()
    here, on_cpu = (tn.quantize(one, format, **options) for one in (matrix, matrix.cpu()))
    assert torch.equal(values_of(here), values_of(on_cpu))
    assert torch.equal(values_of(tn.Weight.from_codes(format, **here.to_codes())), values_of(here))


def test_nvfp4_is_near_the_best_of_all_scales():
    matrix = random(16, 512, dtype=torch.float32)
    scales = torch.arange(1, 0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).double()
    grids = scales[:, None] * E2M1 * matrix.abs().max() / 2688
    distances = (matrix.abs().view(-1, 16, 1, 1) - grids).abs().amin(-1)
    least = (distances**2).sum(1).amin(-1).sum()
    assert least * 0.9999 <= errors(matrix, "nvfp4").sum() <= least * 1.02


@pytest.mark.parametrize("rounding", ["search", "plain"])
@pytest.mark.parametrize("format", ["nvfp4", "affine3", "affine4", "mxfp4"])
def test_values_on_the_grid_come_back(device, format, rounding):
    first = values_of(tn.quantize(random(64, 256), format, rounding=rounding)).float()
    again = values_of(tn.quantize(first.to(device), format))
    torch.testing.assert_close(again.float(), first, rtol=2**-22 * (format == "nvfp4"), atol=0)


@pytest.mark.parametrize("source", ["search", "plain", "ct-w4a16"])
def test_w4_finds_the_scale_of_values_on_its_grid(device, source):
    matrix = random(64, 256)
    if source in PRODUCERS:
        codes = PRODUCERS[source].pack(matrix)[1].float()
    else:
        codes = values_of(tn.quantize(matrix, "w4", group_size=128, rounding=source)).float()
    again = tn.quantize(codes.to(device), "w4", group_size=128)
    assert torch.equal(values_of(again), codes.double())


@pytest.mark.parametrize(("format", "top"), [("w4", 4.8e5), ("affine4", 6.5e4), ("nvfp4", 3e38)])
def test_no_candidate_overflows(device, format, top):
    dtype = torch.float16 if top < 65504 else torch.float32
    matrix = (random(64, 256, dtype=torch.float32).clamp(-1, 1) * top).to(dtype).to(device)
    assert errors(matrix, format).sum() <= errors(matrix, format, rounding="plain").sum()


@pytest.mark.parametrize("format", ["nvfp4", "w4"])
def test_the_option_reaches_every_way_to_quantize_a_checkpoint(tmp_path, format):
    folder = save_model(tmp_path / "model", "qwen3")
    checkpoint, x = tn.Checkpoint(folder), random(4, 256)
    name, tokens = "model.layers.0.self_attn.o_proj", torch.tensor([[3, 4, 5]])
    outputs = []
    for rounding in ("search", "plain"):
        options, out = {"quantize": format, "rounding": rounding}, tmp_path / rounding
        words = ["quantize", str(folder), str(out), "--format", format, "--rounding", rounding]
        assert main(words) == 0
        written = tn.Checkpoint(out)
        weight = values_of(checkpoint.weight(name, **options))
        assert torch.equal(weight, values_of(written.weight(name)))
        assert torch.equal(checkpoint.moe(0, **options)(x), written.moe(0)(x))
        logits = hf.from_pretrained(folder, device="cpu", **options)(tokens).logits
        assert torch.equal(logits, hf.from_pretrained(out, device="cpu")(tokens).logits)
        outputs.append((weight, written.moe(0)(x), logits))
    assert not any(map(torch.equal, *outputs))


LOUD = torch.arange(5, 256, 32)


def with_loud_channels(folder, sign):
    """Gives a model one of the two signs of large input channels that trained models have."""
    tensors = load_file(folder / "model.safetensors")
    for name, tensor in tensors.items():
        if sign == "gates" and name.endswith(("gate_proj.weight", "w1.weight", "linear.weight")):
            if "output_linear" not in name:
                tensor[..., LOUD] += tensor.std()
        elif name.endswith("layernorm.weight"):
            tensor.fill_(1)
            if sign != "gates" and "post_attention" in name:
                tensor[LOUD] = 0.05
            if sign == "norms less one":
                tensor -= 1 + 0.01 * random(256)
    return write_model(folder, tensors, read_config(folder))


def loud_share(checkpoint, name, format):
    """The squared error for such inputs, as a share of that of the search that knows of none."""
    matrix = torch.from_dlpack(checkpoint.tensor(f"{name}.weight")).flatten(0, -2)
    sizes = torch.ones(256).index_fill(0, LOUD, 8)
    guided, blind = (
        ((values_of(weight).flatten(0, -2) - matrix) * sizes).square().sum()
        for weight in (checkpoint.weight(name, quantize=format), tn.quantize(matrix, format))
    )
    return guided / blind


@pytest.mark.parametrize(
    ("family", "gate"),
    [
        ("dense", "mlp.up_proj"),
        ("mixtral", "block_sparse_moe.experts.1.w3"),
        ("granite", "block_sparse_moe.input_linear"),
    ],
)
@pytest.mark.parametrize(("format", "share"), [("nvfp4", 0.8), ("w4", 0.8), ("mxfp4", 1)])
def test_a_checkpoint_shows_which_columns_count(tmp_path, family, gate, format, share):
    folder = with_loud_channels(save_model(tmp_path / "model", family), "gates")
    for module in (gate, "self_attn.q_proj"):
        assert loud_share(tn.Checkpoint(folder), f"model.layers.1.{module}", format) < share
    assert main(["quantize", str(folder), str(tmp_path / "out"), "--format", format]) == 0
    tokens = torch.tensor([[3, 4, 5]])
    at_load = hf.from_pretrained(folder, format, "cpu")(tokens).logits
    assert torch.equal(hf.from_pretrained(tmp_path / "out", device="cpu")(tokens).logits, at_load)


@pytest.mark.parametrize("sign", ["norms", "norms less one"])
def test_norms_guide_attention_if_they_are_stored_as_they_apply(tmp_path, sign):
    checkpoint = tn.Checkpoint(with_loud_channels(save_model(tmp_path, "dense"), sign))
    shares = [
        loud_share(checkpoint, f"model.layers.0.{module}", "w4")
        for module in ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj")
    ]
    assert shares[0] < 0.8 if sign == "norms" else shares[0] == 1
    assert shares[1:] == [1, 1]


def test_gates_that_cannot_be_loaded_leave_the_search_as_it_is(tmp_path):
    folder = with_loud_channels(save_model(tmp_path, "granite"), "gates")
    config = read_config(folder) | {"hidden_act": "tanh"}
    write_model(folder, load_file(folder / "model.safetensors"), config)
    assert loud_share(tn.Checkpoint(folder), "model.layers.0.self_attn.q_proj", "mxfp4") == 1


def test_a_rounding_that_cannot_apply_is_named(tmp_path):
    checkpoint = tn.Checkpoint(save_model(tmp_path, "qwen3"))
    for call, cause in (
        (lambda: tn.quantize(random(4, 32), "w4", rounding="best"), "'best'"),
        (lambda: hf.TurnoutConfig("w4", rounding="best"), "'best'"),
        (lambda: hf.TurnoutConfig(rounding="plain"), "plain rounding needs a format"),
        (lambda: checkpoint.moe(0, rounding="plain"), "plain rounding needs a format"),
    ):
        with pytest.raises(ValueError, match=cause):
            call()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "w4", "fp8", "affine4"])
@pytest.mark.parametrize("exponent", [-120, -130])
def test_flushing_subnormals_changes_no_code(tmp_path, format, exponent):
    dense = random(70, 256, dtype=torch.float32) * 2.0**exponent
    checkpoint = tn.Checkpoint(write_model(tmp_path, {"up_proj.weight": dense}, {}))

    def values():
        weights = tn.quantize(dense, format), checkpoint.weight("up_proj", quantize=format)
        return [torch.from_dlpack(weight.dequantize()).view(torch.int32) for weight in weights]

    expected = values()
    assert torch.set_flush_denormal(True)
    try:
        found = values()
    finally:
        torch.set_flush_denormal(False)
    assert all(map(torch.equal, found, expected))
