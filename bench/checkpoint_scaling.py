"""Measures the time and the peak memory of loading and quantizing generated checkpoints.

usage: checkpoint_scaling.py FOLDER GIGABYTES...
"""

import json
import shutil
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import turnout as tn

HIDDEN, INTERMEDIATE, EXPERTS = 2048, 768, 104  # A layer is about 1 GB.
INDEX_TENSORS = 200_000

# Runs in a process of its own. Pages of mapped files count as memory too.
MEASURE = """
import re, sys, time
import turnout as tn
from turnout import _core
from turnout.integrations.hf._formats import Formats
def megabytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) * 1024 / 1e6
source, out, job = sys.argv[1:]
before, start, result = megabytes("VmRSS"), time.perf_counter(), 0
checkpoint = tn.Checkpoint(source)
if job == "quantize":
    _core.quantize_model(checkpoint, out, Formats("nvfp4", None), zero_points=False, force=False,
                         shard_bytes=4 * 10**9, progress=lambda *_: None)
else:
    layers = [checkpoint.moe(number, quantize="nvfp4") for number in checkpoint.moe_layers]
    result = sum(layer.nbytes for layer in layers) / 1e6
print(f"{time.perf_counter() - start:.1f} s, {result:.0f} MB of result, "
      f"{megabytes('VmHWM') - before - result:.0f} MB beyond it")
"""


def write_model(folder: Path, layers: int) -> None:
    shapes = {"gate": (EXPERTS, HIDDEN)}
    for expert in range(EXPERTS):
        shapes |= {f"experts.{expert}.{n}_proj": (INTERMEDIATE, HIDDEN) for n in ("gate", "up")}
        shapes[f"experts.{expert}.down_proj"] = (HIDDEN, INTERMEDIATE)
    header, sizes, end = {}, [], 0
    for layer in range(layers):
        for name, shape in shapes.items():
            sizes.append(2 * shape[0] * shape[1])
            entry = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + sizes[-1]]}
            header[f"model.layers.{layer}.mlp.{name}.weight"] = entry
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    values = np.random.default_rng(0).standard_normal(max(sizes) // 2).astype(ml_dtypes.bfloat16)
    with (folder / "model.safetensors").open("wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for size in sizes:
            file.write(values[: size // 2].tobytes())
    config = {
        "model_type": "qwen3_moe",
        "num_hidden_layers": layers,
        "hidden_size": HIDDEN,
        "moe_intermediate_size": INTERMEDIATE,
        "num_experts": EXPERTS,
        "num_experts_per_tok": 8,
    }
    (folder / "config.json").write_text(json.dumps(config))


def time_index(folder: Path) -> float:
    files = {
        f"model.layers.{n // 3000}.mlp.experts.{n % 3000}.w1.weight": f"{n // 1000}.safetensors"
        for n in range(INDEX_TENSORS)
    }
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text("{}")
    start = time.perf_counter()
    tn.Checkpoint(folder)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as name:
        print(f"an index of {INDEX_TENSORS} tensors opens in {time_index(Path(name)):.2f} s")
        source, out = Path(name) / "source", Path(name) / "out"
        source.mkdir()
        for gigabytes in map(int, sys.argv[2:]):
            write_model(source, gigabytes)
            for title, folder in (
                ("quantize", source),
                ("load and quantize", source),
                ("load", out),
            ):
                print(f"{gigabytes} GB, {title}: ", end="", flush=True)
                subprocess.run([sys.executable, "-c", MEASURE, folder, out, title], check=True)
            shutil.rmtree(out)


if __name__ == "__main__":
    main()
