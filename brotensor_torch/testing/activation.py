from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference._shared import ACTIVATIONS
from ._entry import EDGES, Benchmark, Entry, Make, Sample


def _gated(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "other": make(2, 3, 19)}
    yield {"x": make(2, 3, 22)}
    yield {"x": make(), "other": make()}
    yield {"x": make(0, 6)}
    yield {"x": make(3, 600), "other": make(3, 600, dtype=make.mixed)}
    yield {"x": make(4, 50, scale=40), "other": make(4, 50)}  # exp overflows
    yield {"x": make(7, 6002)}  # threads part in the middle of a row
    yield {
        "x": make(*[2] * 8).permute(*range(7, -1, -1)),
        "other": make(*[2] * 8),
    }  # more dimensions than one launch walks
    for width in EDGES:
        yield {"x": make(3, 2 * width)}


def _bad_gated(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"other": None}
    yield "x", {"x": make(), "other": None}
    yield "x", {"x": make.below(9, 2, 3, 19)}
    yield "other", {"other": make(19)}
    yield "other", {"other": make.below(9, 2, 3, 19)}


def _gated_backwards(make: Make) -> Iterator[Sample]:
    yield {"grad": make(2, 3, 19), "x": make(2, 3, 19), "other": make(2, 3, 19)}
    yield {"grad": make(3, 11), "x": make(3, 22), "other": None}


def _derivatives(make: Make) -> Iterator[Sample]:
    for activation in reversed(ACTIVATIONS):
        yield {"grad": make(3, 19), "x": make(3, 19, scale=3), "activation": activation, "order": 1}
    for activation in ACTIVATIONS:
        yield {"grad": make(3, 19), "x": make(3, 19, scale=3), "activation": activation, "order": 2}


def _bad_grad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "grad", {"grad": make(3, 18)}


def _bad_derivatives(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_grad(make)
    yield "activation", {"activation": "tanh"}
    yield "order", {"order": 3}


def _eager(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def _wide(make: Make) -> Sample:
    return {"x": make(256, 16384)}


ENTRIES = (
    Entry(
        "swiglu",
        _gated,
        _bad_gated,
        (
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager),
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager, torch.bfloat16),
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager, backward=True),
        ),
        differentiable=("x", "other"),
    ),
    Entry("_swiglu_backward", _gated_backwards, _bad_grad),
    Entry("_activation_backward", _derivatives, _bad_derivatives),
)
