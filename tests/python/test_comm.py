"""turnout.comm as Python users call it. tests/cpp/comm covers the protocols."""

import json
import os
import signal
import subprocess
import sys
import threading

import ml_dtypes
import numpy as np
import pytest
import torch

import turnout as tn
from ranks import launch, on_threads


@pytest.mark.parametrize("launcher", ["torchrun", "mpirun"])
def test_launched_ranks_agree_with_gloo(launcher, device):
    launch(launcher, 3, "against_gloo.py", device.partition(":")[0], "3")


def test_results_have_the_callers_type_and_the_documented_shape(device):
    def work(comm):
        x = torch.arange(24.0, device=device).reshape(6, 4) + comm.rank
        everyones = torch.stack([x - comm.rank + rank for rank in range(3)])
        own = slice(2 * comm.rank, 2 * comm.rank + 2)
        assert torch.equal(comm.all_reduce(x), everyones.sum(0))
        assert torch.equal(comm.all_gather(x), everyones.flatten(0, 1))
        assert torch.equal(comm.all_gather(x[0, 0]), everyones[:, 0, 0])
        assert torch.equal(comm.reduce_scatter(x), everyones.sum(0)[own])
        assert torch.equal(comm.all_to_all(x), everyones[:, own].flatten(0, 1))
        assert torch.equal(comm.broadcast(x.double(), 2), everyones[2].double())
        assert comm.all_reduce(x[:0]).shape == (0, 4)
        # Neither is contiguous.
        out = torch.zeros(4, 12, device=device)
        comm.all_reduce(x.T, out=out[:, ::2])
        assert torch.equal(out[:, ::2], everyones.sum(0).T)
        assert not out[:, 1::2].any()
        assert comm.all_reduce(x, out=x) is x
        assert torch.equal(x, everyones.sum(0))

    on_threads(3, work, device)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, np.int32])
def test_numpy(dtype):
    for y in on_threads(2, lambda comm: comm.all_reduce(np.arange(9).astype(dtype)[::-1])):
        assert (type(y), y.dtype) == (np.ndarray, dtype)
        assert y.tolist() == list(range(16, -1, -2))


def test_windows_export_and_are_found_again(device):
    def work(comm):
        window = comm.allocate_window((100, 1000), torch.bfloat16)
        x = torch.from_dlpack(window.buffer)
        assert (x.shape, x.dtype, str(x.device)) == ((100, 1000), torch.bfloat16, device)
        assert not x.any()
        x.fill_(comm.rank + 1).sum().item()
        comm.barrier()
        theirs = torch.from_dlpack(window.peer(1 - comm.rank))
        assert (theirs == 2 - comm.rank).all()
        assert window.peer(2) is None
        assert comm.find(theirs[3]) == (window, 6000, 1 - comm.rank)
        assert comm.find(torch.zeros(1, device=device)) is None
        assert tn.comm.is_mem_mapped(x.data_ptr()) == (device != "cpu")
        comm.all_reduce(x, out=x)

        pool = torch.from_dlpack(comm.allocate(1000, "int32"))
        adopted = comm.register_window(pool[100:200])
        assert (adopted.buffer.ptr, adopted.nbytes) == (pool[100:].data_ptr(), 400)
        assert comm.connect(pool).to(0) != comm.connect(pool).to(1)
        with pytest.raises(ValueError, match="allocate"):
            comm.register_window(torch.zeros(4, device=device))
        with pytest.raises(ValueError, match="contiguous"):
            comm.register_window(pool[::2])
        assert comm.device_communicator(connection="rail").endpoints == []
        return x

    # The tensors outlive their windows and their communicators.
    assert all((x == 3).all() for x in on_threads(2, work, device))


def test_split_and_where_a_rank_is():
    def work(comm):
        part = comm.split(None if comm.rank == 0 else comm.rank % 2, key=-comm.rank)
        members = part and part.all_gather(np.array([comm.rank])).tolist()
        return comm.node, comm.local_rank, comm.local_size, members

    assert on_threads(5, work, nodes=2) == [
        (0, 0, 3, None),
        (0, 1, 3, [3, 1]),
        (0, 2, 3, [4, 2]),
        (1, 0, 2, [3, 1]),
        (1, 1, 2, [4, 2]),
    ]


