"""`activation_bits=8` through each interface, against float64. On a GPU the shapes are large enough
for the planner to take 8 bits."""

import pickle

import pytest
import torch

import turnout as tn
from support import small_layer

FORMATS = ["nvfp4", "mxfp4", "fp8", "mxfp8", "w4", "w8"]
PRODUCT, LAYER = 0.05, 0.08


def sizes(device):
    """Tokens, N and K."""
    return (70, 256, 128) if device == "cpu" else (3001, 4352, 4096)


def normal(*shape, device, dtype=torch.bfloat16):
    generator = torch.Generator(device).manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def weight_of(format, *shape, device):
    return tn.quantize(normal(*shape, device=device) / shape[-1] ** 0.5, format)


def values(weight):
    return torch.from_dlpack(weight.dequantize()).to(weight.device).double()


def check(call, expected, bound=PRODUCT):
    """Every token is within twice the bound, and the whole within it."""
    actual = call(activation_bits=8)
    error = actual.double() - expected
    assert error.norm() <= bound * expected.norm()
    assert (error.norm(dim=-1) <= 2 * bound * expected.norm(dim=-1)).all()
    assert torch.equal(call(activation_bits=8), actual)
    if actual.is_cuda and torch.cuda.get_device_capability() == (9, 0):
        assert not torch.equal(call(), actual), "it kept 16 bits"


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("format", FORMATS)
def test_linear(device, format, dtype):
    tokens, rows, columns = sizes(device)
    weight = weight_of(format, rows - 3, columns, device=device)
    x, bias = normal(tokens, columns, device=device, dtype=dtype), normal(rows - 3, device=device)
    expected = x.double() @ values(weight).T + bias
    check(lambda **options: tn.linear(x, weight, bias, **options), expected)


def test_projections(device):
    tokens, rows, columns = sizes(device)
    weight = weight_of("nvfp4", rows, columns, device=device)
    x, residual = normal(tokens, columns, device=device), normal(tokens, rows, device=device)
    product = x.double() @ values(weight).T
    gate, up = product.chunk(2, -1)
    widths = [rows - 100, 36, 64]
    check(
        lambda **options: tn.linear_add(x, weight, residual.clone(), **options), product + residual
    )
    check(
        lambda **options: tn.linear_swiglu(x, weight, **options), gate * gate.sigmoid() * up, LAYER
    )
    check(
        lambda **options: torch.cat(tn.attn_input_proj(x, weight, widths, **options), -1), product
    )
    check(lambda **options: tn.linear_pair(x, weight, weight, **options)[1], product)


