from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..reference import ACTIVATIONS


def _signal(make: Make, batch: int, channels: int, length: int, last: bool) -> Tensor:
    return make(batch, length, channels).mT if last else make(batch, channels, length)


def _conv(
    make: Make,
    channels: int,
    length: int,
    taps: int = 4,
    dilation: int = 1,
    batch: int = 2,
    last: bool = False,
    grouped: tuple[int, int] | None = None,
    history: int | None = None,
    packed: bool = False,
    activation: str = "silu",
    dtype: torch.dtype | None = None,
) -> Sample:
    """`history` is how much longer than the reach the initial state is, if there is one."""
    weight = make(*(grouped or (channels,)), taps, scale=(taps * (grouped or (1, 1))[1]) ** -0.5, dtype=dtype)
    sample = {"x": _signal(make, batch, channels, length, last), "weight": weight, "dilation": dilation}
    sample |= {"bias": make(len(weight), dtype=dtype), "activation": activation}
    if history is not None:
        sample["initial_state"] = make(batch, channels, (taps - 1) * dilation + history, dtype=dtype)
    if packed:
        ids = (make.below(6, batch, length) == 0).cumsum(1).int()
        sample["seq_idx"] = ids.masked_fill(ids % 5 == 3, -1)
    return sample


def _convs(make: Make) -> Iterator[Sample]:
    yield _conv(make, 6, 19, 3, 2, history=1, packed=True)
    yield _conv(make, 9, 18, last=True, activation="none") | {"bias": None}
    for activation in ACTIVATIONS:
        yield _conv(make, 3, 17, activation=activation)
    for last in (False, True):
        yield _conv(make, 0, 5, last=last, history=0)
        yield _conv(make, 3, 5, batch=0, last=last, history=0)
        for length in (0, 1, 2, 4, 5, 15, 16, 33, 257):
            yield _conv(make, 5, length, last=last, history=0, packed=length % 2 == 1)
        for taps, dilation in ((1, 1), (2, 1), (9, 1), (18, 1), (3, 9), (2, 50)):
            yield _conv(make, 3, 41, taps, dilation, 1, last, history=taps % 3 or None, packed=taps == 9)
        for channels in (1, 7, 8, 17, 65, 257):
            yield _conv(make, channels, 17, batch=1, last=last)
        yield _conv(make, 10, 20, last=last, history=0, dtype=make.mixed)
        yield _conv(make, 6, 11, last=last, grouped=(6, 1), history=0)
        yield _conv(make, 6, 11, 3, 2, last=last, grouped=(4, 3), history=2, packed=last)
        yield _conv(make, 4, 2, last=last, grouped=(5, 4), activation="none", packed=not last)
        yield _conv(make, 4, 0, last=last, grouped=(2, 2), history=0)
    yield _conv(make, 520, 270, batch=1, last=True, history=0, packed=True)  # several strips, stretches and threads
    yield _conv(make, 9, 8300, batch=1, history=0)


def _bad_filters(make: Make) -> Bad:
    yield "weight", {"weight": make(5, 3)}
    yield "weight", {"weight": make(6, 0)}
    yield "weight", {"weight": make(6, 4, 3)}
    yield "weight", {"weight": make.below(3, 6, 3)}
    yield "bias", {"bias": make(5)}
    yield "activation", {"activation": "swish"}
    yield "dilation", {"dilation": 0}


def _bad_convs(make: Make) -> Bad:
    yield "x", {"x": make(6, 19)}
    yield from _bad_filters(make)
    yield "initial_state", {"initial_state": make(2, 6, 3)}
    yield "seq_idx", {"seq_idx": make(2, 19)}
    yield "seq_idx", {"seq_idx": make.below(2, 19)}


def _update(make: Make, channels: int, length: int | None, history: int = 0, **options: Any) -> Sample:
    sample = _conv(make, channels, 1 if length is None else length, history=history, **options)
    sample["state"] = sample.pop("initial_state")
    return sample | ({"x": sample["x"][..., 0]} if length is None else {})


