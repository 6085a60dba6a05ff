"""Four ranks make mixed calls, and check every result. usage: CALLS STORE_FILE"""

import os
import random
import re
import sys
from pathlib import Path

import torch
import torch.distributed as dist

import turnout.distributed  # noqa: F401

# Threads' stacks, malloc's arenas and the rings fill up in the first calls.
WARM_UP = 1000
SLACK_BYTES = 2 << 20

# They are forked, since each import of PyTorch takes seconds.
rank, size = 0, 4
while rank < size - 1 and os.fork() == 0:
    rank += 1
dist.init_process_group("turnout", f"file://{sys.argv[2]}", rank=rank, world_size=size)
after, before = (rank + 1) % size, (rank - 1) % size
RANKS_SUM = sum(range(size))


# Each takes a tensor of `size` parts that is filled with `base + rank`. It returns its result, and
# what each part of that should hold.
def add(x, base):
    dist.all_reduce(x)
    return x, [size * base + RANKS_SUM]


def maximize_later(x, base):
    dist.all_reduce(x, dist.ReduceOp.MAX, async_op=True).wait()
    return x, [base + size - 1]


def reduce(x, base):
    dist.reduce(x, base % size)
    return x, [size * base + RANKS_SUM if rank == base % size else base + rank]


def broadcast(x, base):
    dist.broadcast(x, base % size)
    return x, [base + base % size]


def gather(x, base):
    dist.all_gather_into_tensor(x, x.chunk(size)[0].clone())
    return x, [base + peer for peer in range(size)]


def transpose(x, base):
    dist.all_to_all_single(x, x.clone())
    return x, [base + peer for peer in range(size)]


def scatter(x, base):
    dist.reduce_scatter_tensor(out := x.new_empty(len(x) // size), x)
    return out, [size * base + RANKS_SUM]


def pass_on(x, base):
    sending = dist.isend(x.clone(), after)
    assert dist.recv(x, before if base % 2 else None) == before
    sending.wait()
    return x, [base + before]


CALLS = [add, maximize_later, reduce, broadcast, gather, transpose, scatter, pass_on]
choices = random.Random(0)


def resident_bytes_after(count):
    for base in range(count):
        call, part = choices.choice(CALLS), choices.choice([1, 3, 17, 200])
        result, parts = call(torch.full((part * size,), base + rank), base)
        expected = [value for value in parts for _ in range(len(result) // len(parts))]
        assert result.tolist() == expected, (base, call.__name__)
    # Not the pages of files, whose eviction would hide growth.
    sizes = re.findall(r"Rss(?:Anon|Shmem):\s*(\d+) kB", Path("/proc/self/status").read_text())
    return (int(sizes[0]) + int(sizes[1])) << 10


warm = resident_bytes_after(WARM_UP)
growth = resident_bytes_after(int(sys.argv[1])) - warm
assert growth < SLACK_BYTES, growth
dist.destroy_process_group()
assert rank == size - 1 or os.wait()[1] == 0
print(f"rank {rank} passed, and grew by {growth} bytes")
