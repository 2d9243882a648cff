import torch
from torch import Tensor

from ..reference import require, wide
from .formats import BLOCK_FORMATS, TUNED_FORMATS
from .reference_decode import decode
from .reference_encode import encode, ratio


def gguf_dequantize(blocks: Tensor, qtype: str, dtype: torch.dtype | None = None) -> Tensor:
    size = BLOCK_FORMATS[qtype].bytes
    return decode(blocks.unflatten(-1, (blocks.shape[-1] // size, size)), qtype).flatten(-2)


def gguf_quantize(weight: Tensor, qtype: str) -> Tensor:
    values = TUNED_FORMATS[qtype].values
    return encode(weight.detach().float().unflatten(-1, (weight.shape[-1] // values, values)), qtype).flatten(-2)


def gguf_embedding(blocks: Tensor, qtype: str, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    require((indices >= 0) & (indices < len(blocks)), "gguf_embedding: indices must name rows of the table")
    return gguf_dequantize(blocks[indices.reshape(-1)].reshape(*indices.shape, blocks.shape[1]), qtype)


def gguf_linear(
    x: Tensor, blocks: Tensor, qtype: str, bias: Tensor | None = None, int8_activations: bool = False
) -> Tensor:
    return wide(x) @ gguf_dequantize(blocks, qtype).to(wide(x).dtype).T + (0 if bias is None else wide(bias))


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows = weight.float().flatten(1)
    scales = torch.nn.functional.pad(rows.abs(), (0, 1)).amax(1) / 127
    return ratio(rows, scales[:, None]).round().clamp(-127, 127).to(torch.int8).reshape(weight.shape), scales


def linear_int8w(
    x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None, int8_activations: bool = False
) -> Tensor:
    return wide(x) @ (weight * wide(scales)[:, None]).T + (0 if bias is None else wide(bias))


def matmul_int8w(weight: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    return (weight * wide(scales)[:, None]) @ wide(x)


def _packed_backward(grad: Tensor, weight: Tensor, scales: Tensor | None, qtype: str) -> Tensor:
    dense = gguf_dequantize(weight, qtype) if scales is None else weight * wide(scales)[:, None]
    return wide(grad) @ dense.to(wide(grad).dtype)
