from typing import Any

from torch import Tensor

from .._library import gradient, ops

__all__ = ["embedding_lookup"]


def embedding_lookup(table: Tensor, indices: Tensor) -> Tensor:
    """The rows of a table that `indices` names, as `F.embedding` gives them.

    The gradient of a repeated index is summed in float32, in a fixed order, and rounded once.

    Args:
        table: `[entries, width]`.
        indices: int32 or int64, of any shape, each from 0 to `entries - 1`.

    Returns:
        `[*indices.shape, width]`.
    """
    return ops.embedding_lookup.default(table, indices)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.entries = inputs[0].shape[0]
    ctx.save_for_backward(inputs[1])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return ops._embedding_backward(grad, *ctx.saved_tensors, ctx.entries), None


def _save_indices(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _double_backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return ops.embedding_lookup(grad, *ctx.saved_tensors), None, None


gradient(ops.embedding_lookup.default, _save, _backward)
gradient(ops._embedding_backward.default, _save_indices, _double_backward)
