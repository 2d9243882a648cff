"""The functions of causal-conv1d 1.7, with its signatures and meaning, on every device and for any filter width.

Import this module in its place. An option that is not supported raises `NotImplementedError` with its name.
"""

from torch import Tensor

from .._ops.arguments import unrecorded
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


def causal_conv1d_update(
    x: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """The op of this name. `cache_seqlens` and `conv_state_indices` are not supported.

    As in causal-conv1d, it takes tensors that require gradients, such as a layer's weight, and its result has none.
    """
    check = Check("causal_conv1d_update", "x", x)
    check.unsupported("cache_seqlens", cache_seqlens)
    check.unsupported("conv_state_indices", conv_state_indices)
    tensors = [None if t is None else unrecorded(t) for t in (x, conv_state, weight, bias)]
    return ops.causal_conv1d_update.default(*tensors, _activation(check, activation))
