"""Weights in PyTorch's memory."""

import gc
import pickle

import pytest
import torch

import turnout as tn


def codes_of(weight, device):
    return {key: torch.from_dlpack(view).to(device) for key, view in weight.to_codes().items()}


def values_of(weight):
    return torch.from_dlpack(weight.dequantize()).cpu()


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "w4", "w8", "fp8", "bf16", "fp32"])
def test_an_engine_fills_its_parameter_shard_by_shard(format, device):
    torch.manual_seed(0)
    shards = [[tn.quantize(torch.randn(128, 256), format) for _ in "gu"] for _ in range(3)]
    layout = tn.WeightLayout(format, (3, 256, 256))
    memory = torch.nn.Parameter(
        torch.empty(layout.nbytes, dtype=torch.uint8, device=device), requires_grad=False
    )
    for expert, (gate, up) in enumerate(shards):
        layout.pack(memory, **codes_of(up, device), expert=expert, row=128)
        layout.pack(memory, gate.to(device), expert=expert)
    expected = torch.stack([torch.cat([values_of(part) for part in pair]) for pair in shards])
    assert torch.equal(values_of(layout.view(memory)), expected)
    assert torch.equal(values_of(layout.view(memory.cpu())), expected)
    assert torch.equal(values_of(layout.view(memory).slice(2, 128, 256)), expected[..., 128:])


@pytest.mark.parametrize(
    ("format", "options"),
    [
        *((format, {}) for format in ("nvfp4", "mxfp4", "mxfp8", "w4", "w8", "fp8")),
        ("w4", {"group_size": 128, "zero_points": True}),
        ("w8", {"group_size": -1}),
    ],
)
def test_codes_with_gaps_pack_to_the_same_bytes(format, options):
    """The CPU has a faster way for rows without gaps."""
    torch.manual_seed(0)
    dense = torch.randn(2, 131, 384) * torch.randn(2, 131, 1).exp()
    dense[0, 5, 32:64] = 0
    weight = tn.quantize(dense, format, **options)
    codes = codes_of(weight, "cpu")
    spread = codes["codes"].view(torch.uint8).repeat_interleave(2, -1).view(codes["codes"].dtype)
    fast, slow = torch.zeros(2, weight.nbytes + -weight.nbytes % 64, dtype=torch.uint8)
    weight.layout.pack(fast[: weight.nbytes], **codes)
    weight.layout.pack(slow[: weight.nbytes], **codes | {"codes": spread[..., ::2]})
    assert torch.equal(fast, slow)


def test_a_view_keeps_its_memory(device):
    weight = tn.quantize(torch.randn(512, 512, device=device), "w8")
    memory = torch.empty(weight.nbytes, dtype=torch.uint8, device=device)
    weight.layout.pack(memory, weight)
    view = weight.layout.view(memory)
    memory.data = torch.empty(0, dtype=torch.uint8, device=device)
    del memory
    gc.collect()
    others = [torch.ones(weight.nbytes, dtype=torch.uint8, device=device) for _ in range(4)]
    assert torch.equal(values_of(view), values_of(weight))
    assert all(other.all() for other in others)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_call_sees_the_write_before_it(tokens, device):
    """Kernels start loading weights before the previous kernel has ended."""
    torch.manual_seed(0)
    weights = [tn.quantize(torch.randn(2048, 1024, device=device), "w8") for _ in range(2)]
    layout = weights[0].layout
    memory, *images = (torch.empty(layout.nbytes, dtype=torch.uint8, device=device) for _ in "abc")
    for image, weight in zip(images, weights, strict=True):
        layout.pack(image, weight)
    view = layout.view(memory)
    x = torch.randn(tokens, 1024, dtype=torch.bfloat16, device=device)
    expected = [tn.linear(x, weight) for weight in weights]
    results = []
    for turn in range(20):
        torch.add(images[turn % 2], 0, out=memory)
        results.append(tn.linear(x, view))
    assert all(torch.equal(result, expected[turn % 2]) for turn, result in enumerate(results))


