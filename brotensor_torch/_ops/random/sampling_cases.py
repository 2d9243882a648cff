from collections.abc import Iterator

import torch
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample

_FILTERS: tuple[Sample, ...] = (
    {},
    {"temperature": 0.0},
    {"top_k": 5},
    {"top_p": 0.7},
    {"min_p": 0.2},
    {"temperature": 1.7, "top_k": 300, "top_p": 0.9, "min_p": 0.01},
)


def _samples(make: Make) -> Iterator[Sample]:
    rng = make.exact([20240607, 11])
    yield {"logits": make(2, 3, 50, scale=2), "rng": rng, "temperature": 0.8, "top_k": 20, "top_p": 0.9, "min_p": 0.02}
    yield {"logits": make(9, 33), "rng": make.exact([-5, -2])}  # the counter carries
    yield {"logits": make(7), "rng": rng, "top_k": 100}
    yield {"logits": make(0, 7), "rng": rng}
    for options in _FILTERS:
        yield {"logits": make(6, 700, scale=2), "rng": rng, **options}
        yield {"logits": make.below(3, 6, 300).to(make.dtype) - 1, "rng": rng, **options}  # ties
        yield {"logits": make(6, 40).masked_fill(make.below(2, 6, 40) > 0, -torch.inf), "rng": rng, **options}
    for options in ({"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}, {"temperature": 1e-30}, {"temperature": 1e30}):
        yield {"logits": make(4, 40), "rng": rng, **options}
    yield {"logits": make(4, 40).masked_fill(make.below(8, 4, 40) == 0, torch.inf), "rng": rng, "top_p": 0.99}
    for width in (*SMALL_EDGES[1:], 255, 256, 257, 2049):
        yield {"logits": make(2, width), "rng": rng, "top_p": 0.8}
    # A GPU splits these rows among blocks.
    for options in _FILTERS:
        yield {"logits": make(1, 16390, scale=3), "rng": rng, **options}
    yield {"logits": make.below(3, 2, 16384).to(make.dtype), "rng": rng, "top_k": 4000, "top_p": 0.5}  # ties
    yield {"logits": make(2, 70001, scale=3), "rng": rng, "top_p": 0.9}


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "logits", {"logits": make()}
    yield "logits", {"logits": make(3, 0)}
    yield "logits", {"logits": make.below(9, 3, 4)}
    yield "logits", {"logits": make.exact([[0, 1], [2, torch.nan]], make.dtype)}
    yield "logits", {"logits": make.exact([[-torch.inf] * 2], make.dtype)}
    yield "rng", {"rng": make.exact([1, 2], torch.int32)}
    yield "rng", {"rng": make.exact([1, 2, 3])}
    yield "temperature", {"temperature": -0.5}
    yield "top_k", {"top_k": -1}
    yield "top_p", {"top_p": 1.5}
    yield "min_p", {"min_p": torch.nan}


def _nucleus(logits: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    ranked, order = logits.softmax(-1).sort(-1, descending=True)
    return ranked * (ranked.cumsum(-1) - ranked < top_p), order


def _eager_top_p(logits: Tensor, rng: Tensor, top_p: float) -> Tensor:
    kept, order = _nucleus(logits, top_p)
    return order.gather(-1, torch.multinomial(kept, 1))[:, 0]


def _eager_top_k(logits: Tensor, rng: Tensor, top_k: int) -> Tensor:
    best, order = logits.topk(top_k)
    return order.gather(-1, torch.multinomial(best.softmax(-1), 1))[:, 0]


def _both_survive(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    kept, order = _nucleus(sample["logits"], sample.get("top_p", 1.0))
    survivors = order.masked_fill(kept == 0, -1)[:, : sample.get("top_k")]
    return all(bool((survivors == tokens[:, None]).any(-1).all()) for tokens in (ours, theirs))


def _benchmark(option: str, value: float) -> Benchmark:
    return Benchmark(
        f"{option} {value} on 4×151936",
        "Qwen2.5",
        lambda make: {
            "logits": make(make.count(4, 1), make.extent(151936, 4096), scale=3),
            "rng": make.exact([1, 0]),
            option: value,
        },
        _eager_top_p if option == "top_p" else _eager_top_k,
        compiled=False,
        agree=_both_survive,
    )


ENTRIES = (Entry("sample_logits", _samples, _bad, (_benchmark("top_p", 0.9), _benchmark("top_k", 50))),)
