"""Puts an attention layer on our attention where its configuration says "sdpa" or "eager".

The configuration stays as it is, and the masks keep their meaning for a layer that was skipped or changed.
"""

import functools
import inspect
import itertools
import sys
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._runtime.torch_private import BUILT_IN_SDPA
from ..nn._plain import is_defined_in
from . import _private
from ._attention import NAME, attention
from ._calls import suits_cpu, suits_us
from ._lazy_mask import is_intact
from ._rebind import names_in
from ._swap import runs_swap

UNTIMED = "torch's GPU kernel is not known to be slower"
_TORCHS_SDPA = BUILT_IN_SDPA
_SDPA_MODULE = "transformers.integrations.sdpa_attention"


def has_torchs_sdpa() -> bool:
    return F.scaled_dot_product_attention is _TORCHS_SDPA


def _is_plain_sdpa(function: Any) -> bool:
    """Whether it is transformers' function, on torch's."""
    return is_defined_in(function, _SDPA_MODULE) and has_torchs_sdpa()


def _for_sdpa(original: Any, module: Module, query: Tensor, *args: Any, **arguments: Any) -> Any:
    if suits_cpu(query) or (query.is_cpu and "shared_masks" in arguments):  # those may be packed sequences
        return attention(module, query, *args, **arguments)
    return original(module, query, *args, **arguments)


def _for_eager(
    original: Any,
    module: Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **arguments: Any,
) -> Any:
    shared, mask = arguments.get("shared_masks"), attention_mask
    if shared is None and not suits_us(query):
        return original(module, query, key, value, mask, **arguments)
    if shared is not None and shared.only_hide and mask is not None and not is_intact(mask):
        # As bools, it lets the kernels skip the tiles that it hides.
        mask = shared.derive("bool", mask, lambda: attention_mask == 0)
    arguments["is_causal"] = False  # eager attention hides only what its mask does
    return attention(module, query, key, value, mask, **arguments)


class AttentionChooser:
    """Stands for `ALL_ATTENTION_FUNCTIONS` in a layer's forward."""

    def __init__(self, functions: Any) -> None:
        self.functions = functions

    def get_interface(self, name: str, eager: Any) -> Any:
        original = self.functions.get_interface(name, eager)
        if original is eager:
            return functools.partial(_for_eager, original)
        return functools.partial(_for_sdpa, original) if _is_plain_sdpa(original) else original


def interface_obstacle(layer: Module) -> str | None:
    if "get_interface" in names_in(inspect.unwrap(type(layer).forward)):
        return None
    return "this version of it does not go through transformers' attention interface"


def choice_obstacle(name: str, on_cpu: bool) -> str | None:
    """Why `AttentionChooser` leaves the attention of this name as it is."""
    if name not in ("eager", "sdpa", NAME):
        return f"it was set to {name}"
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(name)
    if (name == "sdpa" and not _is_plain_sdpa(function)) or (name == "eager" and function is not None):
        return f"the function behind {name} was replaced"
    return UNTIMED if name == "sdpa" and not on_cpu else None


def switch_obstacle(layer: Any) -> str | None:
    weight = next(itertools.chain(layer.parameters(), layer.buffers()), None)
    return choice_obstacle(_private.attention_name(layer.config), weight is None or weight.is_cpu or weight.is_meta)


def attention_layers(module: Module, name: str = "") -> list[Module]:
    """The innermost modules that are called attention, by their class or by their place."""
    inner = [layer for name, child in module.named_children() for layer in attention_layers(child, name)]
    if inner or not (name == "self_attn" or type(module).__name__.endswith("Attention")):
        return inner
    return [module]


def runs_our_attention(model: Any, on_cpu: bool) -> bool:
    """Whether every attention layer of a transformers model would now call our attention."""
    name = _private.attention_name(model.config)
    if name == NAME:
        return True
    layers = attention_layers(model)
    return len(layers) > 0 and all(runs_swap(layer) for layer in layers) and choice_obstacle(name, on_cpu) is None
