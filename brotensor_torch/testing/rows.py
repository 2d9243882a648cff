from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ._entry import EDGES, Benchmark, Entry, Make, Sample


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
        lambda make: {"table": make(49152, 576), "indices": make.below(49152, 2048)},
        lambda table, indices: F.embedding(indices, table),
        backward=backward,
        traffic=4 * 576 * (2 * 2048 + backward * (2 * 2048 + 49152)),
    )


ENTRIES = (
    Entry(
        "embedding_lookup",
        _lookups,
        _bad_lookups,
        (_benchmark(False), _benchmark(True)),
        differentiable=("table",),
        twice_differentiable=True,
    ),
    Entry("_embedding_backward", _scatters, _bad_scatters, differentiable=("grad",)),
)
