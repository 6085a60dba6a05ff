"""Checks and times every cell."""

import argparse
import json
import os
import platform
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, redirect_stdout
from typing import Any

import torch
from rich.console import Console

from turnout import __version__, _core
from turnout._devices import chosen_device
from turnout.cli.bench import gather, parallel, peers, projections, report, shapes
from turnout.cli.bench.problems import Setting
from turnout.cli.bench.pytorch import TorchLibrary, TorchTimer
from turnout.cli.bench.rows import Row
from turnout.cli.measure.floor import measure_ceilings

# The arguments that are also fields of a Setting, and of the results.
_OPTIONS = ("skew", "zipf", "activation_bits", "batch_invariant", "after_norm")
_NOTES = {"gather": gather.NOTE, "parallel": parallel.NOTE, "projections": projections.NOTE}


def run(args: argparse.Namespace) -> int:
    device = torch.device(chosen_device(args.device))
    names = (
        ["torch"]
        if args.suite
        else peers.chosen(args.peers, device.type == "cuda", args.activation_bits)
    )
    activation = _core.Activation(args.activation)
    options = {name: getattr(args, name) for name in _OPTIONS}
    grid = shapes.default_grid(device.type, args.activation_bits, args.after_norm)
    plan = [
        (
            shape,
            Setting(format, getattr(torch, args.dtype), device, activation=activation, **options),
            args.tokens or (parallel.TOKENS if args.suite == "parallel" else grid.tokens(shape)),
        )
        for shape, format in _shapes_and_formats(args, grid)
    ]
    # Peers print as they compile, which must not end up in the JSON.
    with (
        torch.no_grad(),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        redirect_stdout(sys.stderr),
        Console(stderr=True).status("starting") as status,
    ):
        torch.manual_seed(0)
        cells: list[dict[str, Any]] = []
        results = {"device": _device_name(device), "dtype": args.dtype, "cells": cells}

        def record(row: Iterable[dict[str, Any]]) -> None:
            cells.extend(row)
            results["versions"] = {
                "turnout": __version__,
                **{n: peers.version_of(n) for n in names},
            }
            if args.output:
                report.save(results, args.output)

        if args.suite is None:
            ceilings = measure_ceilings(
                TorchTimer(device), TorchLibrary(device), args.activation_bits
            )
            results |= options | {
                "activation": args.activation,
                "bytes_per_second": ceilings.bandwidth.per_second,
                "flops_per_second": ceilings.rate.per_second,
            }
            for row in _compiled((Row(*one, names) for one in plan), device):
                status.update(row.title)
                record(row.cells(ceilings))
                row.release()
        else:
            for shape, setting, tokens in plan:
                status.update(f"{shape.name} {setting.format}")
                record(_suite_row(args, shape, setting, tokens))

    if args.json:
        print(json.dumps(results, indent=2))
    elif args.suite is None:
        print(report.table(results))
    else:
        print(report.ratios(results, _NOTES[args.suite]))
    if args.chart:
        from turnout.cli.bench.chart import draw

        draw(results, args.chart)
    if any(set(cell["failures"]) - set(peers.PEERS) for cell in cells):
        raise ArithmeticError("Turnout failed in a cell, as noted above")
    return 0


def _compiled(rows: Iterable[Row], device: torch.device) -> Iterator[Row]:
    """Compiles as many rows at once as fit in half the GPU, and never during a timing."""
    if device.type == "cpu":
        room, setup = 0, None
    else:
        room, setup = torch.cuda.mem_get_info(device)[1] // 2, lambda: torch.cuda.set_device(device)
    started: list[Row] = []

    def finished() -> Iterator[Row]:
        for row in started:
            row.wait_until_compiled()
        while started:
            yield started.pop(0)

    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), initializer=setup) as pool:
        for row in rows:
            if row.held_bytes + sum(one.held_bytes for one in started) > room:
                yield from finished()
            row.start(pool)
            started.append(row)
        yield from finished()


def _shapes_and_formats(
    args: argparse.Namespace, grid: shapes.Grid
) -> list[tuple[shapes.Shape, str]]:
    formats = args.formats or (["nvfp4"] if args.suite == "parallel" else grid.formats)
    if args.suite == "gather":
        formats = ["bf16" if args.dtype == "bfloat16" else "fp16"]
    if chosen := args.shapes or list(map(shapes.parse_shape, shapes.SUITES.get(args.suite, []))):
        return [(shape, format) for shape in chosen for format in formats]
    return shapes.rows_of(grid, formats)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = _core.system_report()["cpu"]
    return f"{platform.machine()} CPU, {cpu['isa']}, {cpu['threads']} threads"


def _suite_row(
    args: argparse.Namespace, shape: shapes.Shape, setting: Setting, tokens: list[int]
) -> list[dict[str, Any]]:
    suite = args.suite
    if suite == "parallel" and isinstance(shape, shapes.MoeShape):
        return list(parallel.cells(shape, setting, tokens, [args.ranks] if args.ranks else [4, 8]))
    if suite == "gather" and isinstance(shape, shapes.MoeShape):
        comparisons = gather.comparisons(shape, setting, tokens)
    elif suite == "projections" and isinstance(shape, shapes.LinearShape):
        comparisons = projections.comparisons(shape, setting, tokens)
    else:
        raise ValueError(
            f"{suite} takes shapes such as {shapes.SUITES[suite][0]}, not {shape.name}"
        )
    cells = [comparison.measure(setting.device) for comparison in comparisons]
    torch.cuda.empty_cache()
    return cells
