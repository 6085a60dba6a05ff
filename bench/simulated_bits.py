"""Logit KL of a trained model with 8-bit activations, simulated in PyTorch on the CPU.

Every quantized linear layer and expert rounds its operands as Turnout's 8-bit kernels do, at any
number of tokens, and then multiplies them in float32. The alternative beside it is int8.
"""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from quality import model_options, windows_of
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.dlpack import from_dlpack

import turnout as tn
from turnout.integrations.hf._quality import divergence

E4M3_MAX, INT8_MAX = 448, 127
EXACT_IN_E4M3 = ("fp8", "mxfp4")


def peaks(rows: Tensor) -> Tensor:
    return rows.abs().amax(-1, keepdim=True).clamp(min=1e-30)


def as_e4m3(rows: Tensor, scales: Tensor) -> Tensor:
    return (rows / scales).clamp_(-E4M3_MAX, E4M3_MAX).to(torch.float8_e4m3fn).float().mul_(scales)


def as_int8(rows: Tensor) -> Tensor:
    scales = peaks(rows) / INT8_MAX
    return (rows / scales).round_().mul_(scales)


def values_of(weight: tn.Weight) -> Tensor:
    return from_dlpack(weight.dequantize())


def e4m3_values_of(weight: tn.Weight) -> Tensor:
    """Rounded after the group scales, and before the global scale and a row's power of two."""
    values = values_of(weight)
    if weight.format in EXACT_IN_E4M3:
        return values
    last = from_dlpack(weight.to_codes()["global_scale"]).max() if weight.format == "nvfp4" else 1
    return as_e4m3(values, last * (peaks(values) / (last * E4M3_MAX)).log2().ceil().exp2())


# How a product rounds its tokens, and its weight.
Rounding = tuple[Callable[[Tensor], Tensor], Callable[[tn.Weight], Tensor]]
ROUNDINGS: dict[str, Rounding] = {
    "16 bits": (lambda x: x, values_of),
    "FP8": (lambda x: as_e4m3(x, (peaks(x) / E4M3_MAX).bfloat16().float()), e4m3_values_of),
    "int8": (as_int8, lambda weight: as_int8(values_of(weight))),
}


def quantized(model: Any, format: str) -> dict[int, list[tn.Weight]]:
    """By each matrix's address. An expert's gate and up projections are quantized apart."""
    weights = {}
    for name, parameter in model.named_parameters():
        if parameter.dim() == 3 or name.endswith("proj.weight"):
            for matrix in parameter.view(-1, *parameter.shape[-2:]):
                parts = matrix.bfloat16().chunk(2 if "gate_up" in name else 1)
                weights[matrix.data_ptr()] = [tn.quantize(part, format) for part in parts]
    return weights


class RoundedProducts(TorchFunctionMode):
    """Puts a quantized weight in the place of its matrix, in every call of `linear`."""

    def __init__(self, weights: dict[int, list[tn.Weight]], rounding: Rounding) -> None:
        self._weights, self._rounding = weights, rounding

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear and args[1].data_ptr() in self._weights:
            x, matrix, *bias = args
            round_tokens, decode = self._rounding
            parts = self._weights[matrix.data_ptr()]
            args = (round_tokens(x), torch.cat([decode(part) for part in parts]), *bias)
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def main() -> None:
    args = model_options(__doc__, tokens=1024).parse_args()
    windows = windows_of(args)
    # Only the eager experts call `linear`.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, experts_implementation="eager"
    )

    def log_probabilities() -> list[Tensor]:
        return list(model(windows).logits[:, :-1].log_softmax(-1))

    reference = log_probabilities()
    print(f"KL from the unquantized model, in nats for each of {windows.numel()} tokens")
    print(f"| Format | {' | '.join(ROUNDINGS)} |")
    for format in args.formats:
        weights, cells = quantized(model, format), []
        for rounding in ROUNDINGS.values():
            with RoundedProducts(weights, rounding):
                cells.append(f"{divergence(log_probabilities(), reference):.4f}")
        print(f"| `{format}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
