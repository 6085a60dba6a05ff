"""Whole transformers models whose MoE blocks and quantized linear layers are Turnout's."""

from turnout.hf._load import from_pretrained

__all__ = ["from_pretrained"]
