import functools
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.torch_private import tree_map_only
from ..._testing.entry import Benchmark, Entry, Make, Sample
from ..._testing.tolerance import assert_close
from . import reference


def slopes(make: Make, *shape: int) -> Tensor:
    return make(*shape, scale=0.1, dtype=torch.float32).abs()


def keeping(make: Make, *shape: int) -> Tensor:
    return make.below(4, *shape) > 0


def _scoring(make: Make, heads: int) -> Sample:
    options = {"window_left": 5, "window_right": 2, "scale": 0.3, "softcap": 2.0, "dropout_p": 0.25}
    return options | {"rng": make.exact([7, 2**32 - 9]), "alibi_slopes": slopes(make, heads), "sinks": make(heads)}


def _dense(
    make: Make,
    queries: int,
    keys: int,
    heads: tuple[int, int] = (2, 1),
    sizes: tuple[int, int] = (16, 16),
    batch: int = 1,
    mixed: bool = False,
    **options: Any,
) -> Sample:
    k, v = (make(batch, keys, heads[1], size, dtype=make.mixed if mixed else None) for size in sizes)
    return {"q": make(batch, queries, heads[0], sizes[0]), "k": k, "v": v, **options}


def _poisoned(sample: Sample) -> Sample:
    """With NaN in the keys that the mask hides from all queries, and in the bias where it is hidden."""
    hidden = ~sample["mask"].any((1, 2))[:, :, None, None]
    sample |= {name: sample[name].masked_fill(hidden, torch.nan) for name in "kv"}
    return sample | {name: sample[name].masked_fill(~sample["mask"], torch.nan) for name in {"bias"} & {*sample}}