def test_errors():
    none_has_failed_yet = threading.Barrier(3, timeout=60)

    def work(comm):
        with pytest.raises(TypeError, match="x is int16"):
            comm.all_reduce(np.zeros(3, np.int16))
        with pytest.raises(TypeError, match="x is float8_e8m0fnu"):
            comm.all_reduce(torch.ones(3).to(torch.float8_e8m0fnu))
        with pytest.raises(ValueError, match=r"shape \[4, 3\].*3 ranks"):
            comm.reduce_scatter(np.zeros((4, 3), np.float32))
        with pytest.raises(ValueError, match="sideways"):
            comm.device_communicator(connection="sideways")
        with pytest.raises(ValueError, match="too large"):
            comm.allocate((2**31, 2**31), "float64")
        none_has_failed_yet.wait()
        with pytest.raises(tn.comm.CommError, match="rank 2 called all_reduce") as caught:
            comm.all_reduce(np.zeros(4 + (comm.rank == 2), np.float32))
        assert caught.value.rank is not None
        with pytest.raises(tn.comm.CommError):
            comm.check()

    on_threads(3, work)
    with pytest.raises(tn.comm.CommError, match="rank 1 did not arrive") as caught:
        tn.comm.Communicator(tn.comm.unique_id(), 2, 0, timeout=0.1)
    assert caught.value.rank == 1
    with pytest.raises(ValueError, match="uid has 3 bytes"):
        tn.comm.Communicator(b"abc", 1, 0)
    with pytest.raises(TypeError, match="uid is a str"):
        tn.comm.Communicator("abc", 1, 0)
    with pytest.raises(ZeroDivisionError):
        tn.comm.Communicator.from_all_gather(lambda own: 1 / 0, 1, 0)
    assert not tn.comm.capabilities("cuda:99")["virtual_memory"]


REFUSED = {
    "out of another size": lambda comm, x: comm.all_reduce(x, out=x[:2].copy()),
    "out that is no tensor": lambda comm, x: comm.all_gather(x, out="x"),
    "a small workspace": lambda comm, x: comm.all_reduce(x[::2], workspace=np.zeros(1)),
    "a root that is no number": lambda comm, x: comm.broadcast(x, "first"),
    "an unknown keyword": lambda comm, x: comm.all_to_all(x, output=x),
    "rows that do not divide": lambda comm, x: comm.reduce_scatter(x[:3]),
    "a barrier's argument": lambda comm, x: comm.barrier(1),
    "a window's dtype": lambda comm, x: comm.allocate_window(4, "real"),
    "a strided window": lambda comm, x: comm.register_window(x[::2]),
    "a connection": lambda comm, x: comm.device_communicator(connection="sideways"),
    "a color": lambda comm, x: comm.split("red"),
    "a dispatcher's size": lambda comm, x: tn.Dispatcher(comm, "many", 4, 1),
    "a layer's weights": lambda comm, x: tn.ParallelMoE(x, x, x, 1, comm=comm),
}


@pytest.mark.parametrize("refused", REFUSED.values(), ids=REFUSED)
def test_a_call_must_be_refused_on_all_ranks_or_none(refused):
    def work(comm):
        x = np.ones(4, np.float32)
        with pytest.raises((TypeError, ValueError)):
            refused(comm, x)
        assert comm.all_reduce(x).tolist() == [2] * 4
        if comm.rank == 1:
            with pytest.raises((TypeError, ValueError)):
                refused(comm, x)
        with pytest.raises(tn.comm.CommError, match="rank 1 refused a call") as caught:
            comm.all_reduce(x)
        assert caught.value.rank == 1

    on_threads(2, work)


@pytest.mark.parametrize(
    "name", ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
)
def test_shapes_must_agree(name):
    def work(comm):
        with pytest.raises(tn.comm.CommError, match=r"\[4, 2, 3\].* but rank 0 .* \[4, 3, 2\]"):
            getattr(comm, name)(np.zeros((4, 3 - comm.rank, 2 + comm.rank), np.float32))

    on_threads(2, work)


