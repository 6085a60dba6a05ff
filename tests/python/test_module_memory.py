"""A module computes with the buffers that it has now, and nothing that points at them dangles."""

import copy
import gc
import weakref

import accelerate
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.utils import set_module_tensor_to_device

import turnout as tn
from models import save_model
from modules import full_layer, linear, network
from support import random

each_module = pytest.mark.parametrize("make", [linear, full_layer])


def reuse_freed_memory(module):
    """So that a stale pointer reads other bytes."""
    gc.collect(0)
    return [torch.full_like(buffer, 255) for buffer in module.buffers() for _ in range(8)]


def set_data(module, name, tensor):
    module.get_buffer(name).data = tensor


def swap(module, name, tensor):
    torch.utils.swap_tensors(module.get_buffer(name), tensor)


def update(module, name, tensor):
    module.get_buffer(name).copy_(tensor)


def set_storage(module, name, tensor):
    module.get_buffer(name).set_(tensor)


def through_meta(module, name, tensor):
    set_module_tensor_to_device(module, name, "meta")
    set_module_tensor_to_device(module, name, tensor.device, tensor)


each_change = pytest.mark.parametrize(
    "change", [set_data, setattr, swap, update, set_storage, through_meta]
)


def change_buffers(module, change, source):
    for name, buffer in list(source.named_buffers()):
        change(module, name, buffer.clone())


def without_bias(module):
    if isinstance(module, tn.torch.Linear):
        module.bias = None
    return module


def native_call(module):
    """A function over the module's Weight or layer."""
    if isinstance(module, tn.torch.MoE):
        return module.layer
    weight = module.weight
    return lambda x: tn.linear(x, weight)


@each_module
@each_change
def test_a_call_uses_the_buffers_as_they_are(device, make, change):
    module, other = without_bias(make(device)), without_bias(make(device, seed=3))
    x = random(5, 128, device=device)
    assert not torch.equal(module(x), other(x))
    change_buffers(module, change, other)
    _held = reuse_freed_memory(module)
    for call in (module, native_call(module), copy.deepcopy(module)):
        assert torch.equal(call(x), other(x))
    assert torch.equal(module(x.clone().requires_grad_()), other(x))
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


def test_a_buffer_may_become_a_parameter():
    module, other, x = linear("cpu"), linear("cpu", seed=3), random(5, 128)
    module._packed_0, module.bias = torch.nn.Parameter(other._packed_0, False), other.bias
    for same in (module, copy.deepcopy(module)):
        assert torch.equal(same(x), other(x))


def test_functional_call(device):
    model, other, x = network(device), network(device, seed=3), random(5, 128, device=device)
    before, tensors = model(x), dict([*other.named_buffers(), *other.named_parameters()])
    assert torch.equal(torch.func.functional_call(model, tensors, x), other(x))
    assert torch.equal(torch.func.functional_call(model.to("meta"), tensors, x), other(x))
    assert not torch.equal(before, other(x))


def test_buffers_of_another_format_are_refused_though_their_size_fits():
    module, other = linear("cpu", "bf16"), linear("cpu", "fp16")
    other._apply(torch.clone)
    with pytest.raises(ValueError, match="another shape, format"):
        torch.func.functional_call(module, dict(other.named_buffers()), random(2, 128))


def test_memory_may_pass_to_a_module_of_another_format():
    module, other, x = linear("cpu", "bf16"), linear("cpu", "fp16"), random(2, 128)
    expected = other(x)
    module(x)
    for freed, buffer in zip(module.buffers(), other.buffers(), strict=True):
        buffer.data = freed.copy_(buffer)
    assert torch.equal(other(x), expected)


@each_module
def test_a_call_keeps_buffers_that_another_thread_replaces(make):
    module = make("cpu")._apply(torch.clone)
    buffers, view = [weakref.ref(buffer) for buffer in module.buffers()], module._borrowed()
    module._apply(torch.clone)
    assert all(buffer() is not None for buffer in buffers)
    del view
    assert all(buffer() is None for buffer in buffers)


@each_module
@pytest.mark.parametrize("kept", [0, 64])
def test_a_resized_storage_is_refused_until_it_is_restored(device, make, kept):
    module, x = make(device)._apply(torch.clone), random(5, 128, device=device)
    expected = module(x)
    for tensor in (*module.buffers(), *module.parameters()):
        saved, storage = tensor.clone(), tensor.untyped_storage()
        if storage.nbytes() <= kept:
            continue
        storage.resize_(kept)
        for given in (x, x.clone().requires_grad_()):
            with pytest.raises(ValueError, match=f"resized to {kept}"):
                module(given)
        storage.resize_(saved.nbytes)
        tensor.copy_(saved)
    assert torch.equal(module(x), expected)


@each_module
@pytest.mark.filterwarnings("ignore:for bias. copying from a non-meta")
def test_on_the_meta_device_only_shapes_are_computed(device, make):
    source, x = make(device), random(5, 128, device=device)
    module = make(device, seed=3).to("meta")
    assert repr(module) == repr(source)
    assert module(x.to("meta")).shape == x.shape
    for use in (
        lambda: module(x),
        lambda: module(x.clone().requires_grad_()),
        lambda: native_call(module),
        module.state_dict,
    ):
        with pytest.raises(ValueError, match="meta device"):
            use()
    state = {name: tensor.to(device) for name, tensor in source.state_dict().items()}
    with pytest.raises(RuntimeError, match="assign=True"):
        module.load_state_dict(state)
    module.load_state_dict(state, assign=True)
    assert torch.equal(module(x), source(x))
    module.to("meta").to_empty(device=device).load_state_dict(state)
    assert torch.equal(module(x), source(x))


