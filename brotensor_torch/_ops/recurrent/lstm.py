"""Long short-term memory."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, gradient_through, ops
from ..gradients import bias_gradient, weight_gradient

__all__ = ["lstm"]


def lstm(
    x: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
    h0: Tensor | None = None,
    c0: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """One layer of `nn.LSTM`, in one direction. Its states stay in float32 from step to step.

    Args:
        x: `[T, B, in]`.
        w_ih: `[4 * hidden, in]`, with the gates in torch's order: input, forget, candidate, output.
        w_hh: `[4 * hidden, hidden]`.
        b_ih: `[4 * hidden]`, like b_hh.
        h0: `[B, hidden]`, like c0; None for zeros.

    Returns:
        y `[T, B, hidden]`, and the last hidden and cell states, each `[B, hidden]`.
    """
    return ops.lstm.default(x, w_ih, w_hh, b_ih, b_hh, h0, c0)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, w_ih, w_hh, _, _, h0, c0 = inputs
    y, _, _, gates, cells = output
    # The gates are left differentiable, so that asking for a second derivative always meets the backward op's refusal.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x, w_ih, w_hh, h0, c0, y if w_hh.requires_grad else None, gates, cells)


def _backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    x, w_ih, w_hh, h0, c0, y, gates, cells = ctx.saved_tensors
    needs_x, needs_w_ih, needs_w_hh, needs_b_ih, needs_b_hh, needs_h0, needs_c0 = ctx.needs_input_grad
    grad_gates, grad_h0, grad_c0 = ops._lstm_backward.default(*grads[:3], w_hh, c0, gates, cells)
    grad_bias = bias_gradient(grad_gates, grad_gates.dtype) if needs_b_ih or needs_b_hh else None
    grad_gates, grad_w_hh = grad_gates.to(x.dtype), None
    if needs_w_hh:
        first = y.new_zeros(y.shape[1:]) if h0 is None else h0.to(y.dtype)
        grad_w_hh = weight_gradient(grad_gates, torch.cat([first[None], y])[:-1], w_hh.dtype)
    return (
        ops.linear(grad_gates, w_ih.t()) if needs_x else None,
        weight_gradient(grad_gates, x, w_ih.dtype) if needs_w_ih else None,
        grad_w_hh,
        grad_bias if needs_b_ih else None,
        grad_bias if needs_b_hh else None,
        grad_h0 if needs_h0 else None,
        grad_c0 if needs_c0 else None,
    )


gradient(ops._lstm_forward.default, _save, _backward)
gradient_through(ops.lstm.default, lambda *args: ops._lstm_forward(*args)[:3])
autocast(ops.lstm.default, lower=("x", "w_ih", "w_hh"))
