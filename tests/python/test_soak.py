"""Eager calls as a server makes them: any token count after any other, on several streams."""

import faulthandler
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import turnout as tn

pytestmark = pytest.mark.gpu

MAX_TOKENS = 1200
STREAMS = 8


def weight(format, *shape):
    return tn.quantize(torch.randn(shape, device="cuda") * shape[-1] ** -0.5, format)


def layer(format, dtype, hidden, width, experts, top_k, shared=0):
    router = torch.randn(experts, hidden, device="cuda") * hidden**-0.5
    parts = weight(format, experts, 2 * width, hidden), weight(format, experts, hidden, width)
    own = (weight(format, 2 * shared, hidden), weight(format, hidden, shared)) if shared else None
    made = tn.MoE(router.to(dtype), *parts, top_k, shared=own)
    made.prepare(dtype, MAX_TOKENS)
    return made, hidden, dtype


def linear(format, dtype, rows, columns):
    matrix = weight(format, rows, columns)
    tn.prepare_linear(matrix, dtype, MAX_TOKENS)
    return lambda x: tn.linear(x, matrix), columns, dtype


CASES = {
    "qwen3-30b": lambda: layer("nvfp4", torch.bfloat16, 2048, 768, 128, 8),
    "qwen3-next": lambda: layer("w8", torch.float16, 2048, 512, 512, 10, shared=512),
    "gpt-oss": lambda: layer("mxfp4", torch.bfloat16, 2880, 2880, 32, 4),
    "qwen2-moe": lambda: layer("fp8", torch.bfloat16, 2048, 1408, 60, 4, shared=5632),
    "linear": lambda: linear("w4", torch.bfloat16, 2880, 4096),
}


@pytest.fixture(scope="module", params=CASES)
def case(request):
    """The call, and its input for the most tokens."""
    torch.manual_seed(0)
    call, columns, dtype = CASES[request.param]()
    return call, torch.randn(MAX_TOKENS, columns, device="cuda", dtype=dtype)


@pytest.fixture(autouse=True)
def watchdog():
    """A hung GPU blocks the host inside the driver, so only ending the process gets out."""
    faulthandler.dump_traceback_later(60, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def differing(call, x, counts, expected):
    """The counts whose bits differ. No other kernel runs between the calls of a burst."""
    wrong = []
    for start in range(0, len(counts), 100):
        burst = [(count, call(x[:count])) for count in counts[start : start + 100]]
        wrong += [count for count, y in burst if not torch.equal(y, expected[count])]
    return wrong


def test_every_token_count_in_any_order(case):
    call, x = case
    up = list(range(1, MAX_TOKENS + 1))
    expected = {count: call(x[:count]) for count in up}
    whole = expected[MAX_TOKENS].float()
    for count, y in expected.items():
        errors = (y.float() - whole[:count]).norm(dim=1) / whole[:count].norm(dim=1)
        # A token near a tie may choose another expert in another batch.
        assert (errors < 1e-2).sum() >= count - count // 200, count
    shuffled = random.Random(0).sample(up, len(up))
    repeated = [count for count in up[:300] for _ in range(9)]
    for counts in (up, up[::-1], shuffled, repeated):
        assert differing(call, x, counts, expected) == []


@pytest.mark.parametrize("most", [32, 300])
def test_streams_that_never_wait_for_each_other(case, most):
    call, x = case
    expected = {count: call(x[:count]) for count in range(1, most + 1)}
    torch.cuda.synchronize()

    def serve(seed):
        counts = random.Random(seed).choices(list(expected), k=32_000 // most)
        with torch.cuda.stream(torch.cuda.Stream()):
            return differing(call, x, counts, expected)

    with ThreadPoolExecutor(STREAMS) as pool:
        assert list(pool.map(serve, range(STREAMS))) == [[]] * STREAMS


HOLD_SMS = r"""
extern "C" __global__ void hold(volatile int* flags) {
  atomicAdd((int*)flags, 1);
  for (const long start = clock64(); flags[1] == 0;) {
    if (clock64() - start > 40000000000) flags[2] = flags[1] = 1;
  }
}
"""


# The other cases launch clusters, which do not start until several SMs are free.
@pytest.mark.parametrize("case", ["qwen3-30b", "qwen3-next", "gpt-oss"], indirect=True)
@pytest.mark.parametrize("free_sms", [1, 8, -1])
def test_few_tokens_beside_a_kernel_that_waits_for_them(case, free_sms):
    """Another stream's blocks hold the shared memory of the other SMs until the calls are done."""
    cupy = pytest.importorskip("cupy")
    call, x = case
    expected = {count: call(x[:count]) for count in range(1, 17)}
    assert differing(call, x, list(expected), expected) == []
    held = -free_sms % torch.cuda.get_device_properties().multi_processor_count
    hold = cupy.RawKernel(HOLD_SMS, "hold")
    hold.max_dynamic_shared_size_bytes = nbytes = 200 * 1024
    flags = torch.zeros(3, dtype=torch.int32, device="cuda")
    # Loading a kernel later would wait for the held SMs.
    flags[1].fill_(0)
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as other:
        hold((held,), (1,), (cupy.asarray(flags),), shared_mem=nbytes)
    while flags[0].item() < held:
        pass
    counts = [1, 2, 4, 7, 16] * 8
    wrong = differing(call, x, counts, expected)
    flags[1].fill_(1)
    other.synchronize()
    assert (wrong, flags[2].item()) == ([], 0)
