import math
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..._testing.tolerance import ARITHMETIC_ERROR
from . import reference


def _call(
    make: Make, shape: tuple[int, ...], outputs: int, taps: tuple[int, int], last: bool = False, **options: Any
) -> Sample:
    weight = make(outputs, shape[1], *taps, scale=math.prod((shape[1], *taps)) ** -0.5)
    return {"x": make.image(*shape, last=last), "weight": weight, "styles": make(*shape[:2]) + 1, **options}


def _calls(make: Make) -> Iterator[Sample]:
    yield _call(make, (2, 3, 4, 5), 4, (3, 2), demodulate=True, padding=1, eps=0.1)
    yield _call(make, (2, 5, 3, 3), 3, (1, 1), True, demodulate=False)
    yield _call(make, (0, 3, 4, 5), 4, (3, 3))
    yield _call(make, (2, 3, 1, 1), 4, (3, 3), padding=1)
    for batch, demodulate in ((1, True), (1, False), (3, True)):
        yield _call(make, (batch, 4, 20, 21), 3, (3, 3), batch == 3, demodulate=demodulate)
    mixed = _call(make, (2, 9, 4, 5), 4, (3, 3))
    yield mixed | {name: mixed[name].to(make.mixed) for name in ("weight", "styles")}
    # Without demodulation's help, these sums would overflow float16.
    yield mixed | {"x": mixed["x"] * 100, "weight": mixed["weight"] * 1000, "styles": mixed["styles"] * 1000}


def _bad(make: Make) -> Bad:
    yield "x", {"x": make(3, 4, 5)}
    yield "weight", {"weight": make(4, 2, 3, 2)}
    yield "weight", {"weight": make(4, 3, 9, 2)}
    yield "styles", {"styles": make(3)}
    yield "padding", {"padding": -1}
    yield "eps", {"eps": -1.0}


def _grouped(x: Tensor, weight: Tensor, styles: Tensor, padding: int) -> Tensor:
    """Each sample is a group, with filters of its own."""
    filters = weight * styles[:, None, :, None, None]
    filters = filters * (filters.square().sum((2, 3, 4), keepdim=True) + 1e-8).rsqrt()
    return F.conv2d(x.flatten(0, 1)[None], filters.flatten(0, 1), padding=padding, groups=len(x)).view(
        len(x), -1, *x.shape[2:]
    )


def _timed(shape: tuple[int, ...], backward: bool = False) -> Benchmark:
    return Benchmark(
        "×".join(map(str, shape)),
        "StyleGAN2",
        lambda make: _call(make, shape, shape[1], (3, 3), padding=1),
        _grouped,
        compiled=False,
        backward=backward,
        flops=(54 if backward else 18) * math.prod(shape) * shape[1],
    )


def _size_of_a_long_sum(sample: Sample) -> float:
    """ATen adds a filter's n terms in turn. If they repeat, so do the roundings, up to n times 2^-24 of the sum."""
    terms = math.prod(sample["weight"].shape[1:])
    if terms <= 1024:
        return 0.0
    exact: Sample = {
        name: value.double().cpu() if isinstance(value, Tensor) else value for name, value in sample.items()
    }
    result = reference.modulated_conv2d(**exact).nan_to_num(0, 0, 0)
    return terms * 2**-24 / ARITHMETIC_ERROR * float(result.abs().max()) if result.numel() else 0.0


ENTRIES = (
    Entry(
        "modulated_conv2d",
        _calls,
        _bad,
        (_timed((4, 512, 16, 16)), _timed((4, 512, 16, 16), True), _timed((1, 64, 256, 256))),
        channels_last=True,
        always_by_aten=lambda sample: True,
        same_bits_for_any_strides=False,
        intermediate_size=_size_of_a_long_sum,
        roundings=lambda sample: 3,  # the scaled input, the filters and the sums
    ),
)
