"""turnout.torch: the registered operators, and the modules over them."""

import copy
import io
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx

import turnout as tn
from modules import full_layer, linear, network
from support import MOE, assert_close, random, small_layer

FORMATS = ["nvfp4", "mxfp4", "w4", "w8", "fp8", "bf16", "fp16"]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def test_importing_turnout_imports_no_framework():
    code = "import sys, turnout; print({'torch', 'transformers', 'jax', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_modules_give_the_bits_of_what_they_wrap(device):
    layer, x = small_layer(device), random(2, 5, 128, device=device)
    weight, bias = tn.quantize(random(40, 128, device=device), "w8"), random(40, device=device)
    assert torch.equal(tn.torch.Linear(weight, bias)(x), tn.linear(x, weight, bias))
    assert torch.equal(tn.torch.MoE(layer)(x), layer(x))


def test_opcheck(device):
    x, ops = random(2, 5, 128, device=device), torch.ops.turnout
    dense, block = linear(device), full_layer(device)
    weight, layer = ((module._packed(), module._descriptor) for module in (dense, block))
    torch.library.opcheck(ops.linear, (x, *weight, dense.bias))
    torch.library.opcheck(ops.linear, (x.transpose(0, 1), *weight, None))
    torch.library.opcheck(ops.moe, (x, *layer))
    torch.library.opcheck(ops.route, (x, *layer))
    torch.library.opcheck(ops.experts, (x, *block.route(x), *layer))


def test_an_operator_refuses_memory_that_is_not_its_descriptors():
    x, dense, block = random(3, 128), linear("cpu"), full_layer("cpu")
    (packed,), descriptor = dense._packed(), dense._descriptor
    for buffers, given, cause in [
        ([packed[:-64]], descriptor, "contiguous bytes"),
        ([torch.cat([packed[:1], packed])[1:]], descriptor, "aligned"),
        ([], descriptor, "0 packed buffers"),
        ([packed, packed], descriptor, "2 packed buffers"),
        ([packed], "9" + descriptor, "this build"),
        ([packed], "", "this build"),
        (block._packed(), block._descriptor, "this build"),
    ]:
        with pytest.raises(ValueError, match=cause):
            torch.ops.turnout.linear(x, buffers, given, None)


def test_one_compiled_graph_serves_any_token_count(device):
    model = network(device)

    def run(x):
        y = model(x)
        return model[1].experts(y, *model[1].route(y))

    compiled = torch.compile(run, fullgraph=True, dynamic=True)
    with torch._dynamo.config.patch(error_on_recompile=True):
        for tokens in (5, 70):
            x = random(tokens, 128, device=device)
            assert torch.equal(compiled(x), run(x))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: torch.export.export(model, (x,)).module(),
        lambda model, x: make_fx(model)(x),
        torch.jit.trace,
    ],
    ids=["export", "make_fx", "jit"],
)
def test_tracers_see_the_operators(trace):
    model, x = network("cpu"), random(4, 128, seed=1)
    assert torch.equal(trace(model, random(4, 128))(x), model(x))


