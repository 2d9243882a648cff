from collections.abc import Iterator
from itertools import cycle

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..._testing.images import aten_benchmarks, bad_image, image_entry, images
from . import reference


def _partitions(make: Make) -> Iterator[Sample]:
    for x in images(make):
        yield {"x": x, "window": 2}
    yield {"x": make(1, 3, 14, 21), "window": 7}
    yield {"x": make(2, 3, 1, 1), "window": 1}


def _reversals(make: Make) -> Iterator[Sample]:
    for last, count, window in ((False, 12, 2), (True, 6, 3), (False, 0, 2), (True, 6, 1)):
        windows = make.image(count, 5, window, window, last=last)
        yield {"windows": windows, "window": window, "height": 2 * window, "width": 3 * window}


def _bad_reversals(make: Make) -> Bad:
    yield "windows", {"windows": make(12, 5, 2, 3)}
    yield "windows", {"windows": make(7, 5, 2, 2)}
    yield "window", {"window": 0}
    yield "height", {"height": 5}
    yield "width", {"width": 0}


def _merges(make: Make) -> Iterator[Sample]:
    for x, order in zip(images(make), cycle((False, True, True))):
        yield {"x": x, "channel_major": order}
    yield {"x": make(1, 2, 2, 70)}


def _splits(make: Make) -> Iterator[Sample]:
    for last in (False, True):
        yield {"x": make.image(2, 12, 3, 5, last=last), "channel_major": last}


def _plain(make: Make) -> Iterator[Sample]:
    for x in (*images(make, 5, 7), make(2, 3, 1, 1), make(1, 70, 9, 9)):
        yield {"x": x}


def _sequences(make: Make) -> Iterator[Sample]:
    for sample in _plain(make):
        batch, channels, height, width = sample["x"].shape
        yield {"x": make(batch, height * width, channels), "height": height, "width": width}


def _statistics(make: Make, channels: int, dtype: torch.dtype | None = None) -> Sample:
    return {"mean": make(channels, dtype=dtype), "std": make(channels, dtype=dtype).abs() + 0.5}


def _normalisations(make: Make) -> Iterator[Sample]:
    for x, dtype in zip(images(make), cycle((None, make.mixed))):
        yield {"x": x, **_statistics(make, x.shape[1], dtype)}


def _bad_statistics(make: Make) -> Bad:
    yield "mean", {"mean": make(4)}
    yield "std", {"std": make.below(5, 3)}


def _bytes(make: Make) -> Iterator[Sample]:
    for shape in ((2, 5, 7, 3), (1, 3, 33, 4), (0, 2, 2, 3), (1, 1, 1, 1), (1, 80, 90, 3)):
        yield {"images": make.below(256, *shape, dtype=torch.uint8), **_statistics(make, shape[3]), "dtype": make.dtype}
    pixels = make.below(256, 1, 4, 9, 3, dtype=torch.uint8)
    yield {"images": pixels}
    yield {"images": pixels, "std": make(3, dtype=make.wide).abs() + 0.5, "dtype": make.dtype}
    yield {"images": pixels, "mean": make(3, dtype=make.wide), "dtype": make.dtype}


def _bad_bytes(make: Make) -> Bad:
    yield "images", {"images": make(2, 5, 7, 3)}
    yield "images", {"images": make.below(256, 5, 7, 3, dtype=torch.uint8)}
    yield "dtype", {"dtype": torch.int32}
    yield from _bad_statistics(make)


def _eager_bytes(images: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    x = images.permute(0, 3, 1, 2).to(torch.float32, memory_format=torch.contiguous_format)
    return x.div_(255).sub_(mean[:, None, None]).div_(std[:, None, None])


def _timed_normalisation(last: bool) -> Benchmark:
    def sample(make: Make) -> Sample:
        return {"x": make.image(make.count(8, 1), 3, make.extent(224, 8), 224, last=last), **_statistics(make, 3)}

    return Benchmark(
        "8×3×224×224" + ", channels last" * last, "ImageNet", sample, reference.image_normalize, compiled=False
    )


ENTRIES = (
    image_entry(
        "window_partition",
        _partitions,
        lambda make: iter((*bad_image(make), ("window", {"window": 4}), ("window", {"window": 0}))),
        *aten_benchmarks("windows of 7", "Swin-T", (4, 96, 56, 56), reference.window_partition, window=7),
    ),
    image_entry(
        "window_reverse",
        _reversals,
        _bad_reversals,
        Benchmark(
            "256×96×7×7",
            "Swin-T",
            lambda make: {
                "windows": make(make.count(256, 64), make.extent(96, 2), 7, 7),
                "window": 7,
                "height": 56,
                "width": 56,
            },
            reference.window_reverse,
            compiled=False,
        ),
    ),
    image_entry(
        "spatial_merge",
        _merges,
        lambda make: iter((*bad_image(make), ("x", {"x": make(2, 3, 5, 8)}))),
        *aten_benchmarks(
            "", "Swin-T", (4, 96, 56, 56), lambda x, channel_major: F.pixel_unshuffle(x, 2), channel_major=True
        ),
    ),
    Entry("_spatial_split", _splits, lambda make: iter((("x", {"x": make(2, 6, 3, 5)}),)), channels_last=True),
    image_entry(
        "nchw_to_sequence",
        _plain,
        bad_image,
        aten_benchmarks("", "Stable Diffusion", (2, 320, 64, 64), lambda x: x.flatten(2).mT.contiguous())[0],
        channels_last=False,
    ),
    image_entry(
        "sequence_to_nchw",
        _sequences,
        lambda make: iter((*bad_image(make), ("x", {"height": 6}), ("width", {"width": -7}))),
        Benchmark(
            "2×4096×320",
            "Stable Diffusion",
            lambda make: {"x": make(make.count(2, 1), 4096, make.extent(320, 2)), "height": 64, "width": 64},
            lambda *args: reference.sequence_to_nchw(*args).contiguous(),
            compiled=False,
        ),
        channels_last=False,
    ),
    image_entry(
        "image_normalize",
        _normalisations,
        lambda make: iter((*bad_image(make), *_bad_statistics(make))),
        _timed_normalisation(False),
        _timed_normalisation(True),
    ),
    image_entry(
        "image_u8_to_nchw",
        _bytes,
        _bad_bytes,
        Benchmark(
            "8×224×224×3",
            "ImageNet",
            lambda make: {
                "images": make.below(256, make.count(8, 1), make.extent(224, 8), 224, 3, dtype=torch.uint8),
                **_statistics(make, 3),
            },
            _eager_bytes,
            compiled=False,
        ),
        channels_last=False,
    ),
)
