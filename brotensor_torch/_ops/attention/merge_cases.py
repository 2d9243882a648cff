from collections.abc import Iterator

import torch
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Bad, Benchmark, Entry, Make, Sample


def _parts(make: Make, *shape: int, mixed: bool = False, scale: float = 2.0) -> Sample:
    lse_a, lse_b = (make(*shape[:-3], shape[-2], shape[-3], scale=scale, dtype=make.wide) for _ in range(2))
    return {
        "out_a": make(*shape),
        "lse_a": lse_a,
        "out_b": make(*shape, dtype=make.mixed if mixed else None),
        "lse_b": lse_b,
    }


def _merges(make: Make) -> Iterator[Sample]:
    yield _parts(make, 2, 5, 3, 12)
    yield _parts(make, 7, 2, 16, mixed=True)
    yield _parts(make, 0, 5, 3, 12)
    yield _parts(make, 2, 9, 2, 8, scale=200.0)
    yield _parts(make, 2, 45, 3, 128)  # several threads
    yield _parts(make, 1, 2, 1, 576)
    for size in SMALL_EDGES:
        yield _parts(make, 3, 2, size)
    # Either part, or both, saw no key.
    parts = _parts(make, 2, 9, 3, 8)
    for part, infinity in (("a", -torch.inf), ("b", torch.inf)):
        is_empty = make.below(2, 2, 3, 9, dtype=torch.bool)
        parts[f"lse_{part}"] = parts[f"lse_{part}"].masked_fill(is_empty, infinity)
        parts[f"out_{part}"] = parts[f"out_{part}"].masked_fill(is_empty.mT[..., None], torch.nan)
    yield parts


def _bad_merges(make: Make) -> Bad:
    yield "out_a", {"out_a": make(5, 12)}
    yield "out_b", {"out_b": make(2, 5, 3, 11)}
    yield "lse_a", {"lse_a": make(2, 5, 3)}
    yield "lse_b", {"lse_b": make(2, 3, 5, dtype=torch.bfloat16)}


def _backwards(make: Make) -> Iterator[Sample]:
    for parts in _merges(make):
        yield {"grad": make(*parts["out_a"].shape), "grad_lse": make(*parts["lse_a"].shape, dtype=make.wide)} | parts


def _bad_backwards(make: Make) -> Bad:
    yield "grad", {"grad": make(2, 5, 3, 11)}
    yield "grad_lse", {"grad_lse": make(2, 5, 3)}
    yield from _bad_merges(make)


def _eager(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    share = (lse_b - lse_a).sigmoid().mT[..., None]
    return (out_a + share * (out_b.float() - out_a)).to(out_a.dtype), lse_a.logaddexp(lse_b)


def _benchmark(dtype: torch.dtype, backward: bool = False) -> Benchmark:
    return Benchmark(
        "1024 tokens, 32 heads of 128",
        "Llama-3-8B",
        lambda make: _parts(make, 1, make.count(1024, 1), 32, 128),
        _eager,
        dtype,
        backward=backward,
    )


ENTRIES = (
    Entry(
        "merge_attention",
        _merges,
        _bad_merges,
        (_benchmark(torch.float32), _benchmark(torch.bfloat16), _benchmark(torch.float32, backward=True)),
    ),
    Entry("_merge_attention_backward", _backwards, _bad_backwards),
)
