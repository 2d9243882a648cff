"""Low-rank adapters."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.composed import opaque
from ..._runtime.library import autocast, gradient, ops
from ..gradients import bias_gradient, summed_to, weight_gradient, wide_dtype

__all__ = ["lora_linear"]


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    gate: Tensor | None = None,
) -> Tensor:
    """`linear(x, weight, bias) + scale * ((x @ down.T) * gate) @ up.T`. Twice differentiable.

    It saves only its inputs, and its backward repeats only the product with `down`.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`, or None.
        down: `[r, in]`.
        up: `[out, r]`.
        scale: of the update; LoRA's `alpha / r`.
        gate: `[r]`, or with x's leading dimensions `[..., r]`, where a size of 1 broadcasts.
    """
    return ops.lora_linear.default(x, weight, bias, down, up, scale, gate)


def _weighted(narrow: Tensor, scale: float, gate: Tensor | None) -> Tensor:
    if gate is None:
        return narrow if scale == 1 else ops.scale(narrow, scale)
    return ops._monomial(narrow, gate, None, 0, scale, narrow.dtype)


@opaque(
    "lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor down, Tensor up, float scale=1., Tensor? gate=None) "
    "-> Tensor"
)
def _lora(
    x: Tensor, weight: Tensor, bias: Tensor | None, down: Tensor, up: Tensor, scale: float, gate: Tensor | None
) -> Tensor:
    check = Check("lora_linear", "x", x)
    check.given(weight=weight, down=down, up=up)
    check.that(x.dim() > 0, "x", "must have at least one dimension, got shape ", x.shape)
    for name, t, form in (("weight", weight, "[out, in]"), ("down", down, "[r, in]")):
        check.rank(name, t, 2, form)
        check.floating(name, t, (t.shape[0], x.shape[-1]))
    check.floating("bias", bias, weight.shape[:1])
    check.floating("up", up, (weight.shape[0], down.shape[0]))
    check.that(abs(scale) < torch.inf, "scale", "must be finite, got ", scale)
    check.broadcasts("gate", gate, (*x.shape[:-1], down.shape[0]), "[..., r]")
    y = ops.linear(x, weight, bias)
    ops.add_.Tensor(y, ops.linear(_weighted(ops.linear(x, down), scale, gate).contiguous(), up))
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, down, up, ctx.scale, gate = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(x, weight, down, up, gate)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, down, up, gate = ctx.saved_tensors
    needs_x, needs_weight, needs_bias, needs_down, needs_up, _, needs_gate = (*ctx.needs_input_grad, False, False)[:7]
    grad_x = grad_down = grad_up = grad_gate = None
    if needs_up or needs_gate:
        narrow = ops.linear(x, down)
    if needs_up:
        grad_up = weight_gradient(grad, _weighted(narrow, ctx.scale, gate), up.dtype)
    if needs_x or needs_down or needs_gate:
        pulled = ops.linear(grad, up.t())
        grad_narrow = _weighted(pulled, ctx.scale, gate)
    if needs_x:
        grad_x = ops.linear(grad, weight.t()) + ops.linear(grad_narrow, down.t())
    if needs_down:
        grad_down = weight_gradient(grad_narrow, x, down.dtype)
    if needs_gate:
        wide = wide_dtype(grad)
        grad_gate = summed_to(ops._monomial(pulled, narrow, None, 0, ctx.scale, wide), gate.shape, gate.dtype)
    grad_weight = weight_gradient(grad, x, weight.dtype) if needs_weight else None
    grad_bias = bias_gradient(grad, ctx.bias_dtype) if needs_bias else None
    return (grad_x, grad_weight, grad_bias, grad_down, grad_up, None, grad_gate)[: len(ctx.needs_input_grad)]


gradient(ops.lora_linear.default, _save, _backward)
autocast(ops.lora_linear.default, lower=("x", "weight", "bias", "down", "up"))
