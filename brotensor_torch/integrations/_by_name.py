"""`attn_implementation="brotensor"`: registers it, and refuses it for a model that cannot use it."""

import functools
import inspect
import sys
from typing import Any

from .._code.changes import changed_function
from .._runtime.imports import after_import
from . import _private
from ._architecture import classes_built, is_transformers_model, tables_of_attention, words_in
from ._attention import NAME, attention
from ._masks import WANT_EAGER_MASKS, register_masks
from ._separator import add_separator
from ._stored import add_missing_separators

_SAM = "transformers.models.sam.modeling_sam"
# These take the masks of "sdpa", as T5 does, though they do not declare it.
_UNDECLARED = "modeling_longt5", "modeling_switch_transformers"


def is_supported() -> bool:
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def _takes_undeclared_sdpa(kind: type) -> bool:
    return kind.__module__.rpartition(".")[2] in _UNDECLARED


def _note_masks(model: Any) -> None:
    """A model that has met neither "sdpa" nor FlashAttention may take a mask for a tensor of floats."""
    kind: Any = type(model)
    if _private.takes_sdpa(kind) or _private.takes_flash(kind) or _takes_undeclared_sdpa(kind):
        return
    if any("ALL_ATTENTION_FUNCTIONS" in words_in(layer) for layer in classes_built(kind)):
        WANT_EAGER_MASKS.add(type(model.config))


def _prepare(model: Any) -> None:
    """A model that is on our attention."""
    _note_masks(model)
    add_separator(model)


def _is_indifferent_part(kind: type, words: set[str]) -> bool:
    """Whether it ignores the attention's name, beside models that heed it, as an image encoder may beside a decoder."""
    neighbours = vars(sys.modules[kind.__module__]).keys()
    asks_for_masks = any(word.startswith("create_") and word.endswith("mask") for word in words & neighbours)
    has_others = not neighbours.isdisjoint(["ALL_ATTENTION_FUNCTIONS", "AutoModel", "AutoModelForCausalLM"])
    return has_others and not asks_for_masks and _private.ATTENTION_ATTRIBUTE not in words


def refusal(kind: Any) -> str | None:
    """Why a class of model cannot use our attention. The models inside it answer for themselves."""
    words = {layer: words_in(layer) for layer in classes_built(kind)}
    for layer in words:
        if any(NAME not in table for table in tables_of_attention(layer)):
            return f"{layer.__name__} picks its attention from a fixed list"
        if layer not in kind.__mro__ and words[layer] >= {_private.ATTENTION_ATTRIBUTE, "eager", "sdpa"}:
            return f"{layer.__name__} computes something else for an attention that it does not know by name"
    callers = [layer for layer in words if "ALL_ATTENTION_FUNCTIONS" in words[layer]]
    if not callers:
        own = [layer.__name__ for layer in words if layer.__name__.endswith("Attention")]
        is_listed = any(tables_of_attention(layer) for layer in words)
        if not own or is_listed or _is_indifferent_part(kind, set().union(*words.values())):
            return None
        return f"{own[-1]} does not go through transformers' attention interface"
    if _private.takes_sdpa(kind):  # whose masks ours are
        return None
    has_sinks = any(words[layer] & {"s_aux", "sinks"} for layer in callers)  # which the fused attentions may lack
    if not (_private.takes_fused_attention(kind) or has_sinks or _takes_undeclared_sdpa(kind)):
        return "transformers runs it only with eager attention and its masks"
    # Where nothing is padded there is no mask, so a layer must know that it is causal.
    must_be_told = all("is_causal" in inspect.signature(layer).parameters for layer in callers)
    is_told = any("is_causal" in words[layer] for layer in words if layer not in callers)
    if "create_causal_mask" in words[kind] and must_be_told and not is_told:
        return f"{callers[0].__name__} is not told that it is causal"
    return None


def _guard(base: Any) -> None:
    """transformers takes any registered name for any model, and has no hook for refusing one."""
    choose, post_init, load = base.get_correct_attn_implementation, base.post_init, base.__setstate__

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
                    _prepare(model)
        return choose(self, requested_attention, is_init_check)

    @functools.wraps(post_init)
    def post_init_with_separator(self: Any) -> None:
        post_init(self)
        if _private.attention_name(self.config) == NAME:
            _prepare(self)

    def set_state(self: Any, state: dict[str, Any]) -> None:
        load(self, state)
        if getattr(state.get("config"), _private.ATTENTION_ATTRIBUTE, None) == NAME:
            _note_masks(self)

    base.__setstate__ = set_state
    base.get_correct_attn_implementation, base.post_init = get_correct_attn_implementation, post_init_with_separator


def _register() -> None:
    if is_supported():
        modeling = sys.modules["transformers.modeling_utils"]
        modeling.AttentionInterface.register(NAME, attention)
        register_masks()
        _guard(modeling.PreTrainedModel)
        add_missing_separators(modeling.PreTrainedModel)


def _register_for_sam() -> None:
    """Its image encoder looks the name up in a table of classes."""
    table = getattr(sys.modules[_SAM], "SAM_VISION_ATTENTION_CLASSES", {})
    if is_supported() and "sdpa" in table:
        from . import _sam  # noqa: F401
        from ._swap import patched_class

        table[NAME] = table["sdpa"] if changed_function(table["sdpa"]) else patched_class(table["sdpa"])


after_import("transformers.modeling_utils", _register)
after_import(_SAM, _register_for_sam)
