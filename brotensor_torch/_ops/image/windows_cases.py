from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Entry, Make, Sample
from ..._testing.images import LAYOUTS, aten_benchmarks, bad_image, image_entry, images
from . import reference

MODES = ("reflect", "replicate", "zeros")


def _pads(make: Make) -> Iterator[Sample]:
    for x, mode in zip(images(make), cycle(MODES)):
        yield {"x": x, "padding": [1, 2, 3, 0], "mode": mode}
    for last in LAYOUTS:
        for mode in MODES:
            yield {"x": make.image(1, 3, 5, 7, last=last), "padding": [-2, 6, 4, -1], "mode": mode}
            yield {"x": make.image(1, 3, 5, 7, last=last), "padding": [3, -6, -4, 2], "mode": mode}
    yield {"x": make(2, 3, 1, 1), "padding": [2], "mode": "replicate"}
    yield {"x": make(2, 3, 0, 4), "padding": [1, 1, 2, 0]}
    yield {"x": make(2, 3, 2, 4), "padding": [-1, -3, 0, 0]}
    yield {"x": make(1, 5, 90, 91), "padding": [2], "mode": "reflect"}  # several threads


def _bad_padding(make: Make, count: int = 4) -> Bad:
    yield "padding", {"padding": [1, 2, 3]}
    yield "padding", {"padding": [8, 0, 0, 0][:count]}
    yield "padding", {"padding": [-5, -4, 0, 0][:count]}
    yield "padding", {"padding": [2**40, 0, 0, 0][:count]}
    yield "mode", {"mode": "circular"}


def _signal_pads(make: Make) -> Iterator[Sample]:
    for x, mode in zip(images(make, 1), cycle(MODES)):
        yield {"x": x[:, :, 0], "padding": [3, 1], "mode": mode}
    for mode in MODES:
        yield {"x": make(2, 2, 33), "padding": [-3, 32], "mode": mode}
    yield {"x": make(1, 2, 1), "padding": [4], "mode": "replicate"}


def _slices(make: Make) -> Iterator[Sample]:
    for x in islice(images(make), 6):
        yield {"x": x, "top": 1, "left": 2, "height": 4, "width": 5}
    yield {"x": make(1, 2, 3, 70), "top": 0, "left": 3, "height": 3, "width": 67}
    yield {"x": make(1, 2, 3, 4), "top": 3, "left": 0, "height": 0, "width": 4}


def _bad_slices(make: Make) -> Bad:
    yield from bad_image(make)
    for name, value in (("top", -1), ("left", 9), ("height", 6), ("width", -1)):
        yield name, {name: value}


def _unfoldings(make: Make) -> Iterator[Sample]:
    for x, mode in zip(images(make), cycle(MODES)):
        yield {"x": x, "kernel_size": [2, 3], "stride": [2, 1], "padding": [1, 2, 0, 1], "mode": mode}
    for stride, mode in zip((2, 3, 5), MODES, strict=True):
        yield {"x": make(1, 2, 9, 35), "kernel_size": [3], "stride": [stride], "padding": [4, -1, -2, 3], "mode": mode}
    yield {"x": make(1, 2, 1, 1), "kernel_size": [3], "padding": [1]}
    yield {"x": make(1, 2, 4, 5), "kernel_size": [1], "stride": [2]}
    yield {"x": make(1, 3, 40, 41), "kernel_size": [3]}


def _bad_window(make: Make) -> Bad:
    yield "kernel_size", {"kernel_size": [0, 3]}
    yield "kernel_size", {"kernel_size": [2, 12]}
    yield "stride", {"stride": [1, 0]}


def _foldings(make: Make) -> Iterator[Sample]:
    for sample in islice(_unfoldings(make), 2):
        windows = make(*reference.unfold2d(**sample).shape)
        del sample["x"]
        yield {"windows": windows, "height": 6, "width": 8, **sample}


