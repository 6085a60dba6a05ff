"""Runs the layer, and reports on it."""

import argparse
import json
import math
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console

from turnout import _core
from turnout._devices import allow_shared_gpu, chosen_device
from turnout.cli.measure import reference, timing
from turnout.cli.measure.floor import Cost, measure_ceilings, moe_cost
from turnout.cli.run.arrays import NumpyLibrary, random_tokens, to_numpy
from turnout.cli.run.check import Layer, check
from turnout.cli.run.ranks import run_on_ranks
from turnout.cli.run.source import Source, open_source


def run(args: argparse.Namespace) -> int:
    if args.ranks:
        allow_shared_gpu()
    device = chosen_device(args.device)
    with (
        Console(stderr=True).status("reading the checkpoint") as status,
        open_source(
            args.model, args.layer, args.quantize, args.group_size, args.rounding
        ) as source,
    ):
        if args.ranks:
            gpus = [gpu["device"] for gpu in _core.system_report()["devices"]]
            pool = gpus if device != "cpu" and args.device in (None, "cuda") else [device]
            devices = [pool[rank % len(pool)] for rank in range(args.ranks)]
            measured = _measure_ranks(source, devices, args.tokens, args.activation_bits)
        else:
            measured = _measure(source, device, args.tokens, args.activation_bits, status.update)
        report = {"model": args.model, "activation_bits": args.activation_bits, **measured}
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    if not report["error"]["within_tolerance"]:
        raise ArithmeticError("the layer's output is outside the tolerance")
    return 0


def _measure(
    source: Source, device: str, tokens: int, bits: int, progress: Callable[[str], object]
) -> dict[str, Any]:
    layer = source.load(device)
    progress("checking against the reference")
    batches = [
        _core.copy_to(random_tokens(tokens, layer.hidden_size, seed), device)
        for seed in range(timing.batch_count(layer.num_experts, layer.top_k, tokens))
    ]
    ids = [to_numpy(layer.route(x)[0]) for x in batches]
    error = check(source, layer, to_numpy(layer(batches[0], activation_bits=bits)), ids[0], bits)

    progress("measuring the floor")
    timer = timing.Timer(device)
    ceilings = measure_ceilings(timer, NumpyLibrary(timer), bits)
    cost = _cost(source, layer, tokens, statistics.mean(len(np.unique(one)) for one in ids))
    floor = ceilings.floor_seconds(cost)

    progress("timing")
    copies = [layer, *_copies(source, layer, timing.copy_count(device, layer.nbytes) - 1)]
    out = _core.empty((tokens, layer.hidden_size), "bfloat16", device)
    workspace = _core.empty((layer.workspace_bytes(tokens, activation_bits=bits),), "uint8", device)

    def call(number: int) -> None:
        x = batches[number % len(batches)]
        copies[number % len(copies)](
            x, out=out, stream=timer.stream, workspace=workspace, activation_bits=bits
        )

    count = timing.call_count(device, cost.moved_bytes, floor, len(batches), len(copies))
    seconds = timer.median_seconds({"turnout": call}, count)["turnout"]
    return {
        **_label(source, layer, tokens),
        "error": error,
        "seconds": seconds,
        "floor_seconds": floor,
        "share_of_floor": floor / seconds,
        "bytes_per_second": ceilings.bandwidth._asdict(),
        "flops_per_second": ceilings.rate._asdict(),
    }


def _cost(source: Source, layer: _core.MoE, tokens: int, chosen_experts: float) -> Cost:
    expert, shared = source.expert(0), source.extras()[1]
    read = chosen_experts * sum(w.nbytes for w in expert) + sum(w.nbytes for w in shared)
    token_weights = sum(math.prod(w.shape) for w in layer.top_k * expert + shared)
    return moe_cost(tokens, layer.hidden_size, layer.num_experts, read, token_weights)


def _copies(source: Source, layer: _core.MoE, count: int) -> list[_core.MoE]:
    """Each has its own memory. `to` shares the memory of a layer that is already on the device."""
    if layer.device == "cpu" or count == 0:
        return [source.load("cpu") for _ in range(count)]
    on_cpu = layer.to("cpu")
    return [on_cpu.to(layer.device) for _ in range(count)]


def _measure_ranks(source: Source, devices: list[str], tokens: int, bits: int) -> dict[str, Any]:
    outcome = run_on_ranks(source, devices, tokens, bits)
    return {
        **_label(source, outcome.layer, tokens),
        "weight_bytes": sum(rank["weight_bytes"] for rank in outcome.ranks),
        "device": ", ".join(dict.fromkeys(devices)),
        "error": check(source, outcome.layer, outcome.y, outcome.ids, bits),
        "seconds": outcome.seconds,
        "ranks": outcome.ranks,
    }


def _label(source: Source, layer: Layer, tokens: int) -> dict[str, Any]:
    return {
        "family": _core.family_of(source.checkpoint),
        "layer": source.layer,
        "format": source.expert(0)[0].format,
        "experts": layer.num_experts,
        "top_k": layer.top_k,
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "weight_bytes": layer.nbytes,
        "device": layer.device,
        "dtype": "bfloat16",
        "tokens": tokens,
    }


def _describe(report: dict[str, Any]) -> str:
    error, bits = report["error"], report["activation_bits"]
    tolerance = reference.TOLERANCES[bits]
    relative_l2, worst = (
        "not finite" if error[key] is None else f"{error[key]:.1e}"
        for key in ("relative_l2", "worst_element")
    )
    lines = [
        ("model", report["model"] or "none given, so a small one with random weights is generated"),
        (
            "layer",
            "{layer} of {family}: {experts} experts, top {top_k}, hidden {hidden_size}, "
            "intermediate {intermediate_size}".format(**report),
        ),
        ("weights", f"{report['format']}, {report['weight_bytes'] / 1e6:.1f} MB"),
        (
            "input",
            "{tokens} random {dtype} tokens on {device}".format(**report)
            + (", which it may round to 8 bits" if bits == 8 else ""),
        ),
        (
            "error",
            f"relative L2 {relative_l2} (limit {tolerance.moe:.1e}), "
            f"worst element {worst} (limit {tolerance.worst_element:.1e})",
        ),
        (
            "",
            f"against float64 on {error['checked_tokens']} tokens, "
            f"{error['misrouted_tokens']} of them routed differently",
        ),
        *(_rank_lines if "ranks" in report else _floor_lines)(report),
    ]
    return "\n".join(f"{name:<9}{text}" for name, text in lines)


def _floor_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    bandwidth, rate = report["bytes_per_second"], report["flops_per_second"]
    return [
        ("time", f"{report['seconds'] * 1e6:,.1f} us a call"),
        (
            "floor",
            f"{report['floor_seconds'] * 1e6:,.1f} us, so {report['share_of_floor']:.0%} of it",
        ),
        ("", f"{bandwidth['per_second'] / 1e9:,.0f} GB/s, {bandwidth['source']}"),
        ("", f"{rate['per_second'] / 1e12:,.2f} TFLOP/s, {rate['source']}"),
    ]


def _rank_lines(report: dict[str, Any]) -> list[tuple[str, str]]:
    ranks = report["ranks"]
    sharing = len({rank["device"] for rank in ranks}) < len(ranks)
    text = "{device}: {experts} experts, which got {routed_tokens} rows; {tokens} tokens of its own"
    return [
        (
            "time",
            f"{report['seconds'] * 1e6:,.1f} us an eager call, host included"
            + (", with ranks sharing a device" if sharing else ""),
        ),
        *((f"rank {index}", text.format(**rank)) for index, rank in enumerate(ranks)),
    ]