@pytest.mark.gpu
def test_graphs_replay_under_changed_routing():
    model, x = network("cuda:0"), random(9, 128, device="cuda:0")
    compiled = torch.compile(model, fullgraph=True, mode="reduce-overhead")
    model(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = model(x)
    for seed in range(1, 5):
        x.copy_(random(9, 128, seed=seed))
        graph.replay()
        assert torch.equal(captured, model(x))
        assert torch.equal(compiled(x), model(x))
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_an_input_that_requires_grad_gives_the_same_result():
    x = random(3, 128).requires_grad_()
    for module in (linear("cpu"), full_layer("cpu")):
        assert torch.equal(module(x), module(x.detach()))


def test_to_moves_the_weights_and_casts_only_the_bias(device):
    model, x = network("cpu"), random(7, 128, dtype=torch.float16, device=device)
    model.to(device, torch.float16)
    assert (model[0].weight.device, model[1].layer.device) == (device, device)
    assert (model[0].bias.dtype, model[0].weight.format) == (torch.float16, "nvfp4")
    assert torch.equal(model(x), network(device).half()(x))
    assert torch.equal(model.cpu()(x.cpu()), network("cpu").half()(x.cpu()))
    with pytest.raises(ValueError, match="cannot become"):
        model.type(torch.float16)
    assert torch.equal(model(x.cpu()), network("cpu").half()(x.cpu()))


@pytest.mark.parametrize("format", FORMATS)
def test_a_state_dict_carries_the_whole_function(device, format):
    source, target = network(device, format), network(device, "w8", seed=5)
    x = random(30, 128, device=device)
    assert not torch.equal(target(x), source(x))
    state = safetensors.torch.load(safetensors.torch.save(source.state_dict()))
    target.load_state_dict({name: tensor.to(device) for name, tensor in state.items()})
    # The float scale of a row's only group comes back as the row's, and is applied after the sum.
    tolerance = MOE if format in ("w4", "w8", "fp8") else (0, 0)
    for loaded, saved in zip(target, source, strict=True):
        assert_close(loaded(x), saved(x).cpu(), tolerance)


def test_the_state_is_the_public_form():
    """Users store these keys, so they stay."""
    state = network("cpu")[:2].state_dict()
    weights = {
        "0.weight": (128, 128),
        "1.gate_up": (6, 192, 128),
        "1.down": (6, 128, 96),
        "1.shared.gate_up": (64, 128),
        "1.shared.down": (128, 32),
    }
    for name, shape in weights.items():
        parts = {
            key: state.pop(f"{name}.nvfp4.{key}") for key in ("codes", "scales", "global_scale")
        }
        assert parts["codes"].shape == (*shape[:-1], shape[-1] // 2)
        expected = tn.quantize(random(*shape) / 11, "nvfp4").dequantize()
        actual = tn.Weight.from_codes("nvfp4", **parts).dequantize()
        assert torch.equal(torch.from_dlpack(actual), torch.from_dlpack(expected))
    assert torch.equal(state["1.router.weight"], random(6, 128, dtype=torch.float32, seed=1) / 11)
    assert {name: tuple(tensor.shape) for name, tensor in state.items()} == {
        "0.bias": (128,),
        "1.router.weight": (6, 128),
        "1.router.bias": (6,),
        "1.router.selection_bias": (6,),
        "1.gate_up.bias": (6, 192),
        "1.down.bias": (6, 128),
        "1.shared.gate": (1, 128),
    }


@pytest.mark.parametrize(
    "key",
    [
        "0.weight.nvfp4.global_scale",
        "0.weight.nvfp4.codes",
        "1.down.bias",
        "1.shared.down.nvfp4.scales",
    ],
)
def test_a_missing_key_is_named_and_its_module_is_kept(key):
    state, target, x = network("cpu").state_dict(), network("cpu", seed=5), random(3, 128)
    module, state["0.bias"] = target[int(key[0])], target[0].bias
    before = module(x)
    del state[key]
    with pytest.raises(RuntimeError, match=f"{key.replace('nvfp4.codes', '.*')} is missing"):
        target.load_state_dict(state, strict=False)
    assert torch.equal(module(x), before)


def test_zero_points_cannot_be_left_out():
    state = linear("cpu", "w4").state_dict()
    del state["weight.w4z.zero_points"]
    with pytest.raises(RuntimeError, match="zero_points is missing"):
        linear("cpu", "w4").load_state_dict(state)


def test_a_wrong_bias_leaves_the_weight():
    module, x = linear("cpu"), random(3, 128)
    with pytest.raises(RuntimeError, match=r"bias is \(5,\)"):
        module.load_state_dict(linear("cpu", seed=3).state_dict() | {"bias": random(5)})
    assert torch.equal(module(x), linear("cpu")(x))


def test_a_state_of_another_shape_or_with_more_is_refused():
    other = tn.torch.Linear(tn.quantize(random(64, 128), "w8"), random(64))
    with pytest.raises(RuntimeError, match=r"\(64, 128\)"):
        linear("cpu").load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=r"Unexpected.*router\.bias"):
        tn.torch.MoE(small_layer("cpu")).load_state_dict(full_layer("cpu").state_dict())


def test_copies_and_pickles_hold_no_packed_bytes(device):
    model, x, file = network(device), random(4, 128, device=device), io.BytesIO()
    torch.save(model, file)
    assert b"_packed" not in file.getvalue()
    file.seek(0)
    for again in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert torch.equal(again(x), model(x))


def test_wrong_arguments_are_named():
    with pytest.raises(TypeError, match="weight is a Tensor"):
        tn.torch.Linear(random(4, 32))
    with pytest.raises(ValueError, match=r"\(4, 32\).*\(5,\)"):
        tn.torch.Linear(tn.quantize(random(4, 32), "w8"), random(5))
    with pytest.raises(TypeError, match="layer is a NoneType"):
        tn.torch.MoE(None)
