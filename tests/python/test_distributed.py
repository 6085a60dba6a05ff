"""The torch.distributed back end, and the library's calls that it stands on."""

import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import turnout as tn
from ranks import launch, on_threads, wheels_library

LOOPBACK = {"TURNOUT_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


def test_it_agrees_with_gloo(device):
    launch("torchrun", 3, "distributed_against_gloo.py", device, "3", **LOOPBACK)


def test_it_agrees_with_gloo_across_nodes():
    ucx = str(wheels_library())
    launch("torchrun", 3, "distributed_against_gloo.py", "cpu", "2", TURNOUT_UCX=ucx, **LOOPBACK)


def test_mixed_calls_stay_right_and_take_no_more_memory(tmp_path):
    calls = os.environ.get("TURNOUT_SOAK_CALLS", "2000")
    script = Path(__file__).with_name("distributed_soak.py")
    words = [sys.executable, script, calls, tmp_path / "store"]
    subprocess.run(words, check=True, timeout=300 + int(calls) / 100)


FAILURES = """
import os, signal, sys, threading, torch, torch.distributed as dist, turnout.distributed
rank, device = int(sys.argv[1]), sys.argv[3]
dist.init_process_group("turnout", f"file://{sys.argv[2]}", rank=rank, world_size=3)
x = torch.ones(6, device=device)
signal.signal(signal.SIGINT, signal.default_int_handler)

def fails(call, *words, ranks=(0, 1, 2)):
    group = dist.new_group(list(ranks))
    if rank not in ranks:
        return
    try:
        call(group)
    except (RuntimeError, TypeError, ValueError) as error:
        assert any(word in str(error) for word in words), error
    else:
        sys.exit(f"no error for {words}")

odd, ops = rank == 1, dist.ReduceOp
fails(lambda g: dist.all_reduce(x, ops.MAX if odd else ops.SUM, g), "with max")
fails(lambda g: dist.reduce(x, int(odd), group=g), "to rank 1")
fails(lambda g: dist.all_reduce(x, ops.BAND if odd else ops.SUM, g), "band")
fails(lambda g: dist.all_gather_into_tensor(x.new_empty(18 + odd), x, g), "shape [19], which")
fails(lambda g: dist.all_reduce(x.to_sparse() if odd else x, group=g), "must be dense")
fails(lambda g: dist.reduce(x.cfloat(), 0, ops.PRODUCT, g), "but no product")
fails(lambda g: dist.all_reduce(x.to(torch.float8_e8m0fnu), group=g), "are not reduced")
fails(lambda g: dist.all_gather([x + 0] * 2, x, g), "2 tensors, for 3 ranks")
fails(lambda g: dist.reduce_scatter(x[:5], [x + 0] * 3, group=g), "whose tensor has 5")
fails(lambda g: dist.all_to_all_single(x[:5] + 0, x[:5], group=g), "do not split evenly")
splits = [1, 2, 3] if odd else [2, 2, 2]
fails(lambda g: dist.all_to_all_single(x + 0, x, None, splits, g), "rank 1 sends 1 elements")
message = lambda g: dist.send(x, 2, g) if odd else dist.recv(x[:5], 1, g)
fails(message, "rank 0 of this group is global rank 1", ranks=(1, 2))
if device != "cpu":
    mixed = lambda g: dist.send(x.cpu(), 2, g) if odd else dist.recv(x, 1, g)
    fails(mixed, "float32 on the CPU, but rank 1 expected", ranks=(1, 2))

try:
    dist.all_reduce(x.short())
except TypeError:  # Every rank has refused it, so they carry on.
    dist.all_reduce(total := torch.ones(1, device=device))
assert total.item() == 3

interrupted = dist.new_group()
if odd:
    try:
        work = dist.barrier(interrupted, async_op=True)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        work.wait()
    except KeyboardInterrupt:
        dist.destroy_process_group(interrupted)  # It does not wait for the timeout.
dist.barrier()

model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1).to(device))
loss = model(x).sum()
others, anyone = dist.new_group(), dist.new_group()
if odd:
    os.kill(os.getpid(), signal.SIGKILL)
for call in (loss.backward, lambda: dist.recv(x, 1, others), lambda: dist.recv(x, None, anyone)):
    try:
        call()
    except RuntimeError as error:
        assert "rank 1 has died" in str(error), error
    else:
        sys.exit("no error for a dead rank")
dist.destroy_process_group()
"""


def test_ranks_that_disagree_or_die_are_named(tmp_path, device, monkeypatch):
    monkeypatch.setenv("TURNOUT_SOCKET_IFNAME", "lo")

    def run(rank):
        words = [sys.executable, "-c", FAILURES, str(rank), tmp_path / "store", device]
        return subprocess.run(words, capture_output=True, text=True, timeout=200)

    with ThreadPoolExecutor(3) as pool:
        ends = list(pool.map(run, range(3)))
    assert [end.returncode for end in ends] == [0, -signal.SIGKILL, 0], [e.stderr for e in ends]


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.int8, torch.int64])
def test_reductions_over_the_whole_range(device, dtype):
    generator = torch.Generator().manual_seed(0)
    if dtype.is_floating_point:
        inputs = torch.randn(3, 70001, generator=generator).to(dtype)
        inputs[[0, 1, 2], [0, 1, 2]] = torch.nan
        wide = inputs if dtype == torch.float64 else inputs.float()
    else:
        wide = inputs = torch.empty(3, 70001, dtype=dtype).random_(
            torch.iinfo(dtype).min, None, generator=generator
        )
    total = wide[0] + wide[1] + wide[2]
    expected = {
        "sum": total,
        "avg": torch.div(total, 3, rounding_mode=None if dtype.is_floating_point else "trunc"),
        "product": wide[0] * wide[1] * wide[2],
        "min": wide.amin(0),
        "max": wide.amax(0),
    }

    def work(comm):
        for op, result in expected.items():
            for part in (slice(None), slice(1, 6)):
                x = inputs[comm.rank].to(device)[part]
                wanted = result[part].to(dtype)
                on_root = comm.reduce(x, 2, op)
                assert (on_root is None) == (comm.rank != 2)
                for y in [comm.all_reduce(x, op)] + [on_root] * (comm.rank == 2):
                    torch.testing.assert_close(y.cpu(), wanted, rtol=0, atol=0, equal_nan=True)

    on_threads(3, work, device)