def free_storages(module, storages):
    for storage in [*storages, *(buffer.untyped_storage() for buffer in module.buffers())]:
        if storage.resizable():
            storage.resize_(0)


@each_module
@pytest.mark.parametrize("origin", ["built", "moved", "aliased", "shared"])
@pytest.mark.parametrize(
    "take_away",
    [
        lambda module, _: change_buffers(module, set_data, module),
        lambda module, _: module.share_memory(),
        lambda module, _: module.load_state_dict(module.state_dict()),
        lambda module, _: module.to("meta"),
        free_storages,
    ],
    ids=["data", "share", "load", "meta", "resize"],
)
def test_a_modules_weight_or_layer_outlives_its_buffers(device, make, origin, take_away):
    module, x = without_bias(make(device)), random(5, 128, device=device)
    expected, twin = module(x), copy.copy(module)
    if origin != "built":
        module._apply(torch.clone)
    if origin == "shared":
        module.share_memory()
    storages = [buffer.untyped_storage() for buffer in module.buffers() if origin == "aliased"]
    addresses = [buffer.data_ptr() for buffer in module.buffers()]
    call = native_call(module)
    assert [buffer.data_ptr() for buffer in module.buffers()] == addresses
    take_away(module, storages)
    del module, storages
    _held = reuse_freed_memory(twin)
    assert torch.equal(call(x), expected)


@each_module
def test_a_modules_weight_or_layer_is_no_copy(device, make):
    other, x = without_bias(make(device, seed=3)), random(5, 128, device=device)
    for module in (make(device), make(device)._apply(torch.clone)):
        calls = native_call(module), native_call(module)
        change_buffers(module, update, other)
        assert all(torch.equal(call(x), other(x)) for call in calls)


def test_what_a_module_was_built_from_outlives_its_buffers(device):
    weight, x = tn.quantize(random(64, 128, device=device), "w8"), random(5, 128, device=device)
    expected, modules = tn.linear(x, weight), [tn.torch.Linear(weight) for _ in range(2)]
    with pytest.raises(RuntimeError, match="not resizable"):
        next(modules[0].buffers()).untyped_storage().resize_(0)
    change_buffers(modules[0].share_memory(), set_data, modules[1])
    _held = reuse_freed_memory(modules[0])
    assert torch.equal(tn.linear(x, weight), expected)
    del weight
    assert all(torch.equal(module(x), expected) for module in modules)


@each_module
def test_a_module_does_not_hold_memory_that_its_buffers_have_left(make):
    module = make("cpu")._apply(torch.clone)
    module(random(5, 128))
    storages = [weakref.ref(buffer.untyped_storage()) for buffer in module.buffers()]
    native_call(module)
    change_buffers(module, set_data, module)
    assert not any(storage() is not None for storage in storages)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_accelerate_offloads_a_model(device, offload_buffers):
    model, x = network("cpu"), random(5, 128, device=device)
    accelerate.cpu_offload(model, torch.device(device), offload_buffers)
    assert model[0].bias.is_meta
    for _ in range(2):
        assert torch.equal(model(x), network(device)(x))


def test_accelerate_moves_a_model_for_each_call(device):
    model, hook = accelerate.cpu_offload_with_hook(network("cpu"), device)
    for _ in range(2):
        x = random(5, 128, device=device)
        assert torch.equal(model(x), network(device)(x))
        hook.offload()
        assert all(buffer.is_cpu for buffer in model.buffers())


class Offload(ModelHook):
    """Keeps the packed buffers on the meta device between calls."""

    def init_hook(self, module):
        self.saved = dict(module.named_buffers())
        return module.to("meta")

    def pre_forward(self, module, *args, **kwargs):
        for name, tensor in self.saved.items():
            set_module_tensor_to_device(module, name, tensor.device, tensor.clone())
        return args, kwargs

    def post_forward(self, module, output):
        module.to("meta")
        return output

    def detach_hook(self, module):
        self.pre_forward(module)
        return module


def test_joined_q_k_and_v_follow_their_buffers(tmp_path, device):
    model = tn.hf.from_pretrained(save_model(tmp_path, "qwen3"), "w8", device)
    tokens, attention = torch.arange(9, device=device)[None], model.model.layers[0].self_attn
    expected, k, v = model(tokens).logits, attention.k_proj, attention.v_proj
    change_buffers(k, set_data, k)
    _held = reuse_freed_memory(k)
    assert torch.equal(model(tokens).logits, expected)

    add_hook_to_module(k, Offload())
    apart = model(tokens).logits
    assert (apart - expected).norm() < 1e-2 * expected.norm()
    remove_hook_from_module(k)
    assert torch.equal(model(tokens).logits, expected)

    change_buffers(k, setattr, v)
    replaced = model(tokens).logits
    k.load_state_dict(v.state_dict())
    assert (model(tokens).logits - replaced).norm() < 0.1 * (replaced - expected).norm()


@pytest.mark.gpu
def test_a_captured_graph_sees_updates_in_place():
    module, other = network("cpu").cuda(), network("cuda:0", seed=3)
    x, graph = random(9, 128, device="cuda:0"), torch.cuda.CUDAGraph()
    module(x)
    with torch.cuda.graph(graph):
        captured = module(x)
    assert module[0].weight.device == module[1].layer.device == "cuda:0"
    change_buffers(module, update, other)
    module[0].bias.copy_(other[0].bias)
    graph.replay()
    assert torch.equal(captured, other(x))
