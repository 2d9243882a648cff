"""Low-rank adapters."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import Backward, lower
from ..gradients import bias_gradient, summed_to, weight_gradient, wide_dtype

__all__ = ["lora_linear"]

family = Family(__name__)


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


def _backward(saved: Saved, grad: Tensor) -> Grads:
    x, weight, down, up, scale, gate = saved.arguments("x", "weight", "down", "up", "scale", "gate")
    found: Grads = {}
    if saved.needs("up", "gate"):
        narrow = ops.linear(x, down)
    if saved.needs("x", "down", "gate"):
        grad_weighted = ops.linear(grad, up.t())
        grad_narrow = _weighted(grad_weighted, scale, gate)

    if saved.needs("x"):
        found["x"] = ops.linear(grad, weight.t()) + ops.linear(grad_narrow, down.t())
    if saved.needs("weight"):
        found["weight"] = weight_gradient(grad, x, weight.dtype)
    if saved.needs("bias"):
        found["bias"] = bias_gradient(grad, saved.dtype_of("bias"))
    if saved.needs("down"):
        found["down"] = weight_gradient(grad_narrow, x, down.dtype)
    if saved.needs("up"):
        found["up"] = weight_gradient(grad, _weighted(narrow, scale, gate), up.dtype)
    if saved.needs("gate"):
        terms = ops._monomial(grad_weighted, narrow, None, 0, scale, wide_dtype(grad))
        found["gate"] = summed_to(terms, gate.shape, gate.dtype)
    return found


@family.compose(
    "lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor down, Tensor up, float scale=1., Tensor? gate=None) "
    "-> Tensor",
    gradient=Backward(
        ("x", "weight", "bias", "down", "up", "gate"),
        _backward,
        saves=("x", "weight", "down", "up", "gate"),
        twice=True,
    ),
    autocast=lower("x", "weight", "bias", "down", "up"),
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
