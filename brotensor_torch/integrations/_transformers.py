"""Swaps for the norms, gated units, rotary embeddings and loss of transformers' language models."""

from typing import Any

import torch
from torch import Tensor

from .._library import ops
from ..nn._plain import has_hooks
from ._layers import ORDINARY
from ._swap import name_of, redirects, replaces

_FOLDERS = {"Llama": "llama", "Qwen2": "qwen2", "Qwen3": "qwen3", "Qwen3_5": "qwen3_5", "Gemma2": "gemma2"}
_FOLDERS |= {"T5": "t5", "Whisper": "whisper", "Sam": "sam"}
DECODERS = "Llama", "Qwen2", "Qwen3", "Qwen3_5", "Gemma2"


def classes(part: str, *families: str) -> list[str]:
    return [f"transformers.models.{_FOLDERS[f]}.modeling_{_FOLDERS[f]}.{f}{part}" for f in families]


def is_covered(model: torch.nn.Module) -> bool:
    """Whether it is, or derives from, a model of a family that the tests compare with its unpatched self."""
    bases = classes("PreTrainedModel", *_FOLDERS)
    return any(name_of(kind) in bases for kind in type(model).__mro__)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


@replaces(*classes("RMSNorm", "Llama", "Qwen2", "Qwen3"), reads="weight variance_epsilon", ops="rms_norm")
def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = self.weight
    if weight.dtype != hidden_states.dtype:
        hidden_states = hidden_states.to(torch.promote_types(weight.dtype, hidden_states.dtype))
    return ops.rms_norm.default(hidden_states, weight, self.variance_epsilon)


@replaces(*classes("RMSNorm", "Gemma2", "Qwen3_5"), reads="weight eps", ops="rms_norm")
def _zero_centred_rms_norm(self: Any, x: Tensor) -> Tensor:
    return ops.rms_norm.default(x, self.weight, self.eps, 1.0)


@replaces(*classes("LayerNorm", "T5"), reads="weight variance_epsilon", ops="rms_norm")
def _t5_norm(self: Any, hidden_states: Tensor) -> Tensor:
    """A float16 T5 has a float32 residual stream, which this narrows."""
    return in_dtype(_rms_norm(self, hidden_states), self.weight.dtype)


@replaces("transformers.activations.NewGELUActivation", ops="gelu")
def _gelu(self: Any, input: Tensor) -> Tensor:
    return ops.gelu.default(input) if type(input) in ORDINARY else self._unpatched_forward(input)


# By the class of an activation, its gated unit.
_GATED = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUActivation": "geglu_exact"}
_GATED |= dict.fromkeys(["GELUTanh", "NewGELUActivation"], "geglu")


def _gate_obstacle(layer: Any) -> str | None:
    name = type(layer.act_fn).__name__
    return None if name in _GATED else f"we have no gated unit for {name}"


@replaces(
    *classes("MLP", *DECODERS),
    reads="gate_proj up_proj down_proj act_fn",
    ops="a gated unit",
    obstacle=_gate_obstacle,
    absorbs=("act_fn",),
)
def _gated_mlp(self: Any, x: Tensor) -> Tensor:
    activation = self.act_fn
    unit = _GATED.get(type(activation).__name__)
    if unit is None or has_hooks(activation):
        return self._unpatched_forward(x)
    return self.down_proj(getattr(ops, unit).default(self.gate_proj(x), self.up_proj(x)))


def _rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """transformers has heads before tokens, and each table twice over."""
    pairs = cos.shape[-1] // 2
    cos, sin = cos.narrow(-1, 0, pairs), sin.narrow(-1, 0, pairs)
    q, k = ops.rope_apply.default(q.transpose(1, 2), cos, sin), ops.rope_apply.default(k.transpose(1, 2), cos, sin)
    return q.transpose(1, 2), k.transpose(1, 2)


redirects(*classes("Attention", *DECODERS), calls={"apply_rotary_pos_emb": _rotate}, ops="rope_apply")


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
    if shift_labels is None:
        shift_labels = torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    targets = shift_labels.reshape(-1).to(logits.device)
    total = ops.softmax_xent.default(logits.reshape(-1, vocab_size), targets, None, ignore_index).sum()
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)
