"""Activations and gated units."""

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, promote
from ..gradients import backward_op, next_derivative

__all__ = [
    "elu",
    "geglu",
    "geglu_exact",
    "gelu",
    "gelu_exact",
    "leaky_relu",
    "quick_gelu",
    "relu",
    "sigmoid",
    "silu",
    "swiglu",
    "tanh",
]

family = Family(__name__)


def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return ops.relu.default(x)


def tanh(x: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return ops.tanh.default(x)


def sigmoid(x: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return ops.sigmoid.default(x)


def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return ops.silu.default(x)


def gelu(x: Tensor) -> Tensor:
    """The tanh form of GELU, `F.gelu(x, approximate="tanh")`. What `F.gelu` does by default is `gelu_exact`."""
    return ops.gelu.default(x)


def gelu_exact(x: Tensor) -> Tensor:
    """x times the standard normal distribution function of x, as `F.gelu(x)`."""
    return ops.gelu_exact.default(x)


def quick_gelu(x: Tensor) -> Tensor:
    """`x * sigmoid(1.702 * x)`, CLIP's activation."""
    return ops.quick_gelu.default(x)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """x where it is positive, and else `alpha * (exp(x) - 1)`."""
    return ops.elu.default(x, alpha)


def leaky_relu(x: Tensor, negative_slope: float = 0.01) -> Tensor:
    """x where it is positive, and else `negative_slope * x`."""
    return ops.leaky_relu.default(x, negative_slope)


def swiglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`silu(x) * other`, or with one tensor `silu(a) * b`, where a and b are the halves of its last dimension.

    Args:
        x: of any shape; alone, `[..., 2 * width]`.
        other: of x's shape.
    """
    return ops.swiglu.default(x, other)


def geglu(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`gelu(x) * other`, or with one tensor `a * gelu(b)`: unlike in `swiglu`, its second half is activated.

    The GELU is the tanh form, and the shapes are as for `swiglu`.
    """
    return ops.geglu.default(x, other)


def geglu_exact(x: Tensor, other: Tensor | None = None) -> Tensor:
    """`geglu` with `gelu_exact`. With one tensor it is what diffusers' GEGLU does after its projection."""
    return ops.geglu_exact.default(x, other)


def _declare_activation(name: str, saved_tensor: str = "x", parameter: str | None = None) -> None:
    def backward(saved: Saved, grad: Tensor) -> Tensor:
        value = getattr(saved, parameter) if parameter else 0.0
        return ops._activation_backward.default(grad, getattr(saved, saved_tensor), name, 1, value)

    gradient = Backward(("x",), backward, saves=(saved_tensor,), twice=True)
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, fusible=True)


def _declare_gated(name: str, backward_name: str, *options: bool) -> None:
    def backward(saved: Saved, grad: Tensor) -> Grads:
        grad_x, grad_other = backward_op(backward_name)(grad, saved.x, saved.other, *options)
        return {"x": grad_x, "other": grad_other}

    gradient = Backward(("x", "other"), backward, saves="inputs", twice=True)
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, autocast=promote("x", "other"), fusible=True)


# These three save their result, which the next layer keeps anyway.
for _name in ("relu", "tanh", "sigmoid"):
    _declare_activation(_name, saved_tensor="result")
for _name in ("silu", "gelu", "gelu_exact", "quick_gelu"):
    _declare_activation(_name)
_declare_activation("elu", parameter="alpha")
_declare_activation("leaky_relu", parameter="negative_slope")
family.declare("_activation_backward", cpu=OURS, gpu=OURS, gradient=next_derivative("activation"), fusible=True)

_declare_gated("swiglu", "_swiglu_backward")
_declare_gated("geglu", "_geglu_backward", False)
_declare_gated("geglu_exact", "_geglu_backward", True)
family.declare("_swiglu_backward", "_geglu_backward", cpu=OURS, gpu=OURS, fusible=True)
