"""PyTorch's collectives in terms of a communicator's."""

# The stubs have overloads that PyTorch's trampoline never calls.
# mypy: disable-error-code="override"

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from turnout._core import Communicator
from turnout.integrations.distributed._ranks import Collective, Ranks, plain, writing
from turnout.integrations.distributed._work import Work

NAME = "turnout"
_CPU = torch.device("cpu")

Tensors = list[Tensor]


def _op_of(options: Any) -> Any:
    """The library refuses the names that it does not have."""
    return "sum" if options is None else options.reduceOp.op.name.lower()


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([plain(like).new_empty(0), *(plain(part).flatten() for part in parts)])


def _counts(parts: Sequence[Tensor]) -> list[int]:
    return [part.numel() * (2 if part.is_complex() else 1) for part in parts]


def _spread(joined: Tensor, parts: Sequence[Tensor]) -> None:
    for part, values in zip(map(plain, parts), joined.split(_counts(parts)), strict=True):  # type: ignore[no-untyped-call]
        part.copy_(values.view(part.shape))


def _all_gather(comm: Communicator, x: Tensor, output: Tensor) -> None:
    """The output may be the parts stacked or concatenated."""
    with writing(output) as out:
        stack = out.view(comm.world_size, *plain(x).shape)
        comm.all_gather(plain(x)[None], out=stack)


def _reduce_scatter(comm: Communicator, x: Tensor, output: Tensor, opts: Any) -> None:
    stack = plain(x).reshape(comm.world_size, *plain(output).shape)
    comm.reduce_scatter(stack, _op_of(opts), out=plain(output)[None])


class ProcessGroup(dist.ProcessGroup):
    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any) -> None:
        super().__init__(options.group_rank, options.group_size)  # type: ignore[call-arg]
        self._ranks = Ranks(options)
        self._name = self._description = ""

    def _run(self, like: Tensor, results: Tensors, opts: Any, call: Collective) -> Work:
        return self._ranks.collective(like.device, results, call, opts is None or opts.asyncOp)

    def _only(self, rank: int, count: int) -> list[int]:
        return [count * (rank == peer) for peer in range(self.size())]

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        def call(comm: Communicator) -> None:
            for x in map(plain, tensors):
                comm.all_reduce(x, _op_of(opts), out=x)

        return self._run(tensors[0], tensors, opts, call)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        def call(comm: Communicator) -> None:
            x = plain(*tensors)
            comm.reduce(x, opts.rootRank, _op_of(opts), out=x)

        return self._run(tensors[0], tensors, opts, call)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def call(comm: Communicator) -> None:
            x = plain(*tensors)
            comm.broadcast(x, opts.rootRank, out=x)

        return self._run(tensors[0], tensors, opts, call)

    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def call(comm: Communicator) -> None:
            for out, x in zip(outputs, inputs, strict=True):
                _all_gather(comm, x, out)

        return self._run(inputs[0], outputs, opts, call)

    def _allgather_base(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [x], opts)

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (parts,), (x,) = outputs, inputs
        if len(set(_counts(parts))) > 1:
            return self.alltoall(parts, [x] * self.size(), opts)
        return self._run(
            x, parts, opts, lambda comm: _spread(comm.all_gather(plain(x)[None]).flatten(), parts)
        )

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = [part for of_rank in outputs for part in of_rank]

        def call(comm: Communicator) -> None:
            _spread(comm.all_gather(_joined(inputs, inputs[0])), parts)

        return self._run(inputs[0], parts, opts, call)

    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def call(comm: Communicator) -> None:
            for out, x in zip(outputs, inputs, strict=True):
                _reduce_scatter(comm, x, out, opts)

        return self._run(inputs[0], outputs, opts, call)

    def _reduce_scatter_base(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [x], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        (out,), (parts,) = outputs, inputs

        def call(comm: Communicator) -> None:
            if len(set(_counts(parts))) == 1:
                _reduce_scatter(comm, _joined(parts, out), out, opts)
                return
            for root, part in enumerate(parts):
                comm.reduce(plain(part), root, _op_of(opts), out=plain(out))

        return self._run(out, outputs, opts, call)

    def alltoall_base(
        self, output: Tensor, x: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        def even(tensor: Tensor) -> list[int]:
            return [len(tensor) // self.size()] * self.size()

        def call(comm: Communicator) -> None:
            # Always the uneven call, since another rank may give its splits where this gives none.
            counts = sent or even(x), received or even(output)
            comm.all_to_all_uneven(plain(x), *counts, out=plain(output))

        return self._run(x, [output], opts, call)

    def _exchange(
        self,
        like: Tensor,
        inputs: Tensors,
        sent: list[int],
        outputs: Tensors,
        received: list[int],
        opts: Any,
    ) -> Work:
        def call(comm: Communicator) -> None:
            _spread(comm.all_to_all_uneven(_joined(inputs, like), sent, received), outputs)

        return self._run(like, outputs, opts, call)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._exchange(inputs[0], inputs, _counts(inputs), outputs, _counts(outputs), opts)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = outputs[0] if outputs else []
        sent = self._only(opts.rootRank, *_counts(inputs))
        received = _counts(parts) or [0] * self.size()
        return self._exchange(inputs[0], inputs, sent, parts, received, opts)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        parts = inputs[0] if inputs else []
        sent = _counts(parts) or [0] * self.size()
        received = self._only(opts.rootRank, *_counts(outputs))
        return self._exchange(outputs[0], parts, sent, outputs, received, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._ranks.collective(_CPU, [], Communicator.barrier, opts is None or opts.asyncOp)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._ranks.send(tensors[0], peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._ranks.receive(tensors[0], peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._ranks.receive(tensors[0], None, tag)

    def abort(self) -> None:
        self._ranks.abort()

    def shutdown(self) -> None:
        self._ranks.close()

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def create_group(options: Any, _backend_options: object) -> ProcessGroup:
    return ProcessGroup(options)
