"""Matrix products."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward, Call, Through, lower
from ..gradients import bias_gradient, saves_other_factor, summed_to, weight_gradient

__all__ = ["linear", "matmul"]

family = Family(__name__)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none") -> Tensor:
    """`activation(x @ weight.T + bias)`, summed in float32 and rounded once, to x's dtype.

    A half weight beside float32 x is read as it is stored. Twice differentiable.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`.
        bias: `[out]`.
        activation: "none", "relu", "gelu" (the tanh form), "gelu_exact", "silu" or "quick_gelu".
    """
    return ops.linear.default(x, weight, bias, activation)


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`, summed in float32 and rounded once, to a's dtype. Twice differentiable.

    Half types are fast on every CPU, and one operand may be half beside a float32 one.
    """
    return ops.matmul.default(a, b)


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return ops._linear_forward.default(x, weight, bias, activation)[0]


def _linear_saves(call: Saved) -> list[str]:
    factors = saves_other_factor("x", "weight")(call)
    return factors if call.activation == "none" else [*factors, "preactivation"]


def _linear_backward(saved: Saved, grad: Tensor | None, grad_preactivation: Tensor | None) -> Grads:
    if saved.activation != "none":
        if grad is not None:
            grad = ops._activation_backward.default(grad, saved.preactivation, saved.activation, 1)
        # The preactivation has a gradient of its own only in a double backward.
        if grad_preactivation is not None:
            grad = grad_preactivation if grad is None else grad + grad_preactivation
    if grad is None:
        return dict.fromkeys(saved.needed)

    found: Grads = {}
    if saved.needs("x"):
        found["x"] = ops.linear.default(grad, saved.weight.t())
    if saved.needs("weight"):
        found["weight"] = weight_gradient(grad, saved.x, saved.dtype_of("weight"))
    if saved.needs("bias"):
        found["bias"] = bias_gradient(grad, saved.dtype_of("bias"))
    return found


def _product_for(left: Tensor, right: Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The gradient of a batch of matrices. A sum over the batch is taken before anything is rounded."""
    if len(shape) == 2:
        return weight_gradient(left.mT, right, dtype)
    summed = torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]) != shape[:-2]
    left = left.to(torch.promote_types(left.dtype, torch.float32 if summed else dtype))
    return summed_to(ops.matmul(left, right), shape, dtype)


def _matmul_backward(saved: Saved, grad: Tensor) -> Grads:
    # A vector is a matrix of one column on the right, and of one row on the left.
    left, right = saved.shape_of("a"), saved.shape_of("b")
    if len(right) == 1:
        right, grad = (*right, 1), grad.unsqueeze(-1)
    if len(left) == 1:
        left, grad = (1, *left), grad.unsqueeze(-2)

    found: Grads = {}
    if saved.needs("a"):
        found["a"] = _product_for(grad, saved.b.view(right).mT, left, saved.dtype_of("a")).view(saved.shape_of("a"))
    if saved.needs("b"):
        found["b"] = _product_for(saved.a.view(left).mT, grad, right, saved.dtype_of("b")).view(saved.shape_of("b"))
    return found


def multiply_adds(call: Call) -> int:
    """Of any linear layer."""
    return call.result.numel() * call.x.shape[-1]


_OPERANDS = "x", "weight", "bias"

family.declare(
    "linear",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Through(_OPERANDS, _linear, twice=True),
    autocast=lower(*_OPERANDS),
    multiply_adds=multiply_adds,
)
family.declare(
    "_linear_forward",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Backward(_OPERANDS, _linear_backward, saves=_linear_saves, results=("y", "preactivation")),
    schema_version=2,
    multiply_adds=multiply_adds,
)
family.declare(
    "matmul",
    cpu=OURS | ATEN,
    gpu=ATEN,
    gradient=Backward(("a", "b"), _matmul_backward, saves=saves_other_factor("a", "b"), twice=True),
    autocast=lower("a", "b"),
    multiply_adds=lambda call: call.result.numel() * call.a.shape[-1],
)
