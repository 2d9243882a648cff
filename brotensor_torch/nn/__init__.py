"""Modules made of the pack's ops."""

from ._lora import LoRALinear
from ._norms import BatchNorm1d, BatchNorm2d, BatchNorm3d, GroupNorm, LayerNorm, RMSNorm
from ._packed import PackedEmbedding, PackedLinear

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "LayerNorm",
    "LoRALinear",
    "PackedEmbedding",
    "PackedLinear",
    "RMSNorm",
]
