"""Quantised weights."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, GPU_DTYPES, OURS, Backward, lower
from ..gradients import bias_gradient
from ..linear import linear

__all__ = [
    "gguf_dequantize",
    "gguf_embedding",
    "gguf_linear",
    "gguf_quantize",
    "linear_int8w",
    "matmul_int8w",
    "quantize_int8",
]

family = Family(__name__)


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Symmetric int8 codes, with a scale of `max |w| / 127` for each output row.

    A row of zeros has the scale 0, and a row that is not finite NaN. The weight is detached.

    Args:
        weight: `[out, ...]`.

    Returns:
        The int8 codes, of the weight's shape, and the float32 scales, `[out]`.
    """
    return ops.quantize_int8.default(weight.detach())


def linear_int8w(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None, int8_activations: bool = False
) -> Tensor:
    """`linear` with an int8 weight, which is never expanded. x and the bias get gradients.

    Args:
        x: `[..., in]`.
        weight: int8 `[out, in]`.
        scales: `[out]`.
        bias: `[out]`.
        int8_activations: lets a CPU round each row of x to int8, in steps of its largest magnitude over 127, and sum
            in integers. It is the fastest product, and loses more than `gguf_linear`'s groups where a row has outliers.
            The gradient is that of the exact product.
    """
    return ops.linear_int8w.default(x, weight, scales, bias, int8_activations)


def matmul_int8w(weight: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    """`(weight * scales[:, None]) @ x`, without expanding the weight.

    Args:
        weight: int8 `[out, in]`.
        scales: `[out]`.
        x: `[in, B]`.
    """
    return ops.matmul_int8w.default(weight, scales, x)


def gguf_quantize(weight: Tensor, qtype: str) -> Tensor:
    """Packs rows into GGUF blocks.

    A block with a value that is not finite reads back as NaN, or as infinite in MXFP4, which has no NaN.

    Args:
        weight: `[..., in]`, a multiple of 32 wide, or of 256 for the K types and IQ4_XS.
        qtype: "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_NL", "IQ4_XS" or
            "MXFP4".

    Returns:
        uint8 `[..., bytes per row]`.
    """
    return ops.gguf_quantize.default(weight, qtype)


def gguf_dequantize(blocks: Tensor, qtype: str, dtype: torch.dtype | None = None) -> Tensor:
    """Expands GGUF blocks. In float32, the values equal the `gguf` package's.

    Args:
        blocks: uint8 `[..., bytes per row]`, as a file holds them.
        qtype: one of `gguf_quantize`'s, or "IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S",
            "TQ1_0", "TQ2_0" or "NVFP4".
        dtype: float32 by default, or a half type.
    """
    return ops.gguf_dequantize.default(blocks, qtype, dtype)


def gguf_embedding(blocks: Tensor, qtype: str, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Expands only the rows that `indices` names, to `[*indices.shape, width]`.

    Args:
        blocks: uint8 `[entries, bytes per row]`.
        qtype: as for `gguf_dequantize`.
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
        qtype: as for `gguf_dequantize`.
        bias: `[out]`.
        int8_activations: lets a CPU round x to int8 in groups of 32 and multiply in integers, which is faster and has a
            relative RMS error under 1%. The gradient is that of the exact product.
    """
    return ops.gguf_linear.default(x, blocks, qtype, bias, int8_activations)


def _layer_backward(saved: Saved, grad: Tensor, weight: Tensor, scales: Tensor | None, qtype: str) -> Grads:
    return {
        "x": ops._packed_backward.default(grad, weight, scales, qtype) if saved.needs("x") else None,
        "bias": bias_gradient(grad, saved.dtype_of("bias")) if saved.needs("bias") else None,
    }


def _gguf_backward(saved: Saved, grad: Tensor) -> Grads:
    return _layer_backward(saved, grad, saved.blocks, None, saved.qtype)


def _int8_backward(saved: Saved, grad: Tensor) -> Grads:
    return _layer_backward(saved, grad, saved.weight, saved.scales, "int8")


def _matmul_backward(saved: Saved, grad: Tensor) -> Tensor:
    return ops._packed_backward.default(grad.t(), saved.weight, saved.scales, "int8").t()


def _declare_product(name: str, **facts: Any) -> None:
    family.declare(name, cpu=OURS, gpu=OURS | ATEN, dtypes=GPU_DTYPES, **facts)


_declare_product(
    "gguf_linear",
    gradient=Backward(("x", "bias"), _gguf_backward, saves=("blocks",)),
    autocast=lower("x"),
    multiply_adds=linear.multiply_adds,
)
_declare_product(
    "linear_int8w",
    gradient=Backward(("x", "bias"), _int8_backward, saves=("weight", "scales")),
    autocast=lower("x"),
    multiply_adds=linear.multiply_adds,
)
_declare_product(
    "matmul_int8w",
    gradient=Backward(("x",), _matmul_backward, saves=("weight", "scales")),
    autocast=lower("x"),
    multiply_adds=lambda call: call.result.numel() * call.weight.shape[1],
)
_declare_product("_packed_backward", multiply_adds=lambda call: call.result.numel() * call.grad.shape[-1])
family.declare(
    "quantize_int8", "gguf_quantize", "gguf_dequantize", "gguf_embedding", cpu=OURS, gpu=OURS, dtypes=GPU_DTYPES
)
