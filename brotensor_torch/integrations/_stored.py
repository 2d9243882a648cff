"""Opens what 0.1.0 pickled."""

from typing import Any

from . import _private
from ._attention import NAME
from ._separator import add_separator, has_separator
from ._swap import is_patched


def add_missing_separators(base: Any) -> None:
    """Models on our attention had none, nor had a patched Qwen3.5. `base` is transformers' class of models."""

    def set_state(model: Any, state: dict[str, Any]) -> None:
        original(model, state)
        by_name = getattr(state.get("config"), _private.ATTENTION_ATTRIBUTE, None) == NAME
        if not has_separator(model) and (by_name or is_patched(type(model))):
            add_separator(model)

    original, base.__setstate__ = base.__setstate__, set_state


def restore_attention(model: Any) -> None:
    """`patch` set the attention's name in the configuration, and noted the old one on the model."""
    before = vars(model).pop("_attention_before_patch", None)
    if before and _private.attention_name(model.config) == NAME:
        _private.set_attention_name(model.config, before)
