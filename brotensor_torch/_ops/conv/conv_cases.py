import math
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from . import reference


def _call(
    make: Make,
    kind: str,
    shape: tuple[int, ...],
    outputs: int,
    taps: tuple[int, ...],
    last: bool = False,
    **options: Any,
) -> Sample:
    """`kind` is what follows "conv" in the op's name, without the axes."""
    channels, groups = shape[1], options.get("groups", 1)
    filters = (channels, outputs // groups) if kind == "_transpose" else (outputs, channels // groups)
    scale = math.prod((channels // groups, *taps)) ** -0.5
    sample = {"x": make.image(*shape, last=last), "weight": make(*filters, *taps, scale=scale)}
    if kind == "_int8w":
        sample["weight"] = (make.below(255, *filters, *taps) - 127).to(torch.int8)
        sample["scales"] = make(outputs, scale=scale / 64, dtype=torch.float32)
    return sample | {"bias": make(outputs), **options}


def _calls(kind: str, axes: int, make: Make) -> Iterator[Sample]:
    size, taps, call = (4, 5, 7)[-axes:], (2, 3, 2)[:axes], partial(_call, make, kind)
    steps: Sample = {
        "stride": [2, 1, 3][:axes],
        "padding": [1, 0, 2][:axes],
        "dilation": [1, 1, 2][-axes:],
        "groups": 2,
    }
    if kind == "_transpose":
        steps["output_padding"] = [1, 0][:axes]
    yield call((2, 4, *size), 6, taps, **steps)
    yield call((2, 3, *size), 5, taps, last=True)
    yield call((0, 3, *size), 5, taps, last=True)
    yield call((1, 8, *size), 8, taps, groups=8, padding=[1]) | {"bias": None}
    yield call((1, 3, *size), 1, (1,) * axes, last=True)
    yield call((1, 3, *[1] * axes), 2, (3,) * axes, padding=[1])
    if axes == 2 and kind != "_transpose":  # Winograd's tiles, chunks, panels and blocks of channels
        yield call((2, 35, 9, 23), 67, (3, 3), padding=[1, 2])
        yield call((1, 17, 3, 103), 18, (3, 3), last=True) | {"bias": None}
    if axes == 3:  # a single clip, which ATen would not hand to oneDNN
        yield call((1, 6, 5, 8, 87), 3, taps, stride=[2, 3, 7], padding=[0, 1, 2])
        yield call((1, 6, 5, 8, 87), 3, taps, last=True, stride=[2, 3, 7])
    mixed = call((1, 17, *size), 9, taps, last=True)
    yield mixed | {name: mixed[name].to(make.mixed) for name in ("weight", "bias") if mixed[name].is_floating_point()}


def _bad(kind: str, axes: int, make: Make) -> Bad:
    weight = next(_calls(kind, axes, make))["weight"]
    yield "x", {"x": make(4, 5)}
    yield "x", {"x": make(2, 4, *[0] * axes)}
    yield "weight", {"weight": weight[0]}
    yield "weight", {"weight": weight[:2] if kind == "_transpose" else weight[:, :1]}
    yield "weight", {"weight": weight.to(torch.int32)}
    yield "bias", {"bias": make(5)}
    yield "stride", {"stride": [0]}
    yield "padding", {"padding": [-1]}
    yield "dilation", {"dilation": [1] * 4}
    yield "groups", {"groups": 3}
    if kind == "_transpose":
        yield "output_padding", {"output_padding": [2]}
        yield "padding", {"padding": [20]}
    else:
        yield "weight", {"dilation": [20]}
    if kind == "_int8w":
        yield "scales", {"scales": make(5)}


def _backwards(make: Make) -> Iterator[Sample]:
    for_winograd = _call(make, "", (1, 5, 4, 6), 3, (3, 3))
    for sample, wants_weight in zip((*islice(_calls("", 2, make), 2), for_winograd), (True, False, False), strict=True):
        grad = make(*reference.conv2d(**sample).shape)
        del sample["bias"]
        defaults = {"scales": None, "stride": [1], "padding": [0], "dilation": [1], "groups": 1, "output_padding": []}
        yield {"grad": grad} | defaults | sample | {"wants_x": True, "wants_weight": wants_weight}


def _expanding(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor, **options: Any) -> Tensor:
    values = weight * scales.view(-1, *[1] * (x.dim() - 1))
    return getattr(F, f"conv{x.dim() - 2}d")(x, values.to(x.dtype), bias, **options)


def _benchmarks(kind: str, axes: int) -> Iterator[Benchmark]:
    model, shape = {
        1: ("HiFi-GAN", (1, 256, 2048)),
        2: ("Stable Diffusion", (1, 320, 32, 32)),
        3: ("R3D", (1, 64, 8, 28, 28)),
    }[axes]
    taps, options = (3,) * axes, {"padding": 1}
    if kind == "_transpose":
        taps, options = (4,) * axes, {"stride": 2, "padding": 1}
    eager = _expanding if kind == "_int8w" else getattr(F, f"conv{kind}{axes}d")
    flops = 2 * math.prod((*shape, shape[1], *taps))

    def sample(make: Make, last: bool) -> Sample:
        channels = make.extent(shape[1], 16)
        return _call(
            make,
            kind,
            (make.count(1), channels, *(make.extent(n, 8) for n in shape[2:])),
            channels,
            taps,
            last,
            **options,
        )

    def case(last: bool = False, backward: bool = False, dtype: torch.dtype = torch.float32) -> Benchmark:
        return Benchmark(
            f"{'×'.join(map(str, shape))}, {'×'.join(map(str, taps))} taps" + ", channels last" * last,
            model,
            partial(sample, last=last),
            eager,
            dtype,
            compiled=False,
            backward=backward,
            flops=flops * (3 if backward else 1),
        )

    yield case()
    if (kind, axes) == ("", 2):
        yield from (case(last=True), case(backward=True), case(dtype=torch.bfloat16))


def _entry(kind: str, axes: int) -> Entry:
    packed = kind == "_int8w"
    return Entry(
        f"conv{axes}d_int8w" if packed else f"conv{kind}{axes}d",
        lambda make: _calls(kind, axes, make),
        lambda make: _bad(kind, axes, make),
        tuple(_benchmarks(kind, axes)),
        **_BY_ATEN,
    )


_BY_ATEN: dict[str, Any] = {
    "channels_last": True,
    "always_by_aten": lambda sample: True,
    "same_bits_for_any_strides": False,
    "roundings": lambda sample: 1,  # ATen's half kernels may round the sums before they add the bias
}

ENTRIES = (
    *(_entry(kind, axes) for kind in ("", "_int8w") for axes in (1, 2, 3)),
    *(_entry("_transpose", axes) for axes in (1, 2)),
    Entry(
        "_conv_backward",
        _backwards,
        lambda make: iter((("grad", {"grad": make(2, 6, 3, 9)}), ("groups", {"groups": 0}))),
        **_BY_ATEN,
    ),
)
