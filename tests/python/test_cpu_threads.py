"""The CPU's operators on one thread, on Turnout's own, and on those of PyTorch's OpenMP."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import turnout as tn
from support import assert_close, random, values_of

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
    elif sys.argv[2] == "round up":
        fesetround = ctypes.CDLL("libm.so.6").fesetround
        openmp.GOMP_parallel(fesetround, 0x800 if os.uname().machine == "x86_64" else 1 << 22, 0, 0)
        fesetround(0)
        report()
    else:
        report()
    report_in_a_child()
else:
    report()
"""

BOUND_PROGRAM = """
import ctypes, os, sys
import numpy as np

cores = os.sched_getaffinity(0)
ctypes.CDLL(sys.argv[1], ctypes.RTLD_GLOBAL)
assert len(os.sched_getaffinity(0)) == 1
import turnout as tn

before = set(os.listdir("/proc/self/task"))
tn.quantize(np.ones((1024, 64), np.float32), "w8")
for thread in set(os.listdir("/proc/self/task")) - before:
    assert os.sched_getaffinity(int(thread)) == cores
print(tn._core.system_report()["cpu"]["threads"])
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


def test_the_rounding_mode_of_openmps_threads_does_not_count(alone, openmp):
    assert reports(3, openmp, "round up")[0][0] == alone


@pytest.mark.skipif(len(os.sched_getaffinity(0)) == 1, reason="needs two cores")
def test_openmp_binding_the_main_thread_leaves_every_core_in_use(openmp):
    def threads(*command, **settings):
        others = {key: value for key, value in os.environ.items() if key != "TURNOUT_NUM_THREADS"}
        return int(subprocess.check_output([sys.executable, "-c", *command], env=others | settings))

    unbound = threads("import turnout; print(turnout._core.system_report()['cpu']['threads'])")
    assert threads(BOUND_PROGRAM, openmp, OMP_PLACES="threads") == unbound


@pytest.mark.parametrize("format", ["fp8", "mxfp8"])
@pytest.mark.parametrize("tokens", [1, 70])
def test_flushing_subnormals_loses_no_small_code(format, tokens):
    dense = random(256, 128, dtype=torch.float32) * 1e-5
    dense[:, ::32] = 1
    x = random(tokens, 128, dtype=torch.float32, seed=1)
    x[:, ::32] = 0
    w = tn.quantize(dense, format)
    assert torch.set_flush_denormal(True)
    try:
        y = tn.linear(x, w)
        assert torch.tensor(1e-30) * 1e-10 == 0, "the caller's mode was not restored"
    finally:
        torch.set_flush_denormal(False)
    assert_close(y, x.double() @ values_of(w).T, (1e-5, 1e-5))


def test_a_small_stack_is_enough():
    x, dense = random(70, 256), random(2, 128, 256)
    w = tn.quantize(dense[0], "nvfp4")

    def products():
        linear = [tn.linear(x[:n], w, activation_bits=bits) for n in (9, 70) for bits in (16, 8)]
        return torch.cat([*linear, *tn.gather_mm(x, dense.mT)])

    usual = threading.stack_size(128 * 1024)
    try:
        with ThreadPoolExecutor(1) as small:
            assert torch.equal(small.submit(products).result(), products())
    finally:
        threading.stack_size(usual)
