"""Starts ranks: as threads, or through a real launcher."""

import os
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest

import turnout as tn


def on_threads(size, work, device="cpu", timeout=30.0, nodes=1):
    """Each rank's `work(comm)`."""
    uid = tn.comm.unique_id()

    def run(rank):
        node = str(rank * nodes // size)
        with tn.comm.Communicator(uid, size, rank, device, timeout, node_id=node) as comm:
            return work(comm)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, range(size)))


def wheels_library():
    """The newest UCX, which the tests install."""
    return Path(find_spec("libucx").origin).with_name("lib") / "libucp.so.0"


@cache
def _isolation():
    """Launchers listen on every interface, so where possible they get a network of their own."""
    words = ["unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    works = shutil.which("unshare") and subprocess.run([*words, "true"], capture_output=True)
    return words if works and works.returncode == 0 else []


def launch(launcher, size, script, *arguments, **environment):
    """Runs a script of this folder, which finds a free port in MASTER_PORT."""
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = str(holder.getsockname()[1])
    if launcher == "torchrun":
        words = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={size}"]
        words += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    else:
        if shutil.which("mpirun") is None:
            pytest.skip("mpirun is not installed")
        words = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", str(size)]
        words += ["--mca", "oob_tcp_if_include", "lo", sys.executable]
    done = subprocess.run(
        [*_isolation(), *words, Path(__file__).with_name(script), *arguments],
        env={**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **environment},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("passed") == size
