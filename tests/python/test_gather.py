"""The gather family against MLX, which defines it."""

import math

import mlx.core as mx
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import turnout as tn
from support import random, values_of

DTYPES = st.sampled_from([torch.float32, torch.bfloat16, torch.float16])
INDEX_TYPES = st.sampled_from(
    [getattr(torch, f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
EXTENTS = st.sampled_from([1, 2, 5, 8, 24, 70])


def in_mlx(tensor):
    if tensor is None:
        return None
    values = tensor.cpu().float().numpy()
    return mx.array(values if tensor.is_floating_point() else values.astype(np.uint32))


def assert_like_mlx(actual, function, a, b, *indices):
    """Each error is bounded by its own terms, since most of these outputs are few."""
    expected, magnitudes = (
        torch.from_numpy(np.array(function(in_mlx(left), in_mlx(right), *map(in_mlx, indices))))
        for left, right in ((a, b), (a.abs(), b.abs()))
    )
    assert (actual.shape, actual.dtype) == (expected.shape, a.dtype)
    limit = 1e-5 if a.dtype == torch.float32 else 2**-7
    assert ((actual.cpu().float() - expected).abs() <= limit * magnitudes + 2**-24).all()


def draw_tensor(data, shape, dtype, device):
    """Its axes lie in any order, and one of them may be stepped through or repeated."""
    order = data.draw(st.permutations(range(len(shape))))
    tensor = random(*shape, dtype=dtype, device=device).permute(order).contiguous()
    tensor = tensor.permute(np.argsort(order).tolist())
    axis = data.draw(st.integers(0, len(shape) - 1))
    change = data.draw(st.sampled_from(["none", "none", "step", "repeat"]))
    if change == "step":
        return torch.stack([tensor, tensor], axis + 1).select(axis + 1, 1)
    return tensor.narrow(axis, 0, 1).expand(shape) if change == "repeat" else tensor


def draw_side(data, shape, device):
    """A batch and its indices, which are of this shape or are left out."""
    if data.draw(st.booleans()):
        return shape, None
    batch = tuple(data.draw(st.lists(st.integers(1, 3), max_size=2)))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 99)))
    indices = torch.randint(math.prod(batch), shape, generator=generator)
    return batch, indices.to(data.draw(INDEX_TYPES)).to(device)


@given(st.data())
def test_gather_mm(device, data):
    shapes = data.draw(mutually_broadcastable_shapes(num_shapes=2, max_dims=3)).input_shapes
    (a_batch, lhs), (b_batch, rhs) = (draw_side(data, shape, device) for shape in shapes)
    rows, depth, columns = (data.draw(EXTENTS) for _ in range(3))
    dtype = data.draw(DTYPES)
    a_shape = (*a_batch, rows, depth) if a_batch or data.draw(st.booleans()) else (depth,)
    b_shape = (*b_batch, depth, columns) if b_batch or data.draw(st.booleans()) else (depth,)
    a, b = (draw_tensor(data, shape, dtype, device) for shape in (a_shape, b_shape))
    hint = data.draw(st.booleans())
    assert_like_mlx(tn.gather_mm(a, b, lhs, rhs, hint), mx.gather_mm, a, b, lhs, rhs)


@given(st.data())
def test_gather_qmm(device, data):
    experts, rows, columns = data.draw(st.integers(1, 4)), data.draw(EXTENTS), data.draw(EXTENTS)
    format = data.draw(st.sampled_from(["nvfp4", "w8", "bf16"]))
    weight = tn.quantize(random(experts, columns, 128, device=device), format)
    batch, lhs = draw_side(data, data.draw(st.sampled_from([(), (3, 1), (2, 3, 4)])), device)
    rhs = (torch.tensor([3, 0, 2, 2]) % experts).to(device)
    x = draw_tensor(data, (*batch, rows, 128), torch.bfloat16, device)
    actual = tn.gather_qmm(x, weight, lhs, rhs, sorted_indices=True)
    assert_like_mlx(actual, mx.gather_mm, x, values_of(weight).mT, lhs, rhs)


@given(st.data())
def test_segmented_mm(device, data):
    rows, depth, columns = (data.draw(EXTENTS) for _ in range(3))
    dtype = data.draw(DTYPES)
    a, b = (draw_tensor(data, size, dtype, device) for size in ((rows, depth), (depth, columns)))
    shape = data.draw(st.sampled_from([(2,), (3, 2), (2, 2, 2)]))
    count = math.prod(shape)
    bounds = data.draw(st.lists(st.integers(0, depth), min_size=count, max_size=count))
    segments = torch.tensor(bounds).view(shape).to(data.draw(INDEX_TYPES)).to(device)
    assert_like_mlx(tn.segmented_mm(a, b, segments), mx.segmented_mm, a, b, segments)


def test_no_depth_gives_zeros_and_no_entries_nothing(device):
    a, b = torch.ones(2, 3, 0, device=device), torch.ones(0, 4, device=device)
    assert torch.equal(tn.gather_mm(a, b).cpu(), torch.zeros(2, 3, 4))
    none = torch.zeros(0, dtype=torch.int32, device=device)
    assert tn.gather_mm(a, b, none).shape == (0, 3, 4)


def test_numpy_in_and_out():
    a = np.arange(6, dtype=np.float32)[::-1]
    result = tn.gather_mm(a, a)
    assert (type(result), result.shape, result) == (np.ndarray, (), 55)


def test_an_index_out_of_range_is_named_on_the_cpu():
    out = torch.ones(2, 2, 1, 1)
    with pytest.raises(ValueError, match=r"lhs_indices at \[1, 0\] is -1, .* below 3"):
        tn.gather_mm(
            torch.ones(3, 1, 4), torch.ones(4, 1), torch.tensor([[0, 2], [-1, 1]]), out=out
        )
    assert (out == 1).all()