@pytest.mark.parametrize("wait", ["set-up", "all_reduce", "allocate_window"])
def test_ctrl_c_ends_a_wait_and_tells_the_others(wait):
    uid, others = tn.comm.unique_id(), []
    if wait != "set-up":
        joiner = threading.Thread(target=lambda: others.append(tn.comm.Communicator(uid, 2, 1)))
        joiner.start()
        comm = tn.comm.Communicator(uid, 2, 0, timeout=600)
        joiner.join()
    calls = {
        "set-up": lambda: tn.comm.Communicator(uid, 2, 0, timeout=600),
        "all_reduce": lambda: comm.all_reduce(np.zeros(1, np.int32)),
        "allocate_window": lambda: comm.allocate_window(1),
    }
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        calls[wait]()
    for other in others:
        with pytest.raises(tn.comm.CommError, match="rank 0 has aborted"):
            other.allocate_window(2) if wait == "all_reduce" else other.barrier()


def test_a_signal_handler_may_close_the_communicator_that_waits():
    uid, others = tn.comm.unique_id(), []
    joiner = threading.Thread(target=lambda: others.append(tn.comm.Communicator(uid, 2, 1)))
    joiner.start()
    comm = tn.comm.Communicator(uid, 2, 0, timeout=600)
    joiner.join()
    before = signal.signal(signal.SIGUSR1, lambda *_: comm.close())
    threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGUSR1)).start()
    with pytest.raises(tn.comm.CommError, match="rank 0 has aborted"):
        comm.all_reduce(np.zeros(1, np.int32))
    signal.signal(signal.SIGUSR1, before)


@pytest.mark.gpu
def test_a_torch_graph_replays_an_all_reduce():
    comms = []
    uid = tn.comm.unique_id()
    threads = [
        threading.Thread(target=lambda r=r: comms.append(tn.comm.Communicator(uid, 2, r, "cuda")))
        for r in range(2)
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    xs = [torch.zeros(5000, device="cuda") for _ in comms]
    graphs, ys = [torch.cuda.CUDAGraph() for _ in comms], []
    for comm, x, graph in zip(comms, xs, graphs, strict=True):
        with torch.cuda.graph(graph):
            ys.append(comm.all_reduce(x))
    streams = [torch.cuda.Stream() for _ in comms]
    for value in (1, 5):
        for x in xs:
            x.fill_(value)
        torch.cuda.synchronize()
        for graph, stream in zip(graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
        torch.cuda.synchronize()
        assert all((y == 2 * value).all() for y in ys)


@pytest.mark.gpu
def test_a_cupy_kernel_takes_the_header_and_the_handles():
    cupy = pytest.importorskip("cupy")
    source = """
    using namespace turnout::comm;
    extern "C" __global__ void greet(CommHandle comm, WindowHandle window) {
      *window.peer<int>(1 - comm.rank) = 10 + comm.rank;
      if (Barrier<Block>(Block(), comm).sync()) window.local<int>()[1] = *window.local<int>();
    }"""
    kernel = cupy.RawKernel(tn.comm.header() + source, "greet", options=("-std=c++17",))
    kernel.compile()

    def work(comm):
        owners = comm.device_communicator(), comm.allocate_window(2, "int32")
        handles = [np.frombuffer(owner.handle, f"V{len(owner.handle)}") for owner in owners]
        with cupy.cuda.Stream(non_blocking=True) as stream:
            kernel((1,), (64,), tuple(handles))
        stream.synchronize()
        comm.barrier()
        return cupy.from_dlpack(owners[1].buffer).tolist()

    assert on_threads(2, work, "cuda") == [[11, 11], [10, 10]]


def test_the_benchmark(device):
    words = ["bench", "comm", "--json", "--ranks", "2", "--device", device]
    done = subprocess.run(
        [sys.executable, "-m", "turnout", *words], capture_output=True, check=True
    )
    results = json.loads(done.stdout)
    assert results["setting"] == ("2 processes" if device == "cpu" else "2 ranks sharing one GPU")
    assert [len(cell["seconds"]) for cell in results["cells"]] == [3 if device == "cpu" else 2] * 12
