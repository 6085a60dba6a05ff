"""What `generate` and `chat` share: how a model writes, and how fast."""

import argparse
import math
import resource
import time
from contextlib import nullcontext, suppress
from itertools import pairwise
from typing import Any

from turnout.cli.arguments import positive


def add_decoding(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--max-tokens", type=positive, default=256, metavar="N", help="to write (default: 256)"
    )
    parser.add_argument(
        "--temperature",
        type=_temperature,
        default=0.0,
        metavar="T",
        help="above 0, tokens are sampled (default: 0, greedy)",
    )
    parser.add_argument("--seed", type=int, help="for sampling")
    parser.add_argument(
        "--compile",
        action="store_true",
        help="use a static cache and torch.compile: slower to start, and faster for each token",
    )


def _temperature(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")


class _Streamer:
    """Records the time of each token, and prints it. The first call has the prompt."""

    def __init__(self, printer: Any) -> None:
        self.times: list[float] = []
        self._printer = printer

    def put(self, tokens: Any) -> None:
        self.times.append(time.perf_counter())
        if self._printer:
            self._printer.put(tokens)

    def end(self) -> None:
        if self._printer:
            self._printer.end()


def seed(args: argparse.Namespace) -> None:
    import torch

    if args.seed is not None:
        torch.manual_seed(args.seed % 2**64)


def encode_messages(tokenizer: Any, messages: list[dict[str, str]]) -> Any:
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    return encoded["input_ids"]


def has_room(model: Any, prompt: Any, new_tokens: int) -> bool:
    limit = getattr(model.config, "max_position_embeddings", None)
    return not limit or prompt.shape[1] + new_tokens <= limit


def respond(model: Any, tokenizer: Any, prompt: Any, args: argparse.Namespace) -> dict[str, Any]:
    """Continues the tokens [1, T], and gives the text and figures. Without --json, it streams."""
    import transformers

    if not has_room(model, prompt, args.max_tokens):
        raise ValueError(
            f"the prompt's {prompt.shape[1]} tokens and --max-tokens {args.max_tokens} are more "
            f"than the model's context of {model.config.max_position_embeddings}"
        )
    options = _generation_options(args)
    options |= {
        "inputs": prompt.to(model.device),
        "attention_mask": prompt.new_ones(prompt.shape, device=model.device),
    }
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.eos_token_id
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer = _Streamer(None if args.json else printer)
    with nullcontext() if args.compile else _without_cudnn_attention():
        tokens = model.generate(**options, streamer=streamer)[0, prompt.shape[1] :]

    return {
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "prompt_tokens": prompt.shape[1],
        "new_tokens": len(tokens),
        **_speed(streamer.times),
        **_memory(model),
    }


def _without_cudnn_attention() -> Any:
    """cuDNN builds a plan for each new length, and a growing cache has one for every token."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    return sdpa_kernel(
        [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    )


def _generation_options(args: argparse.Namespace) -> dict[str, Any]:
    options = {"max_new_tokens": args.max_tokens, "do_sample": args.temperature > 0, "num_beams": 1}
    if args.temperature > 0:
        options["temperature"] = args.temperature
    if args.compile:
        import transformers

        compile_config: Any = transformers.CompileConfig()
        compile_config._compile_all_devices = True  # Otherwise the CPU would ignore the flag.
        options |= {"cache_implementation": "static", "compile_config": compile_config}
    return options


def _speed(times: list[float]) -> dict[str, float | None]:
    """The median step, since the first ones compile kernels."""
    steps = sorted(later - earlier for earlier, later in pairwise(times[1:]))
    return {
        "first_token_seconds": times[1] - times[0],
        "tokens_per_second": 1 / steps[len(steps) // 2] if steps else None,
    }


def _memory(model: Any) -> dict[str, Any]:
    import torch

    on_gpu = model.device.type == "cuda"
    return {
        "device": str(model.device),
        "weight_bytes": model.get_memory_footprint(),
        "peak_bytes": torch.cuda.max_memory_allocated(model.device)
        if on_gpu
        else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }
