"""Measures the tokens a second that `vllm serve` generates, through HTTP on loopback.

Each request has a prompt of 32 tokens and gets 256 more. The time is the client's, so it includes
vLLM's scheduler and server. The model is random, with a vocabulary of 4096.
"""

import contextlib
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO

import httpx
from vllm_models import CONTENDERS, VOCABULARY, model_options, write_model

CLIENTS = (1, 8, 64)
PROMPT, NEW_TOKENS, ROUNDS = 32, 256, 3


class Server:
    def __init__(self, folder: Path, contender: str, log: IO[str] | None = None) -> None:
        with socket.create_server(("127.0.0.1", 0)) as holder:
            port = holder.getsockname()[1]
        # Qwen3 caches 2 KiB for a token in a layer, and DeepSeek less.
        layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
        cache = max(CLIENTS) * (PROMPT + NEW_TOKENS) * layers * 2048 * 5 // 4
        options = (
            f"--host 127.0.0.1 --port {port} --skip-tokenizer-init --no-enable-prefix-caching "
            f"--max-model-len {PROMPT + NEW_TOKENS} --max-num-seqs {max(CLIENTS)} "
            f"--max-num-batched-tokens {max(CLIENTS) * PROMPT} --kv-cache-memory-bytes {cache} "
            "--gpu-memory-utilization 0.02 --disable-uvicorn-access-log "
            f"--cudagraph-capture-sizes {' '.join(map(str, CLIENTS))}"
        ).split()
        for key, value in CONTENDERS[contender].items():
            options.append(f"--{key}={value if isinstance(value, str) else json.dumps(value)}")
        command = [
            sys.executable,
            "-m",
            "vllm.entrypoints.cli.main",
            "serve",
            str(folder),
            *options,
        ]
        settings = os.environ | {"VLLM_HOST_IP": "127.0.0.1"}
        self.process = subprocess.Popen(command, env=settings, stdout=log, stderr=log)
        self.client = httpx.Client(
            base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=120
        )

    def close(self) -> None:
        self.client.close()
        self.process.terminate()
        self.process.wait()

    def wait_until_up(self) -> None:
        while self.process.poll() is None:
            with contextlib.suppress(httpx.ConnectError):
                self.client.get("/health").raise_for_status()
                return
            time.sleep(0.5)
        raise RuntimeError(f"the server ended with status {self.process.returncode}")

    def complete(self, seed: int, new_tokens: int) -> int:
        prompt = random.Random(seed).choices(range(VOCABULARY), k=PROMPT)
        request = {"prompt": prompt, "max_tokens": new_tokens, "ignore_eos": True, "temperature": 0}
        answer = self.client.post("/v1/completions", json=request).raise_for_status().json()
        return int(answer["usage"]["completion_tokens"])

    def rate(self, clients: int, new_tokens: int = NEW_TOKENS) -> float:
        with ThreadPoolExecutor(clients) as pool:
            began = time.perf_counter()
            tokens = sum(pool.map(self.complete, range(clients), [new_tokens] * clients))
            return tokens / (time.perf_counter() - began)

    def warm_up(self) -> None:
        self.wait_until_up()
        for clients in CLIENTS:
            self.rate(clients, 8)


def compare(servers: dict[str, Server], rounds: int = ROUNDS) -> None:
    """The servers take turns."""
    for clients in CLIENTS:
        turns = [[server.rate(clients) for server in servers.values()] for _ in range(rounds)]
        for name, rates in zip(servers, zip(*turns, strict=True), strict=True):
            median, spread = statistics.median(rates), f"{min(rates):.0f} to {max(rates):.0f}"
            print(f"{name:8} {clients:2} clients {median:8.0f} tokens/s  ({spread})", flush=True)


def main() -> None:
    arguments = model_options(__doc__, layers=24).parse_args()
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        write_model(Path(folder), arguments.model, arguments.format, arguments.layers)
        servers = {
            name: stack.enter_context(contextlib.closing(Server(Path(folder), name)))
            for name in arguments.contenders
        }
        for server in servers.values():
            server.warm_up()
        compare(servers)


if __name__ == "__main__":
    main()
