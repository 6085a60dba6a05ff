"""From the arguments to a whole model and its tokenizer."""

import argparse
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from turnout import _core, _hub
from turnout.cli.arguments import add_activation_bits, add_device, add_model
from turnout.cli.quantizing import add_quantize, formats_of


def add_whole_model(parser: argparse.ArgumentParser, must_quantize: bool = False) -> None:
    add_model(parser)
    add_quantize(parser, default=None if must_quantize else "as stored")
    add_device(parser)
    parser.add_argument(
        "--dtype", choices=["bfloat16", "float16", "float32"], help="of activations"
    )
    add_activation_bits(parser)
    parser.add_argument(
        "--cpu-experts", action="store_true", help="run the experts from host memory, on the CPU"
    )


def require_transformers() -> None:
    if missing := [name for name in ("torch", "transformers") if find_spec(name) is None]:
        raise ImportError(f"it needs {' and '.join(missing)}: pip install 'turnout[hf]'")


def open_model(args: argparse.Namespace) -> tuple[Path, Any]:
    """The folder and its tokenizer. No weight is read yet."""
    formats_of(args)  # It refuses options that disagree, before a model is fetched.
    if args.cpu_experts and vars(args).get("compile"):
        raise ValueError("--compile captures the GPU's work alone, so it excludes --cpu-experts")
    require_transformers()
    from turnout.integrations.hf._tokenizer import load_tokenizer

    folder = _hub.model_folder(args.model, _hub.TOKENIZER_FILES)
    checkpoint = _core.Checkpoint(folder)
    # What is wrong with the model says more than what is wrong with its tokenizer.
    _core.model_contents(checkpoint, None, None)
    return folder, load_tokenizer(checkpoint, folder)


def load_model(folder: Path, args: argparse.Namespace) -> Any:
    from turnout import hf

    return hf.from_pretrained(
        folder,
        args.quantize,
        args.device,
        args.dtype,
        group_size=args.group_size,
        rounding=args.rounding,
        activation_bits=args.activation_bits,
        cpu_experts=args.cpu_experts,
    )
