import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import turnout as tn
from producers import PRODUCERS
from support import random, values_of

KINDS = [
    ("nvfp4", None),
    ("w8", 32),
    ("w8", 64),
    ("w8", 128),
    ("w8", -1),
    ("mxfp4", None),
    ("w4", 32),
    ("w4", -1),
    ("fp8", None),
    ("fp8", -1),
    ("bf16", None),
    ("fp16", None),
]


def codes_of(weight):
    return {name: torch.from_dlpack(view) for name, view in weight.to_codes().items()}


def test_nvfp4_is_encoded_as_modelopt_does(device):
    matrix = random(200, 512, dtype=torch.float32) * random(200, 1, dtype=torch.float32).exp()
    stored, values = PRODUCERS["modelopt"].pack(matrix)
    weight = tn.quantize(matrix.to(device), "nvfp4", rounding="plain")
    scales = codes_of(weight)["scales"].view(torch.uint8)
    assert torch.equal(scales, stored["weight_scale"].view(torch.uint8))
    torch.testing.assert_close(values_of(weight), values.double(), rtol=2**-22, atol=0)


def test_mxfp4_has_the_scales_of_compressed_tensors_and_codes_as_near(device):
    matrix = random(200, 512) * random(200, 1).exp()
    stored, theirs = PRODUCERS["ct-mxfp4"].pack(matrix)
    weight = tn.quantize(matrix.to(device), "mxfp4")
    assert torch.equal(codes_of(weight)["scales"], stored["weight_scale"])
    assert torch.equal((values_of(weight) - matrix).abs(), (theirs.double() - matrix).abs())
    exponents = stored["weight_scale"].view(torch.float8_e8m0fnu)
    packed = tn.Weight.from_codes("mxfp4", stored["weight_packed"], exponents)
    assert torch.equal(values_of(packed), theirs.double())


def test_fp8_is_encoded_as_transformers_does(device):
    matrix = random(256, 384, dtype=torch.float32)
    stored, values = PRODUCERS["fp8-blocks"].pack(matrix)
    weight = tn.quantize(matrix.to(device), "fp8")
    torch.testing.assert_close(values_of(weight), values.double(), rtol=2**-22, atol=0)
    packed = tn.Weight.from_codes("fp8", stored["weight"], stored["weight_scale_inv"])
    assert torch.equal(values_of(packed), values.double())


@pytest.mark.parametrize("producer", ["ct-w4a16", "ct-w4a16-zeros"])
def test_w4_loses_no_more_than_compressed_tensors(device, producer):
    matrix = random(70, 384) + 0.5
    _, theirs = PRODUCERS[producer].pack(matrix)
    weight = tn.quantize(matrix.to(device), "w4", group_size=128, zero_points="zeros" in producer)
    assert (values_of(weight) - matrix).norm() <= 1.005 * (theirs - matrix).norm()


@pytest.mark.parametrize("group", [32, 64, 128, -1])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("format", "steps", "codes", "usual"),
    [("w8", 127, (-127, 127), torch.float16), ("w4", 7.5, (-8, 7), torch.bfloat16)],
)
def test_integers_round_to_nearest_under_a_scale_of_the_values_type(
    device, group, dtype, format, steps, codes, usual
):
    matrix = random(70, 384, dtype=dtype)
    groups = matrix.float().unflatten(1, (-1, group if group > 0 else 384))
    scales = groups.abs().amax(2, keepdim=True) / steps
    scales = scales.to(usual if dtype == torch.float32 else dtype).double()
    expected = (groups / scales).round().clamp(*codes) * scales
    weight = tn.quantize(matrix.to(device), format, group_size=group, rounding="plain")
    assert weight.group_size == group
    assert torch.equal(values_of(weight), expected.flatten(1))


