"""Communication between ranks, which are threads or processes, on CPUs or GPUs.

Start with `Communicator`: it joins the ranks, and has the collectives, such as `all_reduce`. A
`Window` is memory that the other ranks can reach. `header`, `DeviceCommunicator` and `Channels` are
for your own kernels. Failures raise `CommError`. None of it needs NCCL or MPI.
"""

from turnout._core import (
    Channels,
    CommError,
    Communicator,
    DeviceCommunicator,
    Mailboxes,
    Window,
    capabilities,
    header,
    is_mem_mapped,
    unique_id,
)

__all__ = [
    "Channels",
    "CommError",
    "Communicator",
    "DeviceCommunicator",
    "Mailboxes",
    "Window",
    "capabilities",
    "header",
    "is_mem_mapped",
    "unique_id",
]
