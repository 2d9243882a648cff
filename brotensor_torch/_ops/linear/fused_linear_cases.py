from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Benchmark, Entry, Make, Sample
from ..quant.formats import BLOCK_FORMATS
from ..quant.quant_cases import random_blocks


def any_weight(make: Make, qtype: str, rows: int, depth: int) -> tuple[Tensor, Tensor | None]:
    """With its scales. Its products with unit activations are about 1."""
    size = max(depth, 1) ** -0.5
    if qtype == "float":
        return make(rows, depth, scale=size), None
    if qtype == "int8":
        return (make.below(255, rows, depth) - 127).to(torch.int8), make(rows, scale=size / 70, dtype=torch.float32)
    return random_blocks(make, qtype, rows, depth // BLOCK_FORMATS[qtype].values), None


def _call(make: Make, rows: tuple[int, ...], depth: int, qtypes: str, outputs: tuple[int, ...], **rest: Any) -> Sample:
    parts = [any_weight(make, qtype, count, depth) for qtype, count in zip(qtypes.split(), outputs, strict=True)]
    sample = {"x": make(*rows, depth), "weights": [weight for weight, _ in parts], "qtypes": qtypes}
    sample |= {"scales": [scales for _, scales in parts], "biases": [None] * len(parts)}
    return sample | rest


def _calls(make: Make) -> Iterator[Sample]:
    gate: Sample = {"activation": "silu", "gated": True}
    everything = {"biases": [make(7), None, make(6)], "norm_weight": make(32, scale=0.3), "weight_offset": 1.0}
    yield _call(make, (2, 3), 32, "float Q8_0 int8", (7, 9, 6), eps=1e-3, residual=make(2, 3, 11), **everything, **gate)
    yield _call(make, (26,), 20, "float float", (9, 8), residual=make(26, 17), norm_weight=make(20))
    for rows in (1, 4, 24, 25):
        yield _call(make, (rows,), 256, "Q4_K Q5_0 Q6_K", (130, 37, 37), norm_weight=make(256))
        yield _call(make, (rows,), 256, "Q4_K Q4_K", (133, 133), norm_weight=make(256), int8_activations=True, **gate)
        yield _call(make, (rows,), 96, "int8 float", (40, 3), residual=make(rows, 43), int8_activations=True)
        yield _call(make, (rows,), 65, "float", (600,), residual=make(rows, 300, dtype=make.mixed), **gate)
    for activation in ("none", "relu", "gelu", "gelu_exact", "quick_gelu"):
        for gated in (False, True):
            yield _call(make, (2,), 16, "float", (34,), activation=activation, gated=gated)
    yield _call(make, (), 16, "float", (5,)) | {"weights": [make(5, 16, scale=0.25, dtype=make.mixed)]}
    yield _call(make, (3,), 32, "float Q4_0 float", (0, 4, 0))
    yield _call(make, (0,), 32, "Q4_0", (4,))
    yield _call(make, (3,), 0, "float Q4_0", (4, 4), biases=[make(4), None], norm_weight=make(0))


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "weights", {"weights": []}
    yield "weights", {"x": make(2, 3, 64)}
    yield "weights", {"qtypes": "Q8_0 Q8_0 int8"}
    yield "weights", _call(make, (2, 3), 32, "float", (7,))
    yield "qtypes", {"qtypes": "float Q8_0"}
    yield "qtypes", {"qtypes": "float Q8 int8"}
    yield "scales", {"scales": [None]}
    yield "scales", {"scales": [None, None, None]}
    yield "scales", {"scales": [None, None, make(7)]}
    yield "biases", {"biases": [None]}
    yield "biases", {"biases": [make(6), None, None]}
    yield "norm_weight", {"norm_weight": make(31)}
    yield "eps", {"eps": -1.0}
    yield "weight_offset", {"norm_weight": None}
    yield "activation", {"activation": "swish"}
    yield "residual", {"residual": make(2, 3, 22)}
    yield "int8_activations", _call(make, (2, 3), 32, "float", (22,), int8_activations=True)


def within_int8s_error(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    if not sample.get("int8_activations") or ours.numel() == 0:
        return False
    error, size = (ours.double().cpu() - theirs.cpu()).norm(), theirs.norm()
    assert error <= 0.02 * max(size, ours.numel() ** 0.5), f"an RMS error of {error / size:.2%}"
    return True


def _gated_unit(
    x: Tensor, weights: list[Tensor], qtypes: str, scales: Any, biases: Any, norm_weight: Tensor, **_: Any
) -> Tensor:
    x = F.rms_norm(x, x.shape[-1:], norm_weight, 1e-6)
    return F.silu(F.linear(x, weights[0])) * F.linear(x, weights[1])


def _benchmark(model: str, rows: int, width: int, inner: int) -> Benchmark:
    def sample(make: Make) -> Sample:
        depth, count = make.extent(width, 64), make.count(inner, 64)
        options = {"norm_weight": make(depth), "activation": "silu", "gated": True}
        return _call(make, (rows,), depth, "float float", (count, count), **options)

    name = f"norm and SwiGLU, {rows}×{width} by two of {inner}×{width}"
    return Benchmark(name, model, sample, _gated_unit, flops=4 * rows * width * inner)


def _roundings(sample: Sample) -> int:
    """Of the normed x, the products and the activation, in the call that takes stages."""
    activates = sample.get("gated", False) or sample.get("activation", "none") != "none"
    return (sample.get("norm_weight") is not None) + 2 * activates + (sample.get("residual") is not None)


ENTRIES = (
    Entry(
        "fused_linear",
        _calls,
        _bad,
        (_benchmark("SmolLM2-135M", 1, 576, 1536), _benchmark("Llama-3.2-1B", 4, 2048, 8192)),
        same_bits_for_any_strides=False,
        rounds_on_gpu=lambda sample: True,
        rounds_in_backward=lambda sample: len(sample["weights"]),
        roundings=_roundings,
        judge=within_int8s_error,
    ),
)