@given(st.sampled_from(KINDS), st.integers(1, 3), st.integers(1, 150), st.integers(1, 3))
def test_codes_survive_a_round_trip(device, kind, experts, rows, groups):
    format, group = kind
    dense = random(experts, rows, 128 * groups, device=device)
    weight = tn.quantize(dense, format, group_size=group)
    assert (weight.shape, weight.format, weight.device) == (dense.shape, format, device)
    again = tn.Weight.from_codes(format, **weight.to_codes())
    assert torch.equal(values_of(again), values_of(weight))
    assert torch.equal(values_of(again.to(device)), values_of(weight))
    on_cpu = tn.quantize(dense.cpu(), format, group_size=group)
    assert torch.equal(values_of(on_cpu), values_of(weight))


@given(st.sampled_from(KINDS), st.integers(1, 100), st.integers(1, 100))
def test_joined_parts_keep_their_values(device, kind, rows, other_rows):
    def part(count, size):
        return tn.quantize(random(count, 256, device=device) * size, kind[0], group_size=kind[1])

    parts = [part(rows, 1), part(other_rows, 10)]
    assert torch.equal(values_of(tn.Weight.concat(parts)), torch.cat([*map(values_of, parts)]))
    parts = [part(rows, 1), part(rows, 10), part(rows, 0)]
    assert torch.equal(values_of(tn.Weight.stack(parts)), torch.stack([*map(values_of, parts)]))


def test_stacked_experts_may_differ_in_their_scales_type(device):
    codes = (random(20, 64) * 40).to(torch.int8).to(device)
    parts = [
        tn.Weight.from_codes("w8", codes, random(20, 2, dtype=dtype, device=device))
        for dtype in (torch.float16, torch.float32, torch.bfloat16)
    ]
    assert torch.equal(values_of(tn.Weight.stack(parts)), torch.stack([*map(values_of, parts)]))


def test_the_global_scale_multiplies():
    sixes = torch.full((2, 1, 8), 0x77, dtype=torch.uint8)
    twos = torch.full((2, 1, 1), 2.0).to(torch.float8_e4m3fn)
    for scales in (twos, twos.view(torch.uint8)):
        weight = tn.Weight.from_codes("nvfp4", sixes, scales, global_scale=0.25)
        assert values_of(weight).unique().tolist() == [3]
    weight = tn.Weight.from_codes("nvfp4", sixes, twos, global_scale=torch.tensor([1.0, 10.0]))
    assert values_of(weight)[:, 0, 0].tolist() == [12, 120]


@pytest.mark.parametrize(("format", "bits"), [("nvfp4", 4.5), ("w8", 8.5)])
@pytest.mark.parametrize("shape", [(4096, 4096), (1536, 2048), (2048, 768), (2880, 2880)])
def test_resident_size_is_close_to_the_packed_size(format, bits, shape):
    weight = tn.quantize(random(1, shape[1]).expand(shape), format)
    assert 1 <= weight.nbytes / (shape[0] * shape[1] * bits / 8) < 1.03


def test_bad_input_is_named(device):
    dense = random(4, 64, device=device)
    with pytest.raises(ValueError, match="int3"):
        tn.quantize(dense, "int3")
    with pytest.raises(ValueError, match="40"):
        tn.quantize(dense[:, :40], "nvfp4")
    with pytest.raises(ValueError, match="48"):
        tn.quantize(dense, "w8", group_size=48)
    with pytest.raises(TypeError, match="int32"):
        tn.quantize(dense.int(), "w8")
    dense[2, 17] = float("nan")
    with pytest.raises(ValueError, match=r"\[2, 17\]"):
        tn.quantize(dense, "nvfp4")

    codes = torch.zeros(4, 8, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match="scales"):
        tn.Weight.from_codes("nvfp4", codes)
    with pytest.raises(ValueError, match="NaN"):
        tn.Weight.from_codes("nvfp4", codes, codes[:, :1] + 0x7F, global_scale=1.0)
    with pytest.raises(ValueError, match="format"):
        tn.Weight.concat([tn.quantize(dense[:2], "w8"), tn.quantize(dense[:2], "nvfp4")])


def test_running_out_of_memory_is_an_error_to_carry_on_from(device):
    row = random(1, 1 << 20, device=device)
    with pytest.raises(MemoryError):
        tn.quantize(row.expand(1 << 28, -1), "bf16")
    assert tn.quantize(row, "bf16").shape == row.shape
