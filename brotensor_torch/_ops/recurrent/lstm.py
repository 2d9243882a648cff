"""Long short-term memory."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward, Call, Through, lower
from ..gradients import bias_gradient, weight_gradient

__all__ = ["lstm"]

family = Family(__name__)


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


def _forward(**arguments: Tensor | None) -> Any:
    return ops._lstm_forward.default(**arguments)[:3]


def _saves(call: Saved) -> tuple[str, ...]:
    always = "x", "w_ih", "w_hh", "h0", "c0", "gates", "cells"
    return (*always, "y") if call.needs("w_hh") else always


def _backward(saved: Saved, grad_y: Tensor | None, grad_h: Tensor | None, grad_c: Tensor | None, *_: Any) -> Grads:
    grad_gates, grad_h0, grad_c0 = ops._lstm_backward.default(
        grad_y, grad_h, grad_c, saved.w_hh, saved.c0, saved.gates, saved.cells
    )
    found: Grads = {"h0": grad_h0, "c0": grad_c0}
    if saved.needs("b_ih", "b_hh"):
        found["b_ih"] = found["b_hh"] = bias_gradient(grad_gates, grad_gates.dtype)
    grad_gates = grad_gates.to(saved.x.dtype)
    if saved.needs("x"):
        found["x"] = ops.linear(grad_gates, saved.w_ih.t())
    if saved.needs("w_ih"):
        found["w_ih"] = weight_gradient(grad_gates, saved.x, saved.w_ih.dtype)
    if saved.needs("w_hh"):
        y = saved.y
        first = y.new_zeros(y.shape[1:]) if saved.h0 is None else saved.h0.to(y.dtype)
        found["w_hh"] = weight_gradient(grad_gates, torch.cat([first[None], y])[:-1], saved.w_hh.dtype)
    return found


def _multiply_adds(call: Call) -> int:
    return math.prod(call.x.shape[:2]) * (call.w_ih.numel() + call.w_hh.numel())


_TENSORS = "x", "w_ih", "w_hh", "b_ih", "b_hh", "h0", "c0"

family.declare(
    "lstm",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Through(_TENSORS, _forward),
    autocast=lower("x", "w_ih", "w_hh"),
    multiply_adds=_multiply_adds,
)
family.declare(
    "_lstm_forward",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    # The gates and cells are no extras, so that asking for a second derivative always meets the backward op's refusal.
    gradient=Backward(_TENSORS, _backward, saves=_saves, results=("y", "h", "c", "gates", "cells")),
    multiply_adds=_multiply_adds,
)
family.declare(
    "_lstm_backward",
    cpu=OURS,
    gpu=OURS | ATEN,
    multiply_adds=lambda call: math.prod(call.gates.shape[:2]) * call.w_hh.numel(),
)
