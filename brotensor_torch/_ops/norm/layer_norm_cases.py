from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import EDGES, Bad, Benchmark, Entry, Make, Sample
from ..reference import ACTIVATIONS
from . import reference


def _affine(make: Make, size: int, dtype: torch.dtype | None = None) -> Sample:
    return {"weight": make(size, dtype=dtype), "bias": make(size, dtype=dtype)}


def _layers(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), **_affine(make, 19), "eps": 0.1}
    yield {"x": make(3, 16)}
    yield {"x": make(5, 40), **_affine(make, 40, make.mixed)}
    yield {"x": make(24), "bias": make(24), "eps": 0.0}
    yield {"x": make(0, 8), **_affine(make, 8)}
    yield {"x": make(3, 64, scale=1e3), "weight": make(64)}  # the squares overflow float16
    yield {"x": make(300, 264), **_affine(make, 264)}  # several chunks, strips and threads
    for width in (*EDGES, 1025, 2056, 9001):
        yield {"x": make(3, width), **_affine(make, width), "eps": 0.1}


def _bad_affine(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "weight", {"weight": make(1)}
    yield "bias", {"bias": make(1, 6)}
    yield "eps", {"eps": -1.0}


def _layer_backwards(make: Make) -> Iterator[Sample]:
    common = {"grad": make(2, 3, 19), "x": make(2, 3, 19), "eps": 0.1}
    yield common | {"weight": make(19), "affine_grads": True}
    yield common | {"weight": None, "affine_grads": False}
    yield common | {"grad": make(5, 1), "x": make(5, 1), "weight": make(1), "affine_grads": True}
    yield common | {"grad": make(3, 16), "x": make(3, 16), "weight": make(16), "affine_grads": True}


def _images(make: Make) -> Iterator[Tensor]:
    """Each has an even number of channels."""
    yield make(2, 6, 3, 5)
    yield make.image(3, 10, 7, last=True)
    yield make(9, 6)
    yield make(3, 4, 1, 1)
    for last in (False, True):
        for shape in ((0, 4, 3), (2, 0, 3), (2, 4, 0), (2, 2, 2, 3, 2), (1, 18, 33), (2, 66, 3), (1, 258, 5)):
            yield make.image(*shape, last=last)
    yield make(2, 2, 8200)  # several chunks and threads
    yield make.image(2, 520, 5, 53, last=True)
    yield make(300, 4)


def _batches(make: Make) -> Iterator[Sample]:
    for i, x in enumerate(_images(make)):
        yield {"x": x, "eps": 0.1} | ({} if i % 3 == 1 else _affine(make, x.shape[1], make.mixed if i == 2 else None))


def _groups(make: Make) -> Iterator[Sample]:
    for i, sample in enumerate(_batches(make)):
        yield sample | {"num_groups": 2, "activation": "none" if i % 2 else "silu"}
    for activation in ACTIVATIONS:
        yield {"x": make(2, 3, 17), "num_groups": 3, "activation": activation}
    yield {"x": make.image(2, 5, 9, last=True), "num_groups": 1}


def _bad_groups(make: Make) -> Bad:
    yield from _bad_affine(make)
    yield "num_groups", {"num_groups": 4}
    yield "num_groups", {"num_groups": 0}
    yield "activation", {"activation": "swish"}


def _givens(make: Make) -> Iterator[Sample]:
    for sample in _batches(make):
        channels = sample["x"].shape[1]
        yield sample | {"mean": make(channels), "var": make(channels, dtype=make.wide).abs() + 0.5}


def _bad_givens(make: Make) -> Bad:
    yield from _bad_affine(make)
    yield "mean", {"mean": make(1, 6)}
    yield "var", {"var": make.below(3, 6)}


def _forwards(make: Make) -> Iterator[Sample]:
    for sample, groups in zip(_groups(make), (2, None), strict=False):
        yield {"weight": None, "bias": None} | sample | {"num_groups": groups}


def _backwards(make: Make) -> Iterator[Sample]:
    for i, sample in enumerate([*_forwards(make), *reversed([*_forwards(make)])]):
        statistics = reference._moments(reference._sets(sample["x"].cpu().double(), sample["num_groups"]))
        mean, var, low = (t.to(make.wide).to(make.device) for t in statistics)
        grads = {name: make(*mean.shape) if i == 0 else None for name in ("grad_mean", "grad_var")}
        yield {
            "grad": make(*sample["x"].shape),
            **grads,
            "mean": mean,
            "var": var,
            "low": low if i < 2 else None,
        } | sample


def _lengths(make: Make) -> Iterator[Sample]:
    for i, x in enumerate(_images(make)):
        yield {"x": x, "eps": 1e-12 if i else 2.0}
    yield {"x": make(2, 1, 9), "eps": 0.5}


def _bad_lengths(make: Make) -> Bad:
    yield "x", {"x": make(6)}
    yield "eps", {"eps": torch.nan}


def _cases(
    model: str, shape: tuple[int, ...], more: Callable[[Make], Sample], eager: Callable[..., Any], what: str = ""
) -> tuple[Benchmark, ...]:
    def sample(make: Make, last: bool) -> Sample:
        x = make.image(make.count(shape[0], 2), shape[1], *(make.extent(n, 4) for n in shape[2:]), last=last)
        return {"x": x, **more(make)}

    def case(last: bool, dtype: torch.dtype, backward: bool) -> Benchmark:
        name = "×".join(map(str, shape)) + what + ", channels last" * last
        return Benchmark(
            name,
            model,
            partial(sample, last=last),
            eager,
            dtype,
            compiled=bool(what),
            backward=backward,
            drift=16 if len(shape) == 2 else 4,  # a layer norm's weight gets a sum of 2048 rows
            constant=("mean", "var"),
        )

    cases = case(False, torch.float32, False), case(False, torch.bfloat16, False), case(False, torch.float32, True)
    return (*cases, case(True, torch.float32, False)) if len(shape) > 2 else cases


def _eager_batch(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    y, mean, rstd = torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)
    return y, mean.detach(), rstd.detach() ** -2


def _given_sample(make: Make) -> Sample:
    return {"mean": make(256), "var": make(256).abs() + 0.5, **_affine(make, 256)}


_RESNET = (8, 256, 56, 56)
_AFFINE = ("x", "weight", "bias")
# The layout chooses which way the lanes run, and with it the order of the sums.
_channels = partial(Entry, channels_last=True, same_bits_for_any_strides=False)

ENTRIES = (
    Entry(
        "layer_norm",
        _layers,
        _bad_affine,
        _cases("GPT-2", (2048, 768), lambda make: _affine(make, 768), lambda x, w, b: F.layer_norm(x, [768], w, b)),
    ),
    Entry("_layer_norm_backward", _layer_backwards, lambda make: [("grad", {"grad": make(19)})]),
    _channels(
        "group_norm",
        _groups,
        _bad_groups,
        _cases(
            "Stable Diffusion",
            (2, 320, 64, 64),
            lambda make: {"num_groups": 32, **_affine(make, 320), "activation": "silu"},
            lambda x, groups, weight, bias, activation: F.silu(F.group_norm(x, groups, weight, bias)),
            " with SiLU",
        ),
    ),
    _channels(
        "batch_norm",
        _batches,
        _bad_affine,
        tuple(c for c in _cases("ResNet-50", _RESNET, lambda make: _affine(make, 256), _eager_batch) if not c.backward),
        intermediate_size=lambda sample: 1.0,  # a mean sums values of this size, and may come to far less
    ),
    _channels(
        "batch_norm_inference",
        _givens,
        _bad_givens,
        tuple(c for c in _cases("ResNet-50", _RESNET, _given_sample, F.batch_norm) if not c.backward),
    ),
    _channels("_channel_norm_forward", _forwards, _bad_groups),
    _channels(
        "_channel_norm_backward",
        _backwards,
        lambda make: [("grad", {"grad": make(6)}), ("low", {"low": make(3)})],
        typical=3,
    ),
    _channels(
        "l2_normalize_nchw",
        _lengths,
        _bad_lengths,
        _cases("SuperPoint", (2, 256, 60, 80), lambda make: {}, F.normalize),
    ),
    _channels(
        "_l2_normalize_backward",
        lambda make: ({"grad": make(*sample["x"].shape)} | sample for sample in islice(_lengths(make), 2)),
        lambda make: [("grad", {"grad": make(6)})],
    ),
)
