"""vLLM runs in a process of its own environment, whose Python is TURNOUT_VLLM_PYTHON."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent
EVERYWHERE = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
    "HF_HUB_OFFLINE": "1",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}
ON_THE_CPU = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_CPU_CI_ENV": "1",  # Dynamo traces, and Inductor does not run.
    "VLLM_MLA_DISABLE": "1",
}
HOST_ENTRY_POINTS = """
[vllm.platform_plugins]
host = host_plugin:platform
[vllm.general_plugins]
host = host_platform:install
"""


def environment(folder, device):
    settings = os.environ | EVERYWHERE | {"VLLM_CACHE_ROOT": str(folder / "cache")}
    paths = [HERE, folder, *filter(None, [os.environ.get("PYTHONPATH")])]
    settings["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    if device != "cpu":
        return settings
    metadata = folder / "host-0.dist-info"
    metadata.mkdir(exist_ok=True)
    (metadata / "METADATA").write_text("Name: host\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(HOST_ENTRY_POINTS)
    return settings | ON_THE_CPU


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture(scope="session")
def start(device, tmp_path_factory):
    """Starts vLLM's Python with some arguments."""
    settings = environment(tmp_path_factory.mktemp("vllm"), device)

    def popen(*arguments, variables=None, **options):
        command = [os.environ["TURNOUT_VLLM_PYTHON"], *arguments]
        return subprocess.Popen(command, env=settings | (variables or {}), text=True, **options)

    return popen


@pytest.fixture(scope="session")
def release(start):
    """vLLM's version, as numbers."""
    program = "import importlib.metadata as m; print(m.version('vllm').partition('+')[0])"
    text, _ = start("-c", program, stdout=subprocess.PIPE).communicate()
    return tuple(map(int, text.split(".")))


@pytest.fixture(scope="session")
def run(start, device):
    """Gives a job to engine.py. One process takes most, since vLLM is slow to import."""

    def engine():
        return start(HERE / "engine.py", stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(process, job):
        print(json.dumps(job), file=process.stdin, flush=True)
        return json.loads(process.stdout.readline())

    def answer(job):
        options = job["options"]
        has_workers = any(name.endswith("parallel_size") for name in options)
        if not has_workers and (device == "cpu" or options.get("enforce_eager", True)):
            return ask(shared, job)
        # The pools of graphs and of sleep mode outlive an engine. So do its workers' sockets,
        # and collecting those can block the next one.
        with engine() as own:
            return ask(own, job)

    with engine() as shared:
        yield answer
