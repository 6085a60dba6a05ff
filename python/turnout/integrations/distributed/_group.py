"""PyTorch's collectives in terms of a communicator's."""

# The stubs have overloads that PyTorch's trampoline never calls.
# mypy: disable-error-code="override"

from collections.abc import Callable, Sequence
from functools import wraps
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


def _snapshot(argument: Any) -> Any:
    """As with PyTorch's back ends, autograd does not see a write to it."""
    if isinstance(argument, list):
        return [*map(_snapshot, argument)]
    return argument.data if isinstance(argument, Tensor) else argument


def _on_snapshots(method: Callable[..., Work]) -> Callable[..., Work]:
    """A call may run after its caller has changed a list, or given a tensor other memory."""

    @wraps(method)
    def call(self: "ProcessGroup", *arguments: Any, **named: Any) -> Work:
        return method(self, *map(_snapshot, arguments), **named)

    return call


def _op_of(options: Any, x: Tensor) -> Any:
    """The library refuses the names that it does not have. It never sees x's own dtype."""
    op, dtype = "sum" if options is None else options.reduceOp.op.name.lower(), x.dtype
    if dtype.is_complex and op not in ("sum", "avg"):
        raise TypeError(f"the tensor is {dtype}, which has a sum and an average, but no {op}")
    if dtype.itemsize == 1 and dtype.is_floating_point:
        raise TypeError(f"the tensor is {dtype}, but floats of less than 16 bits are not reduced")
    return op


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return torch.cat([plain(like).new_empty(0), *(plain(part).flatten() for part in parts)])


def _counts(parts: Sequence[Tensor]) -> list[int]:
    return [part.numel() * (2 if part.is_complex() else 1) for part in parts]


def _spread(joined: Tensor, parts: Sequence[Tensor]) -> None:
    for part, values in zip(map(plain, parts), joined.split(_counts(parts)), strict=True):  # type: ignore[no-untyped-call]
        part.copy_(values.view(part.shape))


def _check_list(comm: Communicator, parts: Tensors, own: Tensor) -> None:
    """It has a part for each rank, and this rank's has the size of `own`."""
    if len(parts) != comm.world_size:
        raise ValueError(f"the list has {len(parts)} tensors, for {comm.world_size} ranks")
    if (count := parts[comm.rank].numel()) != own.numel():
        raise ValueError(
            f"the list has {count} elements for rank {comm.rank}, whose tensor has {own.numel()}"
        )


def _stacked(comm: Communicator, name: str, whole: Tensor, part: Tensor) -> Tensor:
    """A part for each rank, whether they were stacked or concatenated."""
    if whole.numel() != comm.world_size * part.numel():
        raise ValueError(
            f"the {name} has shape {list(whole.shape)}, which is not {comm.world_size} parts of "
            f"shape {list(part.shape)}"
        )
    return whole.reshape(comm.world_size, *part.shape)


