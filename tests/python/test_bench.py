"""The options and the peers of `turnout bench`."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch

import turnout as tn
from test_cli import given_ceilings, report_of, small_benchmarks  # noqa: F401
from turnout.cli import main
from turnout.cli.bench import command, contenders, cublas, peers, problems, report, rows, shapes
from turnout.cli.measure import reference

pytestmark = pytest.mark.usefixtures("given_ceilings")
SHAPES = ["512x256", "256x128x8x2"]


def problem_of(name, device="cpu", **options):
    torch.manual_seed(0)
    activation, shape = tn.Activation("swiglu"), shapes.parse_shape(name)
    setting = problems.Setting(
        "fp8", torch.bfloat16, torch.device(device), 0, activation, **options
    )
    return (problems.LinearProblem if len(shape) == 3 else problems.MoeProblem)(shape, setting)


@pytest.mark.parametrize(
    ("option", "asked"),
    [("--activation-bits 8", (8, False)), ("--batch-invariant", (16, True))],
)
def test_an_option_is_timed_beside_the_default(capsys, monkeypatch, device, option, asked):
    seen, linear = set(), tn.linear

    def spy(x, weight, **numerics):
        seen.add((numerics["activation_bits"], numerics["batch_invariant"]))
        return linear(x, weight, **numerics)

    monkeypatch.setattr(tn, "linear", spy)
    words = f"--device {device} --formats fp8 --tokens 9 --peers none {option}".split()
    results = report_of(capsys, "bench", *SHAPES, *words)
    assert seen == {asked, (16, False)}
    for cell, ratio in zip(results["cells"], (2, 8), strict=True):
        assert set(cell["seconds"]) == {"turnout", "default"}
        cell["seconds"]["turnout"] = ratio * cell["seconds"]["default"]
    assert "4.00x the time of default" in report.table(results)


def test_the_norms_alternate_with_the_call_and_are_subtracted():
    log = []

    def median_seconds(calls, count):
        for call in calls.values():
            for number in range(count):
                call(number)
        return dict(zip(calls, (7, 3), strict=True))

    timer = SimpleNamespace(median_seconds=median_seconds)
    calls = {"a": lambda number: log.append(f"a{number}")}
    assert rows.seconds_after(lambda number: log.append(f"n{number}"), timer, calls, 2) == {"a": 4}
    assert log == ["n0", "a0", "n1", "a1", "n0", "n1"]


def test_after_a_norm_a_gpu_has_targets(capsys, device):
    words = f"4096x2048 --device {device} --formats w8 --tokens 16,17 --peers none --after-norm"
    few, more = report_of(capsys, "bench", *words.split())["cells"]
    target = 1.25 * few["floor_seconds"] + 3e-6
    assert few.get("target_seconds") == (None if device == "cpu" else target)
    assert "target_seconds" not in more


def test_zipf_chooses_each_expert_as_one_over_its_rank():
    ids = problem_of("128x128x16x1", zipf=True).batches(20000)[0].ids
    law = 1 / torch.arange(1, 17)
    torch.testing.assert_close(ids.flatten().bincount() / 20000, law / law.sum(), atol=0.01, rtol=0)


def test_a_peer_that_fails_does_not_end_the_run(capsys, monkeypatch):
    monkeypatch.setattr(contenders.TorchLinear, "make_weights", lambda _: 1 / 0)
    monkeypatch.setattr(contenders.TorchMoe, "bind", lambda *_: 1 / 0)
    words = "--device cpu --formats w8 --tokens 1"
    results = report_of(capsys, "bench", *SHAPES, *words.split())
    for cell in results["cells"]:
        assert set(cell["seconds"]) == {"turnout"}
        assert "ZeroDivisionError" in cell["failures"]["torch"]


def test_rows_compile_together_as_memory_allows_and_never_during_a_timing(monkeypatch):
    log = []

    def row(name, size):
        return SimpleNamespace(
            name=name,
            held_bytes=size,
            start=lambda _: log.append(f"start {name}"),
            wait_until_compiled=lambda: log.append(f"wait {name}"),
        )

    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (0, 20))
    for ready in command._compiled(map(row, "abc", (4, 6, 11)), torch.device("cuda:0")):
        log.append(f"time {ready.name}")
    together = "start a, start b, wait a, wait b, time a, time b"
    assert ", ".join(log) == f"{together}, start c, wait c, time c"


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("--peers cublas", "needs --activation-bits 8"),
        ("--peers deepgemm --activation-bits 8", "needs a GPU"),
        ("gather --after-norm", "--after-norm does not apply"),
        ("64x64x128x2 --zipf", "more experts"),
    ],
)
def test_refusals(capsys, words, cause):
    assert main(["bench", *words.split(), "--device", "cpu"]) == 1
    assert cause in capsys.readouterr().err


def grouped_by_row(x, stack, x_scales, scales, ends, out_dtype, use_fast_accum):
    assert not (ends % 16).any()
    runs = (x.float() * x_scales[:, None]).tensor_split(ends[:-1].tolist())
    parts = zip(runs, stack.float() * scales[:, None], strict=True)
    return torch.cat([run @ matrix for run, matrix in parts]).to(out_dtype)


def by_block(a, b, out):
    assert a[1].stride(0) == 1
    assert a[1].stride(1) % 4 == 0
    weight = b[0].float() * b[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
    out.copy_((a[0].float() * a[1].repeat_interleave(128, 1)) @ weight.T)


def grouped_by_block(a, b, out, experts):
    for start in range(0, len(out), 128):
        tile, expert = slice(start, start + 128), experts[start]
        by_block([part[tile] for part in a], [part[expert] for part in b], out[tile])


@pytest.mark.parametrize("name", SHAPES)
@pytest.mark.parametrize("peer", ["cublas", "deepgemm"])
def test_an_fp8_peer_is_given_the_problem(monkeypatch, device, peer, name):
    """On the CPU, PyTorch stands in for the kernels that need a GPU."""
    if device == "cpu":
        monkeypatch.setattr(cublas.torch, "_scaled_grouped_mm", grouped_by_row)
        stand_in = SimpleNamespace(
            get_mk_alignment_for_contiguous_layout=lambda: 128,
            fp8_gemm_nt=by_block,
            m_grouped_fp8_gemm_nt_contiguous=grouped_by_block,
        )
        monkeypatch.setitem(sys.modules, "deep_gemm", stand_in)
    elif torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the peers' FP8 kernels need Hopper")
    elif peer == "deepgemm":
        pytest.importorskip("deep_gemm")
    importlib.reload(importlib.import_module(f"turnout.cli.bench.{peer}"))
    problem = problem_of(name, device, activation_bits=8)
    contender = peers.contender_class(peer, name == SHAPES[0])(problem)
    batch = problem.batches(301)[0]
    bound = contender.bind(contender.copies[-1], batch)
    bound.timed()
    error = reference.relative_l2(bound.result()[batch.checked_rows()], problem.expected(batch))
    assert 0.01 < error < problem.tolerance(8)


def test_run_takes_eight_bits(capsys, device):
    results = report_of(capsys, "run", "--device", device, "--activation-bits", "8")
    assert results["activation_bits"] == 8
    assert results["error"]["within_tolerance"]
