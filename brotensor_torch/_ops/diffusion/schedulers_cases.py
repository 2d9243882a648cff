from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from . import reference

# A sample's tensors, and a function that makes a schedule value near some number.
Case = tuple[Sample, Callable[..., Tensor]]


def _cases(make: Make, third: str = "") -> Iterator[Case]:
    def tensors(*shape: int, last: bool = False) -> Sample:
        return {"x": make.image(*shape, last=last), **{name: make(*shape) for name in ("eps", third) if name}}

    def for_each(batch: int) -> Callable[..., Tensor]:
        return lambda *near: (
            make.exact(near, make.wide) + make(batch, len(near), scale=0.01, dtype=make.wide)
        ).squeeze(1)

    def on_device(*near: float) -> Tensor:
        return make.exact(near, make.wide).squeeze()

    def as_number(*near: float) -> Tensor:
        return torch.tensor(near[0], dtype=torch.float64) if len(near) == 1 else on_device(*near)

    yield tensors(2, 3, 5), for_each(2)
    yield tensors(2, 4, 3, 3, last=True), on_device
    yield tensors(3, 1), as_number
    yield tensors(0, 3), for_each(0)
    yield tensors(7), for_each(7)
    yield tensors(2, 9001), for_each(2)  # several chunks and threads
    yield tensors(2, 33) | {"eps": make(2, 33, dtype=make.mixed)}, as_number


def _ddim(make: Make) -> Iterator[Sample]:
    for i, (sample, value) in enumerate(_cases(make, "noise")):
        sample |= {"alpha_bar": value(0.4), "alpha_bar_prev": value(0.6), "sigma": value(0.3)}
        yield sample | ({}, {"sigma": None, "noise": None}, {"noise": None})[i % 3]
    yield sample | {"alpha_bar_prev": value(1.0), "sigma": value(0.0)}


def _euler(make: Make) -> Iterator[Sample]:
    for sample, value in _cases(make):
        yield sample | {"sigma": value(2.5), "sigma_next": value(1.75)}


def _dpmpp(make: Make) -> Iterator[Sample]:
    for sample, value in _cases(make, "x0_prev"):
        yield sample | {"sigma": value(2.5), "coefficients": value(0.7, 0.45, -0.15)}
    yield sample | {"x0_prev": sample["x"] * torch.nan, "sigma": value(2.5), "coefficients": value(0.7, 0.3, 0)}


def _bad(make: Make, value: str, *others: tuple[str, Any]) -> Bad:
    yield "x", {"x": make()}
    yield "eps", {"eps": make(2, 3, 1)}
    yield value, {value: make(3)}
    yield value, {value: make.below(5, 2)}
    yield from ((name, {name: wrong}) for name, wrong in others)


def _entry(name: str, samples: Any, bad: Any, tensors: tuple[str, ...], **values: Any) -> Entry:
    def timed(make: Make) -> Sample:
        schedule = {name: make.exact(value, torch.float32) for name, value in values.items()}
        return {name: make(make.count(1, large=16), 4, make.extent(128, 8), 128) for name in tensors} | schedule

    case = Benchmark("1×4×128×128", "Stable Diffusion XL", timed, getattr(reference, name), compiled=False)
    return Entry(name, samples, bad, (case,), channels_last=True)


ENTRIES = (
    _entry(
        "ddim_step",
        _ddim,
        lambda make: _bad(make, "alpha_bar_prev", ("sigma", None), ("noise", make(2))),
        ("x", "eps", "noise"),
        alpha_bar=0.4,
        alpha_bar_prev=0.6,
        sigma=0.3,
    ),
    _entry("euler_step", _euler, lambda make: _bad(make, "sigma"), ("x", "eps"), sigma=2.5, sigma_next=1.75),
    _entry(
        "dpmpp_2m_step",
        _dpmpp,
        lambda make: _bad(make, "sigma", ("coefficients", make(2)), ("x0_prev", make(2))),
        ("x", "eps", "x0_prev"),
        sigma=2.5,
        coefficients=[0.7, 0.45, -0.15],
    ),
)
