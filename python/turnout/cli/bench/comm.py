"""`turnout bench comm`: ranks that share one GPU, or processes on the CPU against Gloo."""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from turnout import _core, comm
from turnout._devices import chosen_device
from turnout.cli.bench.report import aligned, save
from turnout.cli.measure.timing import host_seconds

_SIZES = [4**power * 16 for power in range(12)]
_BARRIERS = ["barrier", "bare barrier", "queued barrier", "queued bare barrier"]


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    results = _on_cpu(args.ranks or 2) if device == "cpu" else _on_gpu(device, args.ranks or 8)
    if args.output:
        save(results, args.output)
    if args.json:
        print(json.dumps(results, indent=2))
    else:
        print((_cpu_report if device == "cpu" else _gpu_report)(results))
    return 0


def _on_gpu(device: str, ranks: int) -> dict[str, Any]:
    times = {(name, size): time for name, size, time in _core.time_comm(device, ranks, _SIZES)}
    card = next(gpu for gpu in _core.system_report()["devices"] if gpu["device"] == device)
    return {
        "device": card["name"],
        "setting": f"{ranks} ranks sharing one GPU",
        "ranks": ranks,
        "copy_bytes_per_second": next(
            2 * s / t for (name, s), t in times.items() if name == "copy"
        ),
        **{f"{name.replace(' ', '_')}_seconds": times[name, 0] for name in _BARRIERS},
        "cells": [
            {"bytes": size, "seconds": {kind: times[kind, size] for kind in ("window", "tensor")}}
            for size in _SIZES
        ],
    }


def _gpu_report(results: dict[str, Any]) -> str:
    copy = results["copy_bytes_per_second"]
    barriers = [results[f"{name.replace(' ', '_')}_seconds"] * 1e6 for name in _BARRIERS]
    rows = [["bytes", "window", "of copy", "tensor", "of copy"]]
    for cell in results["cells"]:
        rows.append([str(cell["bytes"])])
        for seconds in cell["seconds"].values():
            share = 2 * results["ranks"] * cell["bytes"] / seconds / copy
            rows[-1] += [f"{seconds * 1e6:.1f}", f"{share:.0%}"]
    return (
        f"{results['device']}, {results['setting']}, which says nothing of NVLink or a network.\n"
        + "A barrier takes {:.2f} us, and a bare flag barrier {:.2f} us; "
        "with more work queued behind "
        "the kernel, {:.2f} and {:.2f} us.\n".format(*barriers)
        + f"A copy moves {copy / 1e9:,.0f} GB/s.\n\n"
        + "\n".join(aligned(rows))
        + "\n\n"
        "Microseconds for a float32 all-reduce in place, in a window or an ordinary tensor.\n"
        "The share counts one read and one write of each rank's bytes."
    )


def _on_cpu(ranks: int) -> dict[str, Any]:
    if find_spec("torch") is None:
        raise ModuleNotFoundError("torch is missing; pip install 'turnout[bench]'")
    uid = comm.unique_id(network_interface="lo")
    with (
        tempfile.TemporaryDirectory() as folder,
        ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool,
    ):
        runs = [pool.submit(_cpu_rank, uid, ranks, rank, Path(folder)) for rank in range(ranks)]
        cells = [run.result() for run in runs][0]  # noqa: RUF015 (any rank's error must show)
    return {"device": "CPU", "setting": f"{ranks} processes", "ranks": ranks, "cells": cells}


def _cpu_rank(uid: bytes, ranks: int, rank: int, folder: Path) -> list[dict[str, Any]]:
    import torch
    import torch.distributed as dist

    import turnout.distributed  # noqa: F401

    os.environ.update(GLOO_SOCKET_IFNAME="lo", TURNOUT_SOCKET_IFNAME="lo", TURNOUT_NODE_ID="one")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", world_size=ranks, rank=rank)
    group = dist.new_group(backend="turnout")
    with comm.Communicator(uid, ranks, rank, timeout=120) as world:
        calls: dict[str, Callable[[torch.Tensor], object]] = {
            "turnout": lambda x: world.all_reduce(x, out=x),
            "distributed": lambda x: dist.all_reduce(x, group=group),
            "gloo": dist.all_reduce,
        }
        cells = []
        for size in _SIZES:
            values = torch.arange(size // 4).remainder(1021).float()
            seconds = {}
            for name, call in calls.items():
                call(x := values * (rank + 1))
                if not torch.equal(x, values * (ranks * (ranks + 1) // 2)):
                    raise ArithmeticError(f"{name}'s all-reduce of {size} bytes is wrong")
                x.zero_()
                seconds[name] = _cpu_seconds(call, x)
            cells.append({"bytes": size, "seconds": seconds})
    dist.destroy_process_group()
    return cells


def _cpu_seconds(all_reduce: Callable[[Any], object], x: Any) -> float:
    count = max(1, min(50, 2**24 // x.nbytes))
    return host_seconds(lambda _: all_reduce(x), count, barrier=lambda: all_reduce(x[:1]))


def _cpu_report(results: dict[str, Any]) -> str:
    rows = [["bytes", "turnout", "distributed", "gloo", "speed-up"]]
    for cell in results["cells"]:
        seconds = cell["seconds"]
        times = [f"{one * 1e6:.1f}" for one in seconds.values()]
        rows.append([str(cell["bytes"]), *times, f"{seconds['gloo'] / seconds['distributed']:.1f}"])
    return (
        f"{results['setting']} on the CPU. Microseconds for a float32 all-reduce in place.\n"
        "distributed is Turnout through torch.distributed, and the speed-up is its own.\n\n"
        + "\n".join(aligned(rows))
    )
