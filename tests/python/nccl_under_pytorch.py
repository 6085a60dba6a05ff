"""A launcher's rank, which uses PyTorch's `nccl` back end and knows nothing of Turnout."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

GPU = torch.device("cuda:0")
dist.init_process_group("nccl", device_id=GPU)
gloo = dist.new_group(backend="gloo")
rank, size = dist.get_rank(), dist.get_world_size()
after, before = (rank + 1) % size, (rank - 1) % size


def program(group, device):
    generator = torch.Generator().manual_seed(rank)

    def random(*shape, dtype=torch.float32):
        return torch.randint(-5, 6, shape, generator=generator).to(device, dtype)

    ops = dist.ReduceOp
    for dtype in (torch.float32, torch.bfloat16, torch.int64):
        for op in (ops.SUM, ops.PRODUCT, ops.MIN, ops.MAX):
            dist.all_reduce(x := random(100003, dtype=dtype), op, group)
            yield x
    dist.reduce(x := random(7), 1, group=group)
    yield x * (rank == 1)
    dist.broadcast(x := random(7), 1, group)
    yield x
    dist.all_gather_into_tensor(out := random(size * 7), random(7), group)
    yield out
    dist.reduce_scatter_tensor(x, random(size * 7), group=group)
    yield x
    dist.all_to_all_single(out, random(size * 7), group=group)
    yield out
    parts = [random(7) for _ in range(size)]
    dist.gather(x, parts if rank == 1 else None, 1, group)
    yield torch.stack(parts)
    dist.scatter(x, parts if rank == 0 else None, 0, group)
    yield x
    rows = torch.randint(900000, (size, size), generator=torch.Generator().manual_seed(0))
    sent, received = rows[rank].tolist(), rows[:, rank].tolist()
    out = random(sum(received), 3)
    dist.all_to_all_single(out, random(sum(sent), 3), received, sent, group)
    yield out
    x, out = random(5000001), random(5000001)
    ring = [dist.P2POp(dist.irecv, out, before, group), dist.P2POp(dist.isend, x, after, group)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    yield out
    if rank < 2:
        (dist.recv if rank else dist.send)(x, 1 - rank, group=group)
    yield x

    torch.manual_seed(rank)
    layer = torch.nn.Linear(32, 600).double().to(device)
    model = DistributedDataParallel(layer, process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(3):
        optimizer.zero_grad()
        model(random(16, 32, dtype=torch.float64)).square().mean().backward()
        optimizer.step()
    yield layer.weight.detach()


ours = [result.to("cpu", copy=True) for result in program(None, GPU)]
for actual, expected in zip(ours, program(gloo, "cpu"), strict=True):
    torch.testing.assert_close(actual, expected, rtol=0, atol=1e-12)

x = torch.zeros(5, device=GPU)
with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
    dist.all_reduce(total := x + rank)
for replay in range(3):
    x.fill_(replay)
    graph.replay()
    assert total.tolist() == [size * replay + sum(range(size))] * 5

ends = dist.split_group(split_ranks=[[0, size - 1]])
if rank in (0, size - 1):
    dist.all_reduce(x := torch.tensor([rank], device=GPU), group=ends)
    assert x.item() == size - 1
dist.barrier()
dist.destroy_process_group()
print("passed")
