"""Mixture-of-Experts and linear layers with NVFP4 and 8-bit weights, on NVIDIA GPUs and CPUs."""

from turnout._core import (
    Checkpoint,
    CheckpointError,
    MoE,
    Routing,
    StridedView,
    Weight,
    __version__,
    linear,
    linear_workspace_bytes,
    prepare_linear,
    quantize,
)

__all__ = [
    "Checkpoint",
    "CheckpointError",
    "MoE",
    "Routing",
    "StridedView",
    "Weight",
    "__version__",
    "linear",
    "linear_workspace_bytes",
    "prepare_linear",
    "quantize",
]
