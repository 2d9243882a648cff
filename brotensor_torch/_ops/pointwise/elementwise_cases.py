from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._runtime.records import INTEGERS
from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample
from ..._testing.pointwise import aten_benchmark, bad_unary, square, unary, unary_benchmarks


def _positive(x: Tensor) -> Tensor:
    return x.abs() + 0.25


def _clamps(make: Make) -> Iterator[Sample]:
    yield from unary(make, min=-0.5, max=1.25)
    for bounds in ({"min": 0.5}, {"max": 0.5}, {"min": 1.0, "max": -1.0}):
        yield {"x": make(3, 19), **bounds}


def _bad_written(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from bad_unary(make)
    yield "x", {"x": make(19).expand(3, 19)}


def _bad_clamps(bad: Callable[[Make], Iterable[tuple[str, Sample]]], make: Make) -> Iterator[tuple[str, Sample]]:
    yield from bad(make)
    yield "min", {"min": None, "max": None}


def _sums(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 1, 19), "y": make(3, 19), "a": 0.3, "b": -1.7}
    yield {"x": make(3, 600), "y": make(3, 600, dtype=make.mixed), "a": 0.3, "b": -1.7}
    yield {"x": make(), "y": make(0), "a": 1.0, "b": 0.0}


def _bad_sums(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from bad_unary(make)
    yield "y", {"y": make(18)}
    yield "y", {"y": make.below(9, 19)}


def _casts(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "dtype": make.mixed}
    yield {"x": make(), "dtype": make.dtype}
    for dtype in INTEGERS:
        yield {"x": make(3, 50, scale=9).abs(), "dtype": dtype}
        yield {"x": make.below(100, 3, 50, dtype=dtype), "dtype": make.dtype}
    for width in (*SMALL_EDGES, 2100):
        yield {"x": make(width), "dtype": make.mixed}


def _bad_casts(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make(3).to(torch.complex64)}
    yield "dtype", {"dtype": torch.float8_e4m3fn}


def _derivatives(make: Make) -> Iterator[Sample]:
    for function in ("sin", "cos", "rsqrt", "clamp"):
        for order in (1, 2):
            bounds = {"min": 0.5, "max": 1.0} if function == "clamp" else {}
            yield {"grad": make(3, 19), "x": _positive(make(3, 19)), "function": function, "order": order, **bounds}


def _bad_derivatives(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "grad", {"grad": make(3, 18)}
    yield "function", {"function": "log"}
    yield "order", {"order": 3}


def _entry(name: str, samples: Any, benchmarks: tuple[Benchmark, ...], bad: Any = bad_unary, **fields: Any) -> Entry:
    return Entry(name, lambda make: samples(make), bad, benchmarks, typical=1, channels_last=True, **fields)


def _rounded(x: Tensor) -> Tensor:
    return x + (x.round() - x).detach() if x.requires_grad else x.round()


def _function(name: str, prepare: Callable[[Tensor], Tensor] = lambda x: x, **fields: Any) -> Entry:
    function = _rounded if name == "round" else getattr(torch, name)
    return _entry(name, partial(unary, prepare=prepare), unary_benchmarks(lambda x: function(x), prepare), **fields)


def _scale_(x: Tensor, factor: float) -> None:
    x.mul_(factor)


def _clamp_(x: Tensor, min: float, max: float) -> None:
    x.clamp_(min, max)


def _axpby(x: Tensor, y: Tensor, a: float, b: float) -> Tensor:
    return (x * a).add_(y, alpha=b)


def _square_to(dtype: torch.dtype, make: Make) -> Sample:
    return {"x": square(make, 100), "dtype": torch.float32 if dtype == make.dtype else dtype}


_CASTS = tuple(
    aten_benchmark(
        lambda x, dtype: x.to(dtype), partial(_square_to, to), f"1024×1024 to {str(to).removeprefix('torch.')}", of
    )
    for of, to in (
        (torch.float32, torch.bfloat16),
        (torch.float32, torch.float16),
        (torch.float32, torch.int32),
        (torch.bfloat16, torch.float32),
        (torch.int64, torch.float32),
    )
)

ENTRIES = (
    _entry("scale", partial(unary, factor=0.3), unary_benchmarks(lambda x, factor: x * factor, factor=0.3)),
    _entry("scale_", partial(unary, factor=0.3), unary_benchmarks(_scale_, factor=-1.0), _bad_written),
    _entry(
        "clamp",
        _clamps,
        # No value is at a bound, where torch 2.14 passes no gradient and earlier ones do.
        unary_benchmarks(lambda x, min, max: x.clamp(min, max), min=-8.0, max=1e-30),
        partial(_bad_clamps, bad_unary),
    ),
    _entry("clamp_", _clamps, unary_benchmarks(_clamp_, min=-1.0, max=1.0), partial(_bad_clamps, _bad_written)),
    _entry(
        "axpby",
        _sums,
        (aten_benchmark(_axpby, lambda make: {"x": square(make), "y": square(make), "a": 0.9, "b": 0.1}),),
        _bad_sums,
    ),
    _entry("cast", _casts, _CASTS, _bad_casts),
    _function("log", _positive),
    _function("exp", lambda x: x / 2, rounds_in_backward=lambda sample: True),
    _function("round", straight_through=True),
    _function("sin"),
    _function("cos"),
    _function("rsqrt", _positive),
    _entry(
        "threshold_u8",
        partial(unary, threshold=0.5),
        unary_benchmarks(lambda x, threshold: (x > threshold).view(torch.uint8), threshold=0.5),
    ),
    Entry("_elementwise_backward", _derivatives, _bad_derivatives, typical=1, channels_last=True),
)
