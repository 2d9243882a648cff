from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import EDGES, Bad, Benchmark, Entry, Make, Sample
from ..attention.flash_cases import keeping


def _rows(make: Make) -> Iterator[Sample]:
    for shape in ((2, 3, 19), (16,), (0, 5), (300, 264), (2, 17000), *((3, width) for width in EDGES)):
        yield {"x": make(*shape)}


def _columns(make: Make) -> Iterator[Sample]:
    for shape in ((2, 3, 19), (4, 16), (0, 5), (0, 2, 5), (2, 300, 530), (9000, 1), (70000, 2)):
        yield {"x": make(*shape)}
    yield from ({"x": make(9, width)} for width in EDGES)


def _pools(make: Make) -> Iterator[Sample]:
    for i, sample in enumerate(_columns(make)):
        yield sample | ({} if i % 4 == 1 else {"mask": keeping(make, *sample["x"].shape[:-1])})
    mask = keeping(make, 3, 9).index_fill(0, make.exact([0]), False)
    yield {"x": make(3, 9, 20).masked_fill(~mask[..., None], torch.nan), "mask": mask}
    yield {"x": make(2, 3, 9, 4), "mask": keeping(make, 2, 1, 9)}


def _contests(make: Make) -> Iterator[Sample]:
    yield from (sample for sample in _rows(make) if sample["x"].shape[-1])
    yield {"x": make(6, 2100).round()}  # ties, among them -0 with 0
    yield {"x": make(4, 70).masked_fill(make.below(40, 4, 70) == 0, torch.nan)}
    yield {"x": make(2, 70).masked_fill(keeping(make, 2, 70), -torch.inf).index_fill(0, make.exact([0]), -torch.inf)}
    yield {"x": torch.arange(2100, device=make.device).to(make.dtype)}  # each value passes the threshold
    yield {"x": make(2, 20001).round().clamp(max=2)}  # a GPU splits these rows, and the parts tie
    yield {"x": make(16390).index_fill(0, make.exact([5000, 16389]), torch.nan)}


def _tops(make: Make) -> Iterator[Sample]:
    for i, sample in enumerate(_contests(make)):
        for k in (3, 11) if i < 2 or sample["x"].shape[-1] in (70, 2100, 20001) else (2 + i % 2 * 40,):
            yield sample | {"k": min(k, sample["x"].shape[-1])}
    for k in (0, 1, 8, 9, 1024, 1025, 1100):
        yield {"x": make(2, 1100), "k": k}


def _cases(
    name: str, model: str, sample: Callable[[Make], Sample], eager: Callable[..., Any], **more: Any
) -> tuple[Benchmark, ...]:
    return tuple(
        Benchmark(name, model, sample, eager, dtype, False, **more) for dtype in (torch.float32, torch.bfloat16)
    )


def _square(make: Make) -> Sample:
    return {"x": make(make.count(2048, 4), 768)}


def _eager_pool(x: Tensor, mask: Tensor) -> Tensor:
    return (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)


def _same_values(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """torch leaves the order of ties open."""
    if sample["x"].requires_grad:
        return torch.equal(ours.sort().values, theirs.sort().values)
    return torch.equal(*(t if t.is_floating_point() else sample["x"].gather(-1, t) for t in (ours, theirs)))


def _no_rows(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "x", {"x": make.below(9, 2, 3, 19)}


def _sum(name: str, dim: int, samples: Callable[[Make], Iterator[Sample]]) -> Entry:
    cases = _cases("2048×768", "GPT-2", _square, lambda x: x.sum(dim))
    return Entry(name, samples, _no_rows, cases)


ENTRIES = (
    _sum("sum_rows", -1, _rows),
    _sum("sum_cols", -2, _columns),
    Entry(
        "masked_mean_pool",
        _pools,
        lambda make: [("x", {"x": make(19)}), ("mask", {"mask": make(2, 3)}), ("mask", {"mask": keeping(make, 2, 19)})],
        _cases(
            "32×128×384",
            "all-MiniLM-L6-v2",
            lambda make: {
                "x": (x := make(make.count(32, 1), make.extent(128, 16), 384)),
                "mask": keeping(make, *x.shape[:2]),
            },
            _eager_pool,
        ),
    ),
    Entry(
        "rows_count_above",
        lambda make: (sample | {"low": -0.5, "high": 1.0} for sample in _rows(make)),
        _no_rows,
        _cases(
            "64×65536",
            "SAM's stability score",
            lambda make: {"x": make(make.count(64, 1), make.extent(65536, 4096)), "low": -1.0, "high": 1.0},
            lambda x, low, high: torch.stack([(x > bound).sum(-1, dtype=torch.int32) for bound in (low, high)], -1),
        ),
    ),
    Entry(
        "argmax_rows",
        _contests,
        lambda make: [*_no_rows(make), ("x", {"x": make(2, 0)})],
        _cases(
            "4×151936",
            "Qwen2.5",
            lambda make: {"x": make(make.count(4, 1), make.extent(151936, 4096))},
            lambda x: x.argmax(-1),
        ),
    ),
    Entry(
        "top_k_rows",
        _tops,
        lambda make: [*_no_rows(make), ("k", {"k": -1}), ("k", {"k": 20})],
        (
            *_cases(
                "50 of 151936",
                "Qwen2.5",
                lambda make: {"x": make(make.count(1), make.extent(151936, 4096)), "k": 50},
                torch.topk,
                agree=_same_values,
            ),
            *_cases(
                "8 of 128, 2048 rows",
                "Qwen3-30B-A3B",
                lambda make: {"x": make(2048, 128), "k": 8},
                torch.topk,
                agree=_same_values,
            ),
        ),
    ),
)
