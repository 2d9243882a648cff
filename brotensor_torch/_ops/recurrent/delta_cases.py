from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample


def tokens(
    make: Make,
    length: int,
    heads: tuple[int, int] = (1, 1),
    sizes: tuple[int, int] = (8, 8),
    batch: int = 1,
    **options: Any,
) -> Sample:
    """Keys have a length near 1, as the recurrence needs to be stable."""
    scale = 1.0 if options.get("l2norm_qk") else 0.8 * sizes[0] ** -0.5
    return {
        "q": make(batch, length, heads[0], sizes[0]),
        "k": make(batch, length, heads[0], sizes[0], scale=scale),
        "v": make(batch, length, heads[1], sizes[1]),
        "g": -make(batch, length, heads[1], scale=0.2, dtype=make.wide).abs(),
        "beta": make(batch, length, heads[1]).sigmoid(),
        **options,
    }


def _with_state(make: Make, sample: Sample, name: str = "initial_state", dtype: torch.dtype | None = None) -> Sample:
    count = len(sample["q"]) if "cu_seqlens" not in sample else len(sample["cu_seqlens"]) - 1
    heads, values = sample["v"].shape[2:]
    return sample | {name: make(count, heads, sample["q"].shape[3], values, dtype=dtype or make.wide)}


def _by_key(make: Make, sample: Sample) -> Sample:
    """With a decay for each row of the state."""
    return sample | {"g": -make(*sample["g"].shape, sample["q"].shape[3], scale=0.2, dtype=make.wide).abs()}


def _rules(make: Make) -> Iterator[Sample]:
    offsets = make.exact([0, 2, 2, 7], torch.int32)
    yield _with_state(make, tokens(make, 7, (2, 4), (6, 5), cu_seqlens=offsets, scale=0.7, l2norm_qk=True))
    yield tokens(make, 5, (2, 2), (8, 16), 2)
    for empty in ({"batch": 0}, {"sizes": (8, 0)}, {"heads": (1, 0)}):
        yield _with_state(make, tokens(make, 3, **empty))
    for length in (0, 1, 8, 9, 31, 32, 33, 65):
        yield _with_state(make, tokens(make, length))
    for sizes in ((1, 1), (17, 33), (64, 31), (65, 16), (128, 65), (129, 7), (256, 8)):
        yield _with_state(make, tokens(make, 3, sizes=sizes, l2norm_qk=sizes[0] > 1))
    yield tokens(make, 4, cu_seqlens=make.exact([0]))
    yield _with_state(make, tokens(make, 80, (1, 2), cu_seqlens=make.exact([0, 33, 34, 75])), dtype=make.dtype)
    mixed = tokens(make, 34, (1, 3))
    yield mixed | {"v": mixed["v"].to(make.mixed), "g": mixed["g"].to(make.dtype)}
    forgetful = tokens(make, 40)
    yield _with_state(make, forgetful | {"g": forgetful["g"].index_fill(1, make.exact([3, 32]), -torch.inf)})
    yield tokens(make, 70, (2, 2), (32, 130), l2norm_qk=True)  # several threads, and strips
    yield _with_state(make, tokens(make, 50, (1, 2), (128, 72), 2, scale=0.3))  # a GPU's widest chunks
    for sample in (
        tokens(make, 21, (2, 4), (6, 5), cu_seqlens=make.exact([0, 2, 2, 19]), scale=0.7, l2norm_qk=True),
        tokens(make, 6, (1, 1), (128, 70), 2),
        tokens(make, 0),
        tokens(make, 3, heads=(1, 0)),
    ):
        yield _with_state(make, _by_key(make, sample))
    yield _by_key(make, tokens(make, 17, sizes=(20, 9)))


def _bad_tokens(make: Make) -> Bad:
    yield "q", {"q": make(7, 2, 6)}
    yield "q", {"q": make(1, 7, 0, 6)}
    yield "k", {"k": make(1, 7, 2, 5)}
    yield "v", {"v": make(1, 6, 4, 5)}
    yield "v", {"v": make(1, 7, 3, 5)}
    yield "g", {"g": make(1, 7, 2)}
    yield "beta", {"beta": make.below(2, 1, 7, 4)}
    yield "scale", {"scale": torch.nan}


