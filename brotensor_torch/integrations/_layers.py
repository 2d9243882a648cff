"""Swaps for torch's own layers. Each hands a call back to torch once the model has left the CPU."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import ops
from ._calls import ORDINARY, parameter, suits_cpu
from ._swap import replaces

_LINEAR = ops.linear.default


@replaces("torch.nn.modules.linear.Linear", reads="weight bias", ops="linear", cpu_only=True)
def _linear(self: Any, input: Tensor) -> Tensor:
    weight, bias = parameter(self, "weight"), parameter(self, "bias")
    if not suits_cpu(input, weight) or not (bias is None or type(bias) in ORDINARY):
        return self._unpatched_forward(input)
    if torch.is_autocast_enabled("cpu") and weight.dtype == torch.float32 and input.numel() < 32 * weight.shape[1]:
        # For few rows, casting the weight at each call takes longer than the product. It is read as it is stored.
        x = input.to(torch.get_autocast_dtype("cpu"))
        with torch.autocast("cpu", enabled=False):
            return _LINEAR(x, weight, bias)
    return _LINEAR(input, weight, bias)


@replaces(
    "torch.nn.modules.normalization.LayerNorm",
    reads="normalized_shape weight bias eps",
    ops="layer_norm",
    obstacle=lambda layer: "it normalises several dimensions" if len(layer.normalized_shape) > 1 else None,
    cpu_only=True,
)
def _layer_norm(self: Any, input: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    if not suits_cpu(input, weight) or input.shape[-1:] != self.normalized_shape:
        return self._unpatched_forward(input)
    return ops.layer_norm.default(input, weight, parameter(self, "bias"), self.eps)


@replaces(
    "torch.nn.modules.normalization.RMSNorm",
    reads="normalized_shape weight eps",
    ops="rms_norm",
    obstacle=lambda layer: "it normalises several dimensions" if len(layer.normalized_shape) > 1 else None,
    cpu_only=True,
)
def _rms_norm(self: Any, x: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    fits = (
        suits_cpu(x, weight) and x.shape[-1:] == self.normalized_shape and (weight is None or weight.dtype == x.dtype)
    )
    if not fits or (self.eps is None and x.element_size() == 2):  # whose default eps depends on torch's release
        return self._unpatched_forward(x)
    return ops.rms_norm.default(x, weight, torch.finfo(x.dtype).eps if self.eps is None else self.eps)


@replaces(
    "torch.nn.modules.normalization.GroupNorm", reads="num_groups weight bias eps", ops="group_norm", cpu_only=True
)
def _group_norm(self: Any, input: Tensor) -> Tensor:
    if not suits_cpu(input, self.weight):
        return self._unpatched_forward(input)
    return ops.group_norm.default(input, self.num_groups, self.weight, self.bias, self.eps)


def _convolution_obstacle(layer: Any) -> str | None:
    if layer.padding_mode != "zeros" or isinstance(layer.padding, str):
        return "our convolutions pad only with a number of zeros"
    by_winograd = (layer.kernel_size, layer.stride, layer.dilation, layer.groups) == ((3, 3), (1, 1), (1, 1), 1)
    return (
        None
        if by_winograd or layer.weight.element_size() == 2
        else f"torch's kernel is as fast in {layer.weight.dtype}"
    )


def _convolution(axes: int) -> None:
    op = getattr(ops, f"conv{axes}d").default

    @replaces(
        f"torch.nn.modules.conv.Conv{axes}d",
        reads="weight bias",
        ops=f"conv{axes}d",
        obstacle=_convolution_obstacle,
        cpu_only=True,
    )
    def forward(self: Any, input: Tensor) -> Tensor:
        pads_with_zeros = self.padding_mode == "zeros" and not isinstance(self.padding, str)
        if not suits_cpu(input, self.weight) or input.dim() != axes + 2 or not pads_with_zeros:
            return self._unpatched_forward(input)
        return op(input, self.weight, self.bias, self.stride, self.padding, self.dilation, self.groups)


for _axes in (1, 2, 3):
    _convolution(_axes)
