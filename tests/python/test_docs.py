import re
import shlex
import socket
import subprocess
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import turnout as tn
from models import save_model
from support import random
from turnout import _hub, cli

ROOT = Path(__file__).parents[2]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def examples(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("docs") / "Qwen3-30B-A3B-NVFP4", "qwen3")


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", [p for p in PAGES if examples(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, device, folder, monkeypatch):
    """A small model stands in for every model, and one rank for a launcher's."""
    monkeypatch.chdir(folder.parent)
    monkeypatch.setattr(_hub, "model_folder", lambda *_, **__: folder)
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
    for name, value in {"RANK": 0, "WORLD_SIZE": 1, "MASTER_PORT": port - 1}.items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    alone = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", partial(dist.init_process_group, **alone))
    if device == "cpu":
        for name in ("synchronize", "set_device"):
            monkeypatch.setattr(torch.cuda, name, lambda *_: None)
    x = random(5, 256, device=device)
    layer = tn.Checkpoint(folder).moe(0, device=device)
    ids, weights = layer.route(x)
    inputs = {"input_ids": torch.tensor([[3, 4]], device=device), "max_new_tokens": 2}
    given = {"turnout": tn, "tn": tn, "torch": torch, "folder": folder, "x": x}
    given |= {"inputs": inputs, "own_inputs": inputs, "ids": ids, "weights": weights}
    given |= {"num_experts": 6, "hidden_size": 256, "top_k": 3, "my_experts": layer.experts}
    for example in examples(page, "python"):
        placed = example.replace('"cuda"', repr(device)).replace(
            "from_pretrained(folder)", f"from_pretrained(folder, device={device!r})"
        )
        placed = placed.replace('", quantize=', f'", device={device!r}, quantize=')
        exec(placed, {} if example.startswith("import ") else given)
    if "comm" in given:
        given["comm"].close()


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        (
            "cpp.md",
            "#include <turnout/turnout.hpp>\n"
            "void f(const char* folder, long tokens, void* x, void* y, void* stream, void* scratch)"
            "{{ {} }}",
        ),
        (
            "communication.md",
            "#include <turnout/comm.hpp>\n#define __global__\nusing namespace turnout::comm;\n"
            "using Block = Thread;\nvoid use(int);\n{}",
        ),
    ],
    ids=["cpp.md", "communication.md"],
)
def test_cpp_examples_compile(name, frame):
    (example,) = examples(ROOT / "docs" / name, "cpp")
    source = frame.format(re.sub("#include.*", "", example))
    words = ["c++", "-std=c++20", "-fsyntax-only", f"-I{ROOT / 'include'}", "-xc++", "-"]
    subprocess.run(words, input=source, text=True, check=True)


def test_the_command_line_takes_every_example():
    lines = [line for page in PAGES for text in examples(page, "sh") for line in _lines(text)]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("turnout ")]
    concrete = [words[1:] for words in commands if not any("[" in word for word in words)]
    assert len(concrete) >= 10
    for words in concrete:
        cli._parser(words[0]).parse_args(words)


def _lines(script):
    return script.replace("\\\n", "").splitlines()


def test_every_environment_variable_is_listed():
    sources = [*ROOT.glob("src/**/*.cpp"), *ROOT.glob("python/turnout/**/*.py")]
    used = set(re.findall(r'"(TURNOUT_\w+)"', "".join(map(Path.read_text, sources))))
    assert used == set(re.findall(r"TURNOUT_\w+", (ROOT / "docs/environment.md").read_text()))


def test_the_oldest_cuda_is_the_same_everywhere():
    oldest = re.search(r"OLDEST_CUDA ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())[1]
    assert f'"nvidia-cuda-nvrtc-cu12>={oldest}"' in (ROOT / "pyproject.toml").read_text()
    stated = re.findall(r"NVRTC ([\d.]+) or newer", " ".join(map(Path.read_text, PAGES)))
    assert set(stated) == {oldest}
