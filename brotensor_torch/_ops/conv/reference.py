from itertools import product

import torch
from torch import Tensor

from ..reference import Sizes, each, vjps, wide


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
    if weight.numel() > 0 and axes == 1:  # torch's own way to two axes fails in forward mode over a backward
        tall = (1, *steps[0]), (0, *steps[1]), (1, *steps[2]), bool(extra), (0, *geometry[4])
        return torch.convolution(x[:, :, None], weight[:, :, None], shift, *tall, groups)[:, :, 0]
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

    grads = vjps(forward, (x, _expanded(weight, scales)), [grad])
    return tuple(t if wanted else t.new_empty(0) for t, wanted in zip(grads, (wants_x, wants_weight), strict=True))


def deform_conv2d(
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sizes = (1,),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    mask: Tensor | None = None,
) -> Tensor:
    (n, channels, height, width), (outputs, inputs, *taps), size = x.shape, weight.shape, offset.shape[2:]
    groups = offset.shape[1] // (2 * taps[0] * taps[1])
    moves = wide(offset).reshape(n, groups, 1, *taps, 2, *size)
    moves = torch.where(moves.abs() >= 2**40, 2**40, moves)
    whole = moves.detach().floor().nan_to_num(2**40)
    fractions = (moves - whole).unbind(5)

    starts = []  # each [N, groups, 1, kH, kW, rows, columns]
    for d, (step, pad, apart) in enumerate(zip(each(stride, 2), each(padding, 2), each(dilation, 2), strict=True)):
        along = torch.arange(taps[d], device=x.device)[:, None] * apart + torch.arange(size[d], device=x.device) * step
        starts.append(whole.select(5, d).long() - pad + (along[:, None, :, None] if d == 0 else along[:, None]))

    planes, samples = wide(x).reshape(n, groups, channels // groups, height * width), moves.new_zeros(())
    for down, right in product((0, 1), repeat=2):
        y, column = starts[0] + down, starts[1] + right
        inside = (y >= 0) & (y < height) & (column >= 0) & (column < width)
        places = torch.where(inside, y * width + column, 0).flatten(3).expand(-1, -1, planes.shape[2], -1)
        values = torch.where(inside, planes.gather(3, places).unflatten(3, (*taps, *size)), 0)
        samples = samples + values * (fractions[0] if down else 1 - fractions[0]) * (
            fractions[1] if right else 1 - fractions[1]
        )
    if mask is not None:
        samples = samples * wide(mask).reshape(n, groups, 1, *taps, *size)

    parts, depth = channels // inputs, inputs * taps[0] * taps[1]
    sums = wide(weight).reshape(parts, outputs // parts, depth) @ samples.reshape(n, parts, depth, size[0] * size[1])
    return sums.reshape(n, outputs, *size) + (0 if bias is None else wide(bias)[:, None, None])


def _deform_conv2d_backward(
    grad: Tensor,
    x: Tensor,
    offset: Tensor,
    weight: Tensor,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    mask: Tensor | None,
    wants_x: bool,
    wants_weight: bool,
) -> tuple[Tensor, ...]:
    def forward(x: Tensor, offset: Tensor, weight: Tensor, mask: Tensor | None) -> list[Tensor]:
        return [deform_conv2d(x, offset, weight, None, stride, padding, dilation, mask)]

    grads = vjps(forward, (x, offset, weight, mask), [grad])
    return tuple(
        t if wanted else t.new_empty(0) for t, wanted in zip(grads, (wants_x, True, wants_weight, True), strict=True)
    )
