from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample


def _entry(name: str, samples: Any, bad: Any, case: Benchmark) -> Entry:
    return Entry(name, samples, bad, (case,), channels_last=True, always_by_aten=lambda _: True)


def _concat(name: str, dim: int, model: str, shape: tuple[int, ...]) -> Entry:
    def parts(make: Make, base: tuple[int, ...], *sizes: int) -> list[Tensor]:
        return [make(*(size if d == dim % len(base) else n for d, n in enumerate(base))) for size in sizes]

    def samples(make: Make) -> Iterator[Sample]:
        yield {"parts": parts(make, (2, 3, 4, 5), 2, 0, 3)}
        yield {"parts": parts(make, (3, 4), 5)}
        yield {"parts": parts(make, (0, 0), 0, 0)}
        first, second = parts(make, (2, 3, 4, 5), 4, 3)
        yield {"parts": [first.contiguous(memory_format=torch.channels_last), second.to(make.mixed)]}
        yield {"parts": [make.below(9, 2, 2), make.below(9, 2, 2)]}
        yield {"parts": parts(make, (3, 3), 150, 131)}  # long enough for our own copy

    def bad(make: Make) -> Bad:
        for wrong in ([], [make()], [make(2, 3), make(3, 2)], [make(2, 2), make(2)], [make(2, 2), make.below(9, 2, 2)]):
            yield "parts", {"parts": wrong}

    def timed(make: Make) -> Sample:
        return {"parts": [make(make.count(shape[0], 1), make.extent(shape[1], 8), *shape[2:]) for _ in range(2)]}

    case = Benchmark(
        "two of " + "×".join(map(str, shape)), model, timed, lambda parts: torch.cat(parts, dim), compiled=False
    )
    return _entry(name, samples, bad, case)


def _splits(make: Make) -> Iterator[Sample]:
    yield {"x": make(7, 3, 5), "sizes": [2, 0, 5]}
    yield {"x": make(4), "sizes": [4]}
    yield {"x": make(5, 4, 3).mT, "sizes": [3, 2]}


def _flats(make: Make) -> Iterator[Sample]:
    yield {"src": make(4, 9), "src_offset": 5, "dst": make(3, 10), "dst_offset": 2, "count": 23}
    yield {"src": make(9, dtype=make.mixed), "src_offset": 0, "dst": make(9), "dst_offset": 0, "count": 9}
    yield {"src": make(9), "src_offset": 9, "dst": make(0), "dst_offset": 0, "count": 0}


def _bad_flats(make: Make) -> Bad:
    yield "src", {"src": make.below(9, 4, 9)}
    yield "src_offset", {"src_offset": -1}
    yield "src_offset", {"src_offset": 2**63 - 1}
    yield "dst_offset", {"dst_offset": 29}
    yield "dst", {"dst": make(10).expand(3, 10)}
    yield "dst", {"src": (both := make(40)), "dst": both}


def _strided(make: Make, src_pitch: int, width: int, height: int) -> Sample:
    sample = {"src": make(4, 9), "src_offset": 3, "src_pitch": src_pitch, "dst": make(3, 10), "dst_offset": 2}
    return sample | {"dst_pitch": 7, "width": width, "height": height}


def _bad_strideds(make: Make) -> Bad:
    yield from _bad_flats(make)
    yield "src_offset", {"src_pitch": 2**62}
    yield "dst_pitch", {"dst_pitch": 4}
    yield "height", {"height": -1}


def _timed_flat(make: Make) -> Sample:
    count = make.count(2**20, 4096)
    return {"src": make(count), "src_offset": 0, "dst": make(2 * count), "dst_offset": 64, "count": count}


def _timed_strided(make: Make) -> Sample:
    rows = make.count(1024, 4)
    source = {"src": make(rows, 768), "src_offset": 0, "src_pitch": 768}
    return source | {"dst": make(rows, 2304), "dst_offset": 768, "dst_pitch": 2304, "width": 768, "height": rows}


def _eager_flat(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, count: int) -> None:
    dst[dst_offset : dst_offset + count].copy_(src[src_offset : src_offset + count])


def _eager_strided(
    src: Tensor, src_offset: int, src_pitch: int, dst: Tensor, dst_offset: int, dst_pitch: int, width: int, height: int
) -> None:
    dst[:, dst_offset : dst_offset + width].copy_(src)


ENTRIES = (
    _concat("concat_rows", 0, "GPT-2", (1024, 768)),
    _concat("concat_batched_rows", -1, "GPT-2", (1024, 768)),
    _concat("concat_nchw_channels", 1, "Stable Diffusion", (2, 320, 32, 32)),
    _entry(
        "split_rows",
        _splits,
        lambda make: [("x", {"x": make()}), ("sizes", {"sizes": [2, 4]}), ("sizes", {"sizes": [8, -1]})],
        Benchmark(
            "2304×768 in three",
            "GPT-2",
            lambda make: {"x": make(2304, make.count(768, 2)), "sizes": [768] * 3},
            torch.split_with_sizes_copy,
            compiled=False,
        ),
    ),
    _entry(
        "copy_d2d",
        _flats,
        lambda make: [*_bad_flats(make), ("count", {"count": -1})],
        Benchmark("a million elements", "a flat buffer", _timed_flat, _eager_flat, compiled=False, traffic=2**23),
    ),
    _entry(
        "copy_d2d_strided",
        lambda make: (_strided(make, *sizes) for sizes in ((8, 5, 4), (0, 7, 2), (8, 0, 90), (99, 20, 1))),
        _bad_strideds,
        Benchmark(
            "1024 rows of 768 into rows of 2304",
            "GPT-2",
            _timed_strided,
            _eager_strided,
            compiled=False,
            traffic=8 * 1024 * 768,
        ),
    ),
)
