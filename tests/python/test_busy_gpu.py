"""The host does not wait for other streams' work."""

import subprocess
import sys

import pytest
import torch

import turnout as tn
from support import random, small_layer

pytestmark = pytest.mark.gpu

# About a second.
CYCLES = 2 * 10**9


def busy_stream():
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(CYCLES)
    return stream


def test_dropping_weights_frees_them_at_once():
    weight = tn.quantize(torch.ones(8192, 8192, device="cuda"), "w8")
    layer = small_layer("cuda", biases={"router": random(6)})
    tn.linear(random(3, 8192, device="cuda"), weight)
    layer(random(3, 128, device="cuda"))
    torch.cuda.synchronize()
    stream, free, size = busy_stream(), torch.cuda.mem_get_info()[0], weight.nbytes
    del weight, layer
    assert torch.cuda.mem_get_info()[0] >= free + size
    assert not stream.query()
    stream.synchronize()


def test_a_dropped_weight_outlives_the_calls_that_are_queued():
    dense, x = random(2048, 2048, device="cuda"), random(3, 2048, device="cuda")
    weight = tn.quantize(dense, "w8")
    expected, negated = tn.linear(x, weight), -dense
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := busy_stream()):
        y = tn.linear(x, weight)
    del weight
    _others = [tn.quantize(negated, "w8") for _ in range(4)]  # They would take its place.
    assert not stream.query()
    stream.synchronize()
    assert torch.equal(y, expected)


FIRST_CALLS = f"""
import torch, turnout as tn
gate_up, down = (tn.quantize(torch.ones(4, n, 64), "w8").to("cuda") for n in (128, 64))
layer = tn.MoE(torch.ones(4, 64), gate_up, down, top_k=2)
x = torch.ones(300, 64, dtype=torch.bfloat16).cuda()
stream = torch.cuda.Stream()
with torch.cuda.stream(stream):
    torch.cuda._sleep({CYCLES})
layer(x[:1]), layer(x)
print("idle" if stream.query() else "busy")
"""


def test_first_use_of_a_cached_kernel(tmp_path, monkeypatch):
    monkeypatch.setenv("TURNOUT_CACHE_DIR", str(tmp_path))
    runs = [subprocess.check_output([sys.executable, "-c", FIRST_CALLS], text=True) for _ in "ab"]
    assert runs[1] == "busy\n"
