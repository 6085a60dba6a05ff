"""The CPU's operators on one thread, on Turnout's own, and on those of PyTorch's OpenMP."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAM = """
import ctypes, hashlib, os, signal, sys
import numpy as np

def report():
    import turnout as tn

    random = np.random.default_rng(0)
    def normal(*shape):
        return random.standard_normal(shape, dtype=np.float32)
    first = tn.quantize(normal(5, 640, 1024), "w4")
    down = tn.quantize(normal(5, 1024, 320), "nvfp4")
    layer = tn.MoE(normal(5, 1024), first, down, 2)
    narrow = tn.quantize(normal(70, 1024), "nvfp4")
    before = len(os.listdir("/proc/self/task"))
    digest = hashlib.sha256()
    for tokens in (1, 7, 200):
        for bits in (16, 8):
            x = normal(tokens, 1024)
            digest.update(np.from_dlpack(layer(x, activation_bits=bits)))
            digest.update(np.from_dlpack(tn.linear(x, narrow, activation_bits=bits)))
    print(digest.hexdigest(), len(os.listdir("/proc/self/task")) - before, flush=True)

def report_in_a_child():
    if os.fork() == 0:
        signal.alarm(30)
        report()
        if sys.argv[2] == "fork last":
            openmp.GOMP_parallel(openmp.omp_get_level, None, 0, 0)
        os._exit(0)
    assert os.wait()[1] == 0

if len(sys.argv) > 1:
    openmp = ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
    if sys.argv[2] == "fork first":
        openmp.GOMP_parallel(openmp.omp_get_level, None, 0, 0)
    else:
        report()
    report_in_a_child()
else:
    report()
"""


def reports(threads, *arguments):
    """Each is a digest of the results, and the number of threads that the calls started."""
    settings = {"TURNOUT_NUM_THREADS": str(threads), "OMP_NUM_THREADS": "5"}
    output = subprocess.check_output(
        [sys.executable, "-c", PROGRAM, *arguments], env=os.environ | settings, text=True
    )
    return [(digest, int(started)) for digest, started in map(str.split, output.splitlines())]


@pytest.fixture(scope="module")
def alone():
    [(digest, started)] = reports(1)
    assert started == 0
    return digest


@pytest.fixture
def openmp():
    library = next((Path(torch.__file__).parent / "lib").glob("libgomp*"), None)
    return library or pytest.skip("this PyTorch has no GNU OpenMP")


def test_results_do_not_depend_on_the_threads(alone):
    assert reports(7)[0][0] == alone


def test_a_loaded_openmp_does_the_work_except_in_a_forked_child(alone, openmp):
    parent, child = reports(3, openmp, "fork last")
    assert parent[0] == child[0] == alone
    assert parent[1] >= 4 > child[1]


def test_a_child_may_be_the_first_to_import(alone, openmp):
    assert reports(3, openmp, "fork first")[0][0] == alone
