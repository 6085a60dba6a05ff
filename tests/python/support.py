"""Seeded inputs, and comparisons that bound every element."""

import torch

import turnout as tn

LINEAR = (2**-8, 2**-6)
MOE = (1e-2, 2**-5)


def random(*shape, dtype=torch.bfloat16, device="cpu", seed=0):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, generator=generator).to(device, dtype)


def values_of(weight):
    return torch.from_dlpack(weight.dequantize()).cpu().double()


def assert_close(actual, expected, tolerance):
    """`tolerance` is the relative L2, and the worst element as a share of the largest value."""
    assert actual.shape == expected.shape
    error = actual.cpu().double() - expected.double()
    assert error.norm() <= tolerance[0] * expected.norm()
    assert error.abs().max() <= tolerance[1] * expected.abs().max()


def small_layer(device, format="nvfp4", **options):
    """Six experts, of which each token takes two, on 128 columns."""
    gate_up = tn.quantize(random(6, 192, 128, device=device) / 11, format)
    down = tn.quantize(random(6, 128, 96, device=device) / 10, format)
    return tn.MoE(random(6, 128, device=device) / 11, gate_up, down, top_k=2, **options)
