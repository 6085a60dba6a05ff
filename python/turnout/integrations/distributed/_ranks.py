"""A group's communicators, and when and where each call runs on them."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _core
from turnout._core import CommError, Communicator
from turnout.integrations.distributed._work import Lane, Work

_ID_KEY = "turnout/unique_id"

Collective = Callable[[Communicator], object]


def plain(tensor: Tensor) -> Tensor:
    """Its memory, as real numbers. As with PyTorch's back ends, autograd does not see a write."""
    if tensor.layout != torch.strided:
        raise TypeError(f"the tensor's layout is {tensor.layout}, but must be dense")
    return torch.view_as_real(tensor.data) if tensor.is_complex() else tensor.data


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


class Ranks:
    def __init__(self, options: Any) -> None:
        store, rank = options.store, options.group_rank
        self._global_ranks: list[int] = list(options.global_ranks_in_group)
        self._timeout = options.timeout.total_seconds()
        if rank == 0:
            store.set(_ID_KEY, _core.unique_id())
        self._host = Communicator(
            store.get(_ID_KEY), options.group_size, rank, "cpu", self._timeout
        )
        if rank == 0:  # A later group may have this one's store and name.
            store.delete_key(_ID_KEY)
        self._mailboxes = self._host.mailboxes()
        self._gpu: Communicator | None = None
        self._collectives = Lane()
        self._messages: defaultdict[tuple[str, int | None], Lane] = defaultdict(Lane)
        self._streams: dict[tuple[Lane, torch.device], torch.cuda.Stream] = {}

    def collective(
        self, device: torch.device, results: list[Tensor], call: Collective, is_async: bool
    ) -> Work:
        on_gpu, call = device.type == "cuda", partial(_refusing, call)
        run = partial(self._on_gpu, device, call) if on_gpu else partial(call, self._host)
        if is_async and not (on_gpu and torch.cuda.is_current_stream_capturing()):
            return self._start(self._collectives, device, Work(results), run)
        return self._collectives.run(Work(results), partial(self._naming_ranks, run))

    def send(self, tensor: Tensor, peer: int, tag: int) -> Work:
        def run() -> None:
            self._mailboxes.send(plain(tensor).contiguous(), peer, tag)

        return self._start(self._messages["send", peer], tensor.device, Work([tensor]), run)

    def receive(self, tensor: Tensor, peer: int | None, tag: int) -> Work:
        work = Work([tensor])

        def run() -> None:
            with writing(tensor) as out:
                work.sender = self._mailboxes.receive(out, peer, tag)
            if tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()

        return self._start(self._messages["receive", peer], tensor.device, work, run)

    def abort(self) -> None:
        for comm in filter(None, (self._gpu, self._host)):
            comm.abort()
        self.close()

    def close(self) -> None:
        self._collectives.join()
        for comm in filter(None, (self._gpu, self._host)):
            comm.close()
        for lane in (self._collectives, *self._messages.values()):
            lane.join()
            lane.stop()

    def _on_gpu(self, device: torch.device, call: Collective) -> None:
        if self._gpu is None:
            self._gpu = Communicator.from_all_gather(
                self._all_gather_bytes,
                self._host.world_size,
                self._host.rank,
                str(device),
                self._timeout,
            )
        call(self._gpu)
        # Otherwise a failed call's result could be used before the next call raises.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.current_stream(device).synchronize()
            self._gpu.check()

    def _all_gather_bytes(self, own: bytes) -> list[bytes]:
        rows = self._host.all_gather(torch.tensor([list(own)], dtype=torch.uint8, device="cpu"))
        return [bytes(row) for row in rows.tolist()]

    def _start(
        self, lane: Lane, device: torch.device, work: Work, call: Callable[[], object]
    ) -> Work:
        """On a GPU it takes the lane's stream, after what the caller has queued."""
        stream = None
        if device.type == "cuda":
            if (lane, device) not in self._streams:
                self._streams[lane, device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
            stream = self._streams[lane, device]
            stream.wait_stream(torch.cuda.current_stream(device))

        def run() -> None:
            with nullcontext() if stream is None else stream:
                self._naming_ranks(call)

        return lane.start(work, run)

    def _naming_ranks(self, call: Callable[[], object]) -> None:
        try:
            call()
        except CommError as error:
            ranks = self._global_ranks
            note = ""
            if ranks != list(range(len(ranks))) and error.rank is not None:
                note = f" (rank {error.rank} of this group is global rank {ranks[error.rank]})"
            raise dist.DistBackendError(f"{error}{note}") from error
