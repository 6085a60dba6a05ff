"""A launcher's rank, which runs one program on Gloo and on Turnout. usage: DEVICE RANKS_A_NODE"""

import os
import sys
import time
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import turnout.distributed  # noqa: F401

os.environ["TURNOUT_NODE_ID"] = str(int(os.environ["RANK"]) // int(sys.argv[2]))
dist.init_process_group("turnout")
rank, size = dist.get_rank(), dist.get_world_size()
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.int8, torch.uint8, torch.int32, torch.int64]
OPS = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]


class Program:
    def __init__(self, group, device):
        self.on = {"group": group}
        self.device = device
        self.generator = torch.Generator().manual_seed(rank)

    def random(self, *shape, dtype=torch.float32):
        """Small integers, whose sums and products are exact in any order."""
        values = torch.randint(-5, 6, shape, generator=self.generator)
        return (values > 0 if dtype == torch.bool else values.to(dtype)).to(self.device)

    def reductions(self):
        for dtype in (*FLOATS, *INTEGERS, torch.bool):
            for op in OPS + [ReduceOp.AVG] * (dtype in FLOATS):
                # So that an average is exact too.
                factor = size if op == ReduceOp.AVG else True
                for count in (3, 1031):
                    x = self.random(count, dtype=dtype) * factor
                    dist.all_reduce(x, op, **self.on)
                    yield x
                x = self.random(size * 5, 7, dtype=dtype) * factor
                out = x.new_empty(5, 7)
                dist.reduce_scatter_tensor(out, x, op, **self.on)
                yield out
                if op != ReduceOp.AVG:
                    dist.reduce(x, 1, op, **self.on)
                    yield x if rank == 1 else None
        for x in (self.random(300001, dtype=torch.int64), self.random(2, 3, dtype=torch.complex64)):
            dist.all_reduce(x, **self.on)
            yield x
        out = self.random(4)
        dist.reduce_scatter(out, [self.random(4) for _ in range(size)], **self.on)
        yield out

    def copies(self):
        for dtype in (torch.bfloat16, torch.int64, torch.bool, torch.complex64):
            x = self.random(2, 3, dtype=dtype)
            parts = [torch.empty_like(x) for _ in range(size)]
            dist.all_gather(parts, x, **self.on)
            yield torch.stack(parts)
            whole = x.new_empty(2 * size, 3)
            dist.all_gather_into_tensor(whole, x, **self.on)
            yield whole
            dist.broadcast(x, size - 1, **self.on)
            yield x
        x = self.random(5)
        parts = [self.random(5) for _ in range(size)]
        dist.gather(x, parts if rank == 1 else None, 1, **self.on)
        yield torch.stack(parts)
        dist.scatter(x, [part + 1 for part in parts] if rank == 0 else None, 0, **self.on)
        yield x
        out = self.random(2 * size)
        dist.all_to_all_single(out, self.random(2 * size), **self.on)
        yield out
        for most in (3, 40000):
            rows = torch.randint(most, (size, size), generator=torch.Generator().manual_seed(most))
            sent, received = rows[rank].tolist(), rows[:, rank].tolist()
            out = self.random(sum(received), 3)
            dist.all_to_all_single(out, self.random(sum(sent), 3), received, sent, **self.on)
            yield out
        out, splits = self.random(6 * size), np.full(size, 2)
        dist.all_to_all_single(out, self.random(2 * size, 3), 3 * splits, splits, **self.on)
        yield out
        dist.all_reduce(x := self.random(*[1] * (rank == 0)), **self.on)
        yield x

    def messages(self):
        after, before = (rank + 1) % size, (rank - 1) % size
        for count in (0, 1, 2500001):
            x, out = self.random(count), self.random(count)
            ops = [
                dist.P2POp(dist.isend, x, after, **self.on),
                dist.P2POp(dist.irecv, out, before, **self.on),
            ]
            works = dist.batch_isend_irecv(ops)
            dist.barrier(**self.on)  # Messages in flight do not hold up collectives.
            for work in works:
                work.wait()
            yield out
        x = self.random(9)
        if rank == 0:
            dist.send(x, size - 1, tag=7, **self.on)
        elif rank == size - 1:
            assert dist.recv(x, 0, tag=7, **self.on) == 0
        yield x
        if rank == 1:
            by_sender = self.random(size, 9)
            for _ in range(size - 1):
                sender = dist.recv(x, tag=3, **self.on)
                by_sender[sender] = x
            yield by_sender
        else:
            dist.send(x, 1, tag=3, **self.on)
        for tags in ((10, 11), (12, 13)):
            by_tag = {tag: self.random(tag) for tag in tags}
            if rank == 0:
                for work in [dist.irecv(by_tag[tag], tag=tag, **self.on) for tag in tags]:
                    work.wait()
            elif rank == 1:
                for tag in reversed(tags):
                    dist.send(by_tag[tag], 0, tag=tag, **self.on)
            yield from by_tag.values()

    def objects(self):
        everyones, one = [None] * size, [{"rank": rank}, "text" * rank]
        dist.all_gather_object(everyones, list(range(rank * 100)), **self.on)
        dist.broadcast_object_list(one, 1, **self.on)
        gathered = [None] * size if rank == 0 else None
        dist.gather_object("x" * rank, gathered, **self.on)
        share = [None]
        dist.scatter_object_list(share, [(r, "y" * r) for r in range(size)], **self.on)
        assert (share, len(everyones[-1])) == ([(rank, "y" * rank)], 100 * (size - 1))
        yield torch.tensor(list(repr((everyones, one, gathered)).encode()))

    def asynchronous(self):
        tensors = [self.random(10**power) for power in (5, 0, 3, 5, 1)]
        works = [dist.all_reduce(x, async_op=True, **self.on) for x in tensors]
        dist.broadcast(last := self.random(3), 0, **self.on)
        yield works[3].get_future().then(lambda done: done.value()[0] * 2).wait()
        for work in works:
            work.wait()
            assert work.is_completed()
        yield from (*tensors, last)
        yield functional.all_reduce(self.random(4), "max", self.on["group"]) + 0
        yield functional.all_gather_tensor(self.random(4), 0, self.on["group"]) + 0

    def training(self):
        for hook in (None, fp16_compress_hook):
            torch.manual_seed(rank)
            layers = [torch.nn.Linear(32, 600), torch.nn.BatchNorm1d(600), torch.nn.Linear(600, 8)]
            model = DistributedDataParallel(
                torch.nn.Sequential(*layers).double().to(self.device),
                process_group=self.on["group"],
                bucket_cap_mb=0.02,
                find_unused_parameters=hook is not None,
            )
            if hook:
                model.register_comm_hook(self.on["group"], hook)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
            with model.join():
                for _ in range(2 + rank):
                    optimizer.zero_grad()
                    model(self.random(16, 32, dtype=torch.float64)).square().mean().backward()
                    optimizer.step()
            yield torch.nn.utils.parameters_to_vector(model.parameters()).detach(), hook