def test_uneven_parts_of_random_sizes(device):
    def work(comm):
        for seed in range(12):
            random = np.random.default_rng(seed)
            rows = random.integers(0, 3**seed + 1, (4, 4)) * random.integers(0, 2, (4, 4))
            parts = [[random.integers(0, 256, (n, 3), np.uint8) for n in row] for row in rows]
            x = torch.from_numpy(np.concatenate(parts[comm.rank])).to(device)
            y = comm.all_to_all_uneven(x, rows[comm.rank].tolist(), rows[:, comm.rank].tolist())
            assert np.array_equal(y.cpu(), np.concatenate([row[comm.rank] for row in parts]))

    on_threads(4, work, device)


def test_bad_arguments_leave_the_ranks_in_step():
    def work(comm):
        x, mailboxes = np.ones(4, np.float32), comm.mailboxes()
        for call, cause in (
            (lambda: comm.all_reduce(x, "mean"), 'op is "mean"'),
            (lambda: comm.all_reduce(x > 0, "avg"), "bools have no average"),
            (lambda: comm.all_reduce(x.astype(np.int16)), "x is int16"),
            (lambda: comm.reduce(x, 2), "root is 2"),
            (lambda: comm.all_to_all_uneven(x, [4], [4]), "1 counts, but there are 2 ranks"),
            (lambda: comm.all_to_all_uneven(x, [1, 1], [2, 2]), "2 elements in all"),
            (lambda: comm.all_to_all_uneven(x, [5, -1], [2, 2]), "part of -1 rows"),
            (lambda: comm.all_to_all_uneven(x, [2, 2], [2, 2], out=x), "overlap"),
            (lambda: mailboxes.send(x, 2), "peer is 2"),
            (lambda: mailboxes.receive(x[::2], 0), "contiguous"),
        ):
            with pytest.raises((ValueError, TypeError), match=cause):
                call()
        assert comm.all_reduce(x).tolist() == [2] * 4
        return mailboxes

    with pytest.raises(ValueError, match="closed"):
        on_threads(2, work)[0].send(np.ones(1), 1)


def test_a_ring_of_messages(device):
    def work(comm):
        mailboxes, before = comm.mailboxes(), (comm.rank - 1) % 3
        x = torch.arange(500_001, device=device) + comm.rank
        out = torch.empty_like(x)
        stream = None
        if x.is_cuda:
            stream = torch.cuda.Stream()
            torch.cuda.synchronize()
        comm.barrier()
        mailboxes.exchange([(x, (comm.rank + 1) % 3)], [(out, before)], stream=stream)
        comm.barrier()
        assert torch.equal(out.cpu(), torch.arange(500_001) + before)

    on_threads(3, work, device)


def test_a_message_with_another_tag_is_an_error():
    def work(comm):
        mailboxes = comm.mailboxes()
        call = mailboxes.receive if comm.rank else mailboxes.send
        with pytest.raises(tn.comm.CommError, match=r"rank 0 sent .* tag 0, but rank 1 .* tag 1"):
            call(np.ones(3), 1 - comm.rank, comm.rank)

    on_threads(2, work)
