"""Turnout's layers as PyTorch modules, for inference.

`Linear` and `Embedding` wrap a `turnout.Weight`, and `MoE` wraps a `turnout.MoE`. Use them, and not
the plain functions, under `torch.compile`, `torch.export` or any other tracer.

    import torch
    import turnout as tn

    linear = tn.torch.Linear(tn.quantize(torch.randn(96, 64), "nvfp4"))
    y = linear(torch.randn(5, 64, dtype=torch.bfloat16))  # bfloat16 [5, 96]

`.to()` moves a module between the CPU, GPUs and the meta device. Its `state_dict()` and its pickle
hold public codes and scales, which later releases read. `backward` through a module raises.
"""

from turnout.integrations.torch._embedding import Embedding
from turnout.integrations.torch._linear import Linear
from turnout.integrations.torch._moe import MoE

__all__ = ["Embedding", "Linear", "MoE"]

# A pickle names its class by this, so it must be the public path.
Embedding.__module__ = Linear.__module__ = MoE.__module__ = __name__
