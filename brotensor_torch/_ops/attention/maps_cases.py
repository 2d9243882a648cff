from collections.abc import Iterator

import torch
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample


def _map(make: Make, batch: int, height: int, width: int, keys: int) -> Sample:
    return {"attention_map": make(batch, height * width, keys).abs() + 0.01, "grid_h": height, "grid_w": width}


def _maps(make: Make) -> Iterator[Sample]:
    yield _map(make, 2, 3, 5, 7)
    yield _map(make, 1, 4, 1, 17)
    yield _map(make, 0, 2, 2, 3)
    yield _map(make, 2, 0, 4, 3)
    unattended = _map(make, 2, 3, 3, 4)
    unattended["attention_map"][:, :, 1] = 0
    yield unattended
    yield _map(make, 3, 19, 31, 77)  # several threads
    for keys in (*SMALL_EDGES, 255, 256, 257):
        yield _map(make, 1, 2, 3, keys)


def _bad_maps(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "attention_map", {"attention_map": make(15, 7)}
    yield "attention_map", {"attention_map": make.below(2, 2, 15, 7)}
    yield "attention_map", {"grid_h": 4}
    yield "grid_h", {"grid_h": -3, "grid_w": -5}
    yield "grid_w", {"grid_w": 2**62}


def _slots(make: Make) -> Iterator[Sample]:
    yield {"x": make(4, 9), "offset": 2, "count": 11, "stride": 3}
    yield {"x": make(40), "offset": 39, "count": 20, "stride": -2}
    yield {"x": make(0), "offset": 5, "count": 0, "stride": 1}
    yield {"x": make(), "offset": 0, "count": 3, "stride": 0}
    yield {"x": make(3), "offset": 1, "count": 1, "stride": 2**63 - 1}
    yield {"x": make.exact([0.5, 0.504, torch.nan, torch.inf], make.dtype), "offset": 0, "count": 4, "stride": 1}
    for count in (255, 256, 257, 70000):
        yield {"x": make(count + 1), "offset": 1, "count": count, "stride": 1}


def _bad_slots(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make.below(2, 36)}
    yield "offset", {"offset": -1}
    yield "offset", {"offset": 36}
    yield "count", {"count": -1}
    yield "count", {"count": 13}
    yield "count", {"stride": -1}
    yield "count", {"stride": 2**63 - 1}


def _causal_rows(make: Make) -> Iterator[Sample]:
    yield {"position": make.exact(4), "length": 9}
    yield {"position": make.exact([[[-1], [0]], [[17], [300]]], torch.int32), "length": 257}
    yield {"position": make.exact([3]), "length": 0}
    yield {"position": make.below(5, 0, 1), "length": 3}
    yield {"position": make.exact([[2**63 - 1], [-(2**63)]]), "length": 5}


def _bad_causal_rows(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "position", {"position": make()}
    yield "position", {"position": make.exact([1, 2])}
    yield "length", {"length": -1}


def _eager_moments(attention_map: Tensor, grid_h: int, grid_w: int) -> tuple[Tensor, Tensor]:
    cells = torch.cartesian_prod(*(torch.arange(n, device=attention_map.device) for n in (grid_h, grid_w)))
    mass = attention_map.sum(1)
    return mass, torch.where(mass[..., None] == 0, 0, attention_map.mT @ cells.to(mass.dtype) / mass[..., None])


def _eager_slots(x: Tensor, offset: int, count: int, stride: int) -> Tensor:
    return x.flatten()[offset : offset + count * stride : stride] > 0.5


ENTRIES = (
    Entry(
        "attention_token_moments",
        _maps,
        _bad_maps,
        (
            Benchmark(
                "2 of 64×64, 77 keys",
                "Stable Diffusion",
                lambda make: _map(make, make.count(2, 1), make.extent(64, 8), make.extent(64, 8), 77),
                _eager_moments,
            ),
        ),
        rounds_in_backward=lambda sample: True,  # it saves the rounded moments
    ),
    Entry(
        "build_slot_mask",
        _slots,
        _bad_slots,
        (
            Benchmark(
                "100 slots of 85",
                "YOLO's detections",
                lambda make: {
                    "x": (x := make(make.count(100, large=25200), 85)),
                    "offset": 4,
                    "count": len(x),
                    "stride": 85,
                },
                _eager_slots,
                traffic=500,
            ),
        ),
    ),
    Entry(
        "build_causal_mask_row",
        _causal_rows,
        _bad_causal_rows,
        (
            Benchmark(
                "8192 keys",
                "Llama-3-8B",
                lambda make: {"position": make.exact(5000), "length": make.count(8192, large=2**20)},
                lambda position, length: torch.arange(length, device=position.device) <= position,
            ),
        ),
    ),
)
