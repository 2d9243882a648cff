from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample

_KEY = [-7, -3]  # the counter's lower half wraps around


def _alike(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """Another generator agrees in its mean and spread."""
    return all(abs(f(ours.float()) - f(theirs.float())) < 6 / ours.numel() ** 0.5 for f in (torch.mean, torch.std))


def _entry(
    name: str, eager: Callable[..., Tensor], *variants: Sample, bad: tuple[tuple[str, Sample], ...] = ()
) -> Entry:
    def samples(make: Make) -> Iterator[Sample]:
        common = {"rng": make.exact(_KEY), "dtype": make.dtype}
        for size in ([2, 3, 19], [], [0, 4], [1], [8], [127], [1025], [9000]):
            yield common | {"size": size} | variants[0]
        yield from (common | {"size": [300]} | variant for variant in variants[1:])

    def bads(make: Make) -> Bad:
        yield "rng", {"rng": make(2)}
        yield "rng", {"rng": make.exact([1, 2, 3])}
        yield "size", {"size": [2, -1]}
        yield "dtype", {"dtype": torch.complex64}
        yield from bad

    def peer(rng: Tensor, size: list[int], *rest: Any) -> Tensor:
        *parameters, dtype = rest
        return eager(torch.empty(size, dtype=dtype, device=rng.device), *parameters)

    def timed(make: Make) -> Sample:
        return {"rng": make.exact(_KEY), "size": [make.count(2**22, 4096)]} | variants[0] | {"dtype": make.dtype}

    case = Benchmark("4M values", "a batch of latents", timed, peer, compiled=False, agree=_alike)
    # A normal value is worked out from a probability, so its error does not shrink with it.
    size = 1.0 if name.startswith("randn") else 0.0
    return Entry(name, samples, bads, (case,), typical=1, intermediate_size=lambda sample: size)


def _weights(make: Make) -> Iterator[Sample]:
    yield {"weight": make(5, 3, 2), "rng": make.exact(_KEY), "gain": 2.0}
    for shape in ((4, 33), (0, 3), (100, 90)):
        yield {"weight": make(*shape), "rng": make.exact([1, 2])}


def _bad_weights(make: Make) -> Bad:
    yield "weight", {"weight": make(5)}
    yield "weight", {"weight": make(5).expand(3, 5)}
    yield "rng", {"rng": make.exact([1])}
    yield "gain", {"gain": -1.0}


def _eager_xavier(weight: Tensor, rng: Tensor) -> None:
    torch.nn.init.xavier_uniform_(weight)


_INTERVALS = (
    (-2.0, 2.0),
    (5.0, 6.0),
    (-torch.inf, -40.0),
    (0.0, torch.inf),
    (-0.01, 0.02),
    (-100.0, 100.0),
    (900.0, 990.0),
)

ENTRIES = (
    _entry("rand_uniform", Tensor.uniform_, {}, {"dtype": None}),
    _entry("randn", Tensor.normal_, {}),
    _entry(
        "rand_bernoulli",
        Tensor.bernoulli_,
        {"p": 0.3},
        {"p": 0.0},
        {"p": 1.0},
        *({"p": 0.5, "dtype": dtype} for dtype in (torch.bool, torch.int64)),
        bad=(("p", {"p": 1.5}),),
    ),
    _entry(
        "randn_truncated",
        lambda t, low, high: torch.nn.init.trunc_normal_(t, a=low, b=high),
        *({"low": low, "high": high} for low, high in _INTERVALS),
        bad=(
            ("high", {"high": -2.0}),
            ("low", {"low": torch.nan}),
            ("low", {"low": 1e5, "high": 1e6}),
            ("dtype", {"low": 1.001, "high": 1.002, "dtype": torch.bfloat16}),
        ),
    ),
    Entry(
        "xavier_init",
        _weights,
        _bad_weights,
        (
            Benchmark(
                "3072×768",
                "GPT-2",
                lambda make: {"weight": make(make.count(3072, 8), 768), "rng": make.exact(_KEY)},
                _eager_xavier,
                compiled=False,
                agree=_alike,
            ),
        ),
    ),
)