def _split_counts(comm: Communicator, name: str, x: Tensor, splits: list[int]) -> list[int]:
    """The elements in each rank's rows of x. Without splits they get equally many."""
    rows = splits or [len(x) // comm.world_size] * comm.world_size
    if len(rows) != comm.world_size or sum(rows) != len(x) or min(rows) < 0:
        raise ValueError(
            f"the {name}'s {len(x)} rows do not split {f'as {splits}' if splits else 'evenly'} "
            f"among {comm.world_size} ranks"
        )
    return [count * x.shape[1:].numel() for count in rows]


def _all_gather(comm: Communicator, x: Tensor, output: Tensor) -> None:
    with writing(output) as out:
        part = plain(x)
        comm.all_gather(part[None], out=_stacked(comm, "output", out, part))


def _reduce_scatter(comm: Communicator, x: Tensor, output: Tensor, opts: Any) -> None:
    out = plain(output)
    comm.reduce_scatter(_stacked(comm, "input", plain(x), out), _op_of(opts, output), out=out[None])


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

    @_on_snapshots
    def allreduce(self, tensors: Tensors | Tensor, opts: Any = None) -> Work:
        # DistributedDataParallel's join() passes one tensor.
        listed = [tensors] if isinstance(tensors, Tensor) else tensors

        def call(comm: Communicator) -> None:
            for tensor in listed:
                x = plain(tensor)
                comm.all_reduce(x, _op_of(opts, tensor), out=x)

        return self._run(listed[0], listed, opts, call)

    allreduce_coalesced = allreduce

    @_on_snapshots
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        def call(comm: Communicator) -> None:
            x = plain(*tensors)
            comm.reduce(x, opts.rootRank, _op_of(opts, *tensors), out=x)

        return self._run(tensors[0], tensors, opts, call)

    @_on_snapshots
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        def call(comm: Communicator) -> None:
            x = plain(*tensors)
            comm.broadcast(x, opts.rootRank, out=x)

        return self._run(tensors[0], tensors, opts, call)

    @_on_snapshots
    def allgather_into_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def call(comm: Communicator) -> None:
            for out, x in zip(outputs, inputs, strict=True):
                _all_gather(comm, x, out)

        return self._run(inputs[0], outputs, opts, call)

    def _allgather_base(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.allgather_into_tensor_coalesced([output], [x], opts)

    @_on_snapshots
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        (parts,), (x,) = outputs, inputs
        if len(set(_counts(parts))) > 1:
            return self.alltoall(parts, [x] * self.size(), opts)

        def call(comm: Communicator) -> None:
            _check_list(comm, parts, x)
            _spread(comm.all_gather(plain(x)[None]).flatten(), parts)

        return self._run(x, parts, opts, call)

    @_on_snapshots
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        parts = [part for of_rank in outputs for part in of_rank]

        def call(comm: Communicator) -> None:
            _spread(comm.all_gather(_joined(inputs, inputs[0])), parts)

        return self._run(inputs[0], parts, opts, call)

    @_on_snapshots
    def reduce_scatter_tensor_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        def call(comm: Communicator) -> None:
            for out, x in zip(outputs, inputs, strict=True):
                _reduce_scatter(comm, x, out, opts)

        return self._run(inputs[0], outputs, opts, call)

    def _reduce_scatter_base(self, output: Tensor, x: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_tensor_coalesced([output], [x], opts)

    @_on_snapshots
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        (out,), (parts,) = outputs, inputs

        def call(comm: Communicator) -> None:
            _check_list(comm, parts, out)
            if len(set(_counts(parts))) == 1:
                _reduce_scatter(comm, _joined(parts, out), out, opts)
                return
            for root, part in enumerate(parts):
                comm.reduce(plain(part), root, _op_of(opts, out), out=plain(out))

        return self._run(out, outputs, opts, call)

    @_on_snapshots
    def alltoall_base(
        self, output: Tensor, x: Tensor, received: list[int], sent: list[int], opts: Any = None
    ) -> Work:
        sent, received = list(sent), list(received)  # They may be NumPy arrays.

        def call(comm: Communicator) -> None:
            # Always the uneven call, since another rank may give its splits where this gives none.
            with writing(output) as out:
                comm.all_to_all_uneven(
                    plain(x).flatten(),
                    _split_counts(comm, "input", plain(x), sent),
                    _split_counts(comm, "output", out, received),
                    out=out.flatten(),
                )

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

    @_on_snapshots
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._exchange(inputs[0], inputs, _counts(inputs), outputs, _counts(outputs), opts)

    @_on_snapshots
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        parts = outputs[0] if outputs else []
        sent = self._only(opts.rootRank, *_counts(inputs))
        received = _counts(parts) or [0] * self.size()
        return self._exchange(inputs[0], inputs, sent, parts, received, opts)

    @_on_snapshots
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        parts = inputs[0] if inputs else []
        sent = _counts(parts) or [0] * self.size()
        received = self._only(opts.rootRank, *_counts(outputs))
        return self._exchange(outputs[0], parts, sent, outputs, received, opts)

    def barrier(self, opts: Any = None) -> Work:
        return self._ranks.collective(_CPU, [], Communicator.barrier, opts is None or opts.asyncOp)

    @_on_snapshots
    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._ranks.send(tensors[0], peer, tag)

    @_on_snapshots
    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._ranks.receive(tensors[0], peer, tag)

    @_on_snapshots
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
