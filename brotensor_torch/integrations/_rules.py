"""Importing this declares every swap. A class's swaps are reported, and wrap its forward, in this order."""

# ruff: noqa: F401, I001
from . import _layers, _norms, _attention_layers, _rotary, _expressions, _mixers, _experts, _transformers, _sam
from . import _diffusers, _processors, _peft, _fused_loss, _encoder_step, _fused_stack
