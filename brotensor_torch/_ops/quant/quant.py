"""Quantised weights."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.library import autocast, gradient, ops, refuse_gradient
from ..gradients import bias_gradient

__all__ = [
    "gguf_dequantize",
    "gguf_embedding",
    "gguf_linear",
    "gguf_quantize",
    "linear_int8w",
    "matmul_int8w",
    "quantize_int8",
]


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, with a scale of `max |w| / 127` for each output row.

    A row of zeros has the scale 0, and a row that is not finite NaN. The weight is detached.

    Args:
        weight: `[out, ...]`.

    Returns:
        The int8 codes, of the weight's shape, and the float32 scales, `[out]`.
    """
    return ops.quantize_int8.default(weight.detach())


def linear_int8w(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    """`linear` with an int8 weight, which is never expanded. x and the bias get gradients.

    Args:
        x: `[..., in]`.
        weight: int8 `[out, in]`.
        scales: `[out]`.
        bias: `[out]`.
    """
    return ops.linear_int8w.default(x, weight, scales, bias)


def matmul_int8w(weight: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    """`(weight * scales[:, None]) @ x`, without expanding the weight.

    Args:
        weight: int8 `[out, in]`.
        scales: `[out]`.
        x: `[in, B]`.
    """
    return ops.matmul_int8w.default(weight, scales, x)


def gguf_quantize(weight: Tensor, qtype: str) -> Tensor:
    """Packs rows into GGUF blocks. A block with a value that is not finite reads back as NaN.

    Args:
        weight: `[..., in]`, a multiple of 32 wide, or of 256 for the K types.
        qtype: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q4_K", "Q5_K" or "Q6_K".

    Returns:
        uint8 `[..., bytes per row]`.
    """
    return ops.gguf_quantize.default(weight, qtype)


def gguf_dequantize(blocks: Tensor, qtype: str, dtype: torch.dtype | None = None) -> Tensor:
    """Expands GGUF blocks. In float32, the values equal the `gguf` package's.

    Args:
        blocks: uint8 `[..., bytes per row]`, as a file holds them.
        qtype: as for `gguf_quantize`.
        dtype: float32 by default, or a half type.
    """
    return ops.gguf_dequantize.default(blocks, qtype, dtype)


def gguf_embedding(blocks: Tensor, qtype: str, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Expands only the rows that `indices` names, to `[*indices.shape, width]`.

    Args:
        blocks: uint8 `[entries, bytes per row]`.
        qtype: as for `gguf_quantize`.
        indices: int32 or int64, of any shape.
        dtype: float32 by default, or a half type.
    """
    return ops.gguf_embedding.default(blocks, qtype, indices, dtype)


def gguf_linear(
    x: Tensor, blocks: Tensor, qtype: str, bias: Tensor | None = None, int8_activations: bool = False
) -> Tensor:
    """`linear` with a weight in GGUF blocks, which is never expanded. x and the bias get gradients.

    Args:
        x: `[..., in]`.
        blocks: uint8 `[out, bytes per row]`.
        qtype: as for `gguf_quantize`.
        bias: `[out]`.
        int8_activations: lets a CPU round x to int8 in groups of 32 and multiply in integers, which is faster and has a
            relative RMS error under 1%. The gradient is that of the exact product.
    """
    return ops.gguf_linear.default(x, blocks, qtype, bias, int8_activations)


def _keep(ctx: Any, weight: Tensor, scales: Tensor | None, qtype: str, bias: Tensor | None) -> None:
    ctx.qtype, ctx.bias_dtype = qtype, bias.dtype if bias is not None and bias.requires_grad else None
    ctx.save_for_backward(weight, scales)


def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
    grad_x = ops._packed_backward(grad, *ctx.saved_tensors, ctx.qtype) if ctx.needs_input_grad[0] else None
    return grad_x, ctx.bias_dtype and bias_gradient(grad, ctx.bias_dtype)


def _save_gguf(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, blocks, qtype, bias, _ = inputs
    _keep(ctx, blocks, None, qtype, bias)


def _gguf_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_bias = _gradients(ctx, grad)
    return grad_x, None, None, grad_bias, None


def _save_int8(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, weight, scales, bias = inputs
    refuse_gradient(ops.linear_int8w.default, scales=scales)
    _keep(ctx, weight, scales, "int8", bias)


def _int8_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    grad_x, grad_bias = _gradients(ctx, grad)
    return grad_x, None, None, grad_bias


def _save_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    refuse_gradient(ops.matmul_int8w.default, scales=inputs[1])
    ctx.save_for_backward(*inputs[:2])


def _matmul_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    return None, None, ops._packed_backward(grad.t(), *ctx.saved_tensors, "int8").t()


gradient(ops.gguf_linear.default, _save_gguf, _gguf_backward)
gradient(ops.linear_int8w.default, _save_int8, _int8_backward)
gradient(ops.matmul_int8w.default, _save_matmul, _matmul_backward)
for _op in (ops.gguf_linear, ops.linear_int8w, ops.matmul_int8w):
    autocast(_op.default, lower=("x",))
