import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample

# Mamba has a number of channels, and Mamba 2 a number of heads and their size.
Channels = tuple[int, ...]


def _tokens(make: Make, length: int, channels: Channels, size: int = 4, groups: int = 1, batch: int = 1) -> Sample:
    rates = (channels[0], size) if len(channels) == 1 else channels[:1]
    return {
        "x": make(batch, length, *channels),
        "dt": make(batch, length, channels[0], scale=0.5).abs(),
        "A": -make(*rates, dtype=make.wide).abs(),
        "B": make(batch, length, groups, size),
        "C": make(batch, length, groups, size, scale=size**-0.5),
    }


def _state(make: Make, sample: Sample, dtype: torch.dtype | None = None) -> Tensor:
    return make(len(sample["x"]), *sample["x"].shape[2:], sample["B"].shape[3], dtype=dtype or make.wide)


def _around(make: Make, sample: Sample) -> Sample:
    """With all that lies before and after the recurrence."""
    count = sample["x"].shape[2]
    options = {"D": make(count), "z": make(*sample["x"].shape), "dt_bias": make(count, dtype=make.wide)}
    return sample | options | {"dt_softplus": True, "dt_min": 0.4, "dt_max": 2.0}


def _calls(has_heads: bool, make: Make) -> Iterator[Sample]:
    def channels(count: int, heads: int = 1) -> Channels:
        return (heads, count) if has_heads else (heads * count,)

    first = _around(make, _tokens(make, 5, channels(3, 4), 7, 2, 2))
    yield first | {"initial_state": _state(make, first), "seq_idx": make.exact([[0, 0, 1, 1, 2], [3, 3, 3, 3, 3]])}
    yield _tokens(make, 3, channels(8))
    for length in (0, 1, 4, 8, 9, 16, 17, 33):
        sample = _tokens(make, length, channels(5))
        yield sample | {"initial_state": _state(make, sample, make.dtype), "D": make(*channels(5))}
    for count, size in ((1, 1), (17, 16), (33, 17), (70, 8), (9, 128), (5, 256), (0, 4)):
        sample = _tokens(make, 6, channels(count), size) | {"dt_softplus": True}
        # A head's rate has one gradient, which sums over all its channels. This keeps the terms of that sum near 1.
        yield sample | {"x": sample["x"] / max(count if has_heads else 1, 1) ** 0.5}
    yield _tokens(make, 3, channels(4), batch=0)
    mixed = _around(make, _tokens(make, 20, channels(4)))
    yield mixed | {name: mixed[name].to(make.mixed) for name in ("dt", "B", "D")} | {"dt_softplus": False}
    yield _tokens(make, 3, channels(4)) | {"dt_bias": make(channels(4)[0]) - 12, "dt_softplus": True}
    long = _tokens(make, 40, channels(48, 3), 16)  # several threads and blocks
    yield long | {"seq_idx": (torch.arange(40, device=make.device) // 16).int()[None]}


def _bad_tokens(has_heads: bool, make: Make) -> Bad:
    count = 4 if has_heads else 12
    yield "x", {"x": make(2, 5)}
    yield "dt", {"dt": make(2, 5, 1)}
    yield "A", {"A": make(count, 1)}
    yield "B", {"B": make(2, 5, 7)}
    yield "B", {"B": make(2, 5, 5, 7)}
    yield "B", {"B": make(2, 5, 2, 0)}
    yield "C", {"C": make(2, 5, 1, 7)}
    yield "D", {"D": make(count + 1)}
    yield "z", {"z": make(2, 5, 1)}
    yield "dt_bias", {"dt_bias": make(1)}
    yield "dt_min", {"dt_min": torch.nan}
    yield "dt_max", {"dt_max": 0.1}


def _bad_calls(has_heads: bool, make: Make) -> Bad:
    yield from _bad_tokens(has_heads, make)
    yield "initial_state", {"initial_state": make(2, 7)}
    yield "seq_idx", {"seq_idx": make(2, 5)}
    yield "seq_idx", {"seq_idx": make.below(2, 5)}


def _steps(has_heads: bool, make: Make) -> Iterator[Sample]:
    first = _around(make, _tokens(make, 5, (4, 3) if has_heads else (12,), 7, 2, 2))
    yield first | {"state": _state(make, first)}
    for length, dtype in ((1, make.dtype), (0, make.wide), (1, make.wide)):
        sample = _tokens(make, length, (2, 20) if has_heads else (40,), 16)
        yield sample | {"state": _state(make, sample, dtype)}
    for count, size in ((3, 7), (70, 33), (130, 128)):  # one token has a kernel of its own
        sample = _around(make, _tokens(make, 1, (4, count) if has_heads else (2 * count,), size, 2, 2))
        yield sample | {"state": _state(make, sample).mT.contiguous().mT if count == 3 else _state(make, sample)}


def _bad_steps(has_heads: bool, make: Make) -> Bad:
    yield from _bad_tokens(has_heads, make)
    yield "state", {"state": make(2, 7)}
    yield (
        "state",
        {"state": make(1, *((4, 3) if has_heads else (12,)), 7, dtype=make.wide).expand(2, *[-1] * (2 + has_heads))},
    )


def _backwards(make: Make) -> Iterator[Sample]:
    for channels in ((6,), (2, 3)):
        sample = _tokens(make, 5, channels, 4, 2)
        given = {"D": make(*channels), "initial_state": _state(make, sample), "seq_idx": make.exact([[0, 0, 1, 1, 1]])}
        yield {"grad": make(1, 5, *channels), "grad_state": _state(make, sample)} | sample | given


def _recurrent(x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, state: Tensor | None = None) -> Any:
    """Token by token, with one group."""
    if x.dim() == 4:
        dt, A, B, C = dt[..., None], A[:, None, None], B[:, :, None], C[:, :, None]
    decays, additions = (dt[..., None] * A).exp(), (dt * x)[..., None] * B
    last, outputs = torch.zeros_like(additions[:, 0], dtype=A.dtype) if state is None else state, []
    for decay, addition, c in zip(decays.unbind(1), additions.unbind(1), C.unbind(1), strict=True):
        last = decay * last + addition
        outputs.append((last * c).sum(-1))
    y = torch.stack(outputs, 1).to(x.dtype)
    if state is None:
        return y, last
    state.copy_(last)
    return y


def _entries(name: str, model: str, channels: Channels, size: int) -> tuple[Entry, Entry]:
    has_heads, described = len(channels) == 2, f"{'×'.join(map(str, channels))} channels with states of {size}"

    def prompt(make: Make) -> Sample:
        return _tokens(make, make.count(128, 2), channels, size)

    def token(make: Make) -> Sample:
        sample = _tokens(make, 1, channels, size, batch=make.count(1, 1, 8))
        return sample | {"state": _state(make, sample)}

    # The output is rounded before the gate, and the gate's gradient before the recurrence's.
    roundings = lambda sample: sample.get("z") is not None  # noqa: E731
    scans = tuple(
        Benchmark(f"128 tokens, {described}", model, prompt, _recurrent, compiled=False, backward=each)
        for each in (False, True)
    )
    step = Benchmark(f"1 token, {described}", model, token, _recurrent)
    calls, bad_calls = functools.partial(_calls, has_heads), functools.partial(_bad_calls, has_heads)
    steps, bad_steps = functools.partial(_steps, has_heads), functools.partial(_bad_steps, has_heads)
    return (
        Entry(name, calls, bad_calls, scans, roundings=roundings),
        Entry(f"{name}_step", steps, bad_steps, (step,), roundings=roundings),
    )


ENTRIES = (
    *_entries("selective_scan", "Mamba-130M", (1536,), 16),
    *_entries("ssd_scan", "Mamba2-130M", (24, 64), 128),
    Entry(
        "_scan_backward",
        _backwards,
        lambda make: [("grad", {"grad": make(1, 5)}), ("grad_state", {"grad_state": make(1)})],
    ),
)
