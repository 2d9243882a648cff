"""Spectra and complex numbers."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.library import autocast, gradient, ops, refuse_gradient
from ..gradients import summed_to, wide_dtype
from . import reference

__all__ = [
    "complex_abs",
    "complex_angle",
    "complex_from_polar",
    "complex_mul",
    "fft",
    "ifft",
    "irfft",
    "istft",
    "rfft",
    "stft",
]


def _is_complex(t: Tensor) -> bool:
    return isinstance(t, Tensor) and t.is_complex()


def _pairs(z: Tensor) -> Tensor:
    return torch.view_as_real(z.resolve_conj()) if _is_complex(z) else z


def _like(result: Tensor, *operands: Tensor) -> Tensor:
    return torch.view_as_complex(result) if any(map(_is_complex, operands)) else result


def fft(z: Tensor, norm: str = "backward") -> Tensor:
    """`torch.fft.fft`, on real pairs. Twice differentiable.

    Args:
        z: `[..., n, 2]` as from `torch.view_as_real`, for any n of at least 1. A complex `[..., n]` gives a complex
            result.
        norm: which direction is divided by n, "backward" or "forward"; with "ortho", both are by its root.
    """
    return _like(ops.fft.default(_pairs(z), norm), z)


def ifft(z: Tensor, norm: str = "backward") -> Tensor:
    """The inverse of `fft`, with the same arguments. Twice differentiable."""
    return _like(ops.ifft.default(_pairs(z), norm), z)


def rfft(x: Tensor, norm: str = "backward") -> Tensor:
    """`torch.fft.rfft`, from a real `[..., n]` to pairs `[..., n // 2 + 1, 2]`. Twice differentiable.

    `norm` is as for `fft`.
    """
    return ops.rfft.default(x, norm)


def irfft(z: Tensor, length: int, norm: str = "backward") -> Tensor:
    """`torch.fft.irfft(z, length)`, the inverse of `rfft`. Twice differentiable.

    Args:
        z: `[..., bins, 2]`, or a complex `[..., bins]`. It is cut, or padded with zeros, to `length // 2 + 1` bins.
        length: of the result, at least 1.
        norm: as for `fft`.
    """
    return ops.irfft.default(_pairs(z), length, norm)


def complex_mul(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    """`a * b`, or with `conjugate` `a * b.conj()`, of pairs `[..., 2]` that broadcast. Twice differentiable.

    Either may have a complex dtype instead, and then so has the result.
    """
    if _is_complex(b) and isinstance(a, Tensor) and a.dtype == torch.bfloat16:
        a = a.float()  # no complex dtype has such parts
    return _like(ops.complex_mul.default(_pairs(a), _pairs(b), conjugate), a, b)


def complex_abs(z: Tensor) -> Tensor:
    """The magnitudes of pairs `[..., 2]`, or of a complex tensor. Twice differentiable, with a gradient of 0 at 0.

    No square is formed, so it overflows or underflows only if the result does.
    """
    return ops.complex_abs.default(_pairs(z))


def complex_angle(z: Tensor) -> Tensor:
    """`atan2(im, re)` of pairs `[..., 2]`, or of a complex tensor. Twice differentiable, with a gradient of 0 at 0."""
    return ops.complex_angle.default(_pairs(z))


def complex_from_polar(magnitude: Tensor, phase: Tensor) -> Tensor:
    """`torch.polar` as pairs `[..., 2]`, of tensors that broadcast. Twice differentiable."""
    return ops.complex_from_polar.default(magnitude, phase)


def stft(
    x: Tensor, window: Tensor, n_fft: int, hop_length: int, center: bool = True, normalized: bool = False
) -> Tensor:
    """`torch.stft`, one-sided, on real pairs. Twice differentiable in x.

    Args:
        x: `[..., length]`, with more than `n_fft // 2` samples if `center`, and else at least `n_fft`.
        window: `[W]`. One shorter than `n_fft` lies in the middle of the frame. It has no gradient.
        n_fft: the length of a frame.
        hop_length: from one frame to the next.
        center: whether x is extended by its reflection, so that frame f is centred on sample `f * hop_length`.
        normalized: whether the result is divided by the root of `n_fft`.

    Returns:
        `[..., n_fft // 2 + 1, frames, 2]`.
    """
    return ops.stft.default(x, window, n_fft, hop_length, center, normalized)


def istft(
    z: Tensor,
    window: Tensor,
    n_fft: int,
    hop_length: int,
    center: bool = True,
    normalized: bool = False,
    length: int | None = None,
) -> Tensor:
    """`torch.istft`, the inverse of `stft` with the same arguments. Twice differentiable in z.

    A sample that no window covers is 0, where `torch.istft` would raise: that is one whose squared windows sum to
    1e-11 or less. So `center=False` works with a Hann window.

    Args:
        z: `[..., n_fft // 2 + 1, frames, 2]`, or complex and without the last dimension.
        length: of the result, which is cut or padded with zeros. By default it is what the frames span, less what
            `center` added.
    """
    return ops.istft.default(_pairs(z), window, n_fft, hop_length, center, normalized, length)


def _only_first(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return grad, *[None] * (len(ctx.needs_input_grad) - 1)


def _save_transform(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    # A transform's adjoint is its inverse, with the scale that the transform itself has.
    ctx.shape, ctx.norm = inputs[0].shape, {"backward": "forward", "forward": "backward", "ortho": "ortho"}[inputs[-1]]


def _fft_backward(inverse: Any, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return _only_first(ctx, inverse(grad, ctx.norm))


def _halved(z: Tensor, length: int) -> Tensor:
    """Halves the bins that stand for their mirror images too. The others are real."""
    bins = torch.arange(z.shape[-2], device=z.device)[:, None]
    real_part = (torch.arange(2, device=z.device) == 0).to(z.dtype)
    return z * torch.where((bins == 0) | (2 * bins == length), real_part, 0.5)


def _rfft_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    length = ctx.shape[-1]
    return _only_first(ctx, ops.irfft.default(_halved(grad, length), length, ctx.norm))


def _irfft_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    used = ops.rfft.default(grad, ctx.norm)
    used[..., 1 : (grad.shape[-1] + 1) // 2, :].mul_(2)  # these bins stand for their mirror images too
    missing = ctx.shape[-2] - used.shape[-2]
    return _only_first(ctx, F.pad(used, (0, 0, 0, missing)) if missing else used)


def _unrounded(grad: Tensor, shape: torch.Size, *inputs: Tensor) -> Tensor:
    """In float32, if what is made from it will be summed, or is for an input of another dtype."""
    as_it_is = all(t.shape == shape and t.dtype == grad.dtype for t in inputs)
    return grad if as_it_is else grad.to(wide_dtype(grad))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _save_mul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, ctx.conjugate = inputs
    ctx.save_for_backward(a, b)


def _mul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = summed_to(ops.complex_mul(_unrounded(grad, grad.shape, a), b, not ctx.conjugate), a.shape, a.dtype)
    if ctx.needs_input_grad[1]:
        wide = _unrounded(grad, grad.shape, b)
        first, second = (a.to(wide.dtype), grad) if ctx.conjugate else (wide, a)
        grad_b = summed_to(ops.complex_mul(first, second, True), b.shape, b.dtype)
    return grad_a, grad_b, *[None] * (len(ctx.needs_input_grad) - 2)


def _private(name: str) -> Any:
    """If a second derivative is coming, a backward op is left to autograd."""
    return getattr(reference if torch.is_grad_enabled() else ops, name)


def _measure_backward(name: str, ctx: Any, grad: Tensor) -> Tensor:
    return _private(name)(grad, *ctx.saved_tensors)


def _polar_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    grads = _private("_complex_from_polar_backward")(_unrounded(grad, grad.shape[:-1], *inputs), *inputs)
    return tuple(
        summed_to(full, t.shape, t.dtype) if needed else None
        for full, t, needed in zip(grads, inputs, ctx.needs_input_grad, strict=True)
    )


def _short_time_gradient(op: Any, adjoint: Any, dim: int | None) -> None:
    """Both directions are linear. The adjoint's last argument, if it has one, is the input's size along `dim`."""

    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        refuse_gradient(op, window=inputs[1])
        ctx.arguments = inputs[2:6] if dim is None else (*inputs[2:6], inputs[0].shape[dim])
        ctx.save_for_backward(inputs[1])

    gradient(op, save, lambda ctx, grad: _only_first(ctx, adjoint(grad, *ctx.saved_tensors, *ctx.arguments)))


gradient(ops.fft.default, _save_transform, partial(_fft_backward, ops.ifft.default))
gradient(ops.ifft.default, _save_transform, partial(_fft_backward, ops.fft.default))
gradient(ops.rfft.default, _save_transform, _rfft_backward)
gradient(ops.irfft.default, _save_transform, _irfft_backward)

gradient(ops.complex_mul.default, _save_mul, _mul_backward)
gradient(ops.complex_abs.default, _save_inputs, partial(_measure_backward, "_complex_abs_backward"))
gradient(ops.complex_angle.default, _save_inputs, partial(_measure_backward, "_complex_angle_backward"))
gradient(ops.complex_from_polar.default, _save_inputs, _polar_backward)
autocast(ops.complex_mul.default, promote=("a", "b"))
autocast(ops.complex_from_polar.default, promote=("magnitude", "phase"))

_short_time_gradient(ops.stft.default, ops._stft_backward.default, -1)
_short_time_gradient(ops._stft_backward.default, ops.stft.default, None)
_short_time_gradient(ops.istft.default, ops._istft_backward.default, -2)
_short_time_gradient(ops._istft_backward.default, ops.istft.default, -1)
