from collections.abc import Iterator
from itertools import cycle, islice
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..._testing.images import LAYOUTS, bad_image, image_entry, images
from . import reference

ACTS = ("swish", "lrelu", "linear", "relu", "tanh", "sigmoid", "elu", "selu", "softplus")


def _filter(make: Make, *shape: int) -> Tensor:
    return make(*shape, scale=(shape[0] * shape[-1]) ** (-0.25 * len(shape)), dtype=torch.float32)


def _resamplings(make: Make) -> Iterator[Sample]:
    for x, taps in zip(islice(images(make, 5, 7), 11), cycle(((3, 4), (4,)))):
        options = {"up": [2, 3], "down": [3, 2], "padding": [2, 1, -1, 3], "flip_filter": len(taps) == 2, "gain": 1.5}
        yield {"x": x, "f": _filter(make, *taps), **options}
    for taps in ((4, 4), (12,)):
        for up, down, width in (
            (2, 1, 16),
            (2, 1, 45),
            (1, 2, 67),
            (1, 1, 90),
            (4, 2, 9),
            (3, 1, 9),
            (1, 3, 70),
            (7, 5, 9),
        ):
            yield {
                "x": make(1, 2, 17, width),
                "f": _filter(make, *taps),
                "up": [up],
                "down": [down],
                "padding": [2, 1, 3, -2],
            }
    for last in LAYOUTS:
        yield {"x": make.image(2, 2, 1, 1, last=last), "f": _filter(make, 4), "up": [2], "padding": [2, 1, 2, 1]}
        yield {"x": make.image(1, 2, 9, 9, last=last), "f": make(1, 1), "up": [3, 1], "down": [1, 2], "padding": [-4]}
    for channels, taps, ups, downs in ((72, (4, 3), [2], [1]), (19, (5,), [3, 1], [2]), (16, (1, 2), [3], [1, 2])):
        x = make.image(2, channels, 4, 9, last=True)
        yield {"x": x, "f": _filter(make, *taps), "up": ups, "down": downs, "padding": [7, -1, 1, 5]}
    yield {"x": make(1, 1, 3, 3), "f": _filter(make, 2, 2), "padding": [-5, 9, 20, 0]}  # only padding is left
    yield {"x": make(1, 1, 0, 3), "f": _filter(make, 2, 2), "padding": [1]}
    yield {
        "x": make(1, 1, 70, 333),
        "f": _filter(make, 4),
        "up": [2],
        "padding": [2, 1, 2, 1],
    }  # several tiles each way


def _bad_resamplings(make: Make) -> Bad:
    yield "f", {"f": make(2, 2, 2)}
    yield "f", {"f": make(0)}
    yield "f", {"f": make.below(3, 4)}
    yield "up", {"up": [0, 1]}
    yield "down", {"down": [1, 2000]}
    yield "padding", {"padding": [1, 1]}
    yield "f", {"padding": [-6]}
    yield "gain", {"gain": torch.nan}


def _transposes(make: Make) -> Iterator[Sample]:
    for sample in islice(_resamplings(make), 2):
        yield sample | {"x": make(*reference.upfirdn2d(**sample).shape), "height": 5, "width": 7}


def _activations(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "bias": make(3), "dim": 1, "act": "swish", "gain": 1.5, "clamp": 1.25}
    yield {"x": make.image(2, 5, 3, 3, last=True), "bias": make(5, dtype=make.mixed), "act": "lrelu", "alpha": 0.3}
    for act in ACTS:
        yield {"x": make(3, 37, scale=4), "bias": make(37), "dim": -1, "act": act}
        yield {
            "x": make.exact([-6e4, -30, -1e-3, 0, 0.5, 30, 6e4], make.dtype),
            "act": act,
            "gain": 0.5,
            "clamp": 0.375,
        }
    yield {"x": make.image(2, 3, 4, 5, last=True), "bias": make(4), "dim": 2, "act": "elu"}
    yield {"x": make(2, 1, 9000), "bias": make(1), "gain": 2.0}  # several chunks
    yield {"x": make(0, 3), "act": "relu", "bias": make(3)}
    yield {"x": make(5), "bias": make(5), "dim": 0}
    yield {"x": make(), "act": "tanh"}


