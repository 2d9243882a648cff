"""A linear layer's weight of any type, for compositions."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.library import ops
from ..quant.formats import FORMATS


class AnyWeight(NamedTuple):
    """`[out, in]` in floats or int8, or GGUF blocks. `qtype` is "float", "int8" or their type."""

    values: Tensor
    qtype: str = "float"
    scales: Tensor | None = None

    def check(self, check: Check, x: Tensor) -> None:
        """Its arguments are named `weight`, `qtype` and `scales`."""
        weight, qtype, scales = self
        check.that(
            qtype == "float" or qtype in FORMATS, "qtype", "must be float, int8 or a GGUF type, got ", repr(qtype)
        )
        check.rank("weight", weight, 2, "[out, in]")
        check.that((scales is not None) == (qtype == "int8"), "scales", "must be given for int8 alone, got ", qtype)
        if qtype == "float":
            return check.floating("weight", weight, (weight.shape[0], x.shape[-1]))
        form = FORMATS[qtype]
        check.that(x.dtype != torch.float64, "x", "must be float32 or half beside a packed weight, got float64")
        check.that(x.shape[-1] % form.values == 0, "x", "must have whole ", qtype, " blocks, got shape ", x.shape)
        shape = weight.shape[0], x.shape[-1] // form.values * form.bytes
        check.dtype("weight", weight, torch.int8 if qtype == "int8" else torch.uint8, shape)
        check.floating("scales", scales, weight.shape[:1])
        return None

    def rows(self, part: slice) -> "AnyWeight":
        return AnyWeight(self.values[part], self.qtype, None if self.scales is None else self.scales[part])

    def linear(self, x: Tensor, bias: Tensor | None = None, int8_activations: bool = False) -> Tensor:
        if self.qtype == "float":
            return ops.linear.default(x, self.values, bias)
        if self.qtype == "int8":
            return ops.linear_int8w.default(x, self.values, self.scales, bias, int8_activations)
        return ops.gguf_linear.default(x, self.values, self.qtype, bias, int8_activations)

    def input_gradient(self, grad: Tensor) -> Tensor:
        if self.qtype == "float":
            return ops.linear.default(grad, self.values.t())
        return ops._packed_backward.default(grad, self.values, self.scales, self.qtype)

    def lookup(self, indices: Tensor) -> Tensor:
        """Those rows, as floats."""
        if self.qtype in ("float", "int8"):
            found = self.values[indices]
            return found if self.scales is None else found * self.scales[indices, None].float()
        return ops.gguf_embedding.default(self.values, self.qtype, indices, torch.float32)
