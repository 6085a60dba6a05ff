"""Perplexity and logit KL of a trained model in each format, beside compressed-tensors' quantizer.

On the CPU all arithmetic is float32, so the figures show the weights' error alone. On a GPU,
Turnout's model has bfloat16 activations, or 8-bit ones, and the others stay on the CPU in float32.
"""

import argparse
import copy
import platform
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

from turnout import hf
from turnout.cli.arguments import add_activation_bits
from turnout.cli.quantizing import add_rounding
from turnout.integrations.hf import _quality
from turnout.integrations.hf._quality import divergence, log_probabilities, perplexity

# Each preset is set to the group size that Turnout's format has by default.
PRESETS = {
    "nvfp4": ("NVFP4A16", 16),
    "mxfp4": ("MXFP4A16", 32),
    "w4": ("W4A16", 32),
    "w8": ("W8A16", 32),
    "fp8": ("FP8_BLOCK", 128),
}


def peer_values(matrix: torch.Tensor, format: str) -> torch.Tensor:
    """A bfloat16 matrix, quantized and dequantized by compressed-tensors."""
    preset, group = PRESETS[format]
    weights: Any = preset_name_to_scheme(preset, ["Linear"]).weights
    if format in ("w4", "w8"):
        weights = weights.model_copy(update={"strategy": "group", "group_size": group})
    rows, columns = weights.block_structure or (1, group)
    whole = torch.nn.functional.pad(
        matrix, (0, -matrix.shape[1] % columns, 0, -matrix.shape[0] % rows)
    )
    groups = whole.view(len(whole) // rows, rows, -1, columns).transpose(1, 2).flatten(2)
    overall = generate_gparam(matrix.min(), matrix.max()) if format == "nvfp4" else None
    scale, zero = calculate_qparams(groups.amin(2), groups.amax(2), weights, overall)
    values: torch.Tensor = fake_quantize(
        whole.float(), scale.float(), zero, weights, global_scale=overall
    )
    return values[: matrix.shape[0], : matrix.shape[1]]


def quantized_by_peer(model: Any, like: Any, format: str) -> Any:
    """A copy of `model` in which the same matrices are quantized as in Turnout's `like`."""
    result = copy.deepcopy(model)
    plain = dict(like.named_parameters())
    for name, parameter in result.named_parameters():
        if parameter.dim() == 3 and name not in plain:
            halves = 2 if "gate_up" in name else 1
            matrices = [half for expert in parameter for half in expert.chunk(halves)]
        elif name.endswith("proj.weight") and name not in plain:
            matrices = [parameter]
        else:
            continue
        for matrix in matrices:
            matrix.copy_(peer_values(matrix.bfloat16(), format))
    return result


def model_options(description: str | None, tokens: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("model", nargs="?", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--tokens", type=int, default=tokens)
    parser.add_argument("--text", type=Path, help="by default, Python's own language reference")
    parser.add_argument("--formats", nargs="+", choices=PRESETS, default=list(PRESETS))
    return parser


def windows_of(args: argparse.Namespace) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    text = args.text.read_text("utf-8-sig") if args.text else _quality.default_text()
    config = transformers.AutoConfig.from_pretrained(args.model)
    return _quality.windows_of(tokenizer, text, args.tokens, config)


@torch.no_grad()
def main() -> None:
    parser = model_options(__doc__, tokens=4096)
    parser.add_argument("--device", default="cpu", help="of Turnout's model (default: cpu)")
    add_activation_bits(parser)
    add_rounding(parser)
    args = parser.parse_args()
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    windows = windows_of(args)

    original = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    reference = log_probabilities(original, windows)
    # The default text changes with every release of Python, and the perplexity with it.
    source = args.text or f"Python {platform.python_version()}'s reference"
    print(f"{windows.numel()} tokens of {source}")
    print(f"unquantized perplexity {perplexity(reference, windows):.3f}")
    print("| Format | Perplexity | KL | Peer's perplexity | Peer's KL | Ratio of KLs |")
    for format in args.formats:
        model = hf.from_pretrained(
            args.model,
            format,
            args.device,
            dtype,
            rounding=args.rounding,
            activation_bits=args.activation_bits,
        )
        figures = []
        for contender in (model, quantized_by_peer(original, model, format)):
            predicted = log_probabilities(contender, windows)
            figures.append((perplexity(predicted, windows), divergence(predicted, reference)))
        cells = " | ".join(f"{first:.3f} | {second:.5f}" for first, second in figures)
        print(f"| `{format}` | {cells} | {figures[0][1] / figures[1][1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
