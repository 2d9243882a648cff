"""Codecs' quantisers."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward

__all__ = ["fsq_quantize", "vq_encode"]

family = Family(__name__)


def vq_encode(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    """The nearest row of a codebook to each vector, by Euclidean distance, without a table of the distances.

    As in EnCodec, rows are ranked by `x @ c - c @ c / 2`, in float32. Of equals the first wins; a row with NaN never
    does, and a vector that is not finite gets row 0.

    The gradient passes straight through to x. The codebook is detached: to train it, look the indices up in it.

    Args:
        x: `[..., D]`.
        codebook: `[K, D]`, with 1 to 2^24 rows.

    Returns:
        The rows `[..., D]`, in x's dtype, and their int64 indices `[...]`.
    """
    return ops.vq_encode.default(x, codebook.detach() if isinstance(codebook, Tensor) else codebook)


def fsq_quantize(x: Tensor, levels: Sequence[int], eps: float = 1e-3) -> tuple[Tensor, Tensor]:
    """NanoCodec's finite scalar quantisation. Only its rounding is straight-through.

    For a dimension of L levels, let `h = (L - 1) * (1 - eps) / 2`, and o be 0.5 if L is even and else 0. Then
    `n = round(h * tanh(x + tan(o / h)) - o)`, its value is `n / (L // 2)`, and its digit is `n + L // 2`. NaN has the
    value NaN and the digit 0.

    Args:
        x: `[..., len(levels)]`.
        levels: each from 2 to 65536, with a product below 2^63.
        eps: at least 0, and below 1.

    Returns:
        The values, like x, and int64 indices `[...]`: the digits in mixed radix, the first least significant.
    """
    return ops.fsq_quantize.default(x, levels, eps)


def _fsq_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._fsq_quantize_backward.default(grad, *saved.arguments())


family.declare(
    "vq_encode",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x",), lambda saved, grad: grad, extras=("indices",), twice=True),
    multiply_adds=lambda call: call.x.numel() * call.codebook.shape[0],
)
family.declare(
    "fsq_quantize", cpu=OURS, gpu=OURS, gradient=Backward(("x",), _fsq_backward, saves="inputs", extras=("indices",))
)
family.declare("_fsq_quantize_backward", cpu=OURS, gpu=OURS)
