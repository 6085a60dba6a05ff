"""Checks and times every cell."""

import argparse
import json
import platform
import statistics
import sys
from collections.abc import Iterator, Mapping
from contextlib import nullcontext, redirect_stdout
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

import torch
from rich.console import Console

from turnout import __version__, _core
from turnout._devices import chosen_device
from turnout.cli.bench import contenders, gather, parallel, projections, report, shapes
from turnout.cli.bench.comparison import one_line
from turnout.cli.bench.contenders import Bound, Contender
from turnout.cli.bench.problems import LinearProblem, MoeProblem, Setting
from turnout.cli.bench.pytorch import TorchLibrary, TorchTimer
from turnout.cli.measure import reference
from turnout.cli.measure.floor import Ceilings, Cost, measure_ceilings
from turnout.cli.measure.timing import Call, call_count

_PACKAGES = {"torch": "torch", "humming": "humming-kernels"}
_NOTES = {"gather": gather.NOTE, "parallel": parallel.NOTE, "projections": projections.NOTE}


def run(args: argparse.Namespace) -> int:
    device = torch.device(chosen_device(args.device))
    peers = ["torch"] if args.suite else _peers(args.peers, device)
    activation = _core.Activation(args.activation)
    # Peers print as they compile, which must not end up in the JSON.
    with (
        torch.no_grad(),
        torch.cuda.device(device) if device.type == "cuda" else nullcontext(),
        redirect_stdout(sys.stderr),
        Console(stderr=True).status("starting") as status,
    ):
        torch.manual_seed(0)
        cells: list[dict[str, Any]] = []
        results = {
            "device": _device_name(device),
            "versions": {"turnout": __version__, **{p: version(_PACKAGES[p]) for p in peers}},
            "dtype": args.dtype,
            "cells": cells,
        }
        default = shapes.CPU_TOKENS if device.type == "cpu" else shapes.GPU_TOKENS
        tokens = args.tokens or (parallel.TOKENS if args.suite == "parallel" else default)
        if args.suite is None:
            ceilings = measure_ceilings(TorchTimer(device), TorchLibrary(device))
            results |= {
                "skew": args.skew,
                "activation": args.activation,
                "bytes_per_second": ceilings.bandwidth.per_second,
                "flops_per_second": ceilings.rate.per_second,
            }
        for shape, format in _rows(args, device):
            status.update(f"{shape.name} {format}")
            setting = Setting(format, getattr(torch, args.dtype), device, args.skew, activation)
            if args.suite is None:
                cells += _row(shape, setting, tokens, peers, ceilings)
            else:
                cells += _suite_row(args, shape, setting, tokens)
            if args.output:
                report.save(results, args.output)

    if args.json:
        print(json.dumps(results, indent=2))
    elif args.suite is None:
        print(report.table(results))
    else:
        print(report.ratios(results, _NOTES[args.suite]))
    if args.chart:
        from turnout.cli.bench.chart import draw

        draw(results, args.chart)
    if any(set(cell["failures"]) - set(_PACKAGES) for cell in cells):
        raise ArithmeticError("Turnout failed in a cell, as noted above")
    return 0


def _peers(asked: list[str] | None, device: torch.device) -> list[str]:
    has_humming = device.type == "cuda" and find_spec("humming") is not None
    if asked is None:
        return ["torch", "humming"] if has_humming else ["torch"]
    if "humming" in asked and not has_humming:
        raise ValueError("the peer humming needs a GPU, and pip install humming-kernels")
    return [peer for peer in _PACKAGES if peer in asked]


def _rows(args: argparse.Namespace, device: torch.device) -> list[tuple[shapes.Shape, str]]:
    formats = args.formats or (["nvfp4"] if args.suite == "parallel" else shapes.FORMATS)
    if args.suite == "gather":
        formats = ["bf16" if args.dtype == "bfloat16" else "fp16"]
    if chosen := args.shapes or list(map(shapes.parse_shape, shapes.SUITES.get(args.suite, []))):
        return [(shape, format) for shape in chosen for format in formats]
    return shapes.standard_grid(device.type, formats)


def _device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu = _core.system_report()["cpu"]
    return f"{platform.machine()} CPU, {cpu['isa']}, {cpu['threads']} threads"


def _contender(name: str, problem: LinearProblem | MoeProblem) -> Contender[Any, Any]:
    linear: type[Contender[LinearProblem, Any]]
    moe: type[Contender[MoeProblem, Any]]
    if name == "humming":
        from turnout.cli.bench import humming

        linear, moe = humming.HummingLinear, humming.HummingMoe
    elif name == "torch":
        linear, moe = contenders.TorchLinear, contenders.TorchMoe
    else:
        linear, moe = contenders.TurnoutLinear, contenders.TurnoutMoe
    return linear(problem) if isinstance(problem, LinearProblem) else moe(problem)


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


def _row(
    shape: shapes.Shape, setting: Setting, tokens: list[int], peers: list[str], ceilings: Ceilings
) -> Iterator[dict[str, Any]]:
    is_linear = isinstance(shape, shapes.LinearShape)
    problem = (
        LinearProblem(shape, setting)
        if isinstance(shape, shapes.LinearShape)
        else MoeProblem(shape, setting)
    )
    entered = {"turnout": _contender("turnout", problem)}
    absent = {}
    for name in peers:
        try:
            contender = _contender(name, problem)
            contender.prepare(tokens)
            entered[name] = contender
        except Exception as error:  # A peer that cannot take a shape must not end the run.
            absent[name] = one_line(error)
    for count in tokens:
        cell = _cell(problem, count, entered, ceilings)
        cell["failures"].update(absent)
        label = {"op": "linear" if is_linear else "moe", "shape": shape.name}
        yield {**label, "format": setting.format, "tokens": count, **cell}
    # PyTorch would keep this row's memory, and Turnout's weights do not come from its pool.
    entered.clear()
    torch.cuda.empty_cache()


def _cell(
    problem: LinearProblem | MoeProblem,
    tokens: int,
    entered: Mapping[str, Contender[Any, Any]],
    ceilings: Ceilings,
) -> dict[str, Any]:
    timer = TorchTimer(problem.setting.device)
    batches = problem.batches(tokens)
    moved = statistics.mean(batch.cost.moved_bytes for batch in batches)
    floor = ceilings.floor_seconds(Cost(moved, batches[0].cost.flops))
    copies = len(entered["turnout"].copies)
    count = call_count(timer.device, moved, floor, len(batches), copies)

    expected = problem.expected(batches[0])
    calls, errors, failures = {}, {}, {}
    for name, contender in entered.items():
        try:
            bound = [
                contender.bind(contender.copies[call % copies], batches[call % len(batches)])
                for call in range(count)
            ]
            actual = bound[0].result()[batches[0].checked_rows()]
        except Exception as error:
            failures[name] = one_line(error)
            continue
        relative_l2 = reference.relative_l2(actual, expected)
        if relative_l2 <= problem.tolerance * contender.leeway:
            calls[name], errors[name] = _numbered(bound), relative_l2
        else:
            failures[name] = f"wrong result, relative L2 {relative_l2:.1e}"
    return {
        "floor_seconds": floor,
        "seconds": timer.median_seconds(calls, count),
        "relative_l2": errors,
        "failures": failures,
    }


def _numbered(bound: list[Bound]) -> Call:
    return lambda number: bound[number].timed()
