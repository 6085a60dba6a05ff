"""Router and Experts on their own, against float64 and transformers' activations."""

import pickle

import pytest
import torch
from transformers.activations import ACT2FN

import turnout as tn
from ranks import on_threads
from support import MOE, assert_close, random, small_layer, values_of

EXPERTS, HIDDEN, WIDTH = 4, 128, 96
IN_TRANSFORMERS = {
    "swiglu": "silu",
    "geglu": "gelu",
    "geglu_tanh": "gelu_pytorch_tanh",
    "relu2": "relu2",
}


def weights_for(activation, device, *stack, width=WIDTH):
    rows = width if activation == "relu2" else 2 * width
    first = tn.quantize(random(*stack, rows, HIDDEN, device=device) / 8, "w8")
    return first, tn.quantize(random(*stack, HIDDEN, width, device=device) / 10, "w8")


def mlp(x, first, down, activation):
    function, hidden = ACT2FN[IN_TRANSFORMERS[activation]], x @ first.mT
    if activation == "relu2":
        return function(hidden) @ down.mT
    gate, up = hidden.chunk(2, -1)
    return (function(gate) * up) @ down.mT


def routed_sum(x, first, down, ids, weights, activation="swiglu"):
    every = mlp(x.cpu().double(), values_of(first), values_of(down), activation)
    chosen = ids.cpu()[..., None] == torch.arange(len(every))
    return torch.einsum("tk,tke,eth->th", weights.cpu().double(), chosen.double(), every)


def routing_for(tokens, top_k, limit, device):
    ids = torch.randint(-1, limit + 1, (tokens, top_k), generator=torch.Generator().manual_seed(1))
    return ids.to(device), random(tokens, top_k, dtype=torch.float32, device=device)


@pytest.mark.parametrize("activation", IN_TRANSFORMERS)
def test_an_activation_is_that_of_transformers(device, activation):
    first, down = weights_for(activation, device, EXPERTS)
    # In float32 the bound is tight enough to tell the two GELUs apart.
    dtype, bound = (torch.float32, (1e-5, 1e-5)) if device == "cpu" else (torch.bfloat16, MOE)
    x = random(9, HIDDEN, dtype=dtype, device=device)
    ids, weights = routing_for(9, 6, EXPERTS, device)
    y = tn.Experts(first, down, activation)(x, ids, weights)
    assert_close(y, routed_sum(x, first, down, ids, weights, activation), bound)


def test_the_shares_of_an_expert_map_add_up_to_the_whole(device):
    dense = random(6, 2 * WIDTH, HIDDEN, device=device) / 8, random(6, HIDDEN, WIDTH, device=device)
    x = random(40, HIDDEN, device=device)
    ids, weights = routing_for(40, 5, 6, device)
    total = 0
    for own in ([4], [5, 0], [1, 3, 2]):
        experts = tn.Experts(*(tn.quantize(matrices[own], "w8") for matrices in dense))
        experts.prepare("bfloat16", 2, 5, global_experts=6)
        local = [own.index(expert) if expert in own else -1 for expert in range(6)]
        expert_map = torch.tensor(local, dtype=torch.int32, device=device)
        workspace = torch.empty(experts.workspace_bytes(40, 5), dtype=torch.uint8, device=device)
        total += experts(x, ids, weights, expert_map, workspace=workspace).double()
    whole = [tn.quantize(matrices, "w8") for matrices in dense]
    assert_close(total, routed_sum(x, *whole, ids, weights), MOE)


@pytest.mark.parametrize(("activation", "width"), [("geglu", WIDTH), ("relu2", 160)])
def test_a_layer_is_its_router_and_its_experts(device, activation, width):
    first, down = weights_for(activation, device, EXPERTS)
    shared = weights_for(activation, device, width=width)
    rows = random(EXPERTS, HIDDEN, dtype=torch.float32, device=device) / 11
    gate, bias = random(HIDDEN, device=device) / 11, random(EXPERTS, device=device)
    router = tn.Router(rows, 2, "topk_softmax", bias)
    experts = tn.Experts(first, down, activation, shared=(*shared, gate))
    x = random(7, HIDDEN, device=device)

    ids, weights = router(x)
    best = (x.double() @ rows.double().T + bias).topk(2)
    assert torch.equal(ids.long(), best.indices)
    assert_close(weights, best.values.softmax(-1).cpu(), (1e-5, 1e-5))
    exact = x.cpu().double()
    gated = (exact @ gate.cpu().double()).sigmoid()[:, None]
    routed = routed_sum(x, first, down, ids, weights, activation)
    expected = routed + gated * mlp(exact, *map(values_of, shared), activation)
    assert_close(experts(x, ids, weights), expected, MOE)

    layer = tn.MoE(router, experts)
    assert_close(layer(x), expected, MOE)
    assert_close(layer.experts(x, ids, weights), routed, MOE)
    own_router, own_experts = layer.parts
    assert_close(own_experts.to("cpu").to(device)(x, *own_router(x)), expected, MOE)
    assert torch.equal(tn.MoE(*layer.parts)(x), layer(x))
    assert_close(tn.MoE(own_router, tn.Experts(first, down, activation))(x), routed, MOE)
    assert torch.equal(pickle.loads(pickle.dumps(tn.torch.MoE(layer)))(x), layer(x))


