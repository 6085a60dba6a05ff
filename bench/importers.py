"""How fast `Checkpoint.weight` loads each producer's layout from a file that is in memory."""

import json
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

import turnout as tn

ROUNDS = 15
GROUP = 128
SHAPES = ((768, 2048), (2048, 7168), (14336, 4096))

Layout = tuple[dict[str, Any], dict[str, Any]]


def words(*shape: int) -> Any:
    return np.random.default_rng(0).integers(-(2**31), 2**31, shape, np.int32)


def compressed_tensors(n: int, k: int, bits: int) -> Layout:
    group = {"weights": {"num_bits": bits, "group_size": GROUP}}
    return {"quant_method": "compressed-tensors", "config_groups": {"all": group}}, {
        "weight_packed": words(n, k * bits // 32),
        "weight_scale": np.ones((n, k // GROUP), np.float16),
        "weight_shape": np.array([n, k]),
    }


def awq(n: int, k: int) -> Layout:
    return {"quant_method": "awq", "bits": 4, "group_size": GROUP}, {
        "qweight": words(k, n // 8),
        "qzeros": words(k // GROUP, n // 8),
        "scales": np.ones((k // GROUP, n), np.float16),
    }


def gptq(n: int, k: int, bits: int) -> Layout:
    """Symmetric at 4 and 8 bits. The narrower ones load in the same way whichever they are."""
    middle_less_one = {4: 0x77777777, 8: 0x7F7F7F7F}.get(bits, 0)
    return {"quant_method": "gptq", "bits": bits, "group_size": GROUP, "sym": bits >= 4}, {
        "qweight": words(k * bits // 32, n),
        "qzeros": np.full((k // GROUP, n * bits // 32), middle_less_one, np.int32),
        "scales": np.ones((k // GROUP, n), np.float16),
        "g_idx": np.arange(k, dtype=np.int32) // GROUP,
    }


def desc_act(n: int, k: int, bits: int) -> Layout:
    config, tensors = gptq(n, k, bits)
    np.random.default_rng(0).shuffle(tensors["g_idx"])
    return config | {"desc_act": True}, tensors


def mlx(n: int, k: int, bits: int) -> Layout:
    return {"bits": bits, "group_size": 64}, {
        "weight": words(n, k * bits // 32).view(np.uint32),
        "scales": np.ones((n, k // 64), np.float16),
        "biases": np.ones((n, k // 64), np.float16),
    }


def bytes_per_second(layout: Layout) -> float:
    """By the CPU time of all threads, so that other work on the machine matters little."""
    config, tensors = layout
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps({"quantization_config": config}))
        save_file({f"m.{key}": t for key, t in tensors.items()}, Path(folder, "model.safetensors"))
        checkpoint, rounds = tn.Checkpoint(folder), []
        for _ in range(ROUNDS):
            start = time.process_time()
            checkpoint.weight("m")
            rounds.append(time.process_time() - start)
    return float(sum(tensor.nbytes for tensor in tensors.values()) / statistics.median(rounds))


for shape in SHAPES:
    base = bytes_per_second(compressed_tensors(*shape, 4))
    print(f"{shape}: compressed-tensors w4, {base / 1e6:.0f} MB/s")
    others = {
        "awq": awq(*shape),
        "compressed-tensors w8": compressed_tensors(*shape, 8),
        **{f"gptq, {bits} bits": gptq(*shape, bits) for bits in (2, 3, 4, 8)},
        **{f"desc_act, {bits} bits": desc_act(*shape, bits) for bits in (2, 3, 4)},
        **{f"mlx, {bits} bits": mlx(*shape, bits) for bits in (2, 3, 4, 8)},
    }
    for name, other in others.items():
        print(f"{name:>24}: {base / bytes_per_second(other):.2f} of that time for each byte")
