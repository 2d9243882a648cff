import importlib.util
from collections.abc import Iterator
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample


def _call(
    make: Make,
    shape: tuple[int, ...],
    outputs: int,
    taps: tuple[int, int],
    moving: int = 1,
    groups: int = 1,
    last: bool = False,
    **steps: Any,
) -> Sample:
    """`moving` groups of channels have offsets of their own."""
    x, count = make.image(*shape, last=last), moving * taps[0] * taps[1]
    weight = make(outputs, shape[1] // groups, *taps, scale=(shape[1] * taps[0] * taps[1]) ** -0.5)
    size = F.conv2d(torch.empty(1, 1, *shape[2:]), torch.empty(1, 1, *taps), None, **steps).shape[2:]
    offset, mask = make(shape[0], 2 * count, *size, scale=1.5), make(shape[0], count, *size)
    return {"x": x, "offset": offset, "weight": weight, "bias": make(outputs), **steps, "mask": mask}


def _calls(make: Make) -> Iterator[Sample]:
    yield _call(make, (2, 6, 5, 6), 4, (2, 3), 3, 2, stride=[2, 1], padding=[1, 2], dilation=[1, 2])
    yield _call(make, (1, 3, 4, 5), 2, (3, 2), last=True) | {"bias": None, "mask": None}
    yield _call(make, (0, 3, 4, 5), 2, (3, 3))
    yield _call(make, (1, 2, 1, 1), 3, (3, 3), padding=[1])
    yield _call(make, (33, 2, 3, 3), 2, (2, 2))
    yield _call(make, (1, 4, 3, 3), 4, (2, 2), 4, 4)
    for channels in (8, 17, 40, 264):
        yield _call(make, (1, channels, 3, 4), 5, (2, 2), 2 - channels % 2, last=channels == 40)
    far = _call(make, (1, 3, 4, 5), 2, (2, 2))
    far["offset"][0, :4, 1, 1] = make.exact([6e4, -torch.inf, -50, torch.inf], make.dtype)
    far["offset"][0, :, 0] = 0
    yield far
    yield far | {name: far[name].to(make.mixed) for name in ("offset", "weight", "bias", "mask")}
    yield _call(make, (1, 32, 12, 12), 3, (3, 3), padding=[1])  # several threads


def _bad(make: Make) -> Bad:
    yield "x", {"x": make(6, 5, 6)}
    yield "offset", {"offset": make(2, 48, 3, 6)}
    yield "offset", {"offset": make(2, 36, 3, 5)}
    yield "weight", {"weight": make(4, 4, 2, 3)}
    yield "weight", {"weight": make(4, 3, 9, 3)}
    yield "stride", {"stride": [0, 1]}
    yield "mask", {"mask": make(2, 6, 3, 6)}


def _backwards(make: Make) -> Iterator[Sample]:
    for sample, wants in zip(islice(_calls(make), 2), (True, False), strict=True):
        del sample["bias"]
        grad = make(len(sample["x"]), len(sample["weight"]), *sample["offset"].shape[2:])
        yield (
            {"grad": grad, "stride": [1], "padding": [0], "dilation": [1]}
            | sample
            | {"wants_x": wants, "wants_weight": wants}
        )


def _by_grid_sample(
    x: Tensor, offset: Tensor, weight: Tensor, bias: Tensor, padding: list[int], mask: Tensor
) -> Tensor:
    """For 3×3 taps on a square that keeps its size."""
    n, channels, size, _ = x.shape
    places, taps = torch.arange(size, device=x.device), torch.arange(9, device=x.device)[:, None, None]
    moves = offset.float().view(n, 9, 2, size, size)
    grid = torch.stack(
        [moves[:, :, 1] + (taps % 3 - 1 + places), moves[:, :, 0] + (taps // 3 - 1 + places[:, None])], -1
    )
    samples = F.grid_sample(x.float(), grid.flatten(1, 2) * (2 / (size - 1)) - 1, align_corners=True).to(x.dtype)
    return F.conv2d(
        (samples.view(n, channels, 9, size, size) * mask[:, None]).flatten(1, 2),
        weight.flatten(1)[..., None, None],
        bias,
    )


def _torchvision(*args: Any, **kwargs: Any) -> Tensor:
    return importlib.import_module("torchvision.ops").deform_conv2d(*args, **kwargs | {"padding": 1})


def _timed(make: Make) -> Sample:
    channels, side = make.extent(64, 16), make.extent(64, 8)
    sample = _call(make, (make.count(1), channels, side, side), channels, (3, 3), padding=[1])
    # The slope jumps at a whole pixel, and peers round positions, so none may be close to one.
    return sample | {"offset": (sample["offset"] * 8).round() / 8 + 1 / 16}


ENTRIES = (
    Entry(
        "deform_conv2d",
        _calls,
        lambda make: iter((*_bad(make), ("bias", {"bias": make(6)}))),
        tuple(
            Benchmark(
                "1×64×64×64, 3×3 taps",
                "EDVR",
                _timed,
                _by_grid_sample,
                compiled=False,
                peers={"torchvision": _torchvision} if importlib.util.find_spec("torchvision") else {},
                backward=backward,
                flops=(6 if backward else 2) * 64**4 * 9,
            )
            for backward in (False, True)
        ),
        channels_last=True,
        rounds_on_gpu=lambda sample: True,
    ),
    Entry(
        "_deform_conv2d_backward",
        _backwards,
        lambda make: iter((*_bad(make), ("grad", {"grad": make(2, 4, 3, 5)}))),
        channels_last=True,
        same_bits_for_any_strides=False,
    ),
)
