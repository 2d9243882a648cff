from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import EDGES, Benchmark, Entry, Make, Sample
from ..._testing.pointwise import aten_benchmark, square


def _nonzero(make: Make, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    """Fit to divide by."""
    t = make(*shape, dtype=dtype)
    return t + t.sign()


def _alpha(name: str, value: float = -1.5) -> Sample:
    return {"alpha": value} if name in ("add", "sub") else {}


def _counts(make: Make, *shape: int, dtype: torch.dtype = torch.int32) -> Tensor:
    return make.below(50, *shape, dtype=dtype) + 1


def _tensors(name: str, make: Make) -> Iterator[Sample]:
    yield {"self": make(2, 1, 19), "other": _nonzero(make, 3, 19), **_alpha(name)}
    for first, second in (
        ((3, 40), (3, 40)),
        ((5, 40), (5, 1)),
        ((), (3, 40)),
        ((3, 40), ()),
        ((), ()),
        ((0, 1), (3,)),
    ):
        yield {"self": make(*first), "other": _nonzero(make, *second)}
    yield {"self": make(3, 600), "other": _nonzero(make, 600, dtype=make.mixed)}
    yield {"self": make(3, 40), "other": _counts(make, 40)}
    yield {"self": _counts(make, 3, 1), "other": _counts(make, 40), **_alpha(name, 3)}
    yield {"self": _counts(make, 3, 40), "other": _counts(make, 3, 40, dtype=torch.int64)}
    if name == "add":
        yield {"self": make(7, 6001), "other": make(7, 1)}  # threads part in the middle of a row
        yield {"self": make(700, 3), "other": make(3)}  # short rows are joined
        yield {"self": make(70, 45), "other": make(45, 70).T}  # read in squares
        yield {"self": make(*[2, 1] * 4), "other": make(*[1, 2] * 4)}  # more dimensions than one launch walks
        for width in EDGES:
            yield {"self": make(2, width), "other": make(width)}


def _bad_self(name: str, make: Make) -> Iterator[tuple[str, Sample]]:
    yield "self", {"self": make(2, 3, 19).to(torch.complex64)}
    if name in ("add", "sub"):
        yield "alpha", {"alpha": True}
    if name == "sub":
        yield "self", {"self": make(2, 3, 19) > 0}


def _bad_tensors(name: str, make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_self(name, make)
    yield "other", {"other": make(3, 18)}
    if name in ("add", "sub"):
        yield "alpha", {"self": _counts(make, 19), "other": _counts(make, 19)}


def _numbers(name: str, make: Make) -> Iterator[Sample]:
    yield {"self": make(2, 3, 19), "other": 0.3, **_alpha(name)}
    yield {"self": make(), "other": 3}


def _bad_numbers(name: str, make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_self(name, make)
    yield "other", {"other": 2j}


def _in_place(name: str, make: Make) -> Iterator[Sample]:
    yield {"self": make(2, 3, 19), "other": _nonzero(make, 3, 1), **_alpha(name)}
    yield {"self": make(3, 600), "other": _nonzero(make, 3, 600, dtype=make.mixed)}


def _bad_in_place(name: str, make: Make) -> Iterator[tuple[str, Sample]]:
    yield "self", {"self": make(19)}
    yield "self", {"self": make(19).expand(3, 19)}
    yield "self", {"self": _counts(make, 3, 19)}
    yield "self", {"self": (rows := make(4, 19))[1:], "other": rows[:3]}


def _into(name: str, make: Make) -> Iterator[Sample]:
    yield {"self": make(2, 1, 19), "other": _nonzero(make, 3, 19), **_alpha(name), "out": make(2, 3, 19)}
    yield {"self": _counts(make, 40), "other": _counts(make, 3, 40), "out": make(3, 40)}


def _bad_into(name: str, make: Make) -> Iterator[tuple[str, Sample]]:
    yield "out", {"out": make(0)}
    yield "out", {"out": _counts(make, 2, 3, 19)}
    yield "out", {"out": (out := make(2, 3, 19)), "other": out[1]}


def _monomials(make: Make) -> Iterator[Sample]:
    rest = {"factor": -1.5, "dtype": make.wide}
    yield {"a": make(2, 3, 19), "b": make(19), "divisor": _nonzero(make, 3, 1), "power": 2, **rest}
    yield {"a": make(3, 19), "b": _counts(make, 19), "divisor": None, "power": 0, **rest}


def _bad_monomials(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "b", {"b": make(18)}
    yield "power", {"power": 0}
    yield "dtype", {"dtype": torch.int32}


def _square(other: tuple[int, ...] | float, make: Make, out: bool = False) -> Sample:
    # Only signs, so that no number of calls in place reaches a subnormal or an infinity.
    sample: Sample = {"self": (x := square(make)), "other": other}
    if isinstance(other, tuple):
        sample["other"] = make(*(x.shape if other == (1024, 1024) else other)).sign()
    return sample | ({"out": square(make)} if out else {})


def _aten(function: Callable[..., Tensor], returns: bool = True) -> Callable[..., Any]:
    def eager(self: Tensor, other: Any, **out: Tensor) -> Tensor | None:
        result = function(self, other, **out)
        return result if returns else None

    return eager


def _broadcasts(name: str) -> Iterator[Benchmark]:
    eager, same = _aten(getattr(torch, name)), partial(_square, (1024, 1024))
    yield aten_benchmark(eager, same)
    yield aten_benchmark(eager, same, dtype=torch.bfloat16)
    yield aten_benchmark(eager, partial(_square, (1024,)), "1024×1024 with a row")
    yield aten_benchmark(eager, partial(_square, (1024, 1)), "1024×1024 with a column")
    if name in ("add", "mul"):
        yield aten_benchmark(
            eager, lambda make: {"self": make(1024, 1), "other": make(1024)}, "a column with a row of 1024"
        )
        yield aten_benchmark(eager, lambda make: {"self": make(349525, 3), "other": make(3)}, "349525×3 with a row")
        yield aten_benchmark(
            eager, lambda make: {"self": _counts(make, 2**20), "other": _counts(make, 2**20)}, dtype=torch.int32
        )
        yield aten_benchmark(eager, partial(_square, (1024,)), "1024×1024 with a row", backward=True)


def _entries(name: str) -> Iterator[Entry]:
    def entry(overload: str, samples: Any, bad: Any, *benchmarks: Benchmark) -> Entry:
        return Entry(
            name + overload,
            lambda make: samples(name, make),
            lambda make: bad(name, make),
            benchmarks,
            typical=1,
            channels_last=True,
        )

    function, in_place = getattr(torch, name), _aten(getattr(Tensor, name + "_"), returns=False)
    same, number = partial(_square, (1024, 1024)), partial(_square, -1.0)
    yield entry(".Tensor", _tensors, _bad_tensors, *_broadcasts(name))
    yield entry(".Scalar", _numbers, _bad_numbers, aten_benchmark(_aten(function), number))
    yield entry(".out", _into, _bad_into, aten_benchmark(_aten(function, returns=False), partial(same, out=True)))
    yield entry("_.Tensor", _in_place, _bad_in_place, aten_benchmark(in_place, same))
    yield entry("_.Scalar", _numbers, _bad_numbers, aten_benchmark(in_place, number))


ENTRIES = (
    *(entry for name in ("add", "sub", "mul", "div") for entry in _entries(name)),
    Entry("_monomial", _monomials, _bad_monomials, typical=1, channels_last=True),
)
