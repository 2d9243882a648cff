"""Opens what 0.1.0 pickled."""

from typing import Any

from torch.nn import Module

from . import _private
from ._attention import NAME
from ._separator import add_separator, has_separator
from ._swap import RETIRED


def _without_swap(kind: Any) -> Module:
    """Qwen3.5's text model had a swap, for what its separator does now."""

    def set_state(model: Any, state: dict[str, Any]) -> None:
        model.__class__ = kind
        model.__setstate__(state)
        add_separator(model)

    return object.__new__(type(kind.__name__, (kind,), {"__setstate__": set_state}))


RETIRED["transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5TextModel"] = _without_swap


def add_missing_separators(base: Any) -> None:
    """Models on our attention had none. `base` is transformers' class of models."""

    def set_state(model: Any, state: dict[str, Any]) -> None:
        original(model, state)
        if not has_separator(model) and getattr(state.get("config"), _private.ATTENTION_ATTRIBUTE, None) == NAME:
            add_separator(model)

    original, base.__setstate__ = base.__setstate__, set_state


def restore_attention(model: Any) -> None:
    """`patch` set the attention's name in the configuration, and noted the old one on the model."""
    before = vars(model).pop("_attention_before_patch", None)
    if before and _private.attention_name(model.config) == NAME:
        _private.set_attention_name(model.config, before)
