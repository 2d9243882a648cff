from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Benchmark, Entry, Make, Sample
from .fused_linear_cases import any_weight


def _call(make: Make, rows: tuple[int, ...], outputs: int, depth: int, rank: int, mixed: bool = False) -> Sample:
    dtype = make.mixed if mixed else None
    return {
        "x": make(*rows, depth),
        "weight": make(outputs, depth, scale=depth**-0.5),
        "bias": make(outputs),
        "down": make(rank, depth, scale=depth**-0.5, dtype=dtype),
        "up": make(outputs, rank, scale=max(rank, 1) ** -0.5, dtype=dtype),
    }


def _calls(make: Make) -> Iterator[Sample]:
    yield _call(make, (2, 3), 11, 20, 4) | {"scale": 0.5, "gate": make(2, 1, 4)}
    yield _call(make, (5,), 11, 20, 4) | {"bias": None}
    yield _call(make, (), 9, 8, 1) | {"scale": -2.0}
    yield _call(make, (0,), 9, 8, 2) | {"gate": make(2)}
    yield _call(make, (3,), 9, 8, 0)
    yield _call(make, (4, 5), 33, 17, 8, mixed=True) | {"gate": make(8, dtype=make.mixed)}
    yield _call(make, (4, 5), 9, 8, 3) | {"gate": make(4, 5, 3)}
    for qtype in ("Q4_0", "int8") if make.dtype != torch.float64 else ():
        weight, scales = any_weight(make, qtype, 9, 32)
        yield _call(make, (5,), 9, 32, 4, mixed=True) | {"weight": weight, "qtype": qtype, "scales": scales}


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "weight", {"weight": make(11, 19)}
    yield "bias", {"bias": make(4)}
    yield "down", {"down": make(20)}
    yield "down", {"down": make.below(3, 4, 20)}
    yield "up", {"up": make(4, 11)}
    yield "scale", {"scale": torch.inf}
    yield "gate", {"gate": make(2, 4)}
    yield "qtype", {"qtype": "Q4"}
    yield "scales", {"scales": make(11)}
    yield "int8_activations", {"int8_activations": True}


def _eager(x: Tensor, weight: Tensor, bias: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return F.linear(x, weight, bias) + scale * F.linear(F.linear(x, down), up)


ENTRIES = (
    Entry(
        "lora_linear",
        _calls,
        _bad,
        tuple(
            Benchmark(
                "256×2048 by 2048×2048, rank 16",
                "Llama-3.2-1B",
                lambda make: _call(make, (256,), 2048, 2048, 16) | {"scale": 2.0},
                _eager,
                backward=backward,
                flops=(6 if backward else 2) * 256 * 2048 * (2048 + 32),
            )
            for backward in (False, True)
        ),
        same_bits_for_any_strides=False,
        roundings=lambda sample: 2,  # the narrow activations, and each branch before their sum
    ),
)