def _bad_activations(make: Make) -> Bad:
    yield "bias", {"bias": make(19)}
    yield "dim", {"dim": 3}
    yield "act", {"act": "gelu"}
    yield "alpha", {"alpha": 0.1}
    yield "gain", {"gain": torch.inf}
    yield "clamp", {"clamp": -1.0}


def _slopes(make: Make) -> Iterator[Sample]:
    for act in ACTS:
        for order, clamp in ((1, 1.25), (2, None)):
            options = {"dim": 1, "act": act, "alpha": None, "gain": None, "clamp": clamp, "order": order}
            yield {"grad": make(2, 3, 19), "x": make(2, 3, 19, scale=2), "bias": make(3), **options}
    yield {"grad": make(4, 9), "x": make(4, 9), "bias": make(9), **options}


def _filtered(
    make: Make,
    x: Tensor,
    fu: tuple[int, ...],
    fd: tuple[int, ...],
    up: int,
    down: int,
    padding: list[int],
    **options: Any,
) -> Sample:
    filters = {name: _filter(make, *taps) if taps else None for name, taps in (("fu", fu), ("fd", fd))}
    return {"x": x, **filters, "bias": make(x.shape[1]), "up": up, "down": down, "padding": padding, **options}


def _filterings(make: Make) -> Iterator[Sample]:
    for x, taps in zip(islice(images(make, 5, 7), 5), cycle(((4,), (3, 4)))):
        yield _filtered(
            make, x, (5,), taps, 2, 2, [3, 2, 1, 4], gain=1.25, slope=0.3, clamp=1.5, flip_filter=len(taps) == 1
        )
    yield _filtered(make, make(1, 4, 20, 45), (12,), (12,), 2, 2, [9, 8, 9, 8], clamp=2.0)
    yield _filtered(make, make(1, 2, 16, 17), (24,), (12, 12), 4, 2, [-6, -9, -6, -9])
    yield _filtered(make, make(1, 2, 9, 11), (3, 4), (5,), 3, 2, [2])
    yield _filtered(make, make(1, 2, 9, 40), (4,), (6,), 2, 4, [2]) | {"bias": None}
    yield _filtered(make, make(1, 2, 5, 33), (), (), 1, 1, [0], clamp=0.5)
    yield _filtered(make, make(1, 2, 5, 6), (), (3,), 2, 1, [1])
    yield _filtered(make, make(2, 2, 1, 1), (4,), (), 2, 3, [2])
    yield _filtered(make, make(1, 1, 60, 330), (4,), (4,), 2, 2, [3, 2, 3, 2])  # several tiles each way
    yield _filtered(make, make(1, 1, 50, 51), (2,), (90,), 2, 2, [0], clamp=1.0)  # too wide for a GPU's tiles


def _bad_filterings(make: Make) -> Bad:
    yield from bad_image(make)
    yield "fu", {"fu": make(40)}
    yield "fd", {"fd": make(2, 40)}
    yield "bias", {"bias": make(5)}
    yield "up", {"up": 0}
    yield "slope", {"slope": torch.nan}
    yield "clamp", {"clamp": -1.0}


def _derivatives(make: Make) -> Iterator[Sample]:
    for sample, transposed in zip(islice(_filterings(make), 2), (True, False), strict=True):
        like = reference.filtered_lrelu(**sample) if transposed else sample["x"]
        yield {"v": make(*like.shape), "transposed": transposed, **sample}
    wide: Sample = [*_filterings(make)][-1] | {"gain": 1.0, "slope": 0.5, "flip_filter": False}
    yield {"v": make(*wide["x"].shape), "transposed": False, **wide}


def _eager_upfirdn(
    x: Tensor, f: Tensor, up: int = 1, down: int = 1, padding: Any = (0,) * 4, gain: float = 1.0
) -> Tensor:
    """Zeros, and then depthwise convolutions: what StyleGAN's users get without its CUDA build."""
    n, channels, height, width = x.shape
    if up > 1:
        x = F.pad(x.view(n, channels, height, 1, width, 1), (0, up - 1, 0, 0, 0, up - 1)).view(
            n, channels, height * up, -1
        )
    x, taps = F.pad(x, padding), (f * gain ** (f.dim() / 2)).flip(tuple(range(f.dim()))).to(x.dtype)
    for kernel, stride in ((taps, down),) if f.dim() == 2 else ((taps[None], (1, down)), (taps[:, None], (down, 1))):
        x = F.conv2d(x, kernel.expand(channels, 1, -1, -1), stride=stride, groups=channels)
    return x