@pytest.mark.parametrize(("format", "binades"), [("nvfp4", 14), ("mxfp4", 60), ("w8", 30)])
def test_so_many_tokens_that_the_weight_is_decoded_ahead(device, format, binades):
    tokens, rows, columns = sizes(device)
    factors = 2.0 ** (-binades * (torch.arange(columns, device=device) // 128 * 7 % 8) / 7)
    dense = normal(rows, columns, device=device, dtype=torch.float32)
    weight, other = tn.quantize(dense * factors, format), tn.quantize(dense[:-61], format)
    x = normal(4 * tokens, columns, device=device)
    product, second = x.double() @ values(weight).T, x.double() @ values(other).T
    size = tn.linear_workspace_bytes(weight, len(x), activation_bits=8)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    check(lambda **options: tn.linear(x, weight, workspace=workspace, **options), product)
    check(
        lambda **options: torch.cat(tn.linear_pair(x, weight, other, **options), -1),
        torch.cat([product, second], -1),
    )
    widths = [rows - 100, 36, 64]
    check(
        lambda **options: torch.cat(tn.attn_input_proj(x, weight, widths, **options), -1), product
    )


def test_gather_qmm(device):
    tokens, rows, columns = sizes(device)
    weight = weight_of("w4", 3, rows, columns, device=device)
    x, ids = normal(tokens, 1, columns, device=device), torch.arange(tokens, device=device) % 3
    expected = (x[:, 0].double() @ values(weight).mT)[ids, torch.arange(tokens)][:, None]
    check(lambda **options: tn.gather_qmm(x, weight, rhs_indices=ids, **options), expected)


@pytest.mark.parametrize("format", FORMATS)
def test_layer(device, format):
    tokens, width, hidden = sizes(device)
    first = weight_of(format, 4, width, hidden, device=device)
    down = weight_of(format, 4, hidden, width // 2, device=device)
    layer = tn.MoE(normal(4, hidden, device=device) / hidden**0.5, first, down, 2)
    x = normal(tokens, hidden, device=device)
    ids, weights = layer.route(x)
    gate, up = (x.double() @ values(first).mT).chunk(2, -1)
    every = (gate * gate.sigmoid() * up) @ values(down).mT
    terms = every[ids.long(), torch.arange(tokens)[:, None]] * weights[..., None]
    check(lambda **options: layer(x, **options), terms.sum(1), LAYER)
    # Only the ids 2 and 3 are this rank's.
    experts, local = layer.parts[1], torch.tensor([-1, -1, 2, 3], device=device).int()
    own = (terms * (ids >= 2)[..., None]).sum(1)
    check(lambda **options: experts(x, ids, weights, local, **options), own, LAYER)


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "fp8", "w8"])
def test_hard_tokens(device, format):
    tokens, rows, columns = sizes(device)
    weight = weight_of(format, rows, columns, device=device)
    x = normal(tokens, columns, device=device)
    x[: tokens // 2, 5] *= 1000
    x[1], x[2], x[3] = 0, x[2] * 1e25, x[3] * 1e-25
    expected = x.double() @ values(weight).T
    scales = expected.norm(dim=-1, keepdim=True).clamp(min=1e-300)
    check(lambda **options: tn.linear(x, weight, **options).double() / scales, expected / scales)

    clean = tn.linear(x, weight, activation_bits=8)
    x[7, 9], x[8, 0] = torch.nan, torch.inf
    spoiled = tn.linear(x, weight, activation_bits=8)
    assert not spoiled[7:9].isfinite().any()
    spoiled[7:9] = clean[7:9]
    assert torch.equal(spoiled, clean)


@pytest.mark.parametrize("one_sign", [False, True])
@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_long_sum(device, format, one_sign):
    tokens, rows, _ = sizes(device)
    x, dense = normal(tokens, 32768, device=device), normal(rows, 32768, device=device)
    x, weight = (
        (x.abs(), tn.quantize(dense.abs(), format)) if one_sign else (x, tn.quantize(dense, format))
    )
    check(lambda **options: tn.linear(x, weight, **options), x.double() @ values(weight).T)


@pytest.mark.parametrize(
    ("format", "binades"), [("nvfp4", 14), ("mxfp4", 60), ("fp8", 60), ("w8", 30)]
)
@pytest.mark.parametrize("axis", [0, 1])
def test_scales_far_apart(device, format, binades, axis):
    """Along a row, and from row to row. Each row of the weight must be right by itself."""
    tokens, rows, columns = sizes(device)
    dense = normal(rows, columns, device=device, dtype=torch.float32)
    blocks = torch.arange(dense.shape[axis], device=device) // 128
    factors = 2.0 ** (-binades * (blocks * 7 % 8) / 7)
    weight = tn.quantize(dense * factors.unsqueeze(1 - axis), format)
    x = normal(tokens, columns, device=device)
    check(lambda **options: tn.linear(x, weight, **options).T, values(weight) @ x.double().T)


def test_few_tokens_keep_their_bits_on_a_gpu(device):
    layer = small_layer(device)
    x = normal(3, 128, device=device)
    assert device == "cpu" or torch.equal(layer(x, activation_bits=8), layer(x))
    assert (layer(x, activation_bits=8) - layer(x)).norm() <= LAYER * layer(x).norm()


def test_a_prepared_workspace_serves(device):
    tokens, rows, columns = sizes(device)
    weight, x = (
        weight_of("w8", rows, columns, device=device),
        normal(tokens, columns, device=device),
    )
    size = tn.linear_workspace_bytes(weight, tokens, activation_bits=8)
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    given = tn.linear(x, weight, workspace=workspace, activation_bits=8)
    assert torch.equal(given, tn.linear(x, weight, activation_bits=8))


def test_a_module_keeps_the_option_in_a_pickle_and_under_a_tracer(device):
    tokens, rows, columns = sizes(device)
    weight, x = (
        weight_of("w4", rows, columns, device=device),
        normal(tokens, columns, device=device),
    )
    module = pickle.loads(pickle.dumps(tn.torch.Linear(weight, activation_bits=8)))
    expected = tn.linear(x, weight, activation_bits=8)
    assert module.activation_bits == 8
    assert torch.equal(module(x), expected)
    assert torch.equal(torch.compile(module, backend="aot_eager", fullgraph=True)(x), expected)


def test_other_widths_are_refused():
    layer, x = small_layer("cpu"), torch.ones(1, 128)
    weight = tn.quantize(x, "w8")
    for call in (
        lambda: tn.linear(x, weight, activation_bits=4),
        lambda: tn.linear(x[:0], weight, activation_bits=4),
        lambda: layer(x, activation_bits=4),
        lambda: layer.workspace_bytes(0, activation_bits=4),
        lambda: tn.torch.MoE(layer, activation_bits=4),
    ):
        with pytest.raises(ValueError, match="activation_bits is 4, but must be 16 or 8"):
            call()