def _updates(make: Make) -> Iterator[Sample]:
    yield _update(make, 6, 3, 1, taps=3, dilation=2)
    yield _update(make, 19, None, activation="none") | {"bias": None}
    for length in (0, 1, 4, 5, 40):
        yield _update(make, 9, length, 2, last=length == 5)
    for taps, history in ((1, 0), (2, 0), (2, 1), (3, 1), (4, 1), (4, 2), (5, 0)):
        yield _update(make, 17, None, history, taps=taps)
    yield _update(make, 17, None, dtype=make.mixed)
    yield _update(make, 6, None, grouped=(4, 3))
    yield _update(make, 6, 7, 2, grouped=(6, 2))
    yield _update(make, 8200, None)  # several threads


def _bad_updates(make: Make) -> Bad:
    yield "x", {"x": make(6)}
    yield from _bad_filters(make)
    yield "state", {"state": make(2, 6, 3)}
    yield "state", {"state": make(6, 5).expand(2, 6, 5)}
    yield "state", {"state": (state := make(2, 6, 5)), "x": state[..., 2:]}


def _backwards(make: Make) -> Iterator[Sample]:
    first = {"grad": make(2, 6, 19), "grad_state": make(2, 6, 4), "filter_grads": True}
    yield first | _conv(make, 6, 19, 3, 2, history=1, packed=True)
    second = {"grad": make(2, 9, 18), "grad_state": None, "initial_state": None, "seq_idx": None, "filter_grads": False}
    yield second | _conv(make, 9, 18, last=True)
    yield second | _conv(make, 6, 18, grouped=(9, 2)) | {"filter_grads": True}


def _bad_backwards(make: Make) -> Bad:
    yield from _bad_convs(make)
    yield "grad", {"grad": make(2, 6, 18)}
    yield "grad_state", {"grad_state": make(2, 6, 5)}


def _eager(x: Tensor, weight: Tensor, bias: Tensor, activation: str, dilation: int) -> tuple[Tensor, Tensor]:
    y = F.conv1d(x, weight[:, None], bias, padding=3, groups=len(weight))[..., : x.shape[2]]
    return F.silu(y), x[..., -3:].contiguous()


def _eager_update(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor, activation: str, dilation: int) -> Tensor:
    window = torch.cat([state, x[..., None]], 2)
    state.copy_(window[..., 1:])
    return F.silu((window * weight).sum(2) + bias)


def _prefill(last: bool, dtype: torch.dtype = torch.float32, backward: bool = False) -> Benchmark:
    name = f"4096 channels {'last' if last else 'first'}, 1024 tokens, 4 taps and SiLU"
    return Benchmark(
        name,
        "Mamba-1.4B",
        lambda make: _conv(make, make.extent(4096, 512), make.count(1024, 8), batch=1, last=last),
        _eager,
        dtype,
        backward=backward,
    )


def _is_grouped(sample: Sample) -> bool:
    return sample["weight"].shape[:-1].numel() != sample["x"].shape[1]


ENTRIES = (
    Entry(
        "causal_conv1d",
        _convs,
        _bad_convs,
        (_prefill(True), _prefill(True, torch.bfloat16), _prefill(True, backward=True), _prefill(False)),
        channels_last=True,
        always_by_aten=_is_grouped,
    ),
    Entry(
        "causal_conv1d_update",
        _updates,
        _bad_updates,
        (
            Benchmark(
                "4096 channels, 4 taps and SiLU",
                "Mamba-1.4B",
                lambda make: _update(make, 4096, None, batch=make.count(1, large=64)),
                _eager_update,
            ),
        ),
        channels_last=True,
        always_by_aten=_is_grouped,
    ),
    # Strides choose which dimension runs along the lanes, and with it the order of the weight's sum.
    Entry("_causal_conv1d_backward", _backwards, _bad_backwards, channels_last=True, same_bits_for_any_strides=False),
)
