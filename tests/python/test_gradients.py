"""The modules' gradients, against autograd in float64 on exactly decoded weights."""

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import turnout as tn
from modules import full_layer, linear, network
from support import LINEAR, assert_close, random, values_of
from turnout import _core
from turnout.integrations.hf._grouped import GroupedLinear
from turnout.integrations.torch import _gradients

EXACT = (1e-5, 1e-5)
HALVES = (1e-2, 2**-5)
ROUTINGS = [
    tn.Routing("softmax_topk"),
    tn.Routing("softmax_topk", renormalize=False),
    tn.Routing("topk_softmax"),
    tn.Routing("sigmoid_groups", groups=3, top_groups=2, scale=1.7),
    tn.Routing("sigmoid_groups", renormalize=False, scale=0.6),
    tn.Routing("sigmoid_input"),
]
ACTIVATIONS = {
    "swiglu": lambda g, u: functional.silu(g) * u,
    "geglu": lambda g, u: functional.gelu(g) * u,
    "geglu_tanh": lambda g, u: functional.gelu(g, approximate="tanh") * u,
    "softcapped_swiglu": lambda g, u: 4 * (g / 4).tanh() * g.sigmoid() * 25 * (u / 25).tanh(),
    "clamped_swiglu": None,
    "relu2": None,
}


def gradients(function, *inputs):
    inputs = [one.detach().requires_grad_() for one in inputs]
    y = function(*inputs)
    return torch.autograd.grad(y, inputs, random(*y.shape, seed=9).to(y))


class Reference:
    """A layer with every part, or with none, whose widths the packed form pads."""

    def __init__(self, device, routing, kind, parts, limit=0.9):
        self.routing, self.kind, self.limit, rows = (
            routing,
            kind,
            limit,
            1 if kind == "relu2" else 2,
        )

        def weight(*shape):
            return tn.quantize(random(*shape, device=device) / 11, "nvfp4")

        def floats(*shape, seed=0):
            return random(*shape, dtype=torch.float32, seed=seed) / 11

        self.router, self.pair = floats(6, 128), (weight(6, rows * 96, 128), weight(6, 128, 96))
        self.biases, self.shared = {}, None
        if parts != "none":
            self.shared = (weight(rows * 32, 128), weight(128, 32))
        if parts == "all":
            self.shared += (floats(128),)
            self.biases = {"gate_up": floats(6, rows * 96), "down": floats(6, 128) * 5}
            self.biases |= {"router": floats(6), "expert_scales": 1 + floats(6, seed=1)}
        options = {"biases": self.biases, "shared": self.shared, "routing": routing}
        activation = tn.Activation(kind, limit=limit) if kind == "clamped_swiglu" else kind
        self.module = tn.torch.MoE(
            tn.MoE(self.router, *self.pair, 2, activation=activation, **options)
        )

    def part(self, name, *shape):
        return self.biases.get(name, torch.zeros(shape)).double()

    def activate(self, h):
        if self.kind == "relu2":
            return h.relu() ** 2
        g, u = h.chunk(2, -1)
        if self.kind != "clamped_swiglu":
            return ACTIVATIONS[self.kind](g, u)
        g, u = g.clamp(max=self.limit), u.clamp(-self.limit, self.limit)
        return (u + 1) * g * (1.702 * g).sigmoid()

    def weights(self, x, ids):
        logits, routing = x @ self.router.double().T + self.part("router", 6), self.routing
        if routing.kind == "topk_softmax":
            weights = logits.gather(-1, ids).softmax(-1)
        else:
            scores = logits.softmax(-1) if routing.kind == "softmax_topk" else logits.sigmoid()
            weights = scores.gather(-1, ids)
            if routing.renormalize and routing.kind != "sigmoid_input":
                weights = weights / weights.sum(-1, keepdim=True)
        return weights * routing.scale * self.biases.get("expert_scales", torch.ones(6))[ids]

    def experts(self, x, ids, weights):
        first, down = map(values_of, self.pair)
        y = 0
        for expert in range(6):
            for slot in range(2):
                used, factor = ids[..., slot, None] == expert, weights[..., slot, None]
                before, after = (factor, 1) if self.routing.kind == "sigmoid_input" else (1, factor)
                h = (before * x) @ first[expert].T + self.part("gate_up", 6, 1)[expert]
                y += (
                    used
                    * after
                    * (self.activate(h) @ down[expert].T + self.part("down", 6, 1)[expert])
                )
        return y

    def whole(self, x, ids):
        y = self.experts(x, ids, self.weights(x, ids))
        if self.shared:
            first, down, *gate = self.shared
            factor = (x @ gate[0].double()).sigmoid()[..., None] if gate else 1
            y = y + factor * (self.activate(x @ values_of(first).T) @ values_of(down).T)
        return y


def assert_layer_matches(reference, x, tolerance):
    ids = reference.module.route(x)[0].cpu().long()
    (expected,) = gradients(lambda x: reference.whole(x, ids), x.cpu().double())
    assert_close(gradients(reference.module, x)[0], expected, tolerance)


