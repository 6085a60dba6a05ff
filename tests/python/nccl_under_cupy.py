"""CuPy's NCCL binding, with three ranks that one thread drives. It knows nothing of Turnout."""

from contextlib import contextmanager

import cupy
import numpy as np
from cupy.cuda import nccl

SIZE, PART = 3, 1_500_001
comms = nccl.NcclCommunicator.initAll([0] * SIZE)
streams = [cupy.cuda.Stream(non_blocking=True) for _ in comms]
values = np.random.default_rng(0).integers(-99, 99, (SIZE, SIZE, PART)).astype(np.float32)
inputs, outputs = cupy.asarray(values), cupy.zeros(values.shape, np.float32)
FLOAT = nccl.NCCL_FLOAT32


@contextmanager
def group(of=comms):
    """Each rank's communicator, input, output and stream."""
    cupy.cuda.Device().synchronize()
    nccl.groupStart()
    yield list(zip(of, inputs, outputs, streams, strict=True))
    nccl.groupEnd()
    cupy.cuda.Device().synchronize()
    for comm in of:
        comm.check_async_error()


with group() as ranks:
    for comm, x, out, stream in ranks:
        comm.allReduce(x.data.ptr, out.data.ptr, x.size, FLOAT, nccl.NCCL_SUM, stream.ptr)
assert (outputs.get() == values.sum(0)).all()

with group() as ranks:
    for comm, x, out, stream in ranks:
        comm.allGather(x.data.ptr, out.data.ptr, PART, FLOAT, stream.ptr)
assert (outputs.get() == values[:, 0]).all()

with group() as ranks:
    for comm, x, out, stream in ranks:
        comm.reduceScatter(x.data.ptr, out[0].data.ptr, PART, FLOAT, nccl.NCCL_MAX, stream.ptr)
        comm.broadcast(x.data.ptr, out[1].data.ptr, PART, FLOAT, 2, stream.ptr)
        comm.reduce(x.data.ptr, out[2].data.ptr, PART, FLOAT, nccl.NCCL_MIN, 1, stream.ptr)
results = outputs.get()
assert (results[:, 0] == values.max(0)).all()
assert (results[:, 1] == values[2, 0]).all()
assert (results[1, 2] == values[:, 0].min(0)).all()

with group() as ranks:
    for comm, x, out, stream in ranks:
        for peer in range(SIZE):
            comm.send(x[peer].data.ptr, PART, FLOAT, peer, stream.ptr)
            comm.recv(out[peer].data.ptr, PART, FLOAT, peer, stream.ptr)
assert (outputs.get() == values.swapaxes(0, 1)).all()

assert [(comm.rank_id(), comm.size(), comm.device_id()) for comm in comms] == [
    (rank, SIZE, 0) for rank in range(SIZE)
]
comms[0].recv(outputs.data.ptr, 1, FLOAT, 1, streams[0].ptr)
comms[1].abort()
streams[0].synchronize()
try:
    comms[0].check_async_error()
except nccl.NcclError as error:
    print("passed", error)
comms[0].destroy()
comms[2].destroy()
