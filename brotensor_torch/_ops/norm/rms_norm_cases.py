from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import EDGES, Benchmark, Entry, Make, Sample


def _norms(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "weight": make(19), "eps": 0.1, "weight_offset": 1.0}
    yield {"x": make(3, 16)}
    yield {"x": make(5, 40), "weight": make(40, dtype=make.mixed)}
    yield {"x": make(24), "weight": make(24), "eps": 0.0}
    yield {"x": make(0, 8), "weight": make(8)}
    yield {"x": make(3, 64, scale=1e3), "weight": make(64)}  # the squares overflow float16
    yield {"x": make(300, 264), "weight": make(264)}  # several chunks, strips and threads
    for width in (1032, 2056, 8192):  # a GPU's teams of two, four and eight warps
        yield {"x": make(5, width), "weight": make(width)}
    for width in (*EDGES, 1023, 1024, 1025, 2049, 9001):
        yield {"x": make(3, width), "weight": make(width), "eps": 0.01}


def _added_norms(make: Make) -> Iterator[Sample]:
    for sample in _norms(make):
        yield sample | {"residual": make(*sample["x"].shape)}
    yield {"x": make(4, 37), "residual": make(4, 37, dtype=make.mixed), "weight": make(37)}


def _bad_norms(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "x", {"x": make.below(9, 2, 19)}
    yield "weight", {"weight": make(18)}
    yield "weight", {"weight": make(1, 19)}
    yield "weight", {"weight": make.below(9, 19)}
    yield "weight_offset", {"weight": None}
    yield "weight_offset", {"weight_offset": torch.inf}
    yield "eps", {"eps": -1.0}
    yield "eps", {"eps": torch.nan}


def _bad_added_norms(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_norms(make)
    yield "residual", {"residual": make(3, 19)}
    yield "residual", {"residual": make.below(9, 2, 3, 19)}


def _forwards(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "residual": make(2, 3, 19), "weight": make(19), "eps": 0.1, "weight_offset": 1.0}
    yield {"x": make(3, 16), "residual": None, "weight": None, "eps": 1e-6, "weight_offset": 0.0}


def _backwards(make: Make) -> Iterator[Sample]:
    common = {"grad": make(2, 3, 19), "x": make(2, 3, 19), "rstd": make(2, 3, dtype=make.wide).abs()}
    yield common | {"grad_sum": make(2, 3, 19), "weight": make(19), "weight_offset": 1.0, "weight_grad": True}
    yield common | {"grad_sum": None, "weight": None, "weight_offset": 0.0, "weight_grad": False}
    dense = {"grad": make(3, 16), "x": make(3, 16), "rstd": make(3, dtype=make.wide).abs(), "grad_sum": make(3, 16)}
    yield dense | {"weight": make(16), "weight_offset": 1.0, "weight_grad": True}


def _bad_backwards(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "grad", {"grad": make(2, 3, 18)}
    yield "grad_sum", {"grad_sum": make(2, 3, 19, dtype=make.mixed)}
    yield "rstd", {"rstd": make(5, dtype=make.wide)}
    yield "weight_grad", {"weight": None, "weight_offset": 0.0}


def _l2_norms(make: Make) -> Iterator[Sample]:
    yield {"x": make(2, 3, 19), "eps": 0.1}
    yield {"x": make(3, 16), "eps": 1e-6}
    for shape in ((24,), (0, 8), (3, 0), (3, 1), (3, 129), (2, 2049), (300, 264)):
        yield {"x": make(*shape), "eps": 0.01}
    yield {"x": make(3, 64, scale=1e3), "eps": 0.0}  # the squares overflow float16


def _bad_l2_norms(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "eps", {"eps": -1.0}


def _l2_backwards(make: Make) -> Iterator[Sample]:
    yield {"grad": make(2, 3, 19), "x": make(2, 3, 19), "rstd": make(2, 3, dtype=make.wide).abs()}


def _eager_l2(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x, weight.shape, weight, 1e-6)


def _eager_added(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    total = x + residual
    return _eager(total, weight), total


def _wide(make: Make) -> Sample:
    return {"x": make(make.count(512, 1), 4096), "weight": make(4096)}


def _wide_added(make: Make) -> Sample:
    return _wide(make) | {"residual": make(make.count(512, 1), 4096)}


ENTRIES = (
    Entry(
        "rms_norm",
        _norms,
        _bad_norms,
        (
            Benchmark("512×4096", "Llama-3-8B", _wide, _eager),
            Benchmark("512×4096", "Llama-3-8B", _wide, _eager, torch.bfloat16),
            Benchmark("512×4096", "Llama-3-8B", _wide, _eager, backward=True),
            Benchmark("1×576", "SmolLM2-135M", lambda make: {"x": make(1, 576), "weight": make(576)}, _eager),
        ),
    ),
    Entry(
        "add_rms_norm",
        _added_norms,
        _bad_added_norms,
        (
            Benchmark("512×4096", "Llama-3-8B", _wide_added, _eager_added),
            Benchmark("512×4096", "Llama-3-8B", _wide_added, _eager_added, backward=True),
        ),
        rounds_in_backward=lambda sample: True,  # it saves the rounded sum
    ),
    Entry(
        "_rms_norm_forward",
        _forwards,
        _bad_added_norms,
        own_gradient_test=True,
        rounds_in_backward=lambda sample: sample["residual"] is not None,
    ),
    Entry("_rms_norm_backward", _backwards, _bad_backwards),
    Entry(
        "l2_norm",
        _l2_norms,
        _bad_l2_norms,
        tuple(
            Benchmark(
                "16384×128",
                "Qwen3.5-2B",
                lambda make: {"x": make(make.count(16384, 16), 128)},
                _eager_l2,
                backward=backward,
            )
            for backward in (False, True)
        ),
    ),
    Entry(
        "pixel_norm",
        _l2_norms,
        _bad_l2_norms,
        (
            Benchmark(
                "32×512",
                "StyleGAN2",
                lambda make: {"x": make(make.count(32, 4, 2048), 512)},
                lambda x: F.rms_norm(x, [512], eps=1e-8),
            ),
        ),
    ),
    Entry("_l2_norm_forward", lambda make: islice(_l2_norms(make), 2), _bad_l2_norms, own_gradient_test=True),
    Entry("_l2_norm_backward", _l2_backwards, lambda make: [("grad", {"grad": make(19)}), ("rstd", {"rstd": make(5)})]),
)
