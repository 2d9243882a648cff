"""Reductions and selection.

A row lies along the last dimension, and there may be any number of dimensions before it.
"""

from typing import Any

from torch import Tensor

from ..._runtime.library import gradient, ops
from ..gradients import where_kept, wide_dtype

__all__ = ["argmax_rows", "masked_mean_pool", "rows_count_above", "sum_cols", "sum_rows", "top_k_rows"]


def sum_rows(x: Tensor) -> Tensor:
    """The sum of each row: `x.sum(-1)`."""
    return ops.sum_rows.default(x)


def sum_cols(x: Tensor) -> Tensor:
    """The sum of each column: `x.sum(-2)`."""
    return ops.sum_cols.default(x)


def argmax_rows(x: Tensor) -> Tensor:
    """Where each row is largest, as int64 `[...]`. NaN is above everything, and ties go to the lower index."""
    return ops.argmax_rows.default(x)


def top_k_rows(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The k largest values of each row, from the largest down, in the order of `argmax_rows`.

    Returns:
        The values `[..., k]`, and their int64 indices.
    """
    return ops.top_k_rows.default(x, k)


def rows_count_above(x: Tensor, low: float, high: float) -> Tensor:
    """int32 `[..., 2]`: how many values of each row are above low, and above high, as `x > low` counts them."""
    return ops.rows_count_above.default(x, low, high)


def masked_mean_pool(x: Tensor, mask: Tensor | None = None) -> Tensor:
    """The mean `[..., D]` of the rows of `[..., L, D]` that a bool mask `[..., L]` keeps. The others may hold NaN.

    With no mask all rows count. Where none is kept, the result is zeros.
    """
    return ops.masked_mean_pool.default(x, mask)


def _save_mask(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, mask = inputs
    ctx.shape = x.shape
    ctx.save_for_backward(mask)


def _pool_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    (mask,), rest = ctx.saved_tensors, [None] * (len(ctx.needs_input_grad) - 1)
    if mask is None:
        return (grad / ctx.shape[-2]).unsqueeze(-2).expand(ctx.shape), *rest
    mask = mask.expand(ctx.shape[:-1])
    # A half type does not hold every count.
    share = grad / mask.sum(-1, True, dtype=wide_dtype(grad)).clamp(min=1)
    return where_kept(share.to(grad.dtype).unsqueeze(-2), mask.unsqueeze(-1)), *rest


def _save_indices(ctx: Any, inputs: tuple[Tensor, int], output: tuple[Tensor, Tensor]) -> None:
    ctx.shape = inputs[0].shape
    ctx.save_for_backward(output[1])


def _top_backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, None]:
    return grad.new_zeros(ctx.shape).scatter_(-1, ctx.saved_tensors[0], grad), None


gradient(ops.masked_mean_pool.default, _save_mask, _pool_backward)
gradient(ops.top_k_rows.default, _save_indices, _top_backward)
