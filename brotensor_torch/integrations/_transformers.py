"""Swaps for the masks and the loss of transformers' models, and for two layers that are listed by name."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime.library import ops
from ..nn._plain import is_defined_in
from ._attention_layers import attention_layers, switch_obstacle
from ._calls import in_dtype, needs_torchs_ops, parameter, suits_us
from ._masks import with_our_masks
from ._swap import Swap, globals_used, recogniser, replaces

_MASK_MAKERS = "causal", "sliding_window_causal", "bidirectional", "bidirectional_sliding_window"


@replaces("transformers.activations.NewGELUActivation", ops="gelu")
def _gelu(self: Any, input: Tensor) -> Tensor:
    return ops.gelu.default(input) if suits_us(input) else self._unpatched_forward(input)


@replaces(
    "transformers.models.falcon_h1.modeling_falcon_h1.FalconH1RMSNormGated",
    reads="weight variance_epsilon n_groups norm_before_gate",
    ops="gated_rms_norm",
)
def _gated_norm(self: Any, hidden_states: Tensor, gate: Tensor | None = None) -> Tensor:
    weight = parameter(self, "weight")
    if gate is None or not suits_us(hidden_states, weight) or gate.shape != hidden_states.shape:
        return self._unpatched_forward(hidden_states, gate)
    options = self.variance_epsilon, self.n_groups, not self.norm_before_gate
    return in_dtype(ops.gated_rms_norm.default(hidden_states, gate, weight, *options), hidden_states.dtype)


def _masks_obstacle(model: Any) -> str | None:
    layers = attention_layers(model)
    return next(filter(None, map(switch_obstacle, layers)), None if layers else "it has no attention")


@recogniser
def _recognise_masks(kind: Any) -> Iterator[Swap]:
    makers = [name for name in (f"create_{each}_mask" for each in _MASK_MAKERS) if name in globals_used(kind)]
    if makers and all(globals_used(kind)[name].__module__ == "transformers.masking_utils" for name in makers):
        yield Swap("lazy masks", dict.fromkeys(makers, with_our_masks), obstacle=_masks_obstacle, is_guess=True)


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
    targets = next_tokens(labels, shift_labels, ignore_index).reshape(-1).to(logits.device)
    losses = ops.softmax_xent.default(logits.reshape(-1, vocab_size), targets, None, ignore_index)
    return mean_loss(losses, targets, ignore_index, num_items_in_batch)


def next_tokens(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    return (
        torch.nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels
    )


def mean_loss(losses: Tensor, targets: Tensor, ignore_index: int, num_items_in_batch: Tensor | int | None) -> Tensor:
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return losses.sum() / (count.to(losses.device) if isinstance(count, Tensor) else count)