def _eager_act(x: Tensor, bias: Tensor, act: str, clamp: float) -> Tensor:
    return (F.leaky_relu(x + bias[:, None, None], 0.2) * 2**0.5).clamp(-clamp, clamp)


def _eager_filtered(
    x: Tensor, fu: Tensor, fd: Tensor, bias: Tensor, up: int, down: int, padding: list[int], clamp: float
) -> Tensor:
    fine = _eager_upfirdn(x + bias[:, None, None], fu, up, 1, padding, up**2)
    return _eager_upfirdn((F.leaky_relu(fine, 0.2) * 2**0.5).clamp(-clamp, clamp), fd, 1, down)


def _timed_resampling(name: str, last: bool = False, backward: bool = False, **options: Any) -> Benchmark:
    def sample(make: Make) -> Sample:
        return {
            "x": make.image(make.count(1), make.extent(64, 4), *[make.extent(128, 16)] * 2, last=last),
            "f": _filter(make, 4, 4),
            **options,
        }

    return Benchmark(
        f"64×128×128, 4×4 taps, {name}" + ", channels last" * last,
        "StyleGAN2",
        sample,
        _eager_upfirdn,
        backward=backward,
    )


def _timed_filtering(name: str, fd: tuple[int, ...], backward: bool = False) -> Benchmark:
    def sample(make: Make) -> Sample:
        return _filtered(
            make,
            make(make.count(1), make.extent(32, 4), *[make.extent(148, 20)] * 2),
            (12,),
            fd,
            2,
            2,
            [11, 10, 11, 10],
            clamp=256.0,
        )

    def agree(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
        """Among millions of values, some round to the other side of the kink. That shows in gradients, and in half."""
        if ours.dtype == torch.float32 and not sample["x"].requires_grad:
            return bool((ours - theirs).abs().max() <= 1e-4 * theirs.abs().max())
        return bool((ours - theirs).norm() <= max(1e-3, 16 * torch.finfo(ours.dtype).eps) * theirs.norm())

    flops = 2 * 32 * 148**2 * (36 + (36 if len(fd) == 1 else 144)) * (2.5 if backward else 1)
    title = f"32×148×148, 12 taps, up 2, down 2{name}"
    return Benchmark(title, "StyleGAN3", sample, _eager_filtered, backward=backward, flops=flops, agree=agree)


ENTRIES = (
    image_entry(
        "upfirdn2d",
        _resamplings,
        lambda make: iter((*bad_image(make), *_bad_resamplings(make))),
        _timed_resampling("up 2", up=2, padding=[2, 1, 2, 1], gain=4.0),
        _timed_resampling("up 2", backward=True, up=2, padding=[2, 1, 2, 1], gain=4.0),
        _timed_resampling("down 2", down=2, padding=[1] * 4),
        _timed_resampling("blur", last=True, padding=[1] * 4),
        same_bits_for_any_strides=False,  # on a GPU, each layout has its kernel
    ),
    Entry(
        "_upfirdn2d_transposed",
        _transposes,
        lambda make: iter((("x", {"width": 20}), ("height", {"height": -1}), *_bad_resamplings(make))),
        channels_last=True,
        same_bits_for_any_strides=False,
    ),
    image_entry(
        "bias_act",
        _activations,
        _bad_activations,
        *(
            Benchmark(
                "128×128×128, lrelu",
                "StyleGAN2",
                lambda make: {
                    "x": make(make.count(1), 128, *[make.extent(128, 4)] * 2),
                    "bias": make(128),
                    "act": "lrelu",
                    "clamp": 256.0,
                },
                _eager_act,
                compiled=False,
                backward=backward,
            )
            for backward in (False, True)
        ),
    ),
    Entry(
        "_bias_act_backward",
        _slopes,
        lambda make: iter((*_bad_activations(make), ("order", {"order": 3}))),
        channels_last=True,
    ),
    image_entry(
        "filtered_lrelu",
        _filterings,
        _bad_filterings,
        _timed_filtering("", (12,)),
        _timed_filtering("", (12,), backward=True),
        _timed_filtering(", radial", (12, 12)),
    ),
    Entry(
        "_filtered_lrelu_derivative",
        _derivatives,
        lambda make: iter((*_bad_filterings(make), ("v", {"transposed": False}))),
        channels_last=True,
    ),
)
