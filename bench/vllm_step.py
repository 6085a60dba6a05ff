"""Times whole engine steps in vLLM, with Turnout and with vLLM's own kernels.

The figure is the time for which the GPU is busy: the union of its kernels' intervals in a profile.
The model is random layers of a real model's shapes, with a vocabulary of 4096.
"""

import json
import multiprocessing
import os
import random
import statistics
import tempfile
from collections import defaultdict
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from vllm_models import CONTENDERS, VOCABULARY, model_options, write_model

BATCHES = (1, 8, 64)
PROMPT, STEPS, ROUNDS = 32, 24, 3
PREFILL = (4, 1024)

# A kernel's start, its duration and its name. Times are in microseconds.
Launch = tuple[float, float, str]


def profile(llm: Any, batch: int, length: int, new_tokens: int) -> list[Launch]:
    from vllm import SamplingParams

    tokens = random.Random(0)
    prompts = [
        {"prompt_token_ids": tokens.choices(range(VOCABULARY), k=length)} for _ in range(batch)
    ]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        llm.generate(prompts, sampling, use_tqdm=False)
        torch.cuda.synchronize()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as trace:
        profiler.export_chrome_trace(trace.name)
        events = json.loads(Path(trace.name).read_text())["traceEvents"]
    return sorted((e["ts"], e["dur"], e["name"]) for e in events if e.get("cat") == "kernel")


def busy(launches: list[Launch]) -> defaultdict[str, float]:
    """By kernel. Where two overlap, the time goes to the one that started first."""
    times: defaultdict[str, float] = defaultdict(float)
    covered = 0.0
    for start, duration, name in launches:
        times[name] += max(0.0, start + duration - max(start, covered))
        covered = max(covered, start + duration)
    return times


def step_times(llm: Any) -> dict[str, dict[str, float]]:
    """One step's time in each kernel. A decode step is the difference between two lengths."""
    result = {}
    for batch in BATCHES:
        short, long = (busy(profile(llm, batch, PROMPT, count)) for count in (2, 2 + STEPS))
        result[f"decode {batch}"] = {name: (long[name] - short[name]) / STEPS for name in long}
    return result | {"prefill": dict(busy(profile(llm, *PREFILL, 1)))}


def serve(folder: Path, contender: str, parent: Connection) -> None:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1")
    import vllm

    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    llm = vllm.LLM(
        str(folder),
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=2 * PREFILL[1],
        max_num_batched_tokens=PREFILL[0] * PREFILL[1],
        max_num_seqs=max(BATCHES),
        kv_cache_memory_bytes=layers << 25,
        gpu_memory_utilization=0.02,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        **CONTENDERS[contender],
    )
    step_times(llm)  # A warm-up.
    parent.send("ready")
    while parent.recv():
        parent.send(step_times(llm))


def start(folder: Path, contender: str) -> Connection:
    """Each engine has a process of its own."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(folder, contender, theirs)).start()
    theirs.close()
    return ours


def compare(engines: dict[str, Connection], kernels: bool, rounds: int = ROUNDS) -> None:
    """The engines take turns."""
    results: dict[str, list[dict[str, dict[str, float]]]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            engine.send(True)
            results[name].append(engine.recv())
    for name, turns in results.items():
        for step, last in turns[-1].items():
            totals = [sum(times[step].values()) for times in turns]
            spread = f"{min(totals):.0f} to {max(totals):.0f}"
            print(f"{name:8} {step:10} {statistics.median(totals):8.0f} us  ({spread})", flush=True)
            for kernel in sorted(last, key=last.__getitem__, reverse=True) if kernels else ():
                print(f"    {last[kernel]:9.1f}  {kernel[:120]}")


def main() -> None:
    parser = model_options(__doc__, layers=8)
    parser.add_argument("--kernels", action="store_true", help="list each step's kernels")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), arguments.model, arguments.format, arguments.layers)
        engines = {name: start(Path(folder), name) for name in arguments.contenders}
        for engine in engines.values():
            engine.recv()
        compare(engines, arguments.kernels)
        for engine in engines.values():
            engine.send(False)


if __name__ == "__main__":
    main()
