"""Softmax and losses.

A row lies along the last dimension. A mask is bool, True to keep, and broadcasts to the logits.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, Through

__all__ = ["bce_with_logits", "mse", "softmax", "softmax_xent", "softmax_xent_segments"]

family = Family(__name__)


def softmax(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The softmax of the last dimension, over the entries that a bool mask keeps.

    A row with nothing kept, or with nothing above -inf, gives zeros.
    """
    return ops.softmax.default(x, mask)


def softmax_xent(
    logits: Tensor, target: Tensor, mask: Tensor | None = None, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of each row, in float32. Nothing of the logits' size is saved but the logits.

    Args:
        logits: `[..., V]`.
        target: classes, int32 or int64 `[...]`, for V up to 2 ** 24; or probabilities `[..., V]`, which get a gradient.
        mask: bool, True to keep; it broadcasts to the logits. A hidden entry is dropped from the softmax, the target
            and the smoothing, and a row with nothing kept gives 0.
        ignore_index: a row of this class gives 0.
        label_smoothing: the share of the target that is spread evenly.

    Returns:
        `[...]`. For `F.cross_entropy`'s mean, divide the sum by the number of rows that count.
    """
    return ops.softmax_xent.default(logits, target, mask, ignore_index, label_smoothing)


def softmax_xent_segments(logits: Tensor, target: Tensor, offsets: Sequence[int], mask: Tensor | None = None) -> Tensor:
    """The sum over i of `softmax_xent` on the columns `offsets[i]:offsets[i + 1]`, against probabilities.

    Columns outside all segments count for nothing.

    Args:
        logits: `[..., V]`.
        target: of the same shape, with a distribution in each segment.
        offsets: rising, from 0 to V.

    Returns:
        `[...]`, in float32.
    """
    return ops.softmax_xent_segments.default(logits, target, offsets, mask)


def mse(prediction: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    """The squared error of two tensors of one shape, in float32.

    Args:
        reduction: "mean", "sum", "none", or "per_sample" for the mean over all but the first dimension.
    """
    return ops.mse.default(prediction, target, reduction)


def bce_with_logits(logits: Tensor, target: Tensor, mask: Tensor | None = None, pos_weight: float = 1.0) -> Tensor:
    """`F.binary_cross_entropy_with_logits`, summed in float32 over the entries of each row that a bool mask keeps.

    Args:
        logits: `[..., V]`.
        target: probabilities, of the same shape.
        pos_weight: multiplies the term of the positive class.

    Returns:
        `[...]`, not reduced further.
    """
    return ops.bce_with_logits.default(logits, target, mask, pos_weight)


def _softmax_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._softmax_backward.default(grad, saved.result)


def _xent(logits: Tensor, target: Tensor, mask: Tensor | None, ignore_index: int, label_smoothing: float) -> Tensor:
    return ops._xent_forward.default(logits, target, mask, ignore_index, label_smoothing, None)[0]


def _segments(logits: Tensor, target: Tensor, offsets: Sequence[int], mask: Tensor | None) -> Tensor:
    return ops._xent_forward.default(logits, target, mask, -100, 0.0, offsets)[0]


def _xent_backward(saved: Saved, grad: Tensor) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad)
    grad_logits, grad_target = ops._xent_backward.default(
        grad, saved.statistics, saved.needs("target"), *saved.arguments()
    )
    return {"logits": grad_logits, "target": grad_target}


def _mse_backward(saved: Saved, grad: Tensor) -> Grads:
    """The error is symmetric in its two tensors."""
    pairs = {"prediction": (saved.prediction, saved.target), "target": (saved.target, saved.prediction)}
    return {name: ops._mse_backward(grad, *pair, saved.reduction) for name, pair in pairs.items() if saved.needs(name)}


def _bce_backward(saved: Saved, grad: Tensor) -> Grads:
    needed = [name for name in ("logits", "target") if saved.needs(name)]
    return {name: ops._bce_backward(grad, *saved.arguments(), name == "target") for name in needed}


_INPUTS = "logits", "target"

family.declare("softmax", cpu=OURS, gpu=OURS, gradient=Backward(("x",), _softmax_backward, saves=("result",)))
family.declare("softmax_xent", cpu=OURS, gpu=OURS, gradient=Through(_INPUTS, _xent, twice=True))
family.declare("softmax_xent_segments", cpu=OURS, gpu=OURS, gradient=Through(_INPUTS, _segments, twice=True))
family.declare(
    "_xent_forward",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(_INPUTS, _xent_backward, saves=(*_INPUTS, "mask", "statistics"), extras=("statistics",)),
)
family.declare("mse", cpu=OURS, gpu=OURS, gradient=Backward(("prediction", "target"), _mse_backward, saves="inputs"))
family.declare("bce_with_logits", cpu=OURS, gpu=OURS, gradient=Backward(_INPUTS, _bce_backward, saves="inputs"))
family.declare("_softmax_backward", "_xent_backward", "_mse_backward", "_bce_backward", cpu=OURS, gpu=OURS)
