"""What the entries of the ops on images share."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from .entry import Bad, Benchmark, Entry, Make, Sample

LAYOUTS = (False, True)


def images(make: Make, height: int = 6, width: int = 8) -> Iterator[Any]:
    """Two typical ones first. Then the channels go either side of each vector and pack, and one size is 0."""
    yield make.image(2, 3, height, width)
    yield make.image(2, 5, height, width, last=True)
    for last in LAYOUTS:
        for batch, channels in ((0, 3), (1, 1), (1, 8), (2, 9), (1, 16), (1, 33)):
            yield make.image(batch, channels, height, width, last=last)


def bad_image(make: Make) -> Bad:
    yield "x", {"x": make(3, 6)}
    yield "x", {"x": make.below(9, 2, 3, 6, 8)}


def sized_image(make: Make, batch: int, channels: int, *rest: int, last: bool = False) -> Tensor:
    """For a benchmark."""
    return make.image(make.count(batch, 1), make.extent(channels, 2), *rest, last=last)


def aten_benchmarks(
    name: str, model: str, shape: tuple[int, ...], eager: Callable[..., Any], backward: bool = False, **arguments: Any
) -> tuple[Benchmark, ...]:
    """Beside the ATen op that does the same, in both layouts, and perhaps with the backward."""

    def case(last: bool, backward: bool = False) -> Benchmark:
        def sample(make: Make) -> Sample:
            return {"x": sized_image(make, *shape, last=last), **arguments}

        title = ", ".join(filter(None, ("×".join(map(str, shape)), name, "channels last" if last else "")))
        return Benchmark(title, model, sample, eager, compiled=False, backward=backward)

    cases = [case(last=False)]
    if len(shape) == 4:
        cases.append(case(last=True))
    if backward:
        cases.append(case(last=False, backward=True))
    return tuple(cases)


def image_entry(
    name: str,
    samples: Callable[[Make], Iterator[Sample]],
    bad: Callable[[Make], Bad],
    *benchmarks: Benchmark,
    channels_last: bool = True,
    **options: Any,
) -> Entry:
    """Of an op whose result keeps the layout of its image."""
    return Entry(name, samples, bad, benchmarks, channels_last=channels_last, **options)
