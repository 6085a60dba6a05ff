"""`turnout generate`: a whole model continues a prompt."""

import argparse
import json
import math
import resource
import sys
import time
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

from turnout import _core, _hub
from turnout.cli.arguments import add_activation_bits, add_device, add_model, positive, size_text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--prompt", required=True, metavar="TEXT")
    parser.add_argument(
        "--max-tokens", type=positive, default=256, metavar="N", help="to write (default: 256)"
    )
    parser.add_argument(
        "--quantize",
        choices=_core.quantized_formats,
        help="the format for weights that are stored unquantized",
    )
    add_device(parser)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="of activations"
    )
    add_activation_bits(parser)
    parser.add_argument("--raw", action="store_true", help="do not apply the chat template")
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
    parser.add_argument("--json", action="store_true", help="print the text and figures as JSON")


def _temperature(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number of at least 0, not {text!r}")
    return float(text)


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


def main(args: argparse.Namespace) -> int:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise ImportError(f"it needs {' and '.join(missing)}: pip install 'turnout[hf]'")
    import torch
    import transformers

    from turnout import hf
    from turnout.integrations.hf._tokenizer import load_tokenizer

    folder = _hub.model_folder(args.model, _hub.TOKENIZER_FILES)
    checkpoint = _core.Checkpoint(folder)
    # What is wrong with the model says more than what is wrong with its tokenizer.
    _core.model_contents(checkpoint, args.quantize, None)
    tokenizer = load_tokenizer(checkpoint, folder)
    prompt = _encode(tokenizer, args.prompt, args.raw)
    model: Any = hf.from_pretrained(
        folder, args.quantize, args.device, args.dtype, activation_bits=args.activation_bits
    )
    _check_length(model.config, prompt.shape[1], args.max_tokens)

    options = _generation_options(args)
    options |= {
        "inputs": prompt.to(model.device),
        "attention_mask": prompt.new_ones(prompt.shape, device=model.device),
    }
    if model.generation_config.pad_token_id is None:
        options["pad_token_id"] = tokenizer.eos_token_id
    if args.seed is not None:
        torch.manual_seed(args.seed % 2**64)
    printer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer = _Streamer(None if args.json else printer)
    tokens = model.generate(**options, streamer=streamer)[0, prompt.shape[1] :]

    report = {
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "prompt_tokens": prompt.shape[1],
        "new_tokens": len(tokens),
        **_speed(streamer.times),
        **_memory(model),
    }
    if args.json:
        print(json.dumps(report, indent=2))
    else:
        print(_describe(report), file=sys.stderr)
    return 0


def _encode(tokenizer: Any, text: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        encoded = tokenizer(text, return_tensors="pt")
    else:
        encoded = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
    if encoded["input_ids"].numel() == 0:
        raise ValueError(f"the prompt {text!r} has no tokens")
    return encoded["input_ids"]


def _check_length(config: Any, prompt_tokens: int, new_tokens: int) -> None:
    limit = getattr(config, "max_position_embeddings", None)
    if limit and prompt_tokens + new_tokens > limit:
        raise ValueError(
            f"the prompt's {prompt_tokens} tokens and --max-tokens {new_tokens} are more than "
            f"the model's context of {limit}"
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


def _describe(report: dict[str, Any]) -> str:
    rate = report["tokens_per_second"]
    return (
        "\ntokens  {prompt_tokens} read, {new_tokens} written\n"
        "speed   the first in {first_token_seconds:.2f} s".format(**report)
        + (f", then {rate:.1f} tokens/s" if rate else "")
        + f"\nmemory  {size_text(report['weight_bytes'])} of weights, "
        f"{size_text(report['peak_bytes'])} at the peak, on {report['device']}"
    )
