"""Lets transformers' continuous batching, and so `generate_batch`, run on our attention.

It accepts a fixed list of attentions, and gives block tables to FlashAttention alone, with no hook for either.
"""

import functools
import sys
from typing import Any

from .._runtime.imports import after_import
from . import _private
from ._attention import NAME
from ._attention_layers import runs_our_attention

_PACKAGE = "transformers.generation.continuous_batching"
# In earlier releases an attention function had to update the paged cache in other ways.
_FIRST_RELEASE = 5, 27


def _admit_our_attention() -> None:
    if tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2])) < _FIRST_RELEASE:
        return
    manager = sys.modules[f"{_PACKAGE}.continuous_api"].ContinuousBatchingManager
    initialization: Any = sys.modules[f"{_PACKAGE}.initialization"]
    switch, check_block_table = manager.switch_to_cb_friendly_attn, initialization.ensure_block_table_is_available

    @functools.wraps(switch)
    def switch_to_cb_friendly_attn(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        # There are no masks, so a layer must pass on its window, as it does for FlashAttention.
        if not (_private.takes_flash(model) and runs_our_attention(model, model.device.type == "cpu")):
            switch(self, model, *args, **kwargs)
        elif (name := _private.attention_name(model.config)) != NAME:
            model.set_attn_implementation(NAME)
            _private.restore_attention_later(self, name)

    @functools.wraps(check_block_table)
    def ensure_block_table_is_available(config: Any, *args: Any, **kwargs: Any) -> None:
        """A cache with layers that cannot have a table still uses none."""
        if _private.attention_name(config) != NAME:
            check_block_table(config, *args, **kwargs)

    manager.switch_to_cb_friendly_attn = switch_to_cb_friendly_attn
    initialization.ensure_block_table_is_available = ensure_block_table_is_available


after_import(f"{_PACKAGE}.continuous_api", _admit_our_attention)
