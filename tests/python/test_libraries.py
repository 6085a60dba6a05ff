"""The real array libraries as callers: their own types come back, in their own streams' order."""

import gc
import os
import sys
import threading
import time

import ml_dtypes
import numpy as np
import pytest
import torch

import turnout as tn
from support import MOE, assert_close, random, small_layer

# Otherwise JAX takes most of the GPU for itself.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def as_numpy(tensor):
    return np.asarray(tn.StridedView(tensor))


def as_jax(tensor):
    import jax.numpy

    return jax.numpy.from_dlpack(tensor)


def as_mlx(tensor):
    import mlx.core as mx

    return mx.array(tensor.float().numpy()).astype(getattr(mx, str(tensor.dtype)[6:]))


def as_cupy(tensor):
    import cupy

    return cupy.from_dlpack(tensor)


def as_cuda_core(tensor):
    from cuda.core.utils import StridedMemoryView

    return StridedMemoryView.from_dlpack(tensor, stream_ptr=-1)


def on_gpu(convert):
    return pytest.param("cuda:0", convert, marks=pytest.mark.gpu)


def back(array):
    return torch.from_dlpack(tn.StridedView(array))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("place", "convert"),
    [
        *(("cpu", convert) for convert in (as_numpy, as_jax, as_mlx, as_cuda_core)),
        *map(on_gpu, (as_cupy, as_jax, as_cuda_core)),
    ],
)
def test_each_library_gets_its_own_type_and_pytorchs_bits(place, convert, dtype):
    dense, x = random(40, 128, device=place), random(2, 3, 128, dtype=dtype, device=place)
    bias, layer = random(40, dtype=dtype, device=place), small_layer(place)
    weight, theirs = tn.quantize(convert(dense), "nvfp4"), convert(x)
    ids, weights = layer.route(theirs)
    results = [
        (tn.linear(theirs, weight, convert(bias)), tn.linear(x, tn.quantize(dense, "nvfp4"), bias)),
        (layer(theirs), layer(x)),
        (ids, layer.route(x)[0]),
        (layer.experts(theirs, ids, weights), layer.experts(x, *layer.route(x))),
    ]
    for result, expected in results:
        assert type(result) is type(theirs)
        assert torch.equal(back(result), expected)


def test_jax_arrays_are_read_only():
    x = as_jax(random(3, 128))
    with pytest.raises(ValueError, match="out is read-only"):
        small_layer("cpu")(x, out=x + 1)


def keep_busy():
    """Holds PyTorch's current stream for about 0.1 s, so that a missing wait reads stale memory."""
    torch.cuda._sleep(200_000_000)


@pytest.fixture
def case():
    """A layer, its input and its result; and zeros to put the input in later."""
    layer, x = small_layer("cuda:0"), random(5, 128, dtype=torch.float16, device="cuda:0")
    expected, late = layer(x), torch.zeros_like(x)
    torch.cuda.synchronize()
    return layer, x, expected.cpu(), late


@pytest.mark.gpu
@pytest.mark.parametrize("gives_out", [False, True])
def test_cupys_current_stream_is_followed(case, gives_out):
    import cupy

    layer, x, expected, late = case
    theirs, out = as_cupy(late), as_cupy(torch.zeros_like(x)) if gives_out else None
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with stream, torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy()
        late.copy_(x)
        result = layer(theirs, out=out).get()
    assert np.array_equal(result, expected.numpy())


