"""Turnout's layers as PyTorch modules, over operators that `torch.compile` can trace."""

from turnout.torch._linear import Linear
from turnout.torch._moe import MoE

__all__ = ["Linear", "MoE"]

# A pickle names its class by this, so it must be the public path.
Linear.__module__ = MoE.__module__ = __name__
