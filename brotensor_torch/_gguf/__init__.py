"""Reads GGUF files."""

from .reader import GGUFError, GGUFFile, PackedTensor, read_gguf

__all__ = ["GGUFError", "GGUFFile", "PackedTensor", "read_gguf"]