@pytest.mark.gpu
def test_operands_of_two_libraries_on_two_streams(case):
    import cupy

    layer, x, expected, late = case
    theirs, out = as_cupy(late), torch.zeros_like(x)
    torch.cuda.synchronize()
    stream = cupy.cuda.Stream(non_blocking=True)
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy()
        late.copy_(x)
    with stream, torch.cuda.stream(torch.cuda.Stream()):
        layer(theirs, out=out)
        assert torch.equal(out.cpu(), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("wrap", [as_cupy, tn.StridedView])
def test_a_second_library_is_waited_for(case, wrap):
    import cupy

    layer, x, expected, _ = case
    ids, weights = layer.route(x)
    late, stream = torch.zeros_like(weights), cupy.cuda.Stream(non_blocking=True)
    # A view follows the library that it was made from.
    theirs = wrap(as_cupy(late) if wrap is tn.StridedView else late)
    layer.experts(x, ids, weights)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
        keep_busy()
        late.copy_(weights)
    with stream, torch.cuda.stream(torch.cuda.Stream()):
        assert_close(layer.experts(x, ids, theirs), expected, MOE)


@pytest.mark.gpu
def test_jax_waits_and_is_waited_for(case):
    import jax

    layer, x, expected, _ = case
    square = jax.numpy.zeros((8192, 8192))

    @jax.jit
    def slow(x, square):
        return x + jax.lax.fori_loop(0, 30, lambda _, y: y @ y, square)[0, 0].astype(x.dtype)

    assert np.array_equal(np.asarray(layer(slow(as_jax(x), square))), expected.numpy())
    theirs, out = as_jax(x), torch.empty_like(x)
    keep_busy()
    layer(theirs, out=out)
    assert torch.cuda.default_stream().query()


@pytest.mark.gpu
def test_a_cuda_core_stream_is_taken_by_name(case):
    from cuda.core import Device

    layer, x, expected, late = case
    device = Device(0)
    device.set_current()
    stream = device.create_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(stream.handle))):
        keep_busy()
        late.copy_(x)
    result = layer(as_cuda_core(late), stream=stream)
    stream.sync()
    assert torch.equal(back(result).cpu(), expected)


@pytest.mark.gpu
def test_a_view_makes_its_consumer_wait_for_its_producer(case):
    import cupy

    _, x, _, late = case
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        keep_busy()
        late.copy_(x)
        result = cupy.from_dlpack(tn.StridedView(late)).get()
    assert np.array_equal(result, x.cpu().numpy())


def test_other_threads_run_during_a_call():
    weight, x = tn.quantize(random(512, 2048), "w8"), random(512, 2048)
    inside, seen, interval = False, threading.Event(), sys.getswitchinterval()

    def watch():
        while not seen.is_set():
            if inside:
                seen.set()
            time.sleep(0.001)

    # The interpreter then never takes the GIL away, so only the call can let the watcher in.
    sys.setswitchinterval(1000)
    watcher, view = threading.Thread(target=watch), tn.StridedView(x)
    try:
        watcher.start()
        inside = True
        for _ in range(50):
            if not seen.is_set():
                tn.linear(view, weight)
        assert seen.is_set()
    finally:
        seen.set()
        sys.setswitchinterval(interval)
        watcher.join()


def resident_bytes():
    with open("/proc/self/statm") as file:  # noqa: PTH123
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_million_calls_leak_nothing():
    weight = tn.quantize(random(1, 32), "w8")
    tensor = random(1, 32)
    array = np.ones((1, 32), ml_dtypes.bfloat16)
    view, plain, short = tn.StridedView(tensor), np.ones(4, np.float32), array[:, :5]

    class Exporter:
        def __dlpack__(self, **options):
            return view.__dlpack__(**options)

    def refused():
        try:  # noqa: SIM105
            tn.linear(short, weight)
        except ValueError:
            pass

    exporter = Exporter()
    calls = [
        lambda: tn.linear(tensor, weight),
        lambda: tn.linear(array, weight),
        lambda: tn.linear(view, weight),
        lambda: tn.linear(exporter, weight),
        lambda: tn.StridedView(tensor),
        lambda: tn.StridedView(b"bytes"),
        lambda: np.from_dlpack(tn.StridedView(plain)),
        lambda: view.__dlpack__(),
        lambda: view.__dlpack__(max_version=(1, 0)),
        refused,
    ]

    def run(rounds):
        for _ in range(rounds):
            for call in calls:
                call()
        gc.collect()
        held = (weight, tensor, array, array.dtype, view, plain, short, exporter)
        return [sys.getrefcount(one) for one in held], sys.getallocatedblocks(), resident_bytes()

    before = run(1000)
    after = run(100_000)
    assert after[0] == before[0]
    assert after[1] - before[1] < 1000
    # The least that malloc gives, lost in any one of the calls, would be 3.2 MB.
    assert after[2] - before[2] < 2e6
