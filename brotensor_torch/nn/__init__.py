"""Modules made of the pack's ops."""

from ._lora import LoRALinear
from ._norms import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
from ._packed import PackedEmbedding, PackedLinear
from ._residual_vq import ResidualVQ
from ._snake import FilteredSnake, Snake

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "FilteredSnake",
    "GroupNorm",
    "LayerNorm",
    "LoRALinear",
    "PackedEmbedding",
    "PackedLinear",
    "RMSNorm",
    "ResidualVQ",
    "Snake",
]
