import torch
from torch import Tensor

from ._shared import Sizes, each, pull_backs, wide


def _convolve(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    extra: Sizes,
) -> Tensor:
    """It is transposed if there is an output padding."""
    x, axes = wide(x), x.dim() - 2
    steps = each(stride, axes), each(padding, axes), each(dilation, axes)
    shift, weight = None if bias is None else bias.to(x.dtype), weight.to(x.dtype)
    geometry = *steps, bool(extra), each(extra or 0, axes)
    if weight.numel() > 0:
        return torch.convolution(x, weight, shift, *geometry, groups)
    # torch mishandles a weight with no channels in or out. One filter of zeros gives the size, and the sums the graph.
    nothing = weight.new_zeros(1, 1, *weight.shape[2:]) + weight.sum()
    y = torch.convolution(x.sum(1, keepdim=True), nothing, None, *geometry, 1)
    y = y.expand(-1, weight.shape[1] * groups if extra else len(weight), *[-1] * axes)
    return y if shift is None else y + shift.view(-1, *[1] * axes)


def _expanded(weight: Tensor, scales: Tensor | None) -> Tensor:
    return weight if scales is None else weight * wide(scales).view(len(scales), *[1] * (weight.dim() - 1))


def conv2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    return _convolve(x, weight, bias, stride, padding, dilation, groups, ())


def conv_transpose2d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    output_padding: Sizes = (0,),
    groups: int = 1,
    dilation: Sizes = (1,),
) -> Tensor:
    return _convolve(x, weight, bias, stride, padding, dilation, groups, each(output_padding, 1))


def conv2d_int8w(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    groups: int = 1,
) -> Tensor:
    return conv2d(x, _expanded(weight, scales), bias, stride, padding, dilation, groups)


conv1d = conv3d = conv2d
conv1d_int8w = conv3d_int8w = conv2d_int8w
conv_transpose1d = conv_transpose2d


def _conv_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    scales: Tensor | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    groups: int,
    output_padding: Sizes,
    wants_x: bool,
    wants_weight: bool,
) -> tuple[Tensor, ...]:
    def forward(x: Tensor, weight: Tensor) -> list[Tensor]:
        return [_convolve(x, weight, None, stride, padding, dilation, groups, output_padding)]

    grads = pull_backs(forward, (x, _expanded(weight, scales)), [grad])
    return tuple(t if wanted else t.new_empty(0) for t, wanted in zip(grads, (wants_x, wants_weight), strict=True))
