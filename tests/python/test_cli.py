import json
import os
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import turnout as tn
from turnout import _devices
from turnout.cli import main
from turnout.cli.bench import command, problems, pytorch, shapes
from turnout.cli.measure import floor, reference, timing
from turnout.cli.run.sample import write_sample


@pytest.fixture(autouse=True)
def small_benchmarks(monkeypatch):
    """Outgrowing the caches and resting take most of the time, and only the figures need them."""
    monkeypatch.setattr(timing, "cache_bytes", lambda _: 1 << 20)
    monkeypatch.setattr(timing, "_CPU_REST_SECONDS", 0)
    monkeypatch.setattr(pytorch.TorchLibrary, "read_bytes", 1 << 24)


def report_of(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def in_new_process(*words, **environment):
    return subprocess.run(
        [sys.executable, *words], env=os.environ | environment, capture_output=True, text=True
    )


def test_run_generates_a_model_and_says_so(capsys, device):
    assert main(["run", "--device", device, "--tokens", "3"]) == 0
    text = capsys.readouterr().out
    assert all(word in text for word in ("generated", "nvfp4", "relative L2", "floor"))


def test_run_reports_on_a_folder(capsys, device, tmp_path):
    write_sample(tmp_path)
    report = report_of(capsys, "run", str(tmp_path), "--quantize", "w8", "--device", device)
    assert (report["format"], report["device"], report["tokens"]) == ("w8", device, 16)
    assert 0 < report["error"]["relative_l2"] < 1e-2
    assert report["share_of_floor"] == report["floor_seconds"] / report["seconds"]


def test_run_fails_on_a_wrong_result(capsys, monkeypatch):
    right = reference.routed_experts
    monkeypatch.setattr(reference, "routed_experts", lambda *arguments: right(*arguments) * 1.02)
    assert main(["run", "--device", "cpu", "--tokens", "2"]) == 1
    assert "outside the tolerance" in capsys.readouterr().err


def test_run_needs_no_pytorch(device):
    code = "import sys, turnout.cli; sys.modules['torch'] = None; sys.exit(turnout.cli.main())"
    result = in_new_process("-c", code, "run", "--device", device, "--json")
    assert json.loads(result.stdout)["seconds"] > 0, result.stderr


def test_on_a_gpu_contenders_warm_up_are_captured_and_take_turns(monkeypatch):
    timer, calls, replays = timing.Timer("cuda:0"), [], []

    def graph(_device, record):
        record(77)
        return SimpleNamespace(replay=calls[-1][0])

    def time_launches(_device, launches):
        replays.extend(launches)
        rounds = [900, 7, 1, 6, 2, 5, 3, 4]
        return [rounds[i // 2] * (1e-6 if name == "a" else 1e-5) for i, name in enumerate(launches)]

    core = SimpleNamespace(Graph=graph, time_launches=time_launches, synchronize=lambda _: None)
    monkeypatch.setattr(timing, "_core", core)
    contenders = {name: lambda i, name=name: calls.append((name, i, timer.stream)) for name in "ab"}
    assert timer.median_seconds(contenders, 2) == pytest.approx({"a": 2e-6, "b": 2e-5})
    assert calls == [(name, i, stream) for name in "ab" for stream in (None, 77) for i in (0, 1)]
    assert replays == ["a", "b"] * 8


ACTIVATIONS = ["swiglu", "geglu", "geglu_tanh", "relu2"]


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_the_references_activations_are_pytorchs(kind, convert):
    first = 4 * torch.randn(9, 32, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    actual = reference.activate(convert(first.numpy()), SimpleNamespace(kind=kind))
    torch.testing.assert_close(torch.as_tensor(actual), pytorch.activate(first, kind))


@pytest.mark.parametrize(("kind", "matrices"), [("swiglu", 3), ("relu2", 2)])
def test_the_floor_counts_the_chosen_experts(kind, matrices):
    activation = SimpleNamespace(kind=kind)
    setting = problems.Setting("w8", torch.bfloat16, torch.device("cpu"), 0, activation)
    problem = problems.MoeProblem(shapes.parse_shape("256x128x8x2"), setting)
    # One token reads the router and 2 of the 8 experts, besides its input and its output.
    moved = 2 * 8 * 256 + problem.nbytes // 4 + 2 * 2 * 256
    assert problem.batches(1)[0].cost == (moved, 2 * (8 * 256 + 2 * matrices * 256 * 128))


@pytest.fixture
def given_ceilings(monkeypatch):
    ceiling = floor.Ceiling(1e9, "given")
    monkeypatch.setattr(command, "measure_ceilings", lambda *_: floor.Ceilings(ceiling, ceiling))


@pytest.mark.parametrize("kind", ACTIVATIONS)
@pytest.mark.usefixtures("given_ceilings")
def test_bench_takes_each_activation(capsys, device, kind):
    options = f"--device {device} --formats w8 --tokens 9 --peers torch --activation {kind}"
    report = report_of(capsys, "bench", "512x256x8x2", *options.split())
    assert report["activation"] == kind
    assert set(report["cells"][0]["seconds"]) == {"turnout", "torch"}


@pytest.mark.usefixtures("given_ceilings")
def test_bench_takes_other_formats(capsys, device):
    options = f"--device {device} --formats affine3,mxfp8 --tokens 1 --peers torch"
    report = report_of(capsys, "bench", "1024x2048", *options.split())
    assert [cell["format"] for cell in report["cells"]] == ["affine3", "mxfp8"]


def test_bench_checks_times_and_draws(capsys, device, tmp_path):
    saved, chart = tmp_path / "results.json", tmp_path / "chart.svg"
    options = f"--device {device} --formats w8 --tokens 9 --peers torch --skew 0.25".split()
    files = ["--output", str(saved), "--chart", str(chart)]
    report = report_of(capsys, "bench", "1024x2048", "512x256x8x2", *options, *files)
    cells = report["cells"]
    assert [cell["op"] for cell in cells] == ["linear", "moe"]
    assert all(set(cell["seconds"]) == {"turnout", "torch"} for cell in cells)
    assert json.loads(saved.read_text()) == report
    assert "512x256x8x2" in chart.read_text()


@pytest.mark.parametrize(
    ("words", "rows"), [("projections 1024x2048", 7), ("gather 256x128x8x2", 2)]
)
def test_bench_compares_a_suite(capsys, device, words, rows):
    assert (
        main(["bench", *words.split(), *f"--device {device} --formats w8 --tokens 3".split()]) == 0
    )
    text = capsys.readouterr().out
    assert text.count(words.split()[1]) == rows
    assert "failed" not in text


@pytest.mark.usefixtures("given_ceilings")
def test_bench_never_times_a_wrong_result(capsys, monkeypatch):
    right = tn.linear
    monkeypatch.setattr(tn, "linear", lambda x, weight, **_: right(x, weight) * 1.02)
    assert main(["bench", "512x1024", "--device", "cpu", "--tokens", "1", "--peers", "none"]) == 1
    assert "wrong result" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("run /no/such/folder", "/no/such/folder"),
        ("run --layer 7", "layer 7"),
        ("run --tokens 0", "'0'"),
        ("run /no/such/folder --quantize int3", "int3"),  # Before a model is fetched.
        ("run --device tpu", "tpu"),
        ("run --device cuda:99", "cuda:99|driver"),
        ("bench 12x", "12x"),
        ("bench --output /no/such/file", "/no/such/file"),
        ("bench gather --activation relu2", "--activation"),
        ("fly", "fly"),
    ],
)
def test_an_error_takes_one_line(words, cause):
    result = in_new_process("-m", "turnout", *words.split())
    assert result.returncode != 0
    assert len(result.stderr.splitlines()) == 1
    assert any(word in result.stderr for word in cause.split("|"))


@pytest.mark.parametrize(("current", "chosen"), [("cuda:2", "cuda:2"), ("cuda:0", "cuda:1")])
def test_the_default_is_the_current_gpu_if_that_is_usable(monkeypatch, current, chosen):
    def empty(_shape, _dtype, name):
        return SimpleNamespace(device=current if name == "cuda" else name)

    gpus = [{"device": "cuda:1"}, {"device": "cuda:2"}]
    report = {"devices": gpus, "compiler": {"problem": None}}
    monkeypatch.setattr(
        _devices, "_core", SimpleNamespace(system_report=lambda: report, empty=empty)
    )
    assert _devices.chosen_device(None) == chosen


def test_doctor_says_how_to_get_what_is_missing(tmp_path):
    settings = {"TURNOUT_NVRTC": "/no/libnvrtc.so", "TURNOUT_CACHE_DIR": str(tmp_path)}
    report = json.loads(in_new_process("-m", "turnout", "doctor", "--json", **settings).stdout)
    assert "pip install" in report["compiler"]["problem"]
    assert report["cache"]["folder"] == str(tmp_path)
    assert "ready on  cpu\n" in in_new_process("-m", "turnout", "doctor", **settings).stdout


def test_importing_loads_no_array_library():
    code = "import sys, turnout; print({'torch', 'numpy'} & set(sys.modules))"
    assert in_new_process("-c", code).stdout == "set()\n"
