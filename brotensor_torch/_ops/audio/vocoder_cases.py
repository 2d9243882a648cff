from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample

Bad = Iterator[tuple[str, Sample]]


def _snake(
    make: Make, *shape: int, beta: bool = True, last: bool = False, parameters: torch.dtype | None = None
) -> Sample:
    def parameter() -> Tensor:
        return make(shape[1], scale=0.5, dtype=parameters).abs() + 0.5

    x = make(*shape)
    return {"x": x.mT.contiguous().mT if last else x, "alpha": parameter(), "beta": parameter() if beta else None}


def _shared(make: Make) -> Iterator[Sample]:
    yield _snake(make, 2, 3, 19)
    yield _snake(make, 2, 5, 7, beta=False, last=True)
    yield _snake(make, 1, 4, 9, parameters=make.mixed)
    for shape in ((0, 3, 5), (2, 0, 5), (2, 3, 0), (2, 3, 1)):
        yield _snake(make, *shape)


def _snakes(make: Make) -> Iterator[Sample]:
    yield from _shared(make)
    yield _snake(make, 1, 3, 8200, beta=False)  # in chunks
    yield _snake(make, 2, 37, 300, last=True)
    for size in SMALL_EDGES[2:]:
        yield _snake(make, 1, 2, size)
        yield _snake(make, 1, size, 2, last=True)


def _filtered(make: Make) -> Iterator[Sample]:
    def with_filters(sample: Sample, up: int = 12, down: int = 12, dtype: torch.dtype | None = None) -> Sample:
        return sample | {
            "up_filter": make(up, scale=0.5 / up**0.5, dtype=dtype),
            "down_filter": make(1, 1, down, scale=1 / down**0.5, dtype=dtype),
        }

    yield from map(with_filters, _shared(make))
    yield with_filters(_snake(make, 1, 2, 30), dtype=make.mixed)
    yield with_filters(_snake(make, 1, 17, 70, last=True))
    yield with_filters(_snake(make, 1, 3, 1100, last=True, beta=False))
    # Either side of a tile, and of its margins. A parameter's gradient is a long sum, which can cancel to less than
    # float32's error in it: with several channels, the largest shows the scale.
    for length in (2, 3, 4, 7, 1011, 1012, 1013, 1015, 1018, 1019, 2025):
        yield with_filters(_snake(make, 1, 4, length))
    for up, down, length in ((4, 1, 9), (5, 2, 9), (7, 5, 9), (6, 11, 2), (64, 63, 5), (63, 64, 970)):
        yield with_filters(_snake(make, 1, 4, length), up, down)


def _with_grad(samples: Callable[[Make], Iterator[Sample]]) -> Callable[[Make], Iterator[Sample]]:
    def backward(make: Make) -> Iterator[Sample]:
        for sample, _ in zip(samples(make), range(7), strict=False):
            yield {"grad": make(*sample["x"].shape), **sample}

    return backward


def _bad_snakes(make: Make) -> Bad:
    yield "x", {"x": make(3, 19)}
    yield "x", {"x": make.below(2, 2, 3, 19)}
    yield "alpha", {"alpha": make(1, 3, 1)}
    yield "alpha", {"alpha": make(3, dtype=torch.float64)}
    yield "beta", {"beta": make(4)}


def _bad_filtered(make: Make) -> Bad:
    yield from _bad_snakes(make)
    yield "up_filter", {"up_filter": make(3, 1, 12)}
    yield "up_filter", {"up_filter": make(3)}
    yield "down_filter", {"down_filter": make(65)}
    yield "down_filter", {"down_filter": make.below(2, 12)}


def _bad_grad(make: Make) -> Bad:
    yield "grad", {"grad": make(2, 3, 18)}


def _eager_snake(x: Tensor, alpha: Tensor, beta: Tensor) -> Tensor:
    return x + (beta[:, None] + 1e-9).reciprocal() * torch.sin(alpha[:, None] * x).pow(2)


def _eager_filtered(x: Tensor, alpha: Tensor, beta: Tensor, up_filter: Tensor, down_filter: Tensor) -> Tensor:
    channels = x.shape[1]
    up, down = up_filter.expand(channels, 1, 12), down_filter.expand(channels, 1, 12)
    doubled = 2 * F.conv_transpose1d(F.pad(x, (5, 5), "replicate"), up, stride=2, groups=channels)[..., 15:-15]
    return F.conv1d(F.pad(_eager_snake(doubled, alpha, beta), (5, 6), "replicate"), down, stride=2, groups=channels)


def _cases(eager: Callable[..., Tensor], model: str, filtered: bool) -> tuple[Benchmark, ...]:
    def case(last: bool = False, dtype: torch.dtype = torch.float32, backward: bool = False) -> Benchmark:
        def sample(make: Make) -> Sample:
            taps = torch.hann_window(14, periodic=False, device=make.device)[1:-1].div(6.5).to(make.dtype)
            return _snake(make, 1, make.extent(256, 32), make.count(16384, 128), last=last) | (
                {"up_filter": taps, "down_filter": taps} if filtered else {}
            )

        return Benchmark("256×16384" + ", channels last" * last, model, sample, eager, dtype, backward=backward)

    return case(), case(backward=True), case(last=True), *[case(dtype=torch.bfloat16)] * (not filtered)


ENTRIES = (
    Entry("snake", _snakes, _bad_snakes, _cases(_eager_snake, "DAC", False), channels_last=True),
    Entry("_snake_backward", _with_grad(_snakes), _bad_grad, channels_last=True, same_bits_for_any_strides=False),
    Entry("filtered_snake", _filtered, _bad_filtered, _cases(_eager_filtered, "BigVGAN", True), channels_last=True),
    Entry("_filtered_snake_backward", _with_grad(_filtered), _bad_grad, channels_last=True),
)