def _poolings(make: Make) -> Iterator[Sample]:
    for x in images(make):
        yield {"x": x, "kernel_size": [3, 2], "stride": [2, 1], "padding": [1, 1]}
    for last in LAYOUTS:
        for width, stride in ((9, 1), (33, 2), (34, 2), (50, 3), (7, 9)):
            yield {"x": make.image(1, 2, 7, width, last=last), "kernel_size": [3], "stride": [stride], "padding": [1]}
        yield {"x": make.image(2, 3, 5, 7, last=last).round(), "kernel_size": [2]}  # ties
        odd = make.image(1, 3, 6, 19, last=last)
        odd[0, 0], odd[0, 1, 2:4, 3] = -torch.inf, torch.nan
        yield {"x": odd, "kernel_size": [3], "stride": [2], "padding": [1]}
        yield {"x": make.image(2, 43, 21, 22, last=last), "kernel_size": [3], "stride": [2]}
    yield {"x": make(1, 2, 1, 1), "kernel_size": [2], "padding": [1]}


def _bad_poolings(make: Make) -> Bad:
    yield from (*bad_image(make), *_bad_window(make))
    yield "x", {"x": make(2, 3, 0, 8)}
    yield "padding", {"padding": [2, 1]}


def _unpoolings(make: Make) -> Iterator[Sample]:
    for sample in islice(_poolings(make), 2):
        values, indices = reference.max_pool2d(**sample)
        del sample["x"]
        yield {"grad": make(*values.shape), "indices": indices, "height": 6, "width": 8, **sample}


def _pad(x: Tensor, padding: list[int], mode: str = "constant") -> Tensor:
    return F.pad(x, padding, mode)


def _unfold(x: Tensor, kernel_size: Any, stride: Any, padding: Any) -> Tensor:
    return F.unfold(x, kernel_size, 1, padding, stride).view(*x.shape[:2], -1, *x.shape[2:])


def _slice(x: Tensor, top: int, left: int, height: int, width: int) -> Tensor:
    return x[:, :, top : top + height, left : left + width].clone()


def _max_pool(x: Tensor, kernel_size: int, stride: int, padding: int) -> tuple[Tensor, Tensor]:
    return F.max_pool2d(x, kernel_size, stride, padding, return_indices=True)


ENTRIES = (
    image_entry(
        "pad1d",
        _signal_pads,
        lambda make: iter((*bad_image(make), *_bad_padding(make, 2))),
        *aten_benchmarks("reflect", "EnCodec", (1, 64, 24000), _pad, True, padding=[3, 3], mode="reflect"),
    ),
    image_entry(
        "pad2d",
        _pads,
        lambda make: iter((*bad_image(make), *_bad_padding(make))),
        *aten_benchmarks("reflect", "CycleGAN", (1, 256, 64, 64), _pad, True, padding=[1] * 4, mode="reflect"),
        *aten_benchmarks("zeros", "Stable Diffusion's VAE", (1, 128, 128, 128), _pad, padding=[0, 1, 0, 1]),
    ),
    image_entry(
        "slice2d",
        _slices,
        _bad_slices,
        *aten_benchmarks("to 64×64", "SAM", (1, 256, 70, 70), _slice, top=0, left=0, height=64, width=64),
    ),
    image_entry(
        "unfold2d",
        _unfoldings,
        lambda make: iter((*bad_image(make), *_bad_window(make), *_bad_padding(make))),
        *aten_benchmarks("3×3", "VOLO", (1, 192, 28, 28), _unfold, True, kernel_size=3, stride=1, padding=1),
        channels_last=False,
    ),
    Entry(
        "_fold2d",
        _foldings,
        lambda make: iter((("windows", {"height": 9}), ("width", {"width": -1}), *_bad_window(make))),
        channels_last=True,
    ),
    image_entry(
        "max_pool2d",
        _poolings,
        _bad_poolings,
        *aten_benchmarks("3×3 by 2", "ResNet", (4, 64, 112, 112), _max_pool, True, kernel_size=3, stride=2, padding=1),
    ),
    Entry(
        "_max_pool2d_backward",
        _unpoolings,
        lambda make: iter((("grad", {"width": 9}), ("indices", {"indices": make.below(5, 2, 3, 3, 8)}))),
        channels_last=True,
    ),
)