gloo = Program(dist.new_group(backend="gloo"), "cpu")
ours = Program(dist.group.WORLD, sys.argv[1])
for part in ("reductions", "copies", "messages", "objects", "asynchronous"):
    pairs = zip(list(getattr(ours, part)()), list(getattr(gloo, part)()), strict=True)
    for index, (actual, expected) in enumerate(pairs):
        assert actual is expected or torch.equal(actual.cpu(), expected), (part, index)
for (actual, hook), (expected, _) in zip(list(ours.training()), list(gloo.training()), strict=True):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-5 if hook else 1e-12)

# Gloo has none of these: uneven lists, tensors that are not contiguous, and a stacked output.
counts = [peer + 1 for peer in range(size)]
parts = [ours.random(count) for count in counts]
dist.all_gather(parts, torch.full((rank + 1,), float(rank), device=ours.device))
assert [part.tolist() for part in parts] == [[peer] * (peer + 1) for peer in range(size)]
dist.reduce_scatter(out := ours.random(rank + 1), parts)
assert out.tolist() == [rank * size] * (rank + 1)
dist.all_to_all(received := [ours.random(rank + 1) for _ in counts], [p + rank for p in parts])
assert [part[-1].item() for part in received] == [rank + peer for peer in range(size)]
table = torch.ones(2, size, device=ours.device)
dist.all_gather_into_tensor(table.T, table.new_tensor([rank, -rank]))
dist.all_reduce(table[:, 1])
assert table[:, :2].tolist() == [[0, size], [0, -size]]

