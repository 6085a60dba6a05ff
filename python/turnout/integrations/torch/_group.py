"""The expert-parallel layer over a torch.distributed process group: an exchange around Experts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _core
from turnout.integrations.torch._agreement import gather_or_raise, on_all_ranks

# In place of a rank's count of tokens.
_REFUSED = -1


class _Slots(NamedTuple):
    """A call's slots in order of rank. Each travels as a row of its own."""

    x: Tensor
    order: Tensor
    sent: list[int]
    rows: Tensor
    routing: Tensor
    activation_bits: int


def _blame(rank: int, cause: str) -> _core.CommError:
    error = _core.CommError(f"ParallelMoE: rank {rank} {cause}")
    error.rank = rank
    return error


class GroupMoE:
    """As `turnout.ParallelMoE`, except that the host waits for the counts in every call."""

    def __init__(
        self,
        checkpoint: _core.Checkpoint,
        layer: int,
        group: dist.ProcessGroup,
        device: object,
        max_tokens: int,
        placement: Sequence[int] | None,
        options: dict[str, Any],
    ) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(
                f"Checkpoint.moe: comm is a {type(group).__name__}, but must be a "
                "turnout.comm.Communicator or a torch.distributed.ProcessGroup"
            )
        if device is None:
            device = f"cuda:{torch.cuda.current_device()}" if group.name() == "nccl" else "cpu"
        self._group, self.max_tokens = group, max_tokens
        rank, size = group.rank(), group.size()
        terms: object
        try:
            self._router, self._experts, self._shared, fingerprint = _core.layer_share(
                checkpoint, layer, rank, size, placement, device=device, **options
            )
            self.num_experts = self._router.num_experts
            held = [_core.experts_of(r, size, self.num_experts, placement) for r in range(size)]
            terms = (fingerprint, max_tokens, held)
        except Exception as error:  # The other ranks must not be left waiting.
            terms = error
        everyones = gather_or_raise(group, terms)
        for other, theirs in enumerate(everyones):
            if theirs != everyones[0]:
                message = f"rank {other} has another model, format, max_tokens or placement"
                raise on_all_ranks(ValueError(f"Checkpoint.moe: {message} than rank 0"))

        self.local_experts = held[rank]
        self.device, self.top_k = self._router.device, self._router.top_k
        self.routing, self.activation = self._router.routing, self._experts.activation
        self.hidden_size = self._router.hidden_size
        self.intermediate_size = self._experts.intermediate_size
        self.nbytes = sum(
            part.nbytes for part in (self._router, self._experts, self._shared) if part
        )
        self._signature = fingerprint % 2**62
        homes = {e: (r, local) for r, own in enumerate(held) for local, e in enumerate(own)}
        # The last row is for slots that are skipped.
        self._homes = torch.tensor([*map(homes.get, sorted(homes)), (size, 0)], device=self.device)
        self._counts = self._homes.new_zeros(max(len(self.local_experts), 1))

    def __call__(self, *arguments: Any, **keywords: Any) -> Tensor:
        """(x, *, total_tokens=None, activation_bits=16)"""
        with self._refusing():
            slots, shared = self._start_whole(*arguments, **keywords)
        return self._finish(slots, shared)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self._router(x)

    def experts(self, *arguments: Any, **keywords: Any) -> Tensor:
        """(x, ids, weights, *, total_tokens=None, activation_bits=16)"""
        with self._refusing():
            slots = self._sort(*arguments, **keywords)
        return self._finish(slots, None)

    def expert_counts(self, *, reset: bool = False) -> list[int]:
        counts = dict(zip(self.local_experts, self._counts.tolist(), strict=False))
        if reset:
            self._counts = torch.zeros_like(self._counts)
        return [counts.get(expert, 0) for expert in range(self.num_experts)]

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        """The others wait for this rank's counts, and would take its next call's for them."""
        try:
            yield
        except Exception:
            self._exchange_notes([0] * self._group.size(), _REFUSED, 0)
            raise

    def _start_whole(
        self, x: Tensor, *, total_tokens: int | None = None, activation_bits: int = 16
    ) -> tuple[_Slots, Tensor | None]:
        slots = self._sort(x, *self.route(x), activation_bits=activation_bits)
        if self._shared is None:
            return slots, None
        gate, shared = self._shared.parts
        return slots, _core.partial_sums(shared, x, *gate(x), activation_bits)

    def _sort(
        self,
        x: Tensor,
        ids: Tensor,
        weights: Tensor,
        *,
        total_tokens: int | None = None,
        activation_bits: int = 16,
    ) -> _Slots:
        """All that a call can be refused for happens here, before it involves another rank."""
        _core.check_numerics("experts", activation_bits)
        wanted = (*x.shape[:-1], self.top_k)
        if x.shape[-1:] != (self.hidden_size,) or not ids.shape == weights.shape == wanted:
            raise ValueError(
                f"experts: x, ids and weights have shapes {list(x.shape)}, {list(ids.shape)} and "
                f"{list(weights.shape)}, but must end in {self.hidden_size}, {self.top_k} and "
                f"{self.top_k}"
            )
        rows, ids = x.reshape(-1, self.hidden_size), ids.flatten().long()
        self.route(rows[:0])  # It checks the dtype and the device.
        ranks, local_ids = self._homes[ids.where((ids >= 0) & (ids < self.num_experts), -1)].T
        sent = ranks.bincount(minlength=self._group.size() + 1)[:-1].tolist()
        order = ranks.argsort(stable=True)[: sum(sent)]
        routing = torch.stack([local_ids.float(), weights.flatten().float()], 1)
        return _Slots(x, order, sent, rows[order // self.top_k], routing[order], activation_bits)

    def _finish(self, slots: _Slots, shared: Tensor | None) -> Tensor:
        x, sent = slots.x, slots.sent
        tokens = x.shape[:-1].numel()
        received = self._exchange_counts(sent, tokens, x.dtype)
        their_ids, their_weights = self._exchange(slots.routing, sent, received).T[:, :, None]
        theirs = self._exchange(slots.rows, sent, received)
        self._counts = self._counts + their_ids[:, 0].long().bincount(minlength=len(self._counts))
        results = _core.partial_sums(
            self._experts, theirs, their_ids.int(), their_weights, slots.activation_bits
        )
        # bfloat16 has the range that a term needs, so it travels as it is.
        results = results.bfloat16() if x.dtype == torch.bfloat16 else results
        returned = results.new_zeros(tokens * self.top_k, self.hidden_size)
        returned[slots.order] = self._exchange(results, received, sent)
        y = (
            returned.view(-1, self.top_k, self.hidden_size)
            .sum(1, dtype=torch.float32)
            .view(x.shape)
        )
        total: Tensor = y if shared is None else y + shared
        return total.to(x.dtype)

    def _exchange_notes(self, sent: list[int], tokens: int, call: int) -> list[list[int]]:
        """What each rank sends to this one, its tokens, and its call."""
        notes = self._homes.new_tensor([[count, tokens, call] for count in sent])
        columns: list[list[int]] = self._exchange(
            notes, [1] * len(sent), [1] * len(sent)
        ).T.tolist()
        return columns

    def _exchange_counts(self, sent: list[int], tokens: int, dtype: torch.dtype) -> list[int]:
        call = self._signature + 2 * dtype.itemsize + (dtype == torch.float16)
        received, tokens_of, calls = self._exchange_notes(sent, tokens, call)
        if _REFUSED in tokens_of:
            raise _blame(tokens_of.index(_REFUSED), "refused its arguments to this call")
        for rank, theirs in enumerate(tokens_of):
            if theirs > self.max_tokens:
                raise _blame(rank, f"has {theirs} tokens, but max_tokens is {self.max_tokens}")
            if calls[rank] != calls[0]:
                raise _blame(rank, "called another layer than rank 0, or gave another dtype")
        return received

    def _exchange(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        result = rows.new_empty(sum(received), rows.shape[1])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, self._group)
        return result
