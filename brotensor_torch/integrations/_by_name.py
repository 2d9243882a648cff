"""`attn_implementation="brotensor"`: registers it, and refuses it for a model that cannot use it."""

import functools
import sys
from typing import Any

from .._imports import after_import
from ._architecture import classes_built, is_transformers_model, tables_of_attention, words_in
from ._attention import NAME, attention
from ._separator import add_separator

_SAM = "transformers.models.sam.modeling_sam"


def is_supported() -> bool:
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def refusal(kind: Any) -> str | None:
    """Why a class of model cannot use our attention."""
    classes = {each: words_in(each) for each in classes_built(kind)}
    for each in classes:
        if any(NAME not in table for table in tables_of_attention(each)):
            return f"{each.__name__} picks its attention from a fixed list"
    callers = {each: words for each, words in classes.items() if "ALL_ATTENTION_FUNCTIONS" in words}
    if not callers:
        own = [each.__name__ for each in classes if each.__name__.endswith("Attention")]
        has_ours = any(tables_of_attention(each) for each in classes)
        return f"{own[-1]} does not go through transformers' attention interface" if own and not has_ours else None
    for each, words in callers.items():
        if words & {"s_aux", "sinks"}:
            return f"{each.__name__} has attention sinks"
    if not (kind._supports_sdpa or kind._supports_flash_attn or kind._supports_attention_backend):
        return "transformers runs it only with eager attention and its masks"
    return None


def _guard(base: Any) -> None:
    """transformers takes any registered name for any model, and has no hook for refusing one."""
    choose, post_init = base.get_correct_attn_implementation, base.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(self: Any, requested_attention: Any, is_init_check: bool = False) -> str:
        if requested_attention == NAME:
            # While it is being built it holds nothing yet. Later, transformers asks once for each configuration.
            models: list[Any] = [module for module in self.modules() if is_transformers_model(module)]
            for model in models:
                if model.config is self.config and (cause := refusal(type(model))):
                    raise ValueError(
                        f'{type(model).__name__} cannot use attn_implementation="{NAME}": {cause}. Load it with '
                        "another, and brotensor_torch.patch will swap the layers that it can."
                    )
            if not is_init_check:
                for model in models:
                    add_separator(model)
        return choose(self, requested_attention, is_init_check)

    @functools.wraps(post_init)
    def post_init_with_separator(self: Any) -> None:
        post_init(self)
        if self.config._attn_implementation == NAME:
            add_separator(self)

    base.get_correct_attn_implementation, base.post_init = get_correct_attn_implementation, post_init_with_separator


def _register() -> None:
    if is_supported():
        from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

        modeling = sys.modules["transformers.modeling_utils"]
        modeling.AttentionInterface.register(NAME, attention)
        # For a name that has no mask function, transformers passes None and drops the padding.
        AttentionMaskInterface.register(NAME, sdpa_mask)
        _guard(modeling.PreTrainedModel)


def _register_for_sam() -> None:
    """Its image encoder looks the name up in a table of classes."""
    table = getattr(sys.modules[_SAM], "SAM_VISION_ATTENTION_CLASSES", {})
    if is_supported() and "sdpa" in table:
        from . import _sam  # noqa: F401
        from ._swap import changed_in_class, patched_class

        table[NAME] = table["sdpa"] if changed_in_class(table["sdpa"]) else patched_class(table["sdpa"])


after_import("transformers.modeling_utils", _register)
after_import(_SAM, _register_for_sam)
