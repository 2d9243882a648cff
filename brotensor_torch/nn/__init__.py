"""Modules made of the pack's ops."""

from ._packed import PackedEmbedding, PackedLinear

__all__ = ["PackedEmbedding", "PackedLinear"]
