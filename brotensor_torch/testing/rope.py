from collections.abc import Iterator

import torch
from torch import Tensor

from ._entry import SMALL_EDGES, Benchmark, Entry, Make, Sample


def _tables(make: Make, *shape: int, dtype: torch.dtype | None = None) -> Sample:
    angles = make(*shape, scale=3, dtype=make.wide)
    return {"cos": angles.cos().to(dtype or make.dtype), "sin": angles.sin().to(dtype or make.dtype)}


def _samples(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 2, 21), **_tables(make, 2, 3, 9), "interleaved": True}
    yield {"x": make(2, 3, 2, 16), **_tables(make, 3, 8)}
    yield {"x": make(2, 3, 2, 64), **_tables(make, 1, 3, 16, dtype=make.mixed)}
    yield {"x": make(2, 0, 2, 8), **_tables(make, 0, 4)}
    yield {"x": make(2, 70, 3, 128), **_tables(make, 70, 64)}  # several threads
    for pairs in SMALL_EDGES:
        for interleaved in (False, True):
            yield {"x": make(1, 2, 3, 2 * pairs + pairs % 3), **_tables(make, 2, pairs), "interleaved": interleaved}


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make(3, 2, 21)}
    yield "cos", _tables(make, 3, 11)
    yield "cos", _tables(make, 4, 9)
    yield "cos", _tables(make, 3, 3, 9)
    yield "cos", _tables(make, 9)
    yield "sin", {"sin": make(3, 9)}
    yield "sin", {"sin": make.below(2, 2, 3, 9)}


def _eager(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def _prefill(make: Make) -> Sample:
    return {"x": make(1, 512, 32, 128), **_tables(make, 512, 64)}


ENTRIES = (
    Entry(
        "rope_apply",
        _samples,
        _bad,
        (
            Benchmark("512 tokens, 32 heads of 128", "Llama-3-8B", _prefill, _eager),
            Benchmark("512 tokens, 32 heads of 128", "Llama-3-8B", _prefill, _eager, torch.bfloat16),
        ),
        differentiable=("x",),
        twice_differentiable=True,
    ),
)
