from collections.abc import Iterator
from functools import partial
from itertools import cycle, islice

import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..._testing.images import LAYOUTS, aten_benchmarks, bad_image, image_entry, images

METHODS: tuple[Sample, ...] = (
    {"mode": "bicubic", "align_corners": True},
    {"mode": "bilinear"},
    {"mode": "nearest"},
    {"mode": "bicubic"},
    {"mode": "nearest-exact"},
    {"mode": "bilinear", "align_corners": True},
    {"mode": "area"},
)


def _interpolations(make: Make) -> Iterator[Sample]:
    for x, method in zip(images(make), cycle(METHODS)):
        yield {"x": x, "size": [9, 5], **method}
    for method in METHODS:
        # Up, down by under two, down by more, from one pixel and to one.
        for i, (shape, size) in enumerate(
            (((3, 11), (7, 33)), ((7, 33), (4, 17)), ((9, 70), (2, 9)), ((1, 1), (9, 8)), ((4, 3), (1, 1)))
        ):
            yield {
                "x": make.image(1, 2, *shape, last=i == 1 and "align_corners" in method),
                "size": list(size),
                **method,
            }
    yield {"x": make.image(1, 130, 3, 20, last=True), "size": [4, 37], "mode": "bicubic"}  # several strips and threads


def _bad_interpolations(make: Make) -> Bad:
    yield from bad_image(make)
    yield "x", {"x": make(2, 3, 0, 8)}
    yield "size", {"size": [0, 5]}
    yield "size", {"size": [9, 5, 1]}
    yield "mode", {"mode": "linear"}
    yield "align_corners", {"mode": "nearest"}


def _resamplings(make: Make) -> Iterator[Sample]:
    for x, mode in zip(images(make, 1), cycle(("linear", "nearest", "nearest-exact", "area"))):
        yield {"x": x[:, :, 0], "length": 11, "mode": mode}
    yield {"x": make(1, 1, 4410), "length": 1600}
    yield {"x": make(1, 2, 1600), "length": 4410}
    yield {"x": make(1, 2, 1), "length": 3}


def _plain(make: Make, least: int = 1) -> Iterator[Sample]:
    yield from ({"x": x} for x in images(make, 5, 7))
    for last in LAYOUTS:
        for height, width in ((least, least), (2, 16), (3, 33)):
            yield {"x": make.image(1, 2, height, width, last=last)}


def _poolings(make: Make) -> Iterator[Sample]:
    for x, size in zip(images(make), cycle(([4, 3], [2, 5], [1]))):
        yield {"x": x, "size": size}
    for last in LAYOUTS:
        for size in ([2, 3], [1, 1], [30, 1], [25, 50]):
            yield {"x": make.image(1, 3, 23, 37, last=last), "size": size}
    yield {"x": make(1, 2, 3, 3), "size": [0, 2]}


def _transposes(make: Make) -> Iterator[Sample]:
    common = {"align_corners": False, "transposed": True}
    yield {"x": make(2, 3, 4, 5), "size": [7, 3], "mode": "bicubic", **common}
    yield {"x": make.image(2, 3, 4, 5, last=True), "size": [9, 10], "mode": "halves", **common}
    yield {"x": make(2, 3, 4, 5), "size": [2, 2], "mode": "halves", **common, "transposed": False}


def _convex(make: Make, x: Tensor, factor: int, **options: str) -> Sample:
    return {"x": x, "weights": make(len(x), 9 * factor**2, *x.shape[2:], scale=2), "factor": factor, **options}


def _convexes(make: Make) -> Iterator[Sample]:
    for x, mode in zip(islice(images(make, 3, 4), 8), cycle(("zeros", "reflect", "replicate"))):
        yield _convex(make, x, 2, mode=mode)
    yield _convex(make, make(1, 2, 5, 7), 8)
    yield _convex(make, make(2, 1, 1, 1), 3, mode="replicate")
    yield _convex(make, make(1, 2, 33, 35), 1)  # several runs
    yield _convex(make, make(1, 0, 2, 2), 2)
    yield _convex(make, make(1, 2, 2, 9), 2) | {"weights": make(1, 36, 2, 9, scale=1e3, dtype=make.mixed)}


