"""With `batch_invariant=True`, a token's bits do not depend on its batch."""

import pytest
import torch

import turnout as tn
from support import LINEAR, assert_close, random, values_of

COUNTS = [1, 2, 7, 16, 17, 40, 100, 300, 1100]


def check_invariant(call, width, device, dtype=torch.bfloat16):
    """Batches of every size, from different places among the same tokens."""
    x = random(3000 if device != "cpu" else 120, width, dtype=dtype, device=device)
    whole = call(x, batch_invariant=True)
    for count in COUNTS:
        rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(count))[:count]
        assert torch.equal(call(x[rows], batch_invariant=True), whole[rows]), count
    return x, whole


@pytest.mark.parametrize(("format", "dtype"), [("nvfp4", torch.bfloat16), ("w8", torch.float16)])
def test_linear(device, format, dtype):
    weight = tn.quantize(random(1030, 2048, device=device) / 45, format)
    x, y = check_invariant(
        lambda x, **options: tn.linear(x, weight, **options), 2048, device, dtype
    )
    assert_close(y, x.cpu().double() @ values_of(weight).T, LINEAR)


def test_swiglu_keeps_16_bits_on_a_gpu(device):
    weight = tn.quantize(random(1024, 2048, device=device) / 45, "fp8")
    check_invariant(
        lambda x, **options: tn.linear_swiglu(x, weight, activation_bits=8, **options), 2048, device
    )


@pytest.mark.parametrize(("experts", "hidden"), [(128, 2048), (8, 4160), (256, 7168), (20, 1000)])
def test_a_router(device, experts, hidden):
    router = tn.Router(random(experts, hidden, device=device) / hidden**0.5, 4)
    check_invariant(lambda x, **options: torch.cat(router(x, **options), 1), hidden, device)


def test_a_layer_and_its_parts(device):
    def weight(*shape):
        return tn.quantize(random(*shape, device=device) / shape[-1] ** 0.5, "mxfp4")

    router = random(12, 1024, dtype=torch.float32, device=device) / 32
    shared = weight(256, 1024), weight(1024, 128), router[0]
    layer = tn.MoE(router, weight(12, 512, 1024), weight(12, 1024, 256), 3, shared=shared)
    module = tn.torch.MoE(layer, batch_invariant=True)
    gate, experts = layer.parts
    x, y = check_invariant(layer, 1024, device)
    assert torch.equal(module(x[:3]), y[:3])
    check_invariant(lambda x, **options: experts(x, *gate(x, **options), **options), 1024, device)
