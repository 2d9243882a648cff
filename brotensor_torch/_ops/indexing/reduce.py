"""Reductions and selection.

A row lies along the last dimension, and there may be any number of dimensions before it.
"""

from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, OURS, Backward
from ..gradients import linear_in, where_kept, wide_dtype

__all__ = ["argmax_rows", "masked_mean_pool", "rows_count_above", "sum_cols", "sum_rows", "top_k_rows"]

family = Family(__name__)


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


def _sum_gradient(dim: int) -> Backward:
    return linear_in("x", lambda saved, grad: grad.unsqueeze(dim).expand(saved.shape_of("x")))


def _pool_backward(saved: Saved, grad: Tensor) -> Tensor:
    shape = saved.shape_of("x")
    if saved.mask is None:
        return (grad / shape[-2]).unsqueeze(-2).expand(shape)
    mask = saved.mask.expand(shape[:-1])
    # A half type does not hold every count.
    share = grad / mask.sum(-1, True, dtype=wide_dtype(grad)).clamp(min=1)
    return where_kept(share.to(grad.dtype).unsqueeze(-2), mask.unsqueeze(-1))


def _top_k_backward(saved: Saved, grad: Tensor) -> Tensor:
    return grad.new_zeros(saved.shape_of("x")).scatter_(-1, saved.indices, grad)


family.declare("sum_rows", cpu=OURS, gpu=OURS, gradient=_sum_gradient(-1))
family.declare("sum_cols", cpu=OURS, gpu=OURS, gradient=_sum_gradient(-2))
family.declare("masked_mean_pool", cpu=OURS, gpu=OURS, gradient=linear_in("x", _pool_backward, saves=("mask",)))
family.declare(
    "top_k_rows",
    cpu=OURS,
    gpu=OURS | ATEN,
    gradient=Backward(("x",), _top_k_backward, saves=("indices",), extras=("indices",), twice=True),
)
family.declare("argmax_rows", cpu=OURS, gpu=OURS)
family.declare("rows_count_above", cpu=OURS | ATEN, gpu=OURS | ATEN)