def _bad_convexes(make: Make) -> Bad:
    yield "x", {"x": make(3, 4)}
    yield "x", _convex(make, make(1, 2, 1, 4), 2, mode="reflect")
    yield "weights", {"weights": make(2, 9, 3, 4)}
    yield "factor", {"factor": 0}
    yield "mode", {"mode": "constant"}


def _convex_backwards(make: Make) -> Iterator[Sample]:
    for sample in islice(_convexes(make), 2):
        yield {"grad": make(*sample["x"].shape[:2], 6, 8), **sample}


def _eager_convex(x: Tensor, weights: Tensor, factor: int) -> Tensor:
    n, c, h, w = x.shape
    shares = weights.view(n, 1, 9, factor, factor, h, w).softmax(2)
    fine = (shares * F.unfold(x, 3, padding=1).view(n, c, 9, 1, 1, h, w)).sum(2)
    return fine.permute(0, 1, 4, 2, 5, 3).reshape(n, c, factor * h, factor * w)


def _interpolate(x: Tensor, size: int | list[int], mode: str) -> Tensor:
    return F.interpolate(x, size, mode=mode)


ENTRIES = (
    image_entry(
        "interp2d",
        _interpolations,
        _bad_interpolations,
        *aten_benchmarks(
            "bilinear to 224×224", "ImageNet", (1, 3, 480, 640), _interpolate, size=[224, 224], mode="bilinear"
        ),
        *aten_benchmarks(
            "bicubic to 64×64",
            "DINOv2's positions",
            (1, 384, 37, 37),
            _interpolate,
            True,
            size=[64, 64],
            mode="bicubic",
        ),
        same_bits_for_any_strides=False,
    ),
    image_entry(
        "resample1d",
        _resamplings,
        lambda make: iter((*bad_image(make), ("length", {"length": 0}), ("mode", {"mode": "bilinear"}))),
        *aten_benchmarks(
            "to 16384",
            "a vocoder's conditioning",
            (1, 128, 2048),
            lambda x, length: _interpolate(x, length, "linear"),
            length=16384,
        ),
        same_bits_for_any_strides=False,
    ),
    image_entry(
        "upsample_nearest_2x",
        _plain,
        bad_image,
        *aten_benchmarks("", "Stable Diffusion", (1, 640, 32, 32), partial(F.interpolate, scale_factor=2), True),
    ),
    image_entry(
        "upsample_bilinear_2x",
        _plain,
        bad_image,
        *aten_benchmarks("", "DPT", (1, 256, 48, 48), partial(F.interpolate, scale_factor=2, mode="bilinear"), True),
        same_bits_for_any_strides=False,
    ),
    image_entry(
        "downsample_avg_2x",
        lambda make: _plain(make, 2),
        lambda make: iter((*bad_image(make), ("x", {"x": make(2, 3, 1, 8)}))),
        *aten_benchmarks("", "DenseNet", (4, 128, 56, 56), partial(F.avg_pool2d, kernel_size=2), True),
        same_bits_for_any_strides=False,
    ),
    image_entry(
        "adaptive_avg_pool2d",
        _poolings,
        lambda make: iter((*bad_image(make), ("size", {"size": [-1, 3]}))),
        *aten_benchmarks(
            "to 1×1", "ResNet-50", (8, 2048, 7, 7), lambda x, size: F.adaptive_avg_pool2d(x, size), size=[1, 1]
        ),
        *aten_benchmarks(
            "to 6×6", "PSPNet", (1, 512, 60, 60), lambda x, size: F.adaptive_avg_pool2d(x, size), size=[6, 6]
        ),
        same_bits_for_any_strides=False,
    ),
    Entry(
        "_resize", _transposes, lambda make: iter((*bad_image(make), ("size", {"mode": "halves"}))), channels_last=True
    ),
    Entry(
        "convex_upsample",
        _convexes,
        _bad_convexes,
        tuple(
            Benchmark(
                "2×2×55×128, factor 8",
                "RAFT",
                lambda make: _convex(make, make(make.count(2, 1), 2, make.extent(55, 4), make.extent(128, 8)), 8),
                _eager_convex,
                backward=backward,
            )
            for backward in (False, True)
        ),
        channels_last=True,
    ),
    Entry(
        "_convex_upsample_backward",
        _convex_backwards,
        lambda make: iter((*_bad_convexes(make), ("grad", {"grad": make(2, 3, 6, 9)}))),
    ),
)
