"""A packed matrix: how it is made from floats, and the ops that read it."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops.quant.formats import FORMATS, WRITABLE
from .._runtime.library import ops

# Blocks keep their scales in float16. Every type holds a weight whose largest magnitude is in this range.
_SAFE_MAGNITUDES = 1e-3, 1e4
_VALUES_CHECKED_AT_ONCE = 2**22


class Matrix(NamedTuple):
    """`[rows, columns]`, packed along its rows. It expands to `dtype`."""

    packed: Tensor
    scales: Tensor | None
    qtype: str
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, int]:
        form = FORMATS[self.qtype]
        return self.packed.shape[0], self.packed.shape[1] // form.bytes * form.values

    def expand(self) -> Tensor:
        if self.scales is not None:
            return (self.packed * self.scales[:, None]).to(self.dtype)
        return ops.gguf_dequantize.default(self.packed, self.qtype, self.dtype)

    def linear(self, x: Tensor, bias: Tensor | None, int8_activations: bool) -> Tensor:
        if self.scales is not None:
            return ops.linear_int8w.default(x, self.packed, self.scales, bias, int8_activations)
        return ops.gguf_linear.default(x, self.packed, self.qtype, bias, int8_activations)

    def embedding(self, indices: Tensor) -> Tensor:
        if self.scales is not None:
            codes, scales = torch.embedding(self.packed, indices), torch.embedding(self.scales[:, None], indices)
            return (codes * scales).to(self.dtype)
        return ops.gguf_embedding.default(self.packed, self.qtype, indices, self.dtype)


def check_options(caller: str, qtype: str, columns: int = 0, from_floats: bool = False) -> None:
    known = WRITABLE if from_floats else FORMATS
    if not isinstance(qtype, str) or qtype not in known:
        raise ValueError(f"{caller}: qtype must be one of {', '.join(known)}, got {qtype!r}")
    if columns % (values := FORMATS[qtype].values):
        raise ValueError(f"{caller}: {qtype} needs rows of a multiple of {values} values, got {columns}")


def zeros(rows: int, columns: int, qtype: str, device: torch.device | str | None, dtype: torch.dtype | None) -> Matrix:
    form, is_int8 = FORMATS[qtype], qtype == "int8"
    shape = rows, columns // form.values * form.bytes
    packed = torch.zeros(shape, dtype=torch.int8 if is_int8 else torch.uint8, device=device)
    scales = torch.zeros(rows, dtype=torch.float32, device=device) if is_int8 else None
    return Matrix(packed, scales, qtype, dtype or torch.get_default_dtype())


def quantize(caller: str, weight: Tensor, qtype: str) -> Matrix:
    """Raises ValueError for a weight that the type cannot hold."""
    check_options(caller, qtype, weight.shape[1], from_floats=True)
    weight = weight.detach()
    if qtype == "int8":
        packed, scales = ops.quantize_int8.default(weight)
    else:
        packed, scales = ops.gguf_quantize.default(weight, qtype), None
    matrix = Matrix(packed, scales, qtype, weight.dtype)
    if not weight.is_meta and weight.numel():
        _check_holds(caller, matrix, weight)
    return matrix


def _check_holds(caller: str, matrix: Matrix, weight: Tensor) -> None:
    largest = torch.maximum(weight.amax(), -weight.amin()).item()
    if not largest < torch.inf:
        raise ValueError(f"{caller}: the weight must be finite, got {weight[~weight.isfinite()][0].item()}")
    if largest == 0 or _SAFE_MAGNITUDES[0] <= largest <= _SAFE_MAGNITUDES[1]:
        return

    # A scale may have overflowed or underflowed, so read the matrix back.
    error = total = 0.0
    step = max(1, _VALUES_CHECKED_AT_ONCE // weight.shape[1])
    for start in range(0, len(weight), step):
        rows = slice(start, start + step)
        part = matrix._replace(
            packed=matrix.packed[rows], scales=None if matrix.scales is None else matrix.scales[rows]
        )
        wanted = weight[rows].float() / largest
        error += (part.expand().float() / largest - wanted).square().sum().item()
        total += wanted.square().sum().item()
    if not error <= total / 4:
        raise ValueError(
            f"{caller}: {matrix.qtype} cannot hold a weight whose largest magnitude is {largest:.3g}; "
            "leave the layer as it is, or pack it as 'int8'"
        )
