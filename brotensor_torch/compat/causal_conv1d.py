"""The functions of causal-conv1d 1.7, with its signatures and meaning, on every device and for any filter width.

Import this module in its place.
"""

from typing import Any

import torch
from torch import Tensor

from .._ops.arguments import unrecorded
from .._ops.reference import require
from .._runtime.check import Check
from .._runtime.library import ops

__all__ = ["causal_conv1d_fn", "causal_conv1d_update"]


def _activation(check: Check, activation: str | None) -> str:
    check.that(activation in (None, "silu", "swish"), "activation", "must be None, silu or swish, got ", activation)
    return "none" if activation is None else "silu"


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    seq_idx: Tensor | None = None,
    initial_states: Tensor | None = None,
    return_final_states: bool = False,
    final_states_out: Tensor | None = None,
    activation: str | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`causal_conv1d` on `[B, C, T]` in either layout. `final_states_out`, `[B, C, W - 1]`, gets the final states."""
    check = Check("causal_conv1d_fn", "x", x)
    y, states = ops.causal_conv1d.default(x, weight, bias, _activation(check, activation), 1, initial_states, seq_idx)
    if final_states_out is not None:
        check.floating("final_states_out", final_states_out, states.shape)
        states = final_states_out.copy_(states)
    return (y, states) if return_final_states else y


def _update_ring(x: Tensor, ring: Tensor, samples_before: Tensor | None, *arguments: Any) -> Tensor:
    """The op keeps the newest sample last, so a circular state is put in that order and back."""
    if samples_before is None or ring.shape[2] == 0:
        return ops.causal_conv1d_update.default(x, ring, *arguments)
    oldest_first = samples_before.long()[:, None, None] + torch.arange(ring.shape[2], device=x.device)
    state = ring.gather(2, (oldest_first % ring.shape[2]).expand_as(ring))
    y = ops.causal_conv1d_update.default(x, state, *arguments)
    ring.scatter_(2, ((oldest_first + (x.shape[2] if x.dim() == 3 else 1)) % ring.shape[2]).expand_as(ring), state)
    return y


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The op of this name.

    As in causal-conv1d, it takes tensors that require gradients, such as a layer's weight, and its result has none.

    Args:
        cache_seqlens: int32 `[B]`. The state is then circular, and x goes in from place `cache_seqlens % its length`.
        conv_state_indices: int32 `[B]`, which of the states in `conv_state` each sequence has. A negative one marks
            padding, which gives zeros and changes no state.
    """
    check = Check("causal_conv1d_update", "x", x)
    x, conv_state = unrecorded(x), unrecorded(conv_state)
    arguments = unrecorded(weight), None if bias is None else unrecorded(bias), _activation(check, activation)
    if cache_seqlens is None and conv_state_indices is None:
        return ops.causal_conv1d_update.default(x, conv_state, *arguments)
    check.that(x.dim() in (2, 3), "x", "must be [B, C] or [B, C, T], got shape ", x.shape)
    check.rank("conv_state", conv_state, 3, "[states, C, length]")
    check.floating(
        "conv_state", conv_state, (len(x if conv_state_indices is None else conv_state), *conv_state.shape[1:])
    )
    check.dtype("cache_seqlens", cache_seqlens, torch.int32, x.shape[:1])
    check.dtype("conv_state_indices", conv_state_indices, torch.int32, x.shape[:1])
    if conv_state_indices is None:
        return _update_ring(x, conv_state, cache_seqlens, *arguments)

    rows, is_real = conv_state_indices.clamp(min=0).long(), conv_state_indices >= 0
    require(rows < len(conv_state), "causal_conv1d_update: conv_state_indices must name states of conv_state")
    before = conv_state[rows]
    y = _update_ring(x, states := before.clone(), cache_seqlens, *arguments)
    if len(x) > 0:
        # Padding repeats the first real sequence's write, or if there is none, writes back what it read.
        writers = torch.arange(len(x), device=x.device).where(is_real, is_real.int().argmax())
        conv_state[rows[writers]] = states.where(is_real[:, None, None], before)[writers]
    return y.where(is_real.view(-1, *[1] * (y.dim() - 1)), 0)
