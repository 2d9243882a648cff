from itertools import product

import torch
from torch import Tensor

from ._shared import Sizes, each, pull_backs, wide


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

    grads = pull_backs(forward, (x, offset, weight, mask), [grad])
    return tuple(
        t if wanted else t.new_empty(0) for t, wanted in zip(grads, (wants_x, True, wants_weight, True), strict=True)
    )