def _bad_rules(make: Make) -> Bad:
    yield from _bad_tokens(make)
    yield "initial_state", {"initial_state": make(1, 4, 6, 5)}
    yield "cu_seqlens", {"cu_seqlens": make(4)}
    yield "cu_seqlens", tokens(make, 7, (2, 4), (6, 5), 2)
    for offsets in ([1, 2, 2, 7], [0, 3, 2, 7], [0, 2, 2, 8]):
        yield "cu_seqlens", {"cu_seqlens": make.exact(offsets)}


def _steps(make: Make) -> Iterator[Sample]:
    yield _with_state(make, tokens(make, 7, (2, 4), (6, 5), scale=0.7, l2norm_qk=True), "state")
    yield _with_state(make, tokens(make, 1, (2, 2), (8, 16), 2), "state")
    yield _with_state(make, tokens(make, 0), "state")
    yield _with_state(make, tokens(make, 35), "state")
    yield _with_state(make, tokens(make, 1, (4, 8), (128, 128), l2norm_qk=True), "state")  # several threads


def _bad_steps(make: Make) -> Bad:
    yield from _bad_tokens(make)
    yield "state", {"state": make(1, 4, 5, 6)}
    yield "state", {"state": make(1, 4, 6, 5, dtype=torch.bfloat16)}
    yield "state", {"state": make(6, 5).expand(1, 4, 6, 5)}
    yield "state", {"v": (v := make(1, 7, 4, 5)), "state": v[:, :6].transpose(1, 2)}


def _backwards(make: Make) -> Iterator[Sample]:
    for i, sizes in enumerate(((6, 5), (65, 3), (129, 3))):
        sample = tokens(make, 7, (2, 4), sizes, cu_seqlens=None, scale=None, l2norm_qk=i == 0)
        first, last = (None if i else make(1, 4, *sizes, dtype=make.wide) for _ in range(2))
        yield {"grad": make(*sample["v"].shape), "grad_state": last, "initial_state": first} | sample
    sample = tokens(make, 40, (1, 2), cu_seqlens=None, scale=None, l2norm_qk=True)
    for each in (sample, _by_key(make, sample)):
        yield {"grad": make(*sample["v"].shape), "grad_state": None, "initial_state": None} | each


def _bad_backwards(make: Make) -> Bad:
    yield from _bad_tokens(make)
    yield "grad", {"grad": make(1, 7, 4, 6)}
    yield "grad_state", {"grad_state": make(1, 4, 6)}


def _chunked(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, l2norm_qk: bool) -> Any:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule as rule

    return rule(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=l2norm_qk)


def _recurrent(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, l2norm_qk: bool) -> Tensor:
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_recurrent_gated_delta_rule as rule

    o, state.data = rule(q, k, v, g, beta, state, output_final_state=True, use_qk_l2norm_in_kernel=l2norm_qk)
    return o


def _qwen(make: Make, length: int, heads: int = 16) -> Sample:
    sample = tokens(make, length, (heads, heads), (128, 128), l2norm_qk=True)
    return sample | {"g": -0.1 * F.softplus(make(1, length, heads, dtype=make.wide))}


def _prefill(dtype: torch.dtype, backward: bool) -> Benchmark:
    return Benchmark(
        "1024 tokens, 16 heads of 128",
        "Qwen3.5-2B",
        lambda make: _qwen(make, make.count(1024, 4), make.extent(16, 2)),
        _chunked,
        dtype,
        compiled=False,
        backward=backward,
        flops=(18 if backward else 6) * 1024 * 16 * 128**2,
        arithmetic=torch.float32,
    )


def _is_chunked(sample: Sample) -> bool:
    """Whether a GPU multiplies on tensor cores."""
    in_bfloat16 = all(sample[name].dtype == torch.bfloat16 for name in "qkv")
    return in_bfloat16 and sample["q"].shape[1] > 16 and sample["q"].shape[3] <= 128


ENTRIES = (
    Entry(
        "gated_delta_rule",
        _rules,
        _bad_rules,
        (_prefill(torch.float32, False), _prefill(torch.float32, True), _prefill(torch.bfloat16, False)),
        rounds_on_gpu=_is_chunked,
    ),
    Entry(
        "gated_delta_rule_step",
        _steps,
        _bad_steps,
        (
            Benchmark(
                "1 token, 16 heads of 128",
                "Qwen3.5-2B",
                lambda make: _with_state(make, _qwen(make, 1, make.count(16, 2, 128)), "state"),
                _recurrent,
                compiled=False,
            ),
        ),
        rounds_on_gpu=_is_chunked,
    ),
    Entry("_gated_delta_rule_backward", _backwards, _bad_backwards, typical=1, rounds_on_gpu=_is_chunked),
)
