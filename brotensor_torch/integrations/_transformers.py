"""Swaps for the attention layers, norms, gated units and loss of transformers' language models."""

import sys
from typing import Any

import torch
from torch import Tensor

from .._ops.linear.fused_linear import GATED_UNITS
from .._runtime.library import ops
from ..nn._plain import activation_name, is_defined_in
from . import _private
from ._attention_layers import AttentionChooser, choice_obstacle, interface_obstacle, switch_obstacle
from ._calls import child, needs_torchs_ops, parameter, suits_us
from ._decoder_layer import ACTIVATIONS
from ._fused_stack import with_fused_step
from ._masks import with_our_masks
from ._swap import name_of, redirects, replaces

_FOLDERS = {"Llama": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3", "Qwen3_5": "qwen3_5", "Gemma2": "gemma2"}
_FOLDERS |= {"Gemma3": "gemma3", "Mistral": "mistral", "Phi3": "phi3", "T5": "t5", "Whisper": "whisper", "Sam": "sam"}
DECODERS = "Llama", "Qwen2", "Qwen3", "Qwen3_5", "Gemma2", "Gemma3", "Mistral"
_RMS_NORM, _ROPE_APPLY = ops.rms_norm.default, ops.rope_apply.default


def classes(part: str, *families: str) -> list[str]:
    return [f"transformers.models.{_FOLDERS[f]}.modeling_{_FOLDERS[f]}.{f}{part}" for f in families]


def is_covered(model: torch.nn.Module) -> bool:
    """Whether it is, or derives from, a model of a family that the tests compare with its unpatched self."""
    bases = classes("PreTrainedModel", *_FOLDERS)
    return any(name_of(kind) in bases for kind in type(model).__mro__)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


@replaces(
    *classes("RMSNorm", "Llama", "Qwen2", "Qwen3", "Mistral", "Phi3"), reads="weight variance_epsilon", ops="rms_norm"
)
def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    if not suits_us(hidden_states, weight):
        return self._unpatched_forward(hidden_states)
    if weight.dtype != hidden_states.dtype:
        hidden_states = hidden_states.to(torch.promote_types(weight.dtype, hidden_states.dtype))
    return _RMS_NORM(hidden_states, weight, self.variance_epsilon)


@replaces(*classes("RMSNorm", "Gemma2", "Gemma3", "Qwen3_5"), reads="weight eps", ops="rms_norm")
def _zero_centred_rms_norm(self: Any, x: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    return _RMS_NORM(x, weight, self.eps, 1.0) if suits_us(x, weight) else self._unpatched_forward(x)


@replaces(*classes("LayerNorm", "T5"), reads="weight variance_epsilon", ops="rms_norm")
def _t5_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """A float16 T5 has a float32 residual stream, which this narrows."""
    normed, dtype = _rms_norm(self, hidden_states), parameter(self, "weight").dtype
    return in_dtype(normed, dtype) if dtype in (torch.float16, torch.bfloat16) else normed


@replaces("transformers.activations.NewGELUActivation", ops="gelu")
def _gelu(self: Any, input: Tensor) -> Tensor:
    return ops.gelu.default(input) if suits_us(input) else self._unpatched_forward(input)


# By the class of an activation, its gated unit.
_GATED: dict[str | None, Any] = {name: getattr(ops, GATED_UNITS[kind]).default for name, kind in ACTIVATIONS.items()}


def _gate_obstacle(activation: Any) -> str | None:
    name = type(activation).__name__
    if name not in _GATED:
        return f"we have no gated unit for {name}"
    return None if activation_name(activation) else "its activation has hooks or a forward of its own"


def _gate(unit: Any, activation: Any, gate: Tensor, up: Tensor) -> Tensor:
    return unit(gate, up) if suits_us(gate, up) and gate.dtype == up.dtype else activation(gate) * up


@replaces(
    *classes("MLP", *DECODERS),
    reads="gate_proj up_proj down_proj act_fn",
    ops="a gated unit",
    obstacle=lambda layer: _gate_obstacle(layer.act_fn),
    absorbs=("act_fn",),
)
def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    activation = child(self, "act_fn")
    unit = _GATED.get(activation_name(activation))
    if unit is None:
        return self._unpatched_forward(x)
    return child(self, "down_proj")(_gate(unit, activation, child(self, "gate_proj")(x), child(self, "up_proj")(x)))


@replaces(
    *classes("MLP", "Phi3"),
    reads="gate_up_proj down_proj activation_fn",
    ops="a gated unit",
    obstacle=lambda layer: _gate_obstacle(layer.activation_fn),
    absorbs=("activation_fn",),
)
def _joined_gated_mlp(self: Any, hidden_states: Tensor) -> Tensor:
    activation = child(self, "activation_fn")
    unit = _GATED.get(activation_name(activation))
    if unit is None:
        return self._unpatched_forward(hidden_states)
    return child(self, "down_proj")(_gate(unit, activation, *child(self, "gate_up_proj")(hidden_states).chunk(2, -1)))


def _rotation(original: Any) -> Any:
    def rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """transformers has heads before tokens, and each table twice over."""
        if cos.requires_grad or sin.requires_grad or not suits_us(q):  # our op gives the tables no gradient
            return original(q, k, cos, sin)
        pairs = cos.shape[-1] // 2
        cos, sin = cos[..., :pairs], sin[..., :pairs]
        q, k = _ROPE_APPLY(q.transpose(1, 2), cos, sin), _ROPE_APPLY(k.transpose(1, 2), cos, sin)
        return q.transpose(1, 2), k.transpose(1, 2)

    return rotate


_ATTENTION: dict[str, Any] = {"ALL_ATTENTION_FUNCTIONS": AttentionChooser}
redirects(
    *classes("Attention", *DECODERS, "Phi3"),
    calls={"apply_rotary_pos_emb": _rotation, **_ATTENTION},
    ops="rope_apply",
    obstacle=interface_obstacle,
)
redirects(
    *classes("Attention", "T5", "Whisper", "Sam"),
    *classes("VisionAttention", "Qwen3_5"),
    calls=_ATTENTION,
    ops="flash_attention",
    obstacle=lambda layer: interface_obstacle(layer) or switch_obstacle(layer),
)


_MASK_MAKERS = ["create_causal_mask", "create_sliding_window_causal_mask"]
redirects(
    *classes("TextModel", "Qwen3_5"),
    calls={"create_causal_mask": with_our_masks},
    ops="lazy masks",
    obstacle=switch_obstacle,
)
# The models that hold layers of which a fused step can be made, with the functions that make their masks.
FUSED_STACKS = dict.fromkeys(classes("Model", "Llama"), _MASK_MAKERS[:1])
FUSED_STACKS |= dict.fromkeys(classes("Model", "Qwen2", "Qwen3", "Gemma2", "Mistral", "Phi3"), _MASK_MAKERS)
FUSED_STACKS |= dict.fromkeys(classes("TextModel", "Gemma3"), _MASK_MAKERS)
for _stack, _makers in FUSED_STACKS.items():
    redirects(
        _stack,
        calls=dict.fromkeys(_makers, with_our_masks),
        around=with_fused_step,
        ops="lazy masks",
        obstacle=lambda stack: choice_obstacle(_private.attention_name(stack.config), on_cpu=True),
    )


def has_transformers_loss() -> bool:
    """Whether nobody has replaced transformers' causal loss."""
    losses = sys.modules["transformers.loss.loss_utils"]
    loss = losses.LOSS_MAPPING["ForCausalLM"]
    parts = loss, losses.fixed_cross_entropy
    return loss is losses.ForCausalLMLoss and all(is_defined_in(part, losses.__name__) for part in parts)


def causal_lm_loss(
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **model_arguments: Any,
) -> Tensor:
    """transformers' `ForCausalLMLoss`, without its float32 copies of the logits."""
    if needs_torchs_ops() or not suits_us(logits) or not has_transformers_loss():
        original = sys.modules["transformers.loss.loss_utils"].LOSS_MAPPING["ForCausalLM"]
        options = {"num_items_in_batch": num_items_in_batch, "ignore_index": ignore_index, "shift_labels": shift_labels}
        return original(logits=logits, labels=labels, vocab_size=vocab_size, **options, **model_arguments)
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device)
    total = ops.softmax_xent.default(logits.reshape(-1, vocab_size), targets, None, ignore_index).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