def test_experts_follow_their_memory(device):
    """I is no multiple of 64, so the first weight's layout leaves room between its halves."""
    torch.manual_seed(0)
    gate, up, down = (
        tn.quantize(torch.randn(shape, device=device) / 8, "w8")
        for shape in ((2, 96, 128), (2, 96, 128), (2, 128, 96))
    )
    tight, padded = (tn.WeightLayout("w8", (2, rows, 128)) for rows in (192, 256))
    memory = torch.zeros(padded.nbytes, dtype=torch.uint8, device=device)
    with pytest.raises(ValueError, match=r"\[2, 256, 128\], with the up rows from row 128"):
        tn.Experts(tight.view(memory[: tight.nbytes]), down)
    experts = tn.Experts(padded.view(memory), down)
    x = torch.randn(5, 128, dtype=torch.bfloat16, device=device)
    routes = torch.tensor([[1, 0]] * 5, device=device), torch.rand(5, 2, device=device)
    assert not experts(x, *routes).any()
    padded.pack(memory, gate)
    padded.pack(memory, up, row=128)
    assert torch.equal(
        experts(x, *routes), tn.Experts(tn.Weight.concat([gate, up]), down)(x, *routes)
    )


@pytest.mark.gpu
def test_packing_takes_no_memory_of_the_gpu():
    codes = codes_of(tn.quantize(torch.randn(4096, 4096), "nvfp4"), "cuda")
    layout = tn.WeightLayout("nvfp4", (4096, 4096))
    memory = torch.empty(layout.nbytes, dtype=torch.uint8, device="cuda")
    layout.pack(memory, **codes)
    expected = memory.clone()
    memory.zero_()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        layout.pack(memory, **codes)
    names = {event.name for event in profile.events()}
    assert any("pack" in name for name in names)
    assert not [name for name in names if "Alloc" in name or "Memcpy" in name]
    assert torch.equal(memory, expected)


@pytest.mark.parametrize("format", ["bf16", "w8", "nvfp4"])
def test_packing_in_place_is_refused(format, device):
    weight = tn.quantize(torch.randn(128, 128), format)
    codes = codes_of(weight, device)
    for key, tensor in codes.items():
        memory = torch.zeros(weight.nbytes, dtype=torch.uint8, device=device)
        inside = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        before = memory.clone()
        with pytest.raises(ValueError, match="overlaps"):
            weight.layout.pack(memory, **codes | {key: inside})
        assert torch.equal(memory, before)


def test_joins_of_a_view_are_copies():
    weight = tn.quantize(torch.randn(64, 64), "w8")
    memory = torch.zeros(weight.nbytes, dtype=torch.uint8)
    joins = [join([weight.layout.view(memory)]) for join in (tn.Weight.concat, tn.Weight.stack)]
    weight.layout.pack(memory, weight)
    assert not any(values_of(joined).any() for joined in joins)


def test_packing_tells_autograd():
    weight = tn.quantize(torch.randn(64, 64), "w8")
    memory = torch.zeros(weight.nbytes, dtype=torch.uint8)
    weight.layout.pack(memory, weight)
    assert memory._version == 1


def test_a_layout_is_a_value():
    layout = tn.WeightLayout("w4", (8, 256), group_size=128, scale_dtype=torch.float16)
    assert pickle.loads(pickle.dumps(layout)) == layout
    assert eval(repr(layout), vars(tn)) == layout
    assert len({layout, layout.slice(0, 0, 8), layout.slice(0, 0, 4)}) == 2


@pytest.mark.parametrize(
    ("spoil", "error", "words"),
    [
        (lambda memory: memory[:-1], ValueError, "contiguous bytes"),
        (lambda memory: memory.view(torch.int8), TypeError, "must be uint8"),
        (lambda memory: torch.cat([memory, memory])[1 : len(memory) + 1], ValueError, "aligned"),
    ],
)
def test_wrong_memory_is_refused(spoil, error, words):
    layout = tn.WeightLayout("w8", (64, 64))
    with pytest.raises(error, match=words):
        layout.view(spoil(torch.zeros(layout.nbytes, dtype=torch.uint8)))
