"""The two things that transformers lets a model choose without any layer being swapped: its attention and its loss."""

import copy
import sys
from typing import Any

from torch.nn import Module

from . import _attention
from ._transformers import causal_lm_loss, is_covered

UNTIMED = "torch's GPU kernel is not known to be slower"
_BEFORE = "_attention_before_patch"


def is_transformers_model(module: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def attention_obstacle(model: Any, on_cpu: bool) -> str | None:
    now = model.config._attn_implementation
    if not _attention.is_supported():
        return "this needs transformers 5"
    if not is_covered(model):
        return f'its architecture is untested with ours; attn_implementation="{_attention.NAME}" asks for it'
    if not model._can_set_attn_implementation():  # it would take our masks for its own kind
        return "this version of it does not go through transformers' attention interface"
    if now not in ("eager", "sdpa", _attention.NAME):
        return f"it was set to {now}"
    return UNTIMED if now == "sdpa" and not on_cpu else None


def switch_attention(root: Module, models: list[Any]) -> None:
    """Several models may have been built on one configuration, so this one gets a copy of its own first."""
    models = [model for model in models if model.config._attn_implementation != _attention.NAME]
    if not models:
        return
    kind, copies = sys.modules["transformers"].PreTrainedConfig, dict[int, Any]()
    for module in root.modules():
        if isinstance(config := vars(module).get("config"), kind):
            vars(module)["config"] = copy.deepcopy(config, copies)
    for model in models:
        vars(model)[_BEFORE] = model.config._attn_implementation
    for model in models:
        model.config._attn_implementation_internal = _attention.NAME


def has_causal_loss(model: Any) -> bool:
    own = vars(model).get("_loss_function", causal_lm_loss)
    return own is causal_lm_loss and getattr(model, "loss_type", None) == "ForCausalLM" and is_covered(model)


def switch_loss(model: Any) -> None:
    model.loss_function = causal_lm_loss


def restore(module: Any) -> None:
    if (before := vars(module).pop(_BEFORE, None)) and module.config._attn_implementation == _attention.NAME:
        module.config._attn_implementation_internal = before
    if vars(module).get("_loss_function") is causal_lm_loss:
        del module._loss_function