def _denses(make: Make) -> Iterator[Sample]:
    added: Sample = {"mask": keeping(make, 2, 1, 9, 11), "bias": make(1, 4, 9, 11)}
    yield _dense(make, 9, 11, (4, 2), (8, 5), 2, **added, **_scoring(make, 4))
    yield _dense(make, 18, 18, causal=True)
    yield _dense(make, 3, 5, batch=0)
    yield _dense(make, 0, 5, bias=make(0, 5))
    yield _dense(make, 20, 0)
    yield _dense(make, 20, 5, sizes=(8, 0))
    yield _dense(make, 1, 150, bias=make(2, 1, 150), mask=keeping(make, 150), alibi_slopes=slopes(make, 1, 2))
    yield _dense(make, 2, 70, mask=keeping(make, 2, 2, 70), dropout_p=0.5, rng=make.exact([1, 2]))
    yield _dense(make, 70, 20, causal=True)  # the first queries see nothing
    yield _dense(make, 20, 70, window_left=3, causal=True)  # nothing sees the first keys
    yield _dense(make, 70, 70, window_left=0, window_right=0)
    yield _dense(make, 130, 110, (1, 1), window_left=50, window_right=7, alibi_slopes=slopes(make, 1))
    yield _dense(make, 30, 30, window_left=2**63 - 1, window_right=2**63 - 1, scale=1.5)  # a peaked softmax
    yield _dense(make, 25, 60, (9, 3), mixed=True, softcap=1.5, bias=make(25, 60, dtype=make.mixed))
    yield _dense(make, 40, 101, dropout_p=0.1, rng=make.exact([-3, -40]), window_left=30)
    yield _dense(make, 20, 20, dropout_p=1.0, rng=make.exact([0, 0]))
    yield _dense(make, 20, 20, bias=make(20, 20).masked_fill(~keeping(make, 20, 1), -torch.inf))

    keys = torch.arange(150, device=make.device)
    padding = (keeping(make, 2, 1, 1, 150) & ((keys < 20) | (keys > 110))).index_fill(0, make.exact([1]), False)
    yield _poisoned(_dense(make, 20, 150, batch=2, mask=padding))
    mask = keeping(make, 1, 2, 35, 60) & keeping(make, 60) & keeping(make, 35, 1)
    yield _poisoned(_dense(make, 35, 60, mask=mask, bias=make(1, 2, 35, 60), softcap=3.0))
    for shape in ((), (50,), (18, 1), (4, 1, 50), (2, 1, 1, 50), (2, 1, 18, 50)):
        yield _dense(make, 18, 50, (4, 2), (8, 8), 2, mask=keeping(make, *shape), bias=make(*shape))
    for sizes in (
        (1, 1),
        (7, 9),
        (40, 40),
        (64, 65),
        (80, 127),
        (129, 64),
        (160, 160),
        (256, 256),
        (576, 512),
        (257, 575),
    ):
        yield _dense(make, 17, 35, (1, 1), sizes)
    # Sinks that take all of a row's weight, and none.
    yield _dense(make, 70, 20, (3, 1), causal=True, sinks=make.exact([-torch.inf, 90.0, -1.0], make.dtype))
    yield _dense(make, 20, 9, causal=True, sinks=make(2), bias=make(20, 1))
    yield _dense(make, 1, 300, (4, 2), sinks=make(4, scale=4.0, dtype=make.mixed))
    for queries, keys_ in ((15, 97), (16, 49), (33, 48), (63, 47), (64, 33), (65, 31), (129, 1)):
        yield _dense(make, queries, keys_, (1, 1), (8, 8))
    yield _dense(make, 270, 410, (2, 2), (8, 8), causal=True, bias=make(270, 410))  # panels of keys, and threads

    # A GPU splits these keys among blocks.
    yield _poisoned(_dense(make, 9, 700, mask=keeping(make, 1, 1, 9, 700) & keeping(make, 700), causal=True))
    yield _dense(make, 20, 600, (1, 1), (8, 70), window_left=530, dropout_p=0.2, rng=make.exact([4, 4]))
    # Its kernels for many rows: with a softcap, with masks that hide, cut and spare whole tiles, and with wide heads.
    yield _dense(make, 45, 140, (3, 1), (96, 128), causal=True, softcap=4.0, window_left=80, deterministic=True)
    blocks = (torch.arange(200, device=make.device) // 64 != 1) & (keeping(make, 1, 2, 150, 200) | (keys[:, None] < 70))
    yield _poisoned(_dense(make, 150, 200, (2, 2), (8, 8), mask=blocks))
    yield _poisoned(_dense(make, 34, 200, (2, 1), (72, 72), mask=blocks[:, :, 50:84], scale=0.05))
    yield _dense(make, 70, 40, (1, 1), (8, 8), scale=-0.5)
    # ATen's kernels need care with these.
    left_padded = torch.arange(40, device=make.device) >= make.exact([0, 13]).view(2, 1, 1, 1)
    yield _poisoned(_dense(make, 40, 40, batch=2, mask=left_padded, causal=True, deterministic=True))
    yield _dense(make, 24, 24, (4, 2), bias=make(4, 1, 24), causal=True)
    yield _dense(make, 50, 12, window_left=4)
    yield _dense(make, 50, 12, window_right=20)
    early = _dense(make, 20, 70, window_left=9, window_right=3)
    yield early | {name: early[name].index_fill(1, make.exact([0, 40]), torch.nan) for name in "kv"}


def _bad_scoring(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "window_left", {"window_left": -2}
    yield "window_right", {"window_right": -2}
    yield "scale", {"scale": torch.inf}
    yield "softcap", {"softcap": -1.0}
    yield "dropout_p", {"dropout_p": 1.5}
    yield "rng", {"rng": None}
    yield "rng", {"rng": make.exact([1])}
    yield "alibi_slopes", {"alibi_slopes": slopes(make, 5, 4)}
    yield "alibi_slopes", {"alibi_slopes": slopes(make, 4).half()}
    yield "sinks", {"sinks": make(2)}
    yield "sinks", {"sinks": make.below(2, 4)}


def _bad_denses(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "q", {"q": make(9, 4, 8)}
    yield "q", {"q": make(2, 9, 4, 577), "k": make(2, 11, 2, 577)}
    yield "k", {"k": make(2, 11, 2, 7)}
    yield "k", {"q": make(2, 9, 3, 8)}
    yield "v", {"v": make(2, 10, 2, 5)}
    yield "v", {"v": make(2, 11, 2, 5, dtype=make.mixed)}
    yield "mask", {"mask": make(9, 11)}
    yield "mask", {"mask": keeping(make, 2, 11)}
    yield "bias", {"bias": keeping(make, 9, 11)}
    yield "bias", {"bias": make(1, 1, 1, 9, 11)}
    yield from _bad_scoring(make)


def _packed(
    make: Make,
    queries: Sequence[int],
    keys: Sequence[int],
    heads: tuple[int, int] = (2, 1),
    sizes: tuple[int, int] = (16, 16),
    margin: int = 0,
    dtype: torch.dtype = torch.int32,
    **options: Any,
) -> Sample:
    """The `margin` rows before and after the sequences hold NaN."""

    def rows(lengths: Sequence[int], *shape: int) -> Tensor:
        return F.pad(make(sum(lengths), *shape), (0, 0, 0, 0, margin, margin), value=torch.nan)

    sample: Sample = {"q": rows(queries, heads[0], sizes[0])}
    sample |= {name: rows(keys, heads[1], size) for name, size in zip("kv", sizes, strict=True)}
    for side, lengths in (("q", queries), ("k", keys)):
        sample[f"cu_seqlens_{side}"] = make.exact([*accumulate(lengths, initial=margin)], dtype)
        sample[f"max_seqlen_{side}"] = max(lengths, default=0) + margin
    return sample | options


def _packeds(make: Make) -> Iterator[Sample]:
    yield _packed(make, [5, 1, 7], [9, 4, 3], (4, 2), (8, 5), **_scoring(make, 4))
    yield _packed(make, [1, 0, 1], [3, 0, 5], (9, 3), causal=True, dtype=torch.int64)
    yield _packed(make, [], [], margin=2)
    yield _packed(make, [0, 0], [3, 4])
    yield _packed(make, [3, 4], [0, 0])
    yield _packed(make, [0, 20, 3], [6, 0, 50], margin=3, dropout_p=0.3, rng=make.exact([5, 5]))
    yield _packed(make, [70, 2, 33], [70, 100, 20], causal=True, alibi_slopes=slopes(make, 3, 2))
    yield _packed(make, [9, 4], [9, 4], sizes=(80, 72)) | {"max_seqlen_q": 2**62, "max_seqlen_k": 2**62}
    yield _packed(make, [40, 130], [420, 60], (2, 2), (8, 8), window_left=390)  # panels of keys, and threads
    yield _packed(make, [30, 3], [4, 5], margin=1, window_left=2, deterministic=True)
    yield _packed(make, [1, 25, 0, 2], [600, 20, 4, 1], margin=2, causal=True, sinks=make(2))  # decoding beside prefill
    early = _packed(make, [4, 6], [20, 30], causal=True, window_left=5)
    yield early | {name: early[name].index_fill(0, make.exact([0, 10, 20, 38]), torch.nan) for name in "kv"}


def _bad_packeds(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "q", {"q": make(1, 13, 4, 8)}
    yield "v", {"v": make(15, 2, 5)}
    yield "cu_seqlens_q", {"cu_seqlens_q": make(4)}
    yield "cu_seqlens_q", {"cu_seqlens_q": make.exact([])}
    yield "cu_seqlens_q", {"cu_seqlens_q": make.exact([0, 6, 5, 12])}
    yield "cu_seqlens_q", {"cu_seqlens_q": make.exact([0, 5, 8, 14])}
    yield "cu_seqlens_q", {"cu_seqlens_q": make.exact([-1, 5, 6, 13])}
    yield "cu_seqlens_q", {"max_seqlen_q": 6}
    yield "cu_seqlens_k", {"cu_seqlens_k": make.exact([0, 9, 16])}
    yield "cu_seqlens_k", {"cu_seqlens_k": make.exact([0, 9, 8, 16])}
    yield "cu_seqlens_k", {"cu_seqlens_k": make.exact([0, 9, 13, 2**63 - 1])}
    yield "cu_seqlens_k", {"max_seqlen_k": 8}
    yield "max_seqlen_k", {"max_seqlen_k": -1}
    yield from _bad_scoring(make)


def _grid(
    make: Make,
    height: int,
    width: int,
    heads: tuple[int, int] = (2, 2),
    sizes: tuple[int, int] = (16, 16),
    batch: int = 1,
    dtype: torch.dtype | None = None,
    **options: Any,
) -> Sample:
    rel_pos_h, rel_pos_w = (make(2 * n - 1, sizes[0], scale=sizes[0] ** -0.5, dtype=dtype) for n in (height, width))
    options |= {"rel_pos_h": rel_pos_h, "rel_pos_w": rel_pos_w, "grid_h": height, "grid_w": width}
    return _dense(make, height * width, height * width, heads, sizes, batch, **options)


def _grids(make: Make) -> Iterator[Sample]:
    yield _grid(make, 3, 5, (4, 2), (8, 5), 2, scale=0.3)
    yield _grid(make, 4, 2)
    yield _grid(make, 2, 2, batch=0)
    yield _grid(make, 1, 1)
    yield _grid(make, 1, 67, (1, 1))
    yield _grid(make, 35, 1, (3, 1), dtype=make.mixed)
    yield _grid(make, 7, 7, (1, 1), (80, 80))
    yield _grid(make, 17, 23, (1, 1), (8, 8))  # panels of keys, and threads


def _bad_grids(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "q", {"grid_w": 4}
    yield "k", {"k": make(2, 14, 2, 8), "v": make(2, 14, 2, 5)}
    yield "rel_pos_h", {"rel_pos_h": make(9, 8)}
    yield "rel_pos_w", {"rel_pos_w": make(9, 5)}
    yield "grid_h", {"grid_h": -3, "grid_w": -5}
    yield "scale", {"scale": torch.nan}


def _denses_with_lse(make: Make) -> Iterator[Sample]:
    yield from islice(_denses(make), 5)
    yield _dense(make, 70, 20, causal=True)  # the first queries see nothing
    yield _dense(make, 1, 300, (4, 2), sinks=make(4))
    yield _dense(make, 20, 9, causal=True, bias=make(2, 1, 1))
    yield _dense(make, 9, 700, causal=True)  # a GPU splits the keys
    yield _dense(make, 80, 70, (2, 2), (72, 72), window_left=9, window_right=0)
    left_padded = torch.arange(40, device=make.device) >= make.exact([0, 13]).view(2, 1, 1, 1)
    yield _poisoned(_dense(make, 40, 40, batch=2, mask=left_padded, causal=True))


def _bad_with_lse(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "v", {"v": make(2, 11, 2, 0)}


def _packeds_with_lse(make: Make) -> Iterator[Sample]:
    yield from islice(_packeds(make), 5)
    yield _packed(make, [30, 3], [4, 5], margin=1, window_left=2)
    yield _packed(make, [1, 25, 0, 2], [600, 20, 4, 1], margin=2, causal=True, sinks=make(2))


def _forwards(make: Make) -> Iterator[Sample]:
    for samples in (_denses, _packeds, _grids):
        yield {"keep_remainder": False, "return_lse": samples is not _grids} | next(samples(make))
    yield from ({"keep_remainder": True} | sample for sample in islice(_denses(make), 10))


def _is_remainder(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """It is whatever one rounding left out, which is nothing in the reference. The gradients show that it is right."""
    if not sample["keep_remainder"] or ours.shape[-1:] != sample["v"].shape[-1:] or theirs.any():
        return False
    largest = sample["v"].abs().max() * 2 if sample["v"].numel() else 0
    assert (ours.abs() <= torch.finfo(ours.dtype).eps * largest).all()
    return True


def _judge_forward(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """ATen's kernels give another pair for each row, with the same log-sum-exp."""
    if not _may_go_to_aten(sample) or ours.shape != (*sample["q"].shape[:-1], 2) or sample["v"].shape[-1] == 2:
        return _is_remainder(sample, ours, theirs)
    sees_a_key = theirs[..., 1] > 0
    found, expected = (t.cpu()[..., 0] - t.cpu()[..., 1].log() for t in (ours, theirs))
    # A relative error in a sum is an absolute one in its logarithm.
    assert_close(found[sees_a_key], expected[sees_a_key], "the log-sum-exp", sample["q"].dtype, terms=lambda: 1)
    return True


def _bad_forwards(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_denses(make)
    yield "cu_seqlens_q", next(_packeds(make))
    yield "rel_pos_h", next(_grids(make))


def _backwards(make: Make) -> Iterator[Sample]:
    wide, odd = (_dense(make, 17, 35, (1, 1), (size, 8)) for size in (80, 81))
    for i, sample in enumerate([*islice(_forwards(make), 4), wide, next(_denses(make)), next(_grids(make)), odd]):
        sample.pop("keep_remainder", None)
        with_lse = sample.pop("return_lse", False)
        exact = tree_map_only(Tensor, lambda t: t.cpu().double() if t.is_floating_point() else t.cpu(), sample)
        out, lse, statistics, _ = reference._attention_forward(False, **exact, return_lse=True)
        results = {"out": out.to(make.dtype).to(make.device), "statistics": statistics.to(make.wide).to(make.device)}
        results |= {"grad_lse": make(*lse.shape, dtype=make.wide)} if with_lse else {}
        remainder = None if i % 2 else make(*out.shape, scale=0.01)
        yield {"grad": make(*out.shape), **results, "remainder": remainder, "bias_grad": i < 5} | sample


def _bad_backwards(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "grad", {"grad": make(2, 9, 4, 8)}
    yield "out", {"out": make(2, 8, 4, 5)}
    yield "statistics", {"statistics": make(2, 9, 4, dtype=make.wide)}
    yield "remainder", {"remainder": make(2, 8, 4, 5)}
    yield "bias", {"bias": make(9, 12)}
    yield "grad_lse", {"grad_lse": make(2, 9, 4, dtype=make.wide)}


def sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, causal: bool = False, **more: Any) -> Tensor:
    q, k, v = (t.transpose(1, 2) for t in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped, **more).transpose(1, 2)


@functools.cache
def band(length: int, left: int, device: torch.device) -> Tensor:
    return torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(-left)


def _sdpa_in_window(q: Tensor, k: Tensor, v: Tensor, causal: bool, window_left: int) -> Tensor:
    return sdpa(q, k, v, band(q.shape[1], window_left, q.device))


def _sdpa_with_bias(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
    return sdpa(q, k, v, bias)


def _dense_benchmark(
    what: str, model: str, length: int, heads: int, dtype: torch.dtype = torch.float32, backward: bool = False
) -> Benchmark:
    eager, seen = {
        "dense": (sdpa, length),
        "causal": (sdpa, (length + 1) / 2),
        "window 256": (_sdpa_in_window, 256 - 255 * 128 / length),
        "bias": (_sdpa_with_bias, length),
    }[what]

    def sample(make: Make) -> Sample:
        tokens, count = make.extent(length, 32), make.count(heads, 4)
        call = _dense(make, tokens, tokens, (count, count), (64, 64))
        if what == "bias":
            return call | {"bias": make(1, heads, length, length)}
        return call | {"causal": what != "dense"} | ({"window_left": 255} if what == "window 256" else {})

    flops = (14 if backward else 4) * heads * 64 * length * seen
    name = f"{what}, {length} tokens, {heads} heads of 64"
    return Benchmark(name, model, sample, eager, dtype, compiled=False, backward=backward, flops=flops)  # type: ignore[arg-type]


def _eager_with_sinks(q: Tensor, k: Tensor, v: Tensor, causal: bool, sinks: Tensor) -> Tensor:
    k, v = (t.repeat_interleave(q.shape[2] // k.shape[2], 2) for t in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q * q.shape[3] ** -0.5, k)
    scores = scores.masked_fill(~band(q.shape[1], q.shape[1], q.device), -torch.inf)
    weights = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:3], 1)], 3).softmax(3)
    return torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], v)


def _sinks_benchmark(backward: bool) -> Benchmark:
    return Benchmark(
        "causal with sinks, 1024 tokens, 16 heads on 2 of 64",
        "gpt-oss-20b, fewer heads",
        lambda make: _dense(make, 1024, 1024, (16, 2), (64, 64), causal=True, sinks=make(16)),
        _eager_with_sinks,
        compiled=False,
        backward=backward,
        flops=(14 if backward else 4) * 16 * 64 * 1024 * 1025 / 2,
    )


_WIDE_HEADS = Benchmark(
    "causal, 1024 tokens, 8 heads on 2 of 512",
    "Gemma 4",
    lambda make: _dense(make, 1024, 1024, (8, 2), (512, 512), causal=True),
    sdpa,
    compiled=False,
    flops=4 * 8 * 512 * 1024 * 1025 / 2,
)


_LENGTHS = [16 + i * 37 % 64 * 496 // 63 for i in range(64)]


def _sequences(make: Make) -> Sample:
    lengths, heads = [16, 23, 9] if make.size == "small" else _LENGTHS, make.count(12, 4, 4)
    return _packed(make, lengths, lengths, (heads, heads), (64, 64))


def _looped(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    lengths = offsets.diff().tolist()
    return torch.cat([sdpa(*parts)[0] for parts in zip(*(t[None].split(lengths, 1) for t in (q, k, v)), strict=True)])


def _padded(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, *_: Any) -> Tensor:
    lengths = offsets.diff().tolist()
    present = torch.arange(max(lengths), device=q.device) < offsets.diff()[:, None]
    q, k, v = (torch.nn.utils.rnn.pad_sequence(list(t.split(lengths)), batch_first=True) for t in (q, k, v))
    return sdpa(q, k, v, present[:, None, None])[present]


def _varlen_benchmark(backward: bool) -> Benchmark:
    return Benchmark(
        "64 sequences of 16 to 512 tokens, 12 heads of 64",
        "BERT-base",
        _sequences,
        _looped,
        compiled=False,
        peers={"padded": _padded},
        backward=backward,
        flops=(14 if backward else 4) * 12 * 64 * sum(n * n for n in _LENGTHS),
    )


def sdpa_on_grid(
    q: Tensor, k: Tensor, v: Tensor, rel_pos_h: Tensor, rel_pos_w: Tensor, grid_h: int, grid_w: int
) -> Tensor:
    y, x = (torch.arange(n, device=q.device) for n in (grid_h, grid_w))
    cells = q.unflatten(1, (grid_h, grid_w))
    vertical = torch.einsum("byxhd,ykd->bhyxk", cells, rel_pos_h[y[:, None] - y + grid_h - 1]).contiguous()
    horizontal = torch.einsum("byxhd,xkd->bhyxk", cells, rel_pos_w[x[:, None] - x + grid_w - 1]).contiguous()
    return sdpa(q, k, v, (vertical[..., None] + horizontal[..., None, :]).flatten(4).flatten(2, 3))


def _grid_benchmark(side: int, heads: int, batch: int, backward: bool = False) -> Benchmark:
    return Benchmark(
        f"{batch} of {side}×{side}, {heads} heads of 64",
        "SAM ViT-B",
        lambda make: _grid(
            make, make.extent(side, 7), make.extent(side, 7), (heads, heads), (64, 64), make.count(batch)
        ),
        sdpa_on_grid,
        compiled=False,
        backward=backward,
        flops=(14 if backward else 4) * batch * heads * 64 * side**4,
    )


def always(sample: Sample) -> bool:
    return True


def _may_go_to_aten(sample: Sample) -> bool:
    """ATen's kernels round the weights on a CPU too. On CUDA such a call keeps no remainder on either route."""
    q, given = sample["q"], {name for name, value in sample.items() if value is not None}
    if given & {"softcap", "dropout_p", "alibi_slopes", "rel_pos_h", "sinks"}:
        return False
    has_kernel = torch.ops._brotensor.cuda_capability(q) > 0 or not given & {"mask", "key_mask", "bias", "cu_seqlens_q"}
    return q.is_cuda or (has_kernel and torch.ops._brotensor.forced_route() != "own")


def remainder_rounds(sample: Sample) -> float:
    """The backward is given the result and its remainder, which lack a rounding's share of a rounding."""
    return torch.finfo(sample["q"].dtype).eps


# For an entry whose calls and gradients are attention's alone.
ATTENTION_ROUNDINGS: Sample = {
    "rounds_on_gpu": always,
    "roundings": _may_go_to_aten,
    # ATen's backward has no remainder, and subtracts the rounded result from a term of its own size.
    "rounds_in_backward": lambda sample: 2 if _may_go_to_aten(sample) else remainder_rounds(sample),
}

ENTRIES = (
    Entry(
        "flash_attention",
        _denses,
        _bad_denses,
        (
            _dense_benchmark("causal", "GPT-2 medium", 1024, 16),
            _dense_benchmark("causal", "GPT-2 medium", 1024, 16, backward=True),
            _dense_benchmark("causal", "GPT-2 medium", 1024, 16, torch.bfloat16, backward=True),
            _dense_benchmark("window 256", "GPT-Neo, longer", 4096, 8),
            _dense_benchmark("dense", "Stable Diffusion 2", 4096, 5),
            _dense_benchmark("dense", "Stable Diffusion 2", 4096, 5, torch.bfloat16),
            _dense_benchmark("bias", "T5-base", 512, 12),
            _dense_benchmark("bias", "T5-base", 512, 12, backward=True),
            _sinks_benchmark(False),
            _sinks_benchmark(True),
            _WIDE_HEADS,
        ),
        **ATTENTION_ROUNDINGS,
    ),
    Entry("flash_attention.lse", _denses_with_lse, _bad_with_lse, **ATTENTION_ROUNDINGS),
    Entry(
        "flash_attention_varlen",
        _packeds,
        _bad_packeds,
        (_varlen_benchmark(False), _varlen_benchmark(True)),
        **ATTENTION_ROUNDINGS,
    ),
    Entry("flash_attention_varlen.lse", _packeds_with_lse, _bad_packeds, **ATTENTION_ROUNDINGS),
    Entry(
        "rel_pos_attention",
        _grids,
        _bad_grids,
        (_grid_benchmark(64, 4, 1), _grid_benchmark(14, 12, 25), _grid_benchmark(14, 12, 25, backward=True)),
        rounds_in_backward=remainder_rounds,
        rounds_on_gpu=always,
    ),
    Entry("_attention_forward", _forwards, _bad_forwards, typical=3, judge=_judge_forward, **ATTENTION_ROUNDINGS),
    Entry("_attention_backward", _backwards, _bad_backwards, typical=3, **ATTENTION_ROUNDINGS),
)
