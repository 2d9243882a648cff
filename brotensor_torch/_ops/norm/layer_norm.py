"""Layer norm."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward

__all__ = ["layer_norm"]

family = Family(__name__)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`F.layer_norm` over the last dimension, of which weight and bias have the size. The result has x's dtype."""
    return ops.layer_norm.default(x, weight, bias, eps)


def _backward(saved: Saved, grad: Tensor) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad)
    grad_x, grad_weight, grad_bias = ops._layer_norm_backward.default(
        grad, saved.x, saved.weight, saved.eps, saved.needs("weight", "bias")
    )
    return {"x": grad_x, "weight": grad_weight, "bias": grad_bias}


family.declare(
    "layer_norm", cpu=OURS, gpu=OURS, gradient=Backward(("x", "weight", "bias"), _backward, saves="inputs", twice=True)
)
family.declare("_layer_norm_backward", cpu=OURS, gpu=OURS)
