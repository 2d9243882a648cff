"""Softmax and losses.

A row lies along the last dimension. A mask is bool, True to keep, and broadcasts to the logits.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import gradient, gradient_through, ops
from ..gradients import differentiate_reference
from . import reference

__all__ = ["bce_with_logits", "mse", "softmax", "softmax_xent", "softmax_xent_segments"]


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


def _save_result(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return ops._softmax_backward(grad, *ctx.saved_tensors), *[None] * (len(ctx.needs_input_grad) - 1)


def _save_xent(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    logits, target, mask, *ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], logits, target, mask)


def _xent_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    (statistics, *tensors), target_grad = ctx.saved_tensors, ctx.needs_input_grad[1]
    if torch.is_grad_enabled():
        return differentiate_reference(reference._xent_forward, (*tensors, *ctx.options), [grad], ctx.needs_input_grad)
    grad_logits, grad_target = ops._xent_backward(grad, statistics, target_grad, *tensors, *ctx.options)
    return grad_logits, grad_target if target_grad else None, None, None, None, None


def _save_operands(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.option = inputs
    ctx.save_for_backward(*tensors)


def _mse_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    pair = ctx.saved_tensors
    return tuple(
        ops._mse_backward(grad, pair[i], pair[1 - i], ctx.option) if needed else None
        for i, needed in enumerate(ctx.needs_input_grad)
    )


def _bce_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    return tuple(
        ops._bce_backward(grad, *saved, ctx.option, i == 1) if needed else None
        for i, needed in enumerate(ctx.needs_input_grad)
    )


def _segments(logits: Tensor, target: Tensor, offsets: Sequence[int], mask: Tensor | None) -> Tensor:
    return ops._xent_forward(logits, target, mask, -100, 0.0, offsets)[0]


gradient(ops.softmax.default, _save_result, _softmax_backward)
gradient(ops._xent_forward.default, _save_xent, _xent_backward)
gradient_through(ops.softmax_xent.default, lambda *args: ops._xent_forward(*args, None)[0])
gradient_through(ops.softmax_xent_segments.default, _segments)
gradient(ops.mse.default, _save_operands, _mse_backward)
gradient(ops.bce_with_logits.default, _save_operands, _bce_backward)
