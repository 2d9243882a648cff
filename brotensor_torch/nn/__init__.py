"""Modules made of the pack's ops."""

from ._lora import LoRALinear
from ._packed import PackedEmbedding, PackedLinear

__all__ = ["LoRALinear", "PackedEmbedding", "PackedLinear"]
