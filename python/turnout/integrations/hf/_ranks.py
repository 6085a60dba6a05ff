"""Expert parallelism for a whole model. Each rank has its own prompts."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from turnout import _core
from turnout.integrations.hf._same_model import require_same_model


class Lockstep:
    """Keeps the ranks calling each layer equally often. A pass starts by sharing token counts."""

    def __init__(
        self,
        comm: Any,
        device: str,
        dtype: torch.dtype,
        max_tokens: int,
        placement: Sequence[int] | None,
        activation_bits: int,
    ) -> None:
        self._comm, self._device, self._dtype, self._max_tokens = comm, device, dtype, max_tokens
        self._placement, self._bits = placement, activation_bits
        self._layers: list[Any] = []
        self._chunks, self._total = 1, 0

    def load_block(
        self, checkpoint: _core.Checkpoint, number: int, model_type: str, options: dict[str, Any]
    ) -> torch.nn.Module:
        """Blocks must be loaded in the order in which the model calls them."""
        layer = checkpoint.moe(
            number,
            device=self._device,
            comm=self._comm,
            max_tokens=self._max_tokens,
            placement=self._placement,
            dtype=self._dtype,
            **options,
        )
        if self._bits != 16 and isinstance(layer, _core.ParallelMoE):
            layer.prepare(self._dtype, activation_bits=self._bits)
        self._layers.append(layer)
        return ParallelBlock(layer, self, _core.family_traits(model_type)["returns_scores"])

    def attach(self, model: Any) -> None:
        require_same_model(model, self._comm)
        generate = model.generate

        @functools.wraps(generate)
        def generate_and_wait(*arguments: Any, **keywords: Any) -> Any:
            # transformers' own way of waiting would need torch.distributed, and run whole passes.
            result = generate(*arguments, **{**keywords, "synced_gpus": False})
            self.run_until_all_finish()
            return result

        model.generate, model._turnout_lockstep = generate_and_wait, self
        # The hook is on the first layer, since some families skip their base model's `__call__`.
        decoder = getattr(model, "model", model.base_model)  # Llama 4 is its own base model.
        decoder.layers[0].register_forward_pre_hook(self._before_pass, with_kwargs=True)

    def run_until_all_finish(self) -> None:
        """Runs passes with no tokens, so that the other ranks can use this one's experts."""
        while self._share_counts(-1):
            for layer in self._layers:
                self.run(
                    layer, torch.empty(0, layer.hidden_size, dtype=self._dtype, device=self._device)
                )

    def run(self, layer: Any, x: Tensor) -> Tensor:
        total = math.ceil(self._total / self._chunks)
        call = functools.partial(layer, total_tokens=total, activation_bits=self._bits)
        if self._chunks == 1:
            result: Tensor = call(x)
            return result
        chunks = x.reshape(-1, x.shape[-1]).tensor_split(self._chunks)
        return torch.cat([call(chunk) for chunk in chunks]).view(x.shape)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _before_pass(
        self, _layer: object, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> None:
        hidden = arguments[0] if arguments else keywords["hidden_states"]
        self._share_counts(hidden.shape[:-1].numel())

    def _share_counts(self, tokens: int) -> bool:
        """A rank that has finished passes -1. Returns whether any rank is still running."""
        own = torch.tensor([tokens], device=self._device)
        if isinstance(self._comm, _core.Communicator):
            everyones = self._comm.all_gather(own).tolist()
            self._comm.check()
        else:
            gathered = own.new_empty(self._comm.size())
            dist.all_gather_into_tensor(gathered, own, self._comm)
            everyones = gathered.tolist()
        self._chunks = max(1, math.ceil(max(everyones) / self._max_tokens))
        self._total = sum(max(count, 0) for count in everyones)
        return bool(max(everyones) >= 0)


class ParallelBlock(torch.nn.Module):
    def __init__(self, layer: Any, lockstep: Lockstep, returns_pair: bool) -> None:
        super().__init__()
        self.layer, self._lockstep, self._returns_pair = layer, lockstep, returns_pair

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, None]:
        y = self._lockstep.run(self.layer, x)
        return (y, None) if self._returns_pair else y

    def _save_to_state_dict(self, *_: object) -> NoReturn:
        raise RuntimeError("this rank holds only some of the experts, so it has no state_dict")


def wait_for_ranks(model: torch.nn.Module) -> None:
    """Runs this rank's experts for the other ranks, until all of them have called this.

    `model` comes from `from_pretrained(..., comm=...)`. Each of its forward passes needs every
    rank, so call this on every rank after passes whose number may differ between the ranks.
    `model.generate` calls it for you.

    Example:
        for batch in my_batches:  # Other ranks may have more or fewer.
            model(batch)
        wait_for_ranks(model)
    """
    lockstep = getattr(model, "_turnout_lockstep", None)
    if lockstep is None:
        raise ValueError("wait_for_ranks: the model did not come from from_pretrained(comm=...)")
    lockstep.run_until_all_finish()
