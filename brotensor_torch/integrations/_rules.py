"""Importing this fills `SWAPS`."""

from . import _diffusers, _layers, _qwen3_5, _sam, _transformers  # noqa: F401