def test_a_padded_first_weight_gives_the_same_bits(device):
    dense = random(EXPERTS, 2, WIDTH, HIDDEN, device=device) / 8
    padded = tn.quantize(torch.nn.functional.pad(dense, (0, 0, 0, 32)).flatten(1, 2), "w8")
    _, down = weights_for("swiglu", device, EXPERTS)
    biases = {"gate_up": random(EXPERTS, 2 * WIDTH)}
    arguments = random(5, HIDDEN, device=device), *routing_for(5, 2, EXPERTS, device)
    plain = tn.Experts(tn.quantize(dense.flatten(1, 2), "w8"), down, biases=biases)
    assert torch.equal(tn.Experts(padded, down, biases=biases)(*arguments), plain(*arguments))


def test_ranks_take_an_activation_with_no_gate(device):
    dense = random(2, WIDTH, HIDDEN, device=device) / 8, random(2, HIDDEN, WIDTH, device=device)
    rows, x = random(2, HIDDEN, device=device) / 11, random(5, HIDDEN, device=device)

    def work(comm):
        own = (tn.quantize(matrices[comm.rank][None], "w8") for matrices in dense)
        return tn.ParallelMoE(rows, *own, 2, comm=comm, max_tokens=5, activation="relu2")(x).cpu()

    whole = [tn.quantize(matrices, "w8") for matrices in dense]
    for y in on_threads(2, work, device, timeout=120):
        assert_close(y, routed_sum(x, *whole, *tn.Router(rows, 2)(x), "relu2"), MOE)


def test_weights_on_the_input(device):
    first, down = weights_for("swiglu", device, EXPERTS)
    x = random(6, HIDDEN, device=device)
    ids, weights = routing_for(6, 1, EXPERTS, device)
    expected = routed_sum(x.double() * weights, first, down, ids, torch.ones(6, 1))
    assert_close(tn.Experts(first, down, weights_on_input=True)(x, ids, weights), expected, MOE)


def test_bad_arguments_are_named():
    first, down = weights_for("swiglu", "cpu", EXPERTS)
    experts, rows = tn.Experts(first, down), random(EXPERTS, HIDDEN)
    call = random(3, HIDDEN), *routing_for(3, 2, EXPERTS, "cpu")
    for error, words, attempt in [
        (
            ValueError,
            r"first has shape \[4, 192, 128\].*no gate",
            lambda: tn.Experts(first, down, "relu2"),
        ),
        (ValueError, "'router'", lambda: tn.Experts(first, down, biases={"router": rows})),
        (ValueError, "is 33", lambda: experts(call[0], *routing_for(3, 33, EXPERTS, "cpu"))),
        (TypeError, "expert_map is int64", lambda: experts(*call, torch.arange(4))),
        (ValueError, r"expert_map has shape \[0\]", lambda: experts(*call, torch.arange(0).int())),
        (ValueError, r"Router: router has shape \[128\]", lambda: tn.Router(rows[0], 1)),
        (ValueError, "Router: top_k is 5", lambda: tn.Router(rows, 5)),
        (
            ValueError,
            r"\[6, 128\].*\[4, 128\]",
            lambda: tn.MoE(small_layer("cpu").parts[0], experts),
        ),
        (
            ValueError,
            "weights_on_input",
            lambda: tn.MoE(tn.Router(rows, 1, "sigmoid_input"), experts),
        ),
    ]:
        with pytest.raises(error, match=words):
            attempt()


@pytest.mark.parametrize("shape", [(40_000,), (2, 17_000), (5, 7_000)])
def test_a_very_large_batch_goes_in_pieces(device, shape):
    layer = small_layer(device)
    assert layer.workspace_bytes(10**7) == layer.workspace_bytes(16_384)
    workspace = torch.empty(layer.workspace_bytes(10**7), dtype=torch.uint8, device=device)
    options = {"workspace": workspace, "batch_invariant": True}
    distinct = random(101, HIDDEN, device=device)
    picks = torch.arange(torch.Size(shape).numel(), device=device).view(shape) % 101
    # Columns that lie apart must be staged, piece by piece.
    x = distinct[picks].repeat_interleave(2, -1)[..., ::2]
    ids, weights = layer.route(x, **options)
    assert torch.equal(ids, layer.route(distinct, **options)[0][picks])
    expected = layer(distinct, **options)[picks]
    assert torch.equal(layer(x, **options), expected)
    assert torch.equal(layer.experts(x, ids, weights, **options), expected)
