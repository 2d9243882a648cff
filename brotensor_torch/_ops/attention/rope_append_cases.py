from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Benchmark, Entry, Make, Sample


def _call(
    make: Make, start: Tensor, length: int, size: int, pairs: int, heads: tuple[int, int] = (4, 2), **rest: Any
) -> Sample:
    batch, capacity = len(start) if start.dim() else 2, length + 5
    angles = make(batch, length, pairs, scale=3, dtype=torch.float32)
    return {
        "qkv": make(batch, length, heads[0] + 2 * heads[1], size),
        "cos": angles.cos().to(make.dtype),
        "sin": angles.sin().to(make.dtype),
        "k_cache": make(batch, capacity, heads[1], size),
        "v_cache": make(batch, capacity, heads[1], size),
        "start": start,
        **rest,
    }


def _norms(make: Make, size: int) -> Sample:
    return {"q_weight": make(size), "k_weight": make(size)}


def _calls(make: Make) -> Iterator[Sample]:
    yield _call(make, make.exact([0, 5]), 3, 16, 6, eps=1e-3, weight_offset=1.0, **_norms(make, 16))
    shared = {"cos": make(1, 8, dtype=make.mixed), "sin": make(1, 8, dtype=make.mixed)}
    yield _call(make, torch.tensor(4), 1, 16, 8, interleaved=True) | shared
    for size, pairs in ((1, 0), (2, 1), (7, 3), (18, 9), (33, 8), (64, 32), (128, 16), (256, 128), (2050, 1025)):
        for interleaved in (False, True):
            yield _call(make, make.exact([1, 2]), 2, size, pairs, (2, 1), interleaved=interleaved, **_norms(make, size))
    yield _call(make, make.exact([3, 1], torch.int32), 2, 16, 8, k_weight=make(16, dtype=make.mixed))
    caches = {name: make(2, 7, 2, 16, dtype=make.mixed) for name in ("k_cache", "v_cache")}
    yield _call(make, make.exact(2), 2, 16, 8, q_weight=make(16)) | caches
    yield _call(make, make.exact([5, 0]), 0, 16, 8)
    yield _call(make, make.exact([5, 0]), 2, 16, 8, (0, 2))
    yield _call(make, make.exact([5, 0]), 50, 64, 32)  # several threads


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "qkv", {"qkv": make(2, 3, 128)}
    yield "qkv", {"qkv": make(2, 3, 3, 16)}
    yield "cos", {"cos": make(2, 3, 9)}
    yield "cos", {"cos": make(2, 6)}
    yield "sin", {"sin": make(3, 6)}
    yield "k_cache", {"k_cache": make(2, 8, 2, 15)}
    yield "k_cache", {"k_cache": make(1, 8, 2, 16).expand(2, -1, -1, -1)}
    yield "v_cache", {"v_cache": make(2, 8, 2, 15)}
    shared = make(2, 8, 8, 16)
    yield "k_cache", {"k_cache": shared[:, :, :2], "v_cache": shared[:, :, 1:3]}
    yield "v_cache", {"v_cache": shared[:, :, :2], "qkv": shared[:, :3]}
    yield "start", {"start": make.exact([0])}
    yield "start", {"start": torch.tensor(6)}
    yield "start", {"start": make.exact([6, 7])}
    yield "start", {"start": make.exact([-1, -1])}
    yield "q_weight", {"q_weight": make(15)}
    yield "k_weight", {"k_weight": make(2, 16)}
    yield "eps", {"eps": -1.0}
    yield "weight_offset", {"q_weight": None, "k_weight": None}


def _eager(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
) -> Tensor:
    def prepared(x: Tensor, weight: Tensor) -> Tensor:
        a, b = F.rms_norm(x, x.shape[-1:], weight, 1e-6).chunk(2, -1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)

    cos, sin, rows = cos[:, :, None], sin[:, :, None], start + torch.arange(qkv.shape[1], device=qkv.device)
    q, k, v = qkv.split([qkv.shape[2] - 2 * k_cache.shape[2], k_cache.shape[2], k_cache.shape[2]], 2)
    k_cache.index_copy_(1, rows, prepared(k, k_weight))
    v_cache.index_copy_(1, rows, v)
    return prepared(q, q_weight)


def _benchmark(tokens: int) -> Benchmark:
    return Benchmark(
        f"{tokens} of 32 heads on 8 of 128, with QK-norm",
        "Qwen3-8B",
        lambda make: _call(make, make.exact([2]), make.count(tokens, 1), 128, 64, (32, 8), **_norms(make, 128)),
        _eager,
    )


ENTRIES = (Entry("qkv_rope_append", _calls, _bad, (_benchmark(512), _benchmark(1))),)
