"""Every private name of transformers, diffusers and accelerate that we read or set. We use none of peft's.

A library may move one in any release, and a `getattr` with a default or an assignment would then fail in silence. So
tests/end_to_end/test_private_names.py holds each function here against the library's own behaviour. It also checks the
hooks that our quantisers override, whose names have to stand in their classes.
"""

import sys
from collections.abc import Collection
from types import FunctionType
from typing import Any

from torch import Tensor
from torch.nn import Module

# As they appear in a model's code.
ATTENTION_ATTRIBUTE, EXPERTS_ATTRIBUTE = "_attn_implementation", "_experts_implementation"
INITIALISER = "_init_weights"


def attention_name(config: Any) -> str:
    """Such as "eager" or "sdpa"."""
    return config._attn_implementation


def set_attention_name(config: Any, name: str) -> None:
    """Of this configuration alone. The public ways also set it in those inside."""
    config._attn_implementation_internal = name


class WithAttentionName:
    """Reads as a configuration does, but for the name of its attention."""

    def __init__(self, config: Any, name: str) -> None:
        self._config, self._attn_implementation = config, name

    def __getattr__(self, name: str) -> Any:
        return getattr(self._config, name)


def restore_attention_later(manager: Any, name: str) -> None:
    """Has a manager of continuous batching give its model this attention when it stops."""
    manager._original_attn_impl = name


def mask_part(function: Any) -> tuple[str, tuple[Any, ...]] | None:
    """For a mask function of transformers, its name or that of the function which made it, and what that was given."""
    if not isinstance(function, FunctionType) or function.__globals__.get("__name__") != "transformers.masking_utils":
        return None
    held = (cell.cell_contents for cell in function.__closure__ or ())  # in the order of their names
    return function.__qualname__.partition(".")[0], tuple(held)


def is_output_recorder(hook: Any) -> bool:
    """Whether it is a hook that transformers leaves on a layer, which is idle unless a call wants outputs."""
    return getattr(hook, "__module__", None) == "transformers.utils.output_capturing"


def is_recording(kind: str = "") -> bool:
    """Whether those hooks are now collecting outputs whose name ends so, such as "attentions"."""
    collected = sys.modules["transformers.utils.output_capturing"]._active_collector.get()
    return collected is not None and any(name.endswith(kind) for name in collected)


def experts_name(config: Any) -> str | None:
    """Such as "eager" or "grouped_mm"."""
    return config._experts_implementation


def has_native_attention() -> bool:
    """Whether diffusers' default attention is now torch's SDPA."""
    registry = sys.modules["diffusers.models.attention_dispatch"]._AttentionBackendRegistry
    return registry.get_active_backend()[0].value == "native"


def takes_flash(kind: Any) -> bool:
    """Whether a class of model declares that it runs with FlashAttention, which is given no 4-D mask."""
    return kind._supports_flash_attn


def takes_sdpa(kind: Any) -> bool:
    """Whether a class of model declares that it runs with "sdpa" and its masks."""
    return kind._supports_sdpa


def takes_fused_attention(kind: Any) -> bool:
    """Whether it declares that it runs with FlashAttention, or with any function of the attention interface."""
    return takes_flash(kind) or kind._supports_attention_backend


def assigned_loss(model: Module) -> Any:
    """What was assigned to its `loss_function`, or None."""
    return vars(model).get("_loss_function")


def remove_assigned_loss(model: Module) -> None:
    del model._loss_function


def ignored_keys(model: Any) -> Collection[str] | None:
    """Patterns of the keys in a checkpoint that `from_pretrained` does not report as unexpected."""
    return model._keys_to_ignore_on_load_unexpected


def set_ignored_keys(model: Any, patterns: Collection[str] | None) -> None:
    model._keys_to_ignore_on_load_unexpected = patterns


def was_loaded(t: Tensor) -> bool:
    """Whether transformers' `from_pretrained` has just read this tensor from a checkpoint."""
    return hasattr(t, "_is_hf_initialized")


def has_peft_adapters(model: Any) -> bool:
    """Whether transformers itself added some, in which case it saves only those."""
    return model._hf_peft_config_loaded


def set_diffusers_config(model: Any, config: Any) -> None:
    """Replaces `model.config`. The public `register_to_config` cannot remove a key."""
    model._internal_dict = config


def forward_behind_hooks(layer: Any) -> Any:
    """The forward that accelerate's hooks call, or None if the layer has none of them."""
    return layer._old_forward if hasattr(layer, "_hf_hook") else None
