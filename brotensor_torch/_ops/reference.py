from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import assert_async, in_functorch_transform, layers_of, outside_transforms, tree_map

Sizes = Sequence[int]

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": lambda x: F.gelu(x, approximate="tanh"),
    "gelu_exact": F.gelu,
    "silu": F.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}


def wide(t: Tensor) -> Tensor:
    return t if t.dtype == torch.float64 else t.float()


def on_images(function: Callable[[Tensor], Any], x: Tensor) -> Any:
    """For torch's functions that take a batch of no images, but refuse images of no channels."""
    if x.shape[1] > 0:
        return function(x)
    return tree_map(lambda t: t.reshape(*x.shape[:2], *t.shape[2:]), function(x.reshape(0, 1, *x.shape[2:])))


def bounded(x: Tensor, low: float | None, high: float | None) -> Tensor:
    """`x.clamp`, whose gradient passes on a bound itself. torch's does so only up to 2.13."""
    clamped = x.detach().clamp(low, high)
    return torch.where(clamped == x, x, clamped)


def require(condition: Tensor, message: str) -> None:
    """Raises unless it holds everywhere, without waiting for the device."""
    if not in_functorch_transform():
        return assert_async(condition.all(), f"brotensor::{message}")
    with outside_transforms():  # vmap cannot map an assertion
        return require(layers_of(condition)[-1], message)


def vjp(function: Callable[[Tensor], Tensor], x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of x, by autograd, also when called from a kernel, where autograd is switched off."""
    nested = x.requires_grad and torch.is_grad_enabled()
    with torch.inference_mode(False), torch.enable_grad():
        x = x.view_as(x) if nested else x.detach().clone().requires_grad_()
        y = function(x)
        if not y.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(y, x, grad, create_graph=nested, materialize_grads=True)[0]


def vjps(
    function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor | None], grads: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """`vjp` for several inputs, which are widened, and several results. An absent input gets an empty tensor."""
    given = [t for t in inputs if t is not None]

    def split(flat: Tensor) -> list[Any]:
        parts = iter(flat.split([t.numel() for t in given]))
        return [None if t is None else next(parts).view(t.shape) for t in inputs]

    def weighted(flat: Tensor) -> Tensor:
        pairs = zip(function(*split(flat)), grads, strict=True)
        return sum(((y * grad.clone()).sum() for y, grad in pairs if grad is not None), flat.new_zeros(()))

    flat = torch.cat([wide(t).flatten() for t in given])
    return tuple(flat.new_empty(0) if t is None else t for t in split(vjp(weighted, flat, flat.new_ones(()))))


def each(values: int | Sequence[int], count: int) -> list[int]:
    """An `int[count]` argument, where one value stands for all."""
    listed = [values] if isinstance(values, int) else list(values)
    return listed * count if len(listed) == 1 else listed


def transposed_map(function: Callable[[Tensor], Tensor], shape: Sequence[int], grad: Tensor) -> Tensor:
    """The transpose of a linear function of tensors of this shape, applied to `grad`."""
    return vjp(function, wide(grad).new_zeros(shape), wide(grad))
