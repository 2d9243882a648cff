from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ..._testing.entry import Benchmark, Entry, Make, Sample

Bad = Iterator[tuple[str, Sample]]


def _vq(make: Make, rows: int, codes: int, depth: int) -> Sample:
    return {"x": make(rows, depth), "codebook": make(codes, depth)}


def _vqs(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 5, 8), "codebook": make(13, 8)}
    yield {"x": make(9), "codebook": make(5, 9, dtype=make.mixed)}
    for shape in ((0, 4, 3), (3, 4, 0), (3, 1, 5), (7, 47, 1), (17, 49, 33), (65, 64, 3), (129, 65, 7), (2, 3, 300)):
        yield _vq(make, *shape)
    yield _vq(make, 3, 1100, 4)  # more tiles than a GPU has parts
    yield _vq(make, 260, 130, 16)  # several threads
    yield {"x": make(20, 6), "codebook": make(7, 6).repeat(30, 1)}  # ties
    broken = _vq(make, 4, 9, 3)
    broken["x"][0, 1], broken["x"][1, 2], broken["codebook"][3, 0] = torch.nan, torch.inf, torch.nan
    yield broken


def _bad_vqs(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "x", {"x": make.below(2, 5, 8)}
    yield "codebook", {"codebook": make(8)}
    yield "codebook", {"codebook": make(13, 7)}
    yield "codebook", {"codebook": make(0, 8)}
    yield "codebook", {"codebook": make(2**24 + 1, 0), "x": make(5, 0)}


def _fsqs(make: Make) -> Iterator[Sample]:
    for leading, levels, eps in (
        ((2, 7), [8, 5, 5, 5], 1e-3),
        ((), [2, 3, 16], 0.0),
        ((0,), [4, 4], 1e-3),
        ((2049,), [7], 0.1),
        ((1200,), [9, 8, 8, 7, 6], 1e-3),  # several threads and blocks
        ((35,), [2] * 62, 1e-3),
    ):
        yield {"x": make(*leading, len(levels)), "levels": levels, "eps": eps}
    yield {"x": make.exact([[torch.inf, -torch.inf], [torch.nan, 0]], make.dtype), "levels": [8, 5], "eps": 1e-3}


def _bad_fsqs(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "x", {"x": make(4, 3)}
    yield "levels", {"levels": []}
    yield "levels", {"levels": [8, 5, 1, 5]}
    yield "levels", {"levels": [65536] * 4}
    yield "eps", {"eps": 1.0}
    yield "eps", {"eps": float("nan")}


def _fsqs_backward(make: Make) -> Iterator[Sample]:
    for sample in _fsqs(make):
        yield {"grad": make(*sample["x"].shape), **sample}


def _bad_grad(make: Make) -> Bad:
    yield "grad", {"grad": make(7, 4)}


def _eager_vq(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    codes = codebook.float()  # in half, near distances tie
    indices = torch.addmm(codes.square().sum(1), x.float(), codes.T, alpha=-2).argmin(1)
    nearest = codebook[indices]
    return (x + (nearest - x).detach() if x.requires_grad else nearest), indices


def _mostly_equal(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """Rounding decides a few near ties."""
    return bool((ours.sub(theirs).abs() > (0.02 if ours.dtype.itemsize == 2 else 1e-5)).float().mean() < 1e-3)


def _vq_case(model: str, rows: int, codes: int, depth: int) -> Benchmark:
    return Benchmark(
        f"{rows} vectors, {codes} codes of {depth}",
        model,
        lambda make: _vq(make, make.count(rows, 4), codes, depth),
        _eager_vq,
        compiled=False,
        flops=2 * rows * codes * depth,
        agree=_mostly_equal,
    )


def _eager_fsq(x: Tensor, levels: Sequence[int]) -> tuple[Tensor, Tensor]:
    counts = torch.tensor(levels, device=x.device)
    span, offset, half = (counts - 1) * 0.4995, (1 - counts % 2) / 2, counts // 2
    bounded = span * torch.tanh(x + torch.tan(offset / span)) - offset
    rounded = bounded + (bounded.round() - bounded).detach() if x.requires_grad else bounded.round()
    return (rounded / half).to(x.dtype), ((rounded + half).long() * (counts.cumprod(0) // counts)).sum(-1)


ENTRIES = (
    Entry(
        "vq_encode",
        _vqs,
        _bad_vqs,
        (_vq_case("EnCodec", 4096, 1024, 128), _vq_case("EnCodec, 1 s", 75, 1024, 128), _vq_case("DAC", 4096, 1024, 8)),
        straight_through=True,
    ),
    Entry(
        "fsq_quantize",
        _fsqs,
        _bad_fsqs,
        (
            Benchmark(
                "16 of 5160×4",
                "NanoCodec, 30 s",
                lambda make: {"x": make(make.count(16, 1), make.extent(5160, 86), 4), "levels": [8, 7, 6, 6]},
                _eager_fsq,
                agree=_mostly_equal,
            ),
        ),
        straight_through=True,
    ),
    Entry("_fsq_quantize_backward", _fsqs_backward, _bad_grad),
)
