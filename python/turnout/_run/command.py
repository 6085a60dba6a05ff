"""Runs the layer, and reports on it."""

import argparse
import json
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from rich.console import Console

from turnout import _core
from turnout._arguments import chosen_device, family_of
from turnout._run import floor, reference
from turnout._run.source import Source, open_source
from turnout._run.timing import random_tokens, time_layer, to_numpy

# The reference is slow, so it checks this many tokens, spread over the batch.
_CHECKED_TOKENS = 256


def run(args: argparse.Namespace) -> int:
    device = chosen_device(args.device)
    with (
        Console(stderr=True).status("reading the checkpoint") as status,
        open_source(args.model, args.layer, args.quantize) as source,
    ):
        report = {"model": args.model, **_measure(source, device, args.tokens, status.update)}
    print(json.dumps(report, indent=2) if args.json else _describe(report))
    if not report["error"]["within_tolerance"]:
        raise ArithmeticError("the layer's output is outside the tolerance")
    return 0


def _measure(
    source: Source, device: str, tokens: int, progress: Callable[[str], object]
) -> dict[str, Any]:
    layer = source.load(device)
    progress("checking against the reference")
    error = _error(source, layer, tokens)
    progress("timing")
    timing = time_layer(source, layer, tokens)
    progress("measuring the floor")
    bandwidth, rate = floor.ceilings(device)
    moved = timing.weight_bytes + 4 * tokens * layer.hidden_size
    shared_width = sum(down.shape[1] for down in source.extras()[1][1:])
    width = layer.num_experts + 3 * (layer.top_k * layer.intermediate_size + shared_width)
    operations = 2 * tokens * layer.hidden_size * width
    floor_seconds = max(moved / bandwidth.per_second, operations / rate.per_second)
    return {
        "family": family_of(source.checkpoint),
        "layer": source.layer,
        "format": source.expert(0)[0].format,
        "experts": layer.num_experts,
        "top_k": layer.top_k,
        "hidden_size": layer.hidden_size,
        "intermediate_size": layer.intermediate_size,
        "weight_bytes": layer.nbytes,
        "device": device,
        "dtype": "bfloat16",
        "tokens": tokens,
        "error": error,
        "seconds": timing.seconds,
        "floor_seconds": floor_seconds,
        "share_of_floor": floor_seconds / timing.seconds,
        "bytes_per_second": bandwidth._asdict(),
        "flops_per_second": rate._asdict(),
    }


def _error(source: Source, layer: _core.MoE, tokens: int) -> dict[str, Any]:
    values = random_tokens(tokens, layer.hidden_size)
    x = _core.copy_to(values, layer.device)
    rows = np.unique(np.linspace(0, tokens - 1, _CHECKED_TOKENS).astype(int))
    actual = to_numpy(layer(x))[rows].astype(np.float64)
    ids = to_numpy(layer.route(x)[0])[rows]

    checked = values[rows].astype(np.float64)
    right = reference.Reference(source, layer)
    routes = right.route(checked, ids)
    expected = right.run(checked, routes)
    relative_l2 = reference.relative_l2(actual, expected)
    worst = reference.worst_element(actual, expected)
    return {
        # JSON has no NaN.
        "relative_l2": relative_l2 if math.isfinite(relative_l2) else None,
        "worst_element": worst if math.isfinite(worst) else None,
        "checked_tokens": len(rows),
        "misrouted_tokens": routes.misrouted,
        "within_tolerance": relative_l2 <= reference.MAX_RELATIVE_L2
        and worst <= reference.MAX_WORST_ELEMENT
        and routes.misrouted == 0,
    }


def _describe(report: dict[str, Any]) -> str:
    error, bandwidth, rate = (report[k] for k in ("error", "bytes_per_second", "flops_per_second"))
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
        ("input", "{tokens} random {dtype} tokens on {device}".format(**report)),
        (
            "error",
            f"relative L2 {relative_l2} (limit {reference.MAX_RELATIVE_L2:.1e}), "
            f"worst element {worst} (limit {reference.MAX_WORST_ELEMENT:.1e})",
        ),
        (
            "",
            f"against float64 on {error['checked_tokens']} tokens, "
            f"{error['misrouted_tokens']} of them routed differently",
        ),
        ("time", f"{report['seconds'] * 1e6:,.1f} us a call"),
        (
            "floor",
            f"{report['floor_seconds'] * 1e6:,.1f} us, so {report['share_of_floor']:.0%} of it",
        ),
        ("", f"{bandwidth['per_second'] / 1e9:,.0f} GB/s, {bandwidth['source']}"),
        ("", f"{rate['per_second'] / 1e12:,.2f} TFLOP/s, {rate['source']}"),
    ]
    return "\n".join(f"{name:<9}{text}" for name, text in lines)
