from collections.abc import Iterator
from itertools import islice

import torch
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample

_OPTIONAL = ("b_ih", "b_hh", "h0", "c0")


def _layer(make: Make, length: int, batch: int, inputs: int, size: int, dtype: torch.dtype | None = None) -> Sample:
    sample = {"x": make(length, batch, inputs)}
    for name, width in (("ih", inputs), ("hh", size)):
        sample[f"w_{name}"] = make(4 * size, width, scale=max(width, 1) ** -0.5, dtype=dtype)
        sample[f"b_{name}"] = make(4 * size, scale=0.3, dtype=dtype)
    return sample | {"h0": make(batch, size, dtype=dtype).tanh(), "c0": make(batch, size, dtype=dtype)}


def _layers(make: Make) -> Iterator[Sample]:
    yield _layer(make, 3, 2, 7, 5)
    yield _layer(make, 4, 1, 8, 16) | dict.fromkeys(_OPTIONAL)
    for shape in ((0, 2, 3, 4), (2, 0, 3, 4), (2, 2, 0, 4), (2, 2, 3, 0)):
        yield _layer(make, *shape)
    for size in (1, 3, 9, 17, 33, 65):
        yield _layer(make, 2, 2, size + 1, size)
        yield _layer(make, 2, 13, 4, size)  # the weights are packed
    yield _layer(make, 3, 33, 6, 10, make.mixed)
    yield _layer(make, 26, 1, 5, 6)
    yield _layer(make, 2, 200, 3, 4)  # several bands of rows
    yield _layer(make, 8, 30, 40, 70)  # several blocks of steps, and threads


def _bad_layers(make: Make) -> Bad:
    yield "x", {"x": make(3, 7)}
    yield "w_ih", {"w_ih": make(20, 6)}
    yield "w_hh", {"w_hh": make(15, 5)}
    yield "b_ih", {"b_ih": make(5)}
    yield "b_hh", {"b_hh": make.below(3, 20)}
    yield "h0", {"h0": make(1, 2, 5)}
    yield "c0", {"c0": make(3, 5)}


def _backwards(make: Make) -> Iterator[Sample]:
    kept = {"gates": make(3, 2, 20, dtype=make.wide).sigmoid(), "cells": make(3, 2, 5, dtype=make.wide)}
    sample = kept | {"w_hh": make(20, 5, scale=0.4), "grad_y": make(3, 2, 5)}
    yield sample | {name: make(2, 5) for name in ("grad_h", "grad_c", "c0")}
    yield sample | dict.fromkeys(("grad_y", "grad_c", "c0")) | {"grad_h": make(2, 5)}


def _bad_backwards(make: Make) -> Bad:
    yield "cells", {"cells": make(2, 5)}
    yield "gates", {"gates": make(3, 2, 15)}
    yield "w_hh", {"w_hh": make(20, 4)}
    yield "grad_y", {"grad_y": make(2, 2, 5)}
    yield "grad_c", {"grad_c": make(1, 5)}


def _eager(x: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """What `nn.LSTM` calls."""
    *weights, h0, c0 = rest
    y, h, c = torch.lstm(x, (h0[None], c0[None]), weights, True, 1, 0.0, torch.is_grad_enabled(), False, False)
    return y, h[0], c[0]


def _benchmark(batch: int, backward: bool = False) -> Benchmark:
    return Benchmark(
        f"256 steps, batch {batch}, width 512",
        "EnCodec",
        lambda make: _layer(make, make.count(256, 8), batch, make.extent(512, 64), make.extent(512, 64)),
        _eager,
        compiled=False,
        backward=backward,
        drift=16,
        flops=(6 if backward else 2) * 256 * batch * 2048 * 1024,
    )


def _is_tiled(sample: Sample) -> bool:
    """A GPU then rounds the hidden state, and a weight of another dtype, for its tiles or ATen's."""
    rows = sample["x" if "x" in sample else "gates"].shape[:2].numel()
    return rows > 32 or torch.ops._brotensor.forced_route() == "aten"


ENTRIES = (
    Entry(
        "lstm",
        _layers,
        _bad_layers,
        (_benchmark(1), _benchmark(32), _benchmark(32, backward=True)),
        rounds_on_gpu=_is_tiled,
        rounds_in_backward=lambda sample: True,  # the gates' gradient, and y, for the products after the recurrence
    ),
    Entry("_lstm_forward", lambda make: islice(_layers(make), 2), _bad_layers, rounds_on_gpu=_is_tiled),
    Entry("_lstm_backward", _backwards, _bad_backwards, rounds_on_gpu=_is_tiled),
)
