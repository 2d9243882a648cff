from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import EDGES, Benchmark, Entry, Make, Sample


def _lookups(make: Make) -> Iterator[Sample]:
    yield {"table": make(7, 19), "indices": make.below(7, 2, 5)}
    yield {"table": make(3, 16), "indices": make.below(3, 6, dtype=torch.int32)}
    yield {"table": make(4, 5), "indices": make.exact(3)}
    yield {"table": make(4, 5), "indices": make.below(4, 2, 0)}
    yield {"table": make(0, 5), "indices": make.below(4, 0)}
    yield {"table": make(50, 72), "indices": make.below(50, 700)}
    yield {"table": make(2, 8), "indices": make.below(2, 3000)}  # a half sum would stall
    for width in EDGES:
        yield {"table": make(5, width), "indices": make.below(5, 9)}


def _bad_lookups(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "table", {"table": make(7)}
    yield "table", {"table": make.below(9, 7, 19)}
    yield "indices", {"indices": make(2)}
    yield "indices", {"indices": make.exact([0, 7])}
    yield "indices", {"indices": make.exact([[2], [-1]], torch.int32)}
    yield "indices", {"indices": make.exact([2**32])}


def _scatters(make: Make) -> Iterator[Sample]:
    yield {"grad": make(2, 5, 19), "indices": make.below(7, 2, 5), "entries": 7}
    yield {"grad": make(6, 16), "indices": make.below(3, 6, dtype=torch.int32), "entries": 9}


def _bad_scatters(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "indices", {"indices": make.below(7, 10)}
    yield "indices", {"indices": make.below(1, 2, 5) + 7}
    yield "entries", {"entries": -1}


def _benchmark(backward: bool) -> Benchmark:
    return Benchmark(
        "2048 of 49152×576",
        "SmolLM2-135M",
        lambda make: {
            "table": (table := make(make.extent(49152, 256), 576)),
            "indices": make.below(len(table), make.count(2048, 4)),
        },
        lambda table, indices: F.embedding(indices, table),
        backward=backward,
        traffic=4 * 576 * (2 * 2048 + backward * (2 * 2048 + 49152)),
    )


def _gathers(make: Make) -> Iterator[Sample]:
    yield {"x": make(7, 3, 5), "indices": make.below(7, 10)}
    yield {"x": make(3, 16), "indices": make.below(3, 6, dtype=torch.int32)}
    yield {"x": make(4), "indices": make.exact(3)}
    yield {"x": make(0, 5), "indices": make.below(4, 0)}
    yield {"x": make(4, 0), "indices": make.below(4, 3)}
    yield {"x": make(50, 73), "indices": make.below(50, 700)}  # several threads


def _bad_gathers(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "indices", {"indices": make.below(7, 2, 5)}
    yield "indices", {"indices": make.below(1, 10) + 7}
    yield "indices", {"indices": make.below(1, 10) - 1}


def _scatter(name: str, eager: Callable[..., Tensor]) -> Entry:
    in_place = name.endswith("_")

    def samples(make: Make) -> Iterator[Sample]:
        for i, sample in enumerate(_gathers(make)):
            shape = sample["indices"].numel(), *sample["x"].shape[1:]
            yield sample | {"rows": make(*shape, dtype=make.mixed if i == 1 else None)}
        # Rows either side of the lengths from which threads share them, and a copy takes them one by one.
        yield {"x": make(6, 5, 15), "indices": make.exact([4, 0, 4, 2, 4]), "rows": make(5, 5, 15)}
        yield {"x": make(3, 64), "indices": make.exact([1, 1]), "rows": make(2, 64, dtype=make.mixed)}
        yield {"x": make(3, 31), "indices": make.exact([2, 0, 2]), "rows": make(3, 31)}
        # A GPU sums a frequent index in segments.
        yield {"x": make(9, 10), "indices": (make.below(40, 500) - 34).clamp(min=3), "rows": make(500, 10)}
        yield {"x": make(2, 65), "indices": make.below(2, 0), "rows": make(0, 65)}

    def bad(make: Make) -> Iterator[tuple[str, Sample]]:
        yield from _bad_gathers(make)
        yield "rows", {"rows": make(9, 3, 5)}
        if in_place:
            yield "x", {"rows": (rows := make(10, 3, 5)), "x": rows[:7]}

    def timed(make: Make) -> Sample:
        n = make.count(2048, 4)
        return {"x": make(2 * n, 768), "indices": make(2 * n).argsort()[:n], "rows": make(n, 768)}

    def peer(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor | None:
        out = eager(x, 0, indices, rows)
        return None if in_place else out

    case = Benchmark("2048 of 4096×768", "an expert's tokens", timed, peer, compiled=False)
    return Entry(name, samples, bad, (case,))


ENTRIES = (
    Entry(
        "gather_rows",
        _gathers,
        _bad_gathers,
        (
            Benchmark(
                "2048 of 4096×768",
                "an expert's tokens",
                lambda make: {"x": (x := make(make.count(4096, 8), 768)), "indices": make.below(len(x), len(x) // 2)},
                lambda x, indices: x.index_select(0, indices),
                compiled=False,
                traffic=8 * 2048 * 768,
            ),
        ),
    ),
    _scatter("scatter_rows", Tensor.index_copy),
    _scatter("scatter_rows_", Tensor.index_copy_),
    _scatter("scatter_rows_add", Tensor.index_add),
    _scatter("scatter_rows_add_", Tensor.index_add_),
    Entry("embedding_lookup", _lookups, _bad_lookups, (_benchmark(False), _benchmark(True))),
    Entry("_embedding_backward", _scatters, _bad_scatters, own_gradient_test=True),
)