if rank == 0:
    dist.send(table[1], 1)
elif rank == 1:
    dist.recv((columns := table.new_zeros(size, 2))[:, 1], 0)
    assert columns.T.tolist() == [[0] * size, table[1].tolist()]

scales = [torch.full((2,), 2.0**peer).to(torch.float8_e8m0fnu) for peer in range(size)]
gathered = [scales[0].to(ours.device, copy=True) for _ in counts]
dist.all_gather(gathered, scales[rank].to(ours.device))
assert [part.cpu().float().tolist() for part in gathered] == [[2**p] * 2 for p in range(size)]

# Rank 0 is late, so the others' calls are still queued when their arguments change.
time.sleep(0.1 * (rank == 0))
dist.barrier(async_op=True)
with torch.inference_mode():
    x, parts = torch.tensor([rank], device=ours.device), [table.new_zeros(1).long() for _ in counts]
work = dist.gather(own := x.clone(), listed := [*parts] if rank == 1 else None, 1, async_op=True)
own.data = own + 100
if listed:
    listed.clear()
work.wait()
assert rank != 1 or torch.cat(parts).tolist() == list(range(size))


def after_a_while(second):
    def callback(_):
        time.sleep(0.05 * (rank != 1))
        return dist.all_reduce(second, async_op=True).get_future().wait()

    return callback


# A callback's collective keeps its place, as PowerSGD needs, on ranks that get there early or late.
first, second, third = (torch.tensor([value], device=ours.device) for value in (1, 10, 100))
dist.barrier()
time.sleep(0.1 * (rank == 1))
work = dist.all_reduce(first, async_op=True)
time.sleep(0.05 * (rank == 1))
future = work.get_future().then(after_a_while(second))
dist.all_reduce(third)
future.wait()
assert [first.item(), second.item(), third.item()] == [size, 10 * size, 100 * size]

if ours.device != "cpu":
    x, everyones = ours.random(70001), ours.random(size)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(total := x * 2)
        dist.all_gather_into_tensor(everyones, x[:1], async_op=True).wait()
    for replay in range(3):
        x.fill_(replay + rank)
        graph.replay()
        assert everyones.tolist() == [replay + peer for peer in range(size)]
        assert (total == 2 * everyones.sum()).all()
        dist.all_reduce(x)  # Eager calls may come between replays.
        assert (x == everyones.sum()).all()

# Rank 1 comes to the sum only after a first message, for which rank 0 needs its GPU idle.
fresh = dist.new_group(timeout=timedelta(seconds=20))
dist.all_reduce(x := table.new_ones(3), group=fresh)
if rank == 1:
    dist.recv(note := table.new_zeros(3), 0, fresh)
    assert note.tolist() == [7] * 3
work = dist.all_reduce(x, group=fresh, async_op=True)
if rank == 0:
    time.sleep(0.2)
    if x.is_cuda:
        torch.cuda.synchronize()
    dist.send(table.new_full((3,), 7), 1, fresh)
work.wait()
assert x.tolist() == [size * size] * 3

ends = dist.new_group([0, size - 1])
if rank in (0, size - 1):
    dist.all_reduce(x := torch.tensor([rank], device=ours.device), group=ends)
    assert x.item() == size - 1
dist.destroy_process_group()
print("passed")
