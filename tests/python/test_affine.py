"""The affine format from Python: its arguments, its names and how modules store it."""

import pickle

import pytest
import torch

import turnout as tn
from models import save_model
from support import random, values_of


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
def test_a_value_is_code_times_scale_plus_bias(device, bits):
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (2, 70, 192), generator=generator, dtype=torch.uint8)
    scales, biases = (random(2, 70, 3, seed=seed, dtype=torch.bfloat16) for seed in (1, 2))
    weight = tn.Weight.from_codes(
        "affine", codes.to(device), scales.to(device), biases=biases.to(device), bits=bits
    )
    values = codes.unflatten(2, (3, 64)) * scales.float()[..., None] + biases.float()[..., None]
    assert (weight.format, weight.bits, weight.group_size) == ("affine", bits, 64)
    assert torch.equal(values_of(weight), values.flatten(2).double())
    assert torch.equal(torch.from_dlpack(weight.to_codes()["codes"]), codes)
    assert weight.layout == tn.WeightLayout("affine", codes.shape, group_size=64, bits=bits)
    assert pickle.loads(pickle.dumps(weight.layout)) == weight.layout


@pytest.mark.parametrize("zero_points", [False, True])
def test_modules_keep_the_width_and_the_offsets(zero_points):
    first, second = (
        tn.torch.Linear(tn.quantize(random(8, 64, seed=seed), "affine3", zero_points=zero_points))
        for seed in (1, 2)
    )
    x, state = random(3, 64), first.state_dict()
    second.load_state_dict(state)
    assert torch.equal(second(x), first(x))
    assert torch.equal(pickle.loads(pickle.dumps(first))(x), first(x))
    del state["weight.affine3z.zero_points" if zero_points else "weight.affine3.biases"]
    with pytest.raises(RuntimeError, match=r"zero_points|biases"):
        second.load_state_dict(state)


def test_a_name_may_give_the_width(tmp_path):
    checkpoint = tn.Checkpoint(save_model(tmp_path, "qwen3"))
    name = "model.layers.0.self_attn.q_proj"
    dense = torch.from_dlpack(checkpoint.tensor(f"{name}.weight"))
    loaded = checkpoint.weight(name, quantize="affine5")
    assert torch.equal(values_of(loaded), values_of(tn.quantize(dense, "affine", bits=5)))
    with pytest.raises(ValueError, match="bits is 4, but the format is affine5"):
        tn.quantize(dense, "affine5", bits=4)


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("columns", "group"), [(64, 32), (448, 64), (640, 128)])
def test_words_pack_to_the_same_bytes_as_single_codes(bits, dtype, columns, group):
    """The CPU has a packer of its own for words. Rows that start or end within a pair miss it."""
    generator = torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (2, 66, columns), generator=generator).byte()
    stream = (codes.long()[..., None] >> torch.arange(bits) & 1).flatten(-2)
    words = (stream.unflatten(-1, (-1, 32)) << torch.arange(32)).sum(-1).int()
    scales, biases = (random(2, 66, columns // group, dtype=dtype, seed=seed) for seed in (0, 1))
    scales[:, ::5, 0] = 0
    for offsets in ({"biases": biases}, {"zero_points": codes[..., ::group]}):
        weights = [
            tn.Weight.from_codes("affine", given, scales, bits=bits, **offsets)
            for given in (codes, words)
        ]
        assert weights[0].layout == weights[1].layout
        layout = tn.WeightLayout(
            f"affine{bits}",
            (2, 69, columns),
            group_size=group,
            zero_points="zero_points" in offsets,
            scale_dtype="float32",
        )
        memories = [torch.zeros(layout.nbytes, dtype=torch.uint8) for _ in range(2)]
        for memory, given in zip(memories, (codes, words), strict=True):
            layout.pack(memory, given, scales, **offsets, row=3)
        assert torch.equal(*memories)
        assert torch.equal(*(torch.from_dlpack(tn._core.buffers_of(w)[0][0]) for w in weights))
    biases[1, 7, 0] = torch.nan
    with pytest.raises(ValueError, match=r"bias at \[1, 7, 0\] is NaN"):
        tn.Weight.from_codes("affine", words, scales, biases=biases, bits=bits)
