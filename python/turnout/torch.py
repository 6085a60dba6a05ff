"""Turnout's layers as PyTorch modules, with frozen weights.

`Linear` and `Embedding` wrap a `turnout.Weight`, and `MoE` wraps a `turnout.MoE`. Use them, and not
the plain functions, under `torch.compile`, `torch.export` or any other tracer.

    import torch
    import turnout as tn

    linear = tn.torch.Linear(tn.quantize(torch.randn(96, 64), "nvfp4"))
    y = linear(torch.randn(5, 64, dtype=torch.bfloat16))  # bfloat16 [5, 96]

`.to()` moves a module between the CPU, GPUs and the meta device. Its `state_dict()` and its pickle
hold public codes and scales, which later releases read. `backward` gives the gradients of a
module's inputs, so PEFT's LoRA adapters train around it.
"""

import importlib as _importlib

from turnout.integrations.torch._after_import import after_import as _after_import
from turnout.integrations.torch._embedding import Embedding
from turnout.integrations.torch._linear import Linear
from turnout.integrations.torch._moe import MoE

__all__ = ["Embedding", "Linear", "MoE"]

# A pickle names its class by this, so it must be the public path.
Embedding.__module__ = Linear.__module__ = MoE.__module__ = __name__

_after_import("peft", lambda: _importlib.import_module("turnout.integrations.torch._peft"))
