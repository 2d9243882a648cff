from collections.abc import Iterator
from itertools import accumulate, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample
from ..._testing.layouts import heads_first
from .flash_cases import slopes


def _append(
    make: Make, start: Tensor, length: int, size: int, value_size: int, capacity: int = 9, mixed: bool = False
) -> Sample:
    dtype = make.mixed if mixed else None
    return {
        "k": make(2, length, 3, size),
        "v": make(2, length, 3, value_size),
        "k_cache": make(2, capacity, 3, size, dtype=dtype),
        "v_cache": make(2, capacity, 3, value_size, dtype=dtype),
        "start": start,
    }


def paged(make: Make, sample: Sample, block_size: int, used: Tensor | None = None) -> Sample:
    """With the caches cut into blocks, in another order. The table has -1 for each that holds no `used` position."""
    batch, capacity = sample["k_cache"].shape[:2]
    entries, spare = -(-capacity // block_size), -capacity % block_size
    order = make(batch * entries, dtype=torch.float32).argsort()
    pools = {
        name: F.pad(sample[name], (0, 0, 0, 0, 0, spare)).unflatten(1, (entries, block_size)).flatten(0, 1)[order]
        for name in ("k_cache", "v_cache")
    }
    table = order.argsort().view(batch, entries).int()
    if used is not None:
        table = table.masked_fill(~F.pad(used, (0, spare)).unflatten(1, (entries, block_size)).any(2), -1)
    masks = {"key_mask": F.pad(sample["key_mask"], (0, spare))} if "key_mask" in sample else {}
    return sample | pools | masks | {"block_table": table}


def _packed_append(make: Make, start: list[int], rows: list[int], margin: int = 0, capacity: int = 9) -> Sample:
    sample: Sample = {"k": make(sum(rows) + 2 * margin, 3, 16), "v": make(sum(rows) + 2 * margin, 3, 11)}
    sample |= {"k_cache": make(len(rows), capacity, 3, 16), "v_cache": make(len(rows), capacity, 3, 11)}
    return sample | {
        "start": make.exact(start),
        "cu_seqlens": make.exact([*accumulate(rows, initial=margin)], torch.int32),
    }


def _appends(make: Make) -> Iterator[Sample]:
    yield _append(make, make.exact([0, 5]), 4, 16, 11)
    yield paged(make, _packed_append(make, [2, 0, 5], [1, 0, 4], margin=1, capacity=12), 6)
    yield _append(make, torch.tensor(8), 1, 8, 8)
    yield _packed_append(make, [9, 0, 3, 1], [0, 9, 1, 2])
    yield _packed_append(make, [], [], margin=1)
    yield paged(
        make, _packed_append(make, [*range(300)], [1] * 300, capacity=300), 150
    )  # more than a GPU block's threads
    for size in (1, 4, 16):
        places = torch.arange(37, device=make.device) - make.exact([[3], [17]])
        sample = _append(make, make.exact([3, 17]), 18, 16, 0, capacity=37)
        yield paged(make, sample, size, (places >= 0) & (places < 18))
    yield _append(make, make.exact([3, 1], torch.int32), 2, 19, 24, mixed=True)
    yield _append(make, make.exact(2), 2, 8, 8)
    yield _append(make, make.exact([9, 0]), 0, 8, 8)
    yield _append(make, make.exact([7, 0]), 100, 64, 64, capacity=107)  # several threads
    for size in SMALL_EDGES:
        yield _append(make, make.exact([1, 6]), 3, size, 33 - size)


def _bad_appends(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "k", {"k": make(4, 3, 16)}
    yield "k", {"k": make(2, 4, 2, 16)}
    yield "v", {"v": make(2, 3, 3, 11)}
    yield "k_cache", {"k_cache": make(2, 9, 3, 15)}
    yield "k_cache", {"k_cache": make(1, 9, 3, 16).expand(2, -1, -1, -1)}
    yield "v_cache", {"v_cache": make(2, 8, 3, 11)}
    yield "v_cache", {"v_cache": make(2, 9, 3, 11, dtype=make.mixed)}
    shared = make(2, 9, 3, 26)
    yield "k_cache", {"k_cache": shared[..., :16], "v_cache": shared[..., 15:]}
    yield "k_cache", {"k_cache": shared[..., :16], "k": shared[:, :4, :, :16]}
    yield "start", {"start": make.exact([0])}
    yield "start", {"start": make(2)}
    yield "start", {"start": torch.tensor(6)}
    yield "start", {"start": make.exact([6, 7])}
    yield "start", {"start": make.exact([-1, -1])}
    yield "start", {"start": make.exact([2**63 - 1] * 2)}
    yield "block_table", {"block_table": make(2, 1)}
    yield "block_table", {"block_table": make.exact([0, 1])}
    yield "block_table", {"block_table": make.exact([[0]])}
    yield "block_table", {"block_table": make.exact([[0], [2]])}
    yield "block_table", {"block_table": make.exact([[0, 1], [1, -1]]), "start": make.exact([0, 6])}
    yield "start", {"block_table": make.exact([[1], [0]]), "start": make.exact([0, 6])}
    yield "k", {"cu_seqlens": make.exact([0, 4, 8])}
    packed = _packed_append(make, [0, 5], [3, 4])
    yield "cu_seqlens", packed | {"cu_seqlens": make.exact([0, 3, 8])}
    yield "cu_seqlens", packed | {"cu_seqlens": make.exact([0, 3, 2])}
    yield "start", packed | {"start": make.exact([0, 6])}


def _decode(
    make: Make,
    lengths: list[int],
    queries: int | list[int],
    heads: tuple[int, int] = (4, 2),
    sizes: tuple[int, int] = (16, 16),
    *,
    masked: bool = False,
    mixed: bool = False,
    spare: int = 2,
    block_size: int = 0,
    **options: Any,
) -> Sample:
    """Every key that no query sees holds NaN. A list of queries is packed, with a row of NaN on either side."""
    batch, capacity, ends = len(lengths), max(lengths, default=0) + spare, make.exact(lengths)
    keys = torch.arange(capacity, device=make.device)
    unseen = keys >= ends[:, None]
    if options.get("window"):
        unseen |= keys <= ends[:, None] - make.exact(queries)[..., None] - options["window"]
    in_reach = ~unseen
    if masked:
        options["key_mask"] = (make.below(4, batch, capacity) > 0) & (keys >= capacity // 3)
        unseen |= ~options["key_mask"]
    k, v = (make(batch, capacity, heads[1], size, dtype=make.mixed if mixed else None) for size in sizes)
    k, v = (t.masked_fill(unseen[:, :, None, None], torch.nan) for t in (k, v))
    if isinstance(queries, int):
        q = make(batch, queries, heads[0], sizes[0])
    else:
        q = F.pad(make(sum(queries), heads[0], sizes[0]), (0, 0, 0, 0, 1, 1), value=torch.nan)
        options["cu_seqlens_q"] = make.exact([*accumulate(queries, initial=1)], torch.int32)
    sample = {"q": q, "k_cache": k, "v_cache": v, "lengths": ends, **options}
    return paged(make, sample, block_size, in_reach) if block_size else sample


def _decodes(make: Make) -> Iterator[Sample]:
    options: Sample = {"window": 9, "scale": 0.3, "softcap": 2.0, "lookahead": 1, "alibi_slopes": slopes(make, 4)}
    yield _decode(make, [21, 13], 2, sizes=(24, 11), masked=True, sinks=make(4), **options)
    yield _decode(make, [40, 7, 35], [1, 0, 10], block_size=6, max_seqlen_q=10, max_splits=2)
    yield _decode(make, [40, 35], 18)
    yield _decode(make, [], 1)
    yield _decode(make, [3], 0)
    yield _decode(make, [0], 1, spare=0)
    yield _decode(make, [7, 7], 1) | {"lengths": torch.tensor(7)}
    yield _decode(make, [7, 9], 1) | {"lengths": make.exact([7, 9], torch.int32)}
    for queries in (1, 3, 20):  # one row to a head, a few, and many
        yield _decode(make, [0, 2, 25], queries)  # some queries see nothing
        yield _decode(make, [150, 70], queries, masked=True, spare=0)
        yield _decode(make, [150, 23], queries, (2, 2), window=37)
        yield _decode(make, [30], queries, window=1)
        yield _decode(make, [140, 23], queries, lookahead=-1, alibi_slopes=slopes(make, 2, 4))
        yield _decode(make, [50], queries, (9, 3), mixed=True, softcap=1.5)
        yield _decode(make, [70], queries, scale=2.0)  # a peaked softmax
    yield _decode(make, [900, 3, 300], 9, masked=True)  # a GPU splits the keys of several queries too
    for sizes in ((1, 1), (7, 9), (40, 40), (64, 65), (80, 127), (129, 64), (160, 160), (256, 256), (576, 512)):
        yield _decode(make, [35], 1, (2, 1), sizes)
        yield _decode(make, [35], 17, (1, 1), sizes)
    for length in (1, 15, 16, 17, 127, 128, 129, 257):
        yield _decode(make, [length], 1, (1, 1))
    for queries in (15, 16, 31, 33, 47, 49, 63, 64, 65, 130):
        yield _decode(make, [queries], queries, (1, 1))
    yield _decode(make, [33], 1, (20, 1))
    yield _decode(make, [1100, 5, 600], 1, sizes=(64, 64), masked=True)  # split keys, and several threads
    yield _decode(make, [900], 3, (2, 1), window=700)
    yield _decode(make, [8500], 1, (1, 1), (8, 8))  # more splits than a warp has lanes
    yield from _paged_decodes(make)


def _paged_decodes(make: Make) -> Iterator[Sample]:
    for size in (1, 5, 16, 100):
        yield _decode(make, [300, 0, 33], 1, block_size=size, sinks=make(4))
        yield _decode(make, [90, 70], 20, (2, 1), block_size=size, window=37)
    yield _decode(make, [700, 150], 2, block_size=16, window=300, masked=True, max_splits=1)
    yield _decode(make, [60, 70], 3, sizes=(72, 136), block_size=24, mixed=True)
    yield _decode(make, [150], 70, (2, 1), (128, 128), block_size=32)
    yield _decode(make, [0, 0], 1, block_size=4, spare=0)
    yield _decode(make, [400, 9, 1], [1, 1, 1], block_size=16, max_seqlen_q=1, alibi_slopes=slopes(make, 3, 4))
    yield _decode(make, [600, 50, 20, 90], [1, 40, 0, 3], masked=True, window=500, sinks=make(4))
    yield _decode(make, [], [])
    shared = _decode(make, [40, 37], 1, block_size=16)
    shared["block_table"][1, :2] = shared["block_table"][0, :2]
    yield shared
    latent = _decode(make, [70], 1, (16, 1), (576, 8), block_size=16)
    yield latent | {"v_cache": latent["k_cache"][..., :512]}


def _decodes_with_lse(make: Make) -> Iterator[Sample]:
    yield from islice(_decodes(make), 6)
    yield _decode(make, [0, 2, 300], 3)  # some queries see nothing, and a GPU splits the keys
    yield _decode(make, [0, 600, 50], [1, 1, 40], block_size=16, sinks=make(4))


def _bad_decodes(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "q", {"q": make(2, 4, 24)}
    yield "q", {"q": make(2, 2, 4, 577), "k_cache": make(2, 23, 2, 577)}
    yield "k_cache", {"q": make(2, 2, 3, 24)}
    yield "k_cache", {"k_cache": make(1, 23, 2, 24)}
    yield "v_cache", {"v_cache": make(2, 22, 2, 11)}
    yield "v_cache", {"v_cache": make(2, 23, 2, 577)}
    yield "lengths", {"lengths": make.exact([1, 2, 3])}
    yield "lengths", {"lengths": make.exact([24, 3])}
    yield "lengths", {"lengths": make.exact([3, -1])}
    yield "key_mask", {"key_mask": make(2, 23)}
    yield "key_mask", {"key_mask": make.below(2, 2, 21, dtype=torch.bool)}
    yield "window", {"window": -1}
    yield "lookahead", {"lookahead": -2}
    yield "alibi_slopes", {"alibi_slopes": slopes(make, 3)}
    yield "scale", {"scale": torch.nan}
    yield "softcap", {"softcap": -1.0}
    yield "sinks", {"sinks": make(2, 4)}
    yield "block_table", {"block_table": make.exact([[0]])}
    yield "block_table", {"block_table": make.exact([[0], [2]])}
    yield "block_table", {"block_table": make.exact([[-1], [0]])}
    yield "key_mask", {"block_table": make.exact([[0, 1], [1, 0]])}
    yield "q", {"cu_seqlens_q": make.exact([0, 2, 4])}
    yield "cu_seqlens_q", {"q": make(4, 4, 24), "cu_seqlens_q": make.exact([0, 2, 5])}
    yield "cu_seqlens_q", {"q": make(4, 4, 24), "cu_seqlens_q": make.exact([0, 1, 4]), "max_seqlen_q": 2}
    yield "max_seqlen_q", {"max_seqlen_q": 2}
    yield "max_splits", {"max_splits": -1}


def _bad_with_lse(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "v_cache", {"v_cache": make(2, 23, 2, 0)}


def _eager_append(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, start: Tensor) -> None:
    rows = start + torch.arange(k.shape[1], device=k.device)
    k_cache.index_copy_(1, rows, k)
    v_cache.index_copy_(1, rows, v)


def _append_benchmark(length: int) -> Benchmark:
    def sample(make: Make) -> Sample:
        rows = make.count(length, large=512)
        fresh = {name: make(1, rows, 8, 128) for name in ("k", "v")}
        return (
            fresh
            | {name: make(1, max(2048, 2 * rows), 8, 128) for name in ("k_cache", "v_cache")}
            | {"start": make.exact([100])}
        )

    return Benchmark(
        f"{length} of 2048 rows, 8 heads of 128", "Llama-3-8B", sample, _eager_append, traffic=16 * length * 1024
    )


def _sdpa(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k_cache, v_cache))
    return F.scaled_dot_product_attention(q, k, v, is_causal=q.shape[2] > 1, enable_gqa=True).transpose(1, 2)


def _decode_benchmark(
    model: str,
    queries: int,
    keys: int,
    heads: tuple[int, int],
    size: int,
    dtype: torch.dtype,
    heads_outer: bool = False,
) -> Benchmark:
    def sample(make: Make) -> Sample:
        call = _decode(make, [make.count(keys, 32)], queries, heads, (size, size), spare=0)
        return call | {name: heads_first(call[name]) for name in ("k_cache", "v_cache") if heads_outer}

    name = f"{queries} on {keys} keys, {heads[0]} heads on {heads[1]} of {size}" + ", stored by head" * heads_outer
    flops = 4 * heads[0] * size * queries * (keys - (queries - 1) / 2)
    return Benchmark(name, model, sample, _sdpa, dtype, compiled=False, flops=flops)


def _latent_sample(make: Make) -> Sample:
    call = _decode(make, [4096], 1, (16, 1), (576, 8), spare=0)
    return call | {"v_cache": call["k_cache"][..., :512]}


def _latent(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor) -> Tensor:
    """All heads share one key head, so they are the rows of two matrix products."""
    return ((q[:, 0] * q.shape[3] ** -0.5) @ k_cache[:, :, 0].mT).softmax(2).matmul(v_cache[:, :, 0])[:, None]


_LATENT = Benchmark(
    "1 on 4096 keys, 16 heads on 1 of 576, values a view",
    "DeepSeek-V2-Lite",
    _latent_sample,
    _latent,
    compiled=False,
    flops=2 * 16 * 4096 * (576 + 512),
    traffic=4 * 4096 * 576,
)


def _gathered(q: Tensor, k_cache: Tensor, v_cache: Tensor, lengths: Tensor, block_table: Tensor) -> Tensor:
    return _sdpa(q, k_cache[block_table].flatten(1, 2), v_cache[block_table].flatten(1, 2), lengths)


_PAGED = Benchmark(
    "8 sequences of 1024 keys in blocks of 16, 32 heads on 8 of 128",
    "Llama-3-8B",
    lambda make: _decode(make, [1024] * 8, 1, (32, 8), (128, 128), spare=0, block_size=16),
    _gathered,
    compiled=False,
    flops=4 * 32 * 128 * 8192,
)


def _is_tiled(sample: Sample) -> bool:
    """Whether a GPU takes the kernel that rounds its weights."""
    q, longest = sample["q"], sample.get("max_seqlen_q")
    queries = q.shape[-3] if longest is None else min(longest, len(q))
    return queries > 1 and queries * q.shape[-2] >= 16 * sample["k_cache"].shape[2]


ENTRIES = (
    Entry("kv_cache_append", _appends, _bad_appends, (_append_benchmark(1), _append_benchmark(512))),
    Entry(
        "flash_attention_decode",
        _decodes,
        _bad_decodes,
        (
            _decode_benchmark("Llama-3-8B", 1, 8192, (32, 8), 128, torch.float32),
            _decode_benchmark("Llama-3-8B", 1, 8192, (32, 8), 128, torch.float32, heads_outer=True),
            _decode_benchmark("Llama-3-8B", 1, 8192, (32, 8), 128, torch.bfloat16),
            _decode_benchmark("SmolLM2-135M", 1, 256, (9, 3), 64, torch.float32),
            _decode_benchmark("Llama-3.2-1B", 1024, 1024, (32, 8), 64, torch.float32),
            _decode_benchmark("Llama-3.2-1B", 1024, 1024, (32, 8), 64, torch.bfloat16),
            _PAGED,
            _LATENT,
        ),
        rounds_on_gpu=_is_tiled,
    ),
    Entry("flash_attention_decode.lse", _decodes_with_lse, _bad_with_lse, rounds_on_gpu=_is_tiled),
)