@pytest.mark.parametrize("parts", ["none", "shared", "all"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("routing", ROUTINGS, ids=repr)
def test_a_layer_in_float32(routing, kind, parts):
    x = random(2, 9, 128, dtype=torch.float32)
    assert_layer_matches(Reference("cpu", routing, kind, parts), x, EXACT)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("routing", "kind"), list(zip(ROUTINGS, ACTIVATIONS, strict=True)), ids=str
)
def test_a_layer_in_16_bits(device, routing, kind, dtype):
    """Rounding moves values across a clamp, where the gradient jumps, so this one is far out."""
    reference = Reference(device, routing, kind, "all", limit=7)
    assert_layer_matches(reference, random(70, 128, dtype=dtype, device=device), HALVES)


@pytest.mark.parametrize("routing", ROUTINGS, ids=repr)
def test_the_router_and_the_experts_apart(device, routing):
    reference = Reference(device, routing, "swiglu", "all")
    module, x = reference.module, random(33, 128, device=device)
    ids, weights = module.route(x)
    own, wide = ids.cpu().long(), x.cpu().double()
    (expected,) = gradients(lambda x: reference.weights(x, own), wide)
    assert_close(gradients(lambda x: module.route(x)[1], x)[0], expected, LINEAR)

    ids[0, 0], ids[1, 1], ids[2] = -1, 6, 3
    own = ids.cpu().long()
    ours = gradients(lambda x, weights: module.experts(x, ids, weights), x, weights)
    theirs = gradients(lambda x, w: reference.experts(x, own, w), wide, weights.cpu().double())
    for actual, expected in zip(ours, theirs, strict=True):
        assert_close(actual, expected, HALVES)


@pytest.mark.parametrize("format", [*_core.formats, "affine3"])
def test_columns_decode_to_the_weights_values(device, format):
    weight = tn.quantize(random(3, 70, 160, device=device), format)
    values = torch.from_dlpack(weight.dequantize())
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        like = values.new_empty(1, dtype=dtype)
        for start, stop in ((0, 160), (48, 155)):
            decoded = _core.decode_columns(like, weight, start, stop)
            assert torch.equal(decoded, values[..., start:stop].to(dtype))
    for start, stop in ((8, 16), (0, 161), (32, 16), (-16, 0)):
        with pytest.raises(ValueError, match=f"{start} to {stop}"):
            _core.decode_columns(like, weight, start, stop)


@pytest.mark.parametrize("shape", [(128,), (0, 128), (2, 35, 128)])
def test_a_linear_layer_and_its_bias(device, shape):
    module, x = linear(device), random(*shape, device=device)
    ours = gradients(
        lambda x, bias: torch.func.functional_call(module, {"bias": bias}, x), x, module.bias
    )
    theirs = gradients(
        lambda x, bias: x @ values_of(module.weight).T + bias,
        x.cpu().double(),
        module.bias.cpu().double(),
    )
    for actual, expected in zip(ours, theirs, strict=True):
        assert actual.shape == expected.shape
        if x.numel():
            assert_close(actual, expected, LINEAR)


def test_runs_of_rows(device):
    weight, x = tn.quantize(random(3, 48, 64, device=device), "w8"), random(9, 64, device=device)
    stack = values_of(weight)[[0] * 4 + [2] * 5]
    (expected,) = gradients(lambda x: (stack @ x[..., None])[..., 0], x.cpu().double())
    assert_close(gradients(lambda x: GroupedLinear(weight)(x, [4, 0, 5]), x)[0], expected, LINEAR)


def test_weights_are_decoded_in_bounded_pieces(device, monkeypatch):
    model, x, widths = network(device), random(40, 128, device=device), []
    (whole,) = gradients(model, x)
    decode = _core.decode_columns

    def noting(like, weight, start, stop):
        widths.append((weight.format, stop - start))
        return decode(like, weight, start, stop)

    monkeypatch.setattr(_gradients, "PIECE_BYTES", 1)
    monkeypatch.setattr(_core, "decode_columns", noting)
    assert_close(gradients(model, x)[0], whole.cpu(), HALVES)
    assert {width for format, width in widths if format == "nvfp4"} == {32, 64}


def test_only_a_layers_input_is_kept():
    kept, x = [], random(5, 128).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(kept.append, lambda _: None):
        full_layer("cpu")(linear("cpu")(x))
    assert [tuple(tensor.shape) for tensor in kept] == [(128,), (5, 128)]  # The first is the bias.


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_nothing(device, reentrant):
    model, x = network(device), random(7, 128, device=device).requires_grad_()
    y = checkpoint(model, x, use_reentrant=reentrant)
    y.backward(random(7, 128, seed=9, device=device))
    assert torch.equal(x.grad, gradients(model, x)[0])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_has_the_same_gradient(device):
    model = network(device)

    def both(x):
        return checkpoint(model, x, use_reentrant=False) + model[1].experts(x, *model[1].route(x))

    backend = "aot_eager" if device == "cpu" else "inductor"
    compiled = torch.compile(both, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 12):
        x = random(tokens, 128, device=device)
        assert_close(gradients(compiled, x)[0], gradients(both, x)[0].cpu(), HALVES)


def test_no_tokens_give_no_gradient(device):
    assert gradients(network(device), random(0, 128, device=device))[0].shape == (0, 128)


def test_what_has_no_gradient_is_refused():
    module, x = linear("cpu"), random(3, 128).requires_grad_()
    (first,) = torch.autograd.grad(module(x).square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="only the first"):
        first.sum().backward()
    y = module(x)
    module._packed()[0].zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        y.sum().backward()


@pytest.mark.gpu
def test_backward_never_waits_for_the_gpu():
    model, x = network("cuda:0"), random(64, 128, device="cuda:0").requires_grad_()
    model(x).sum().backward()
    loss = model(x).sum()
    torch.cuda._sleep(2 * 10**9)
    loss.backward()
    assert not torch.cuda.current_stream().query()


@pytest.mark.gpu
def test_autocast_narrows_float32_activations():
    model, x = network("cuda:0"), random(7, 128, device="cuda:0")
    with torch.autocast("cuda", torch.bfloat16):
        assert torch.equal(model(x.float()), model(x))
        assert torch.equal(gradients(model, x.float())[0], gradients(model, x)[0].float())
