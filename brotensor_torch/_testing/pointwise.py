"""What the entries of the pointwise families share."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .entry import Benchmark, Make, Sample

MILLION = "a million elements"


def unary(make: Make, prepare: Callable[[Tensor], Tensor] = lambda x: x, **arguments: Any) -> Iterator[Sample]:
    """The engines are the same for every formula, so only a few ops sweep their edges."""
    for shape in ((2, 3, 19), (), (0, 5), (2100,)):
        yield {"x": prepare(make(*shape, scale=2)), **arguments}


def bad_unary(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make.below(9, 2, 3, 19)}


def square(make: Make, scale: float = 1.0) -> Tensor:
    return make(make.count(1024, 4), 1024, scale=scale)


def aten_benchmark(
    eager: Callable[..., Any],
    sample: Callable[[Make], Sample],
    name: str = "1024×1024",
    dtype: torch.dtype = torch.float32,
    backward: bool = False,
) -> Benchmark:
    """A case beside the ATen op that does the same."""
    return Benchmark(name, MILLION, sample, eager, dtype, compiled=False, backward=backward)


def unary_benchmarks(
    eager: Callable[..., Any], prepare: Callable[[Tensor], Tensor] = lambda x: x, **arguments: Any
) -> tuple[Benchmark, ...]:
    def sample(make: Make) -> Sample:
        return {"x": prepare(square(make)), **arguments}

    return aten_benchmark(eager, sample), aten_benchmark(eager, sample, dtype=torch.bfloat16)
