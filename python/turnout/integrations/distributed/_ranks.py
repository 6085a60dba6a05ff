"""A group's communicators, and when and where each call runs on them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _core
from turnout._core import CommError, Communicator
from turnout.integrations.distributed._work import Call, Lane, Work

_ID_KEY = "turnout/unique_id"

Collective = Callable[[Communicator], object]


def plain(tensor: Tensor) -> Tensor:
    """Its memory, with an axis and a dtype that the library has."""
    if tensor.layout != torch.strided:
        raise TypeError(f"the tensor's layout is {tensor.layout}, but must be dense")
    data = tensor if tensor.ndim else tensor[None]
    dtype = data.dtype
    if dtype.is_complex:
        return torch.view_as_real(data)
    is_other_byte = dtype.itemsize == 1 and dtype.is_floating_point and dtype != torch.float8_e4m3fn
    return data.view(torch.uint8) if is_other_byte else data


@contextmanager
def writing(tensor: Tensor) -> Iterator[Tensor]:
    """Its memory, or a contiguous copy that is written back."""
    out = plain(tensor)
    contiguous = out.contiguous()
    yield contiguous
    if contiguous is not out:
        out.copy_(contiguous)


def _refusing(call: Collective, comm: Communicator) -> None:
    """Whatever a failed call has left out, the next must not pair with another rank's earlier one.

    If every rank fails alike, they carry on.
    """
    try:
        call(comm)
    except Exception as error:
        _core.refuse_call(comm, error)
        raise


def _abort(comms: list[Communicator]) -> None:
    for comm in comms:
        comm.abort()


class Ranks:
    def __init__(self, options: Any) -> None:
        self._global_ranks: list[int] = list(options.global_ranks_in_group)
        self._timeout = options.timeout.total_seconds()
        self._naming_ranks(partial(self._join, options))
        self._gpu: Communicator | None = None
        self._comms = [self._host]
        self._collectives = Lane(partial(_abort, self._comms))
        self._messages: dict[tuple[str, int], Lane] = {}
        self._choosing_lane = threading.Lock()
        self._streams: dict[tuple[Lane, torch.device], torch.cuda.Stream] = {}

    def collective(
        self, device: torch.device, results: list[Tensor], call: Collective, is_async: bool
    ) -> Work:
        on_gpu, call = device.type == "cuda", partial(_refusing, call)
        run = partial(self._on_gpu, device, call) if on_gpu else partial(call, self._host)
        lane = self._collectives
        if (
            not is_async
            or lane.is_current()
            or (on_gpu and torch.cuda.is_current_stream_capturing())
        ):
            return lane.run(Work(lane, results), partial(self._naming_ranks, run))
        return self._start(device, Work(lane, results), run)

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        def run() -> None:
            self._mailboxes.send(plain(tensor).contiguous(), peer, tag)

        with self._choosing_lane:
            return self._start(tensor.device, Work(self._lane("to", peer), [tensor]), run)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        def run() -> None:
            with writing(tensor) as out:
                work.sender = self._mailboxes.receive(out, peer, tag)
            if tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

        with self._choosing_lane:
            lane = self._lane("with tag", tag) if peer is None else self._lane("from", peer)
            work = Work(lane, [tensor])
            return self._start(tensor.device, work, run)

    def abort(self) -> None:
        _abort(self._comms)
        self.close()

    def close(self) -> None:
        self._collectives.join()
        for comm in reversed(self._comms):
            comm.close()
        for lane in (self._collectives, *self._messages.values()):
            lane.stop()

    def _join(self, options: Any) -> None:
        store, rank = options.store, options.group_rank
        if rank == 0:
            store.set(_ID_KEY, _core.unique_id())
        try:
            uid = store.get(_ID_KEY)
            self._host = Communicator(uid, options.group_size, rank, "cpu", self._timeout)
        finally:
            if rank == 0:  # A later group, or another try, may have this one's store and name.
                store.delete_key(_ID_KEY)
        self._mailboxes = self._host.mailboxes()

    def _lane(self, kind: str, number: int) -> Lane:
        """Tags have no bound, so a new one takes over the idle lane of another."""
        lanes = self._messages
        if (kind, number) not in lanes:
            idle = [key for key in lanes if key[0] == kind == "with tag" and lanes[key].is_idle()]
            lanes[kind, number] = lanes.pop(idle[0]) if idle else Lane(self._collectives.abort)
        return lanes[kind, number]

    def _on_gpu(self, device: torch.device, call: Collective) -> None:
        if self._gpu is None:
            self._gpu = Communicator.from_all_gather(
                self._all_gather_bytes,
                self._host.world_size,
                self._host.rank,
                str(device),
                self._timeout,
            )
            self._comms.append(self._gpu)
            # Not the host's own, where a meeting could pair with another rank's barrier.
            self._meetings = cast(Communicator, self._host.split(0))
            self._comms.append(self._meetings)
        if torch.cuda.is_current_stream_capturing():
            call(self._gpu)
            return
        # Loading a kernel or freeing memory waits for the whole GPU. If a kernel there waited for a
        # late rank, this one could not send the message that the late one needs first.
        self._meetings.barrier()
        call(self._gpu)
        # Otherwise a failed call's result could be used before the next call raises.
        torch.cuda.current_stream(device).synchronize()
        self._gpu.check()

    def _all_gather_bytes(self, own: bytes) -> list[bytes]:
        rows = self._host.all_gather(torch.tensor([list(own)], dtype=torch.uint8, device="cpu"))
        return [bytes(row) for row in rows.tolist()]

    def _start(self, device: torch.device, work: Work, call: Call) -> Work:
        """On a GPU it takes the lane's stream, after what the caller has queued."""
        lane, stream = work.lane, None
        if device.type == "cuda":
            if (lane, device) not in self._streams:
                self._streams[lane, device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            stream = self._streams[lane, device]
            stream.wait_stream(torch.cuda.current_stream(device))

        def run() -> None:
            with nullcontext() if stream is None else stream:
                self._naming_ranks(call)

        return lane.start(work, run)

    def _naming_ranks(self, call: Call) -> None:
        try:
            call()
        except CommError as error:
            ranks = self._global_ranks
            note = ""
            if ranks != list(range(len(ranks))) and error.rank is not None:
                note = f" (rank {error.rank} of this group is global rank {ranks[error.rank]})"
            raise dist.DistBackendError(f"{error}{note}") from error
