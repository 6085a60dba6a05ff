"""`turnout run --ranks N`: the expert-parallel layer on threads of this process."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from turnout import _core, comm
from turnout.cli.measure import timing
from turnout.cli.run.arrays import random_tokens, to_numpy
from turnout.cli.run.source import Source

_T = TypeVar("_T")
_CALLS = 10


@dataclass(frozen=True)
class Outcome:
    """The results of all the ranks on `random_tokens`."""

    layer: _core.ParallelMoE
    y: npt.NDArray[Any]
    ids: npt.NDArray[Any]
    seconds: float
    ranks: list[dict[str, Any]]


def on_threads(devices: list[str], work: Callable[[comm.Communicator], _T]) -> list[_T]:
    """Runs `work` on a thread for each rank, and returns their results."""
    uid = comm.unique_id(network_interface="lo")
    # GPUs that cannot reach each other's memory use the network, as nodes do.
    one_node = _core.can_form_a_node(devices)

    def run(rank: int) -> _T:
        node = None if one_node else devices[rank]
        # A rank may compile kernels of its own while the others wait in a barrier.
        world = comm.Communicator(uid, len(devices), rank, devices[rank], 600, node_id=node)
        try:
            return work(world)
        except BaseException:
            world.abort()
            raise

    with ThreadPoolExecutor(len(devices)) as pool:
        runs = [pool.submit(run, rank) for rank in range(len(devices))]
    # Raise the first cause, and not the CommError that it gave the other ranks.
    errors = [error for run in runs if (error := run.exception())]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, comm.CommError))
    return [run.result() for run in runs]


def run_on_ranks(source: Source, devices: list[str], tokens: int, bits: int) -> Outcome:
    def work(world: comm.Communicator) -> tuple[Any, ...]:
        layer = source.checkpoint.moe(
            source.layer,
            comm=world,
            **source.options,
            max_tokens=-(-tokens // len(devices)),
        )
        if bits != 16:
            layer.prepare("bfloat16", activation_bits=bits)
        values = np.array_split(random_tokens(tokens, layer.hidden_size), len(devices))[world.rank]
        x = _core.copy_to(values, layer.device)
        out = _core.empty(values.shape, "bfloat16", layer.device)
        workspace = _core.empty(
            (layer.workspace_bytes(activation_bits=bits),), "uint8", layer.device
        )
        ids = to_numpy(layer.route(x)[0])

        def calls(_: int) -> None:
            for _ in range(_CALLS):
                layer(x, out=out, workspace=workspace, total_tokens=tokens, activation_bits=bits)
            world.barrier()  # It waits for the GPU too.

        seconds = timing.host_seconds(calls, 1, world.barrier) / _CALLS
        summary = {
            "device": layer.device,
            "tokens": len(values),
            "experts": len(layer.local_experts),
            "weight_bytes": layer.nbytes,
            "routed_tokens": sum(layer.expert_counts()) // (_CALLS * timing.ROUNDS),
        }
        return layer, to_numpy(out), ids, seconds, summary

    layers, ys, ids, seconds, summaries = zip(*on_threads(devices, work), strict=True)
    return Outcome(
        layers[0], np.concatenate(ys), np.concatenate(ids), max(seconds), list(summaries)
    )
