from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample


def _tables(make: Make, *shape: int, dtype: torch.dtype | None = None) -> Sample:
    angles = make(*shape, scale=3, dtype=make.wide)
    return {"cos": angles.cos().to(dtype or make.dtype), "sin": angles.sin().to(dtype or make.dtype)}


def _samples(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 2, 21), **_tables(make, 2, 3, 9), "interleaved": True}
    yield {"x": make(2, 3, 2, 16), **_tables(make, 3, 8), "inverse": True}
    yield {"x": make(2, 3, 2, 64), **_tables(make, 1, 3, 16, dtype=make.mixed)}
    yield {"x": make(2, 0, 2, 8), **_tables(make, 0, 4)}
    yield {"x": make(2, 70, 3, 128), **_tables(make, 70, 64)}  # several threads
    for interleaved in (False, True):  # enough heads that a GPU's thread takes four, on its dense path
        yield {"x": make(1, 1640, 10, 24), **_tables(make, 1640, 8), "interleaved": interleaved}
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


def _per_head(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 2, 21), **_tables(make, 2, 3, 2, 9), "interleaved": True}
    yield {"x": make(2, 3, 5, 16), **_tables(make, 3, 5, 8), "inverse": True}
    yield {"x": make(2, 3, 2, 66), **_tables(make, 1, 3, 2, 33, dtype=make.mixed)}
    yield {"x": make(2, 3, 0, 8), **_tables(make, 3, 0, 4)}
    yield {"x": make(2, 70, 3, 128), **_tables(make, 70, 3, 64)}  # several threads


def _bad_per_head(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "cos", _tables(make, 3, 9)
    yield "cos", _tables(make, 3, 3, 9)
    yield "sin", {"sin": make(3, 2, 9)}


def _axes(make: Make, x: tuple[int, ...], sections: list[int], pairs: int = 0, **options: Any) -> Sample:
    tables = _tables(make, 50, pairs or sum(sections), dtype=make.wide)
    return {"x": make(*x), **tables, "positions": make.below(50, 3, *x[:2]), "sections": sections, **options}


def _multimodal(make: Make) -> Iterator[Sample]:
    yield _axes(make, (2, 3, 2, 21), [4, 3, 2], interleaved=True, cycle_axes=True, inverse=True)
    yield _axes(make, (2, 3, 2, 16), [2, 3, 3]) | {"positions": make.below(50, 3, 1, 3, dtype=torch.int32)}
    yield _axes(make, (2, 0, 2, 8), [2, 1, 1])
    yield _axes(make, (1, 4, 1, 40), [0, 17, 0]) | _tables(make, 50, 17)
    yield _axes(make, (1, 4, 1, 40), [1, 9, 2], 19, cycle_axes=True)
    yield _axes(make, (1, 4, 2, 64), [8, 12, 12]) | {"positions": make.below(50, 1, 1, 4).expand(3, 1, 4)}
    yield _axes(make, (2, 70, 3, 128), [16, 24, 24])  # several threads


def _bad_multimodal(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "cos", _tables(make, 50, 11)
    yield "sin", {"sin": make(49, 9)}
    yield "positions", {"positions": make.below(50, 2, 3)}
    yield "positions", {"positions": make(3, 2, 3)}
    yield "positions", {"positions": make.below(1, 3, 2, 3) + 50}
    yield "positions", {"positions": make.below(1, 3, 2, 3) - 1}
    yield "sections", {"sections": [4, 5]}
    yield "sections", {"sections": [4, 6, -1]}
    yield "sections", {"sections": [4, 3, 3], "cycle_axes": False}


def _computed(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 2, 18), "offset": make.exact([-5, 300]), "theta": 5e5, "interleaved": True}
    yield {"x": make(2, 3, 2, 16), "inverse": True}
    yield {"x": make(1, 3, 2, 8), "offset": make.exact(7, torch.int32), "theta": 0.5}
    for shape in ((0, 3, 2, 8), (1, 2, 2, 0), (1, 2, 1, 2), (1, 2, 1, 34), (1, 2, 1, 260), (41, 100, 4, 2)):
        yield {"x": make(*shape)}
    yield {"x": make(2, 70, 3, 128)}  # several threads


def _bad_computed(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make(2, 3, 2, 17)}
    yield "offset", {"offset": make(2)}
    yield "offset", {"offset": make.exact([1, 2, 3])}
    yield "theta", {"theta": 0.0}


def _eager_per_head(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


def _eager(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return _eager_per_head(x, cos[:, None], sin[:, None])


def _eager_multimodal(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, sections: list[int]) -> Tensor:
    def gather(table: Tensor) -> Tensor:
        return torch.cat([part[rows] for part, rows in zip(table.split(sections, 1), positions, strict=True)], 2)[0]

    return _eager(x, gather(cos), gather(sin))


def _eager_computed(x: Tensor) -> Tensor:
    speeds = 10000 ** (-torch.arange(0, x.shape[3], 2, device=x.device) / x.shape[3])
    angles = torch.arange(x.shape[1], device=x.device)[:, None] * speeds
    return _eager(x, angles.cos(), angles.sin())


def _prefills(model: str, sample: Callable[[Make], Sample], eager: Callable[..., Tensor]) -> tuple[Benchmark, ...]:
    name = "512 tokens, 32 heads of 128"
    return Benchmark(name, model, sample, eager), Benchmark(name, model, sample, eager, torch.bfloat16)


def _queries(make: Make) -> tuple[int, int, int, int]:
    return 1, make.count(512, 1), 32, 128


ENTRIES = (
    Entry(
        "rope_apply",
        _samples,
        _bad,
        _prefills(
            "Llama-3-8B", lambda make: {"x": (x := make(*_queries(make))), **_tables(make, x.shape[1], 64)}, _eager
        ),
    ),
    Entry(
        "rope_apply_perhead",
        _per_head,
        _bad_per_head,
        _prefills(
            "Llama-3-8B",
            lambda make: {"x": (x := make(*_queries(make))), **_tables(make, x.shape[1], 32, 64)},
            _eager_per_head,
        ),
    ),
    Entry(
        "rope_apply_mrope",
        _multimodal,
        _bad_multimodal,
        _prefills("Qwen3-VL-8B", lambda make: _axes(make, _queries(make), [24, 20, 20]), _eager_multimodal),
    ),
    Entry(
        "rope",
        _computed,
        _bad_computed,
        _prefills("Llama-3-8B", lambda make: {"x": make(*_queries(make))}, _eager_computed),
    ),
)
