from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import EDGES, Benchmark, Entry, Make, Sample
from ..._testing.pointwise import aten_benchmark, bad_unary, square, unary, unary_benchmarks
from ..reference import ACTIVATIONS


def _gated(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "other": make(2, 3, 19)}
    yield {"x": make(2, 3, 22)}
    yield {"x": make(), "other": make()}
    yield {"x": make(0, 6)}
    yield {"x": make(3, 600), "other": make(3, 600, dtype=make.mixed)}
    yield {"x": make(4, 50, scale=40), "other": make(4, 50)}  # exp overflows


def _gated_and_edges(make: Make) -> Iterator[Sample]:
    yield from _gated(make)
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
    yield {"grad": make(200, 24), "x": make(200, 48), "other": None}  # a GPU's dense path


def _geglu_backwards(make: Make) -> Iterator[Sample]:
    for exact in (True, False):
        for sample in _gated_backwards(make):
            yield sample | {"exact": exact}


def _derivatives(make: Make) -> Iterator[Sample]:
    for order in (1, 2):
        for activation in (*reversed(ACTIVATIONS), "tanh", "sigmoid", "elu", "leaky_relu"):
            parameter = {"parameter": 0.3} if activation in ("elu", "leaky_relu") else {}
            yield {
                "grad": make(3, 19),
                "x": make(3, 19, scale=3),
                "activation": activation,
                "order": order,
                **parameter,
            }


def _bad_grad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "grad", {"grad": make(3, 18)}


def _bad_derivatives(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_grad(make)
    yield "activation", {"activation": "swish"}
    yield "order", {"order": 3}


def _eager(x: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return F.silu(a) * b


def _wide(make: Make) -> Sample:
    return {"x": make(make.count(256, 1), 16384)}


def _activation(name: str, eager: Callable[..., Tensor], saves_result: bool = False, **parameter: Any) -> Entry:
    def samples(make: Make) -> Iterator[Sample]:
        yield from unary(make, **parameter)
        yield {"x": make(4, 50, scale=40)}  # exp overflows

    def peer(x: Tensor) -> Tensor:
        return eager(x)

    training = aten_benchmark(peer, lambda make: {"x": square(make)}, backward=True)
    return Entry(
        name,
        samples,
        bad_unary,
        (*unary_benchmarks(peer), *[training] * (name in ("relu", "silu", "gelu_exact"))),
        typical=1,
        channels_last=True,
        rounds_in_backward=lambda sample: saves_result,
    )


def _geglu(name: str, approximate: str) -> Entry:
    def eager(x: Tensor) -> Tensor:
        a, b = x.chunk(2, -1)
        return a * F.gelu(b, approximate=approximate)

    case: Any = partial(
        Benchmark, "1024×5120", "Stable Diffusion 1.5", lambda make: {"x": make(make.count(1024, 1), 5120)}, eager
    )
    benchmarks = (case(), case(torch.bfloat16), case(backward=True))
    return Entry(name, _gated, _bad_gated, benchmarks)


ENTRIES = (
    _activation("relu", F.relu),
    _activation("tanh", torch.tanh, saves_result=True),
    _activation("sigmoid", torch.sigmoid, saves_result=True),
    _activation("silu", F.silu),
    _activation("gelu", ACTIVATIONS["gelu"]),
    _activation("gelu_exact", F.gelu),
    _activation("quick_gelu", ACTIVATIONS["quick_gelu"]),
    _activation("elu", F.elu, alpha=0.7),
    _activation("leaky_relu", F.leaky_relu, negative_slope=0.2),
    _geglu("geglu", "tanh"),
    _geglu("geglu_exact", "none"),
    Entry(
        "swiglu",
        _gated_and_edges,
        _bad_gated,
        (
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager),
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager, torch.bfloat16),
            Benchmark("256×16384", "Llama-3.2-1B", _wide, _eager, backward=True),
        ),
    ),
    Entry("_swiglu_backward", _gated_backwards, _bad_grad),
    Entry("_geglu_backward", _geglu_backwards, _bad_grad),
    Entry("_activation_backward", _derivatives, _bad_derivatives, channels_last=True),
)
