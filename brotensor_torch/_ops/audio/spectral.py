"""Spectra and complex numbers."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward, promote
from ..gradients import backward_op, linear_in, summed_to, wide_dtype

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

family = Family(__name__)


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


# A transform's adjoint is its inverse, with the scale that the transform itself has.
_ADJOINT_NORM = {"backward": "forward", "forward": "backward", "ortho": "ortho"}


def _fft_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops.ifft.default(grad, _ADJOINT_NORM[saved.norm])


def _ifft_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops.fft.default(grad, _ADJOINT_NORM[saved.norm])


def _halved(z: Tensor, length: int) -> Tensor:
    """Halves the bins that stand for their mirror images too. The others are real."""
    bins = torch.arange(z.shape[-2], device=z.device)[:, None]
    real_part = (torch.arange(2, device=z.device) == 0).to(z.dtype)
    return z * torch.where((bins == 0) | (2 * bins == length), real_part, 0.5)


def _rfft_backward(saved: Saved, grad: Tensor) -> Tensor:
    length = saved.shape_of("x")[-1]
    return ops.irfft.default(_halved(grad, length), length, _ADJOINT_NORM[saved.norm])


def _irfft_backward(saved: Saved, grad: Tensor) -> Tensor:
    used = ops.rfft.default(grad, _ADJOINT_NORM[saved.norm])
    used[..., 1 : (grad.shape[-1] + 1) // 2, :].mul_(2)  # these bins stand for their mirror images too
    missing = saved.shape_of("z")[-2] - used.shape[-2]
    return F.pad(used, (0, 0, 0, missing)) if missing else used


_FRAMING = "window", "n_fft", "hop_length", "center", "normalized"


def _stft_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._stft_backward.default(grad, *saved.arguments(*_FRAMING), saved.shape_of("x")[-1])


def _stft_double_backward(saved: Saved, outer: Tensor) -> Tensor:
    return ops.stft.default(outer, *saved.arguments(*_FRAMING))


def _istft_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._istft_backward.default(grad, *saved.arguments(*_FRAMING), saved.shape_of("z")[-2])


def _istft_double_backward(saved: Saved, outer: Tensor) -> Tensor:
    return ops.istft.default(outer, *saved.arguments(*_FRAMING), saved.shape_of("grad")[-1])


family.declare("fft", cpu=ATEN, gpu=ATEN, gradient=linear_in("z", _fft_backward))
family.declare("ifft", cpu=ATEN, gpu=ATEN, gradient=linear_in("z", _ifft_backward))
family.declare("rfft", cpu=ATEN, gpu=ATEN, gradient=linear_in("x", _rfft_backward))
family.declare("irfft", cpu=ATEN, gpu=ATEN, gradient=linear_in("z", _irfft_backward))
for _name, _input, _backward in (
    ("stft", "x", _stft_backward),
    ("_stft_backward", "grad", _stft_double_backward),
    ("istft", "z", _istft_backward),
    ("_istft_backward", "grad", _istft_double_backward),
):
    family.declare(_name, cpu=OURS | ATEN, gpu=OURS | ATEN, gradient=linear_in(_input, _backward, saves=("window",)))


def _unrounded(grad: Tensor, shape: torch.Size, *inputs: Tensor) -> Tensor:
    """In float32, if what is made from it will be summed, or is for an input of another dtype."""
    as_it_is = all(t.shape == shape and t.dtype == grad.dtype for t in inputs)
    return grad if as_it_is else grad.to(wide_dtype(grad))


def _mul_backward(saved: Saved, grad: Tensor) -> Grads:
    a, b = saved.a, saved.b
    found: Grads = {}
    if saved.needs("a"):
        found["a"] = summed_to(
            ops.complex_mul(_unrounded(grad, grad.shape, a), b, not saved.conjugate), a.shape, a.dtype
        )
    if saved.needs("b"):
        wide = _unrounded(grad, grad.shape, b)
        first, second = (a.to(wide.dtype), grad) if saved.conjugate else (wide, a)
        found["b"] = summed_to(ops.complex_mul(first, second, True), b.shape, b.dtype)
    return found


def _abs_backward(saved: Saved, grad: Tensor) -> Tensor:
    return backward_op("_complex_abs_backward")(grad, saved.z)


def _angle_backward(saved: Saved, grad: Tensor) -> Tensor:
    return backward_op("_complex_angle_backward")(grad, saved.z)


def _polar_backward(saved: Saved, grad: Tensor) -> Grads:
    inputs = {"magnitude": saved.magnitude, "phase": saved.phase}
    grad = _unrounded(grad, grad.shape[:-1], *inputs.values())
    unsummed = zip(inputs.items(), backward_op("_complex_from_polar_backward")(grad, *inputs.values()), strict=True)
    return {name: summed_to(full, t.shape, t.dtype) for (name, t), full in unsummed if saved.needs(name)}


def _declare_complex(name: str, backward: Callable[..., Any], *inputs: str) -> None:
    gradient = Backward(inputs, backward, saves="inputs", twice=True)
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, autocast=promote(*inputs) if len(inputs) > 1 else None)


_declare_complex("complex_mul", _mul_backward, "a", "b")
_declare_complex("complex_abs", _abs_backward, "z")
_declare_complex("complex_angle", _angle_backward, "z")
_declare_complex("complex_from_polar", _polar_backward, "magnitude", "phase")
family.declare("_complex_abs_backward", "_complex_angle_backward", "_complex_from_polar_backward", cpu=OURS, gpu=OURS)
