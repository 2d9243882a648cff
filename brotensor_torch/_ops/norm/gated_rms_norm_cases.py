from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import EDGES, Bad, Benchmark, Entry, Make, Sample


def _call(make: Make, *shape: int) -> Sample:
    return {"x": make(*shape), "gate": make(*shape), "weight": make(shape[-1])}


def _calls(make: Make) -> Iterator[Sample]:
    yield _call(make, 2, 3, 20) | {"eps": 1e-3, "groups": 2}
    yield _call(make, 5, 16) | {"weight": None, "gate_first": False}
    for width in EDGES:
        yield _call(make, 3, 3 * width) | {"groups": 3, "gate_first": width % 2 == 0, "eps": 0.1}
    yield _call(make, 0, 8)
    yield _call(make, 24) | {"gate": make(24, dtype=make.mixed), "weight": make(24, dtype=make.mixed)}
    yield _call(make, 300, 130) | {"groups": 2}  # several threads, and chunks of the weight's sums


def _bad(make: Make) -> Bad:
    yield "x", {"x": make()}
    yield "gate", {"gate": make(3, 20)}
    yield "weight", {"weight": make(10)}
    yield "eps", {"eps": -1.0}
    yield "groups", {"groups": 3}
    yield "groups", {"groups": 0}


def _backwards(make: Make) -> Iterator[Sample]:
    for gate_first in (True, False):
        options = {"eps": 1e-3, "groups": 2, "gate_first": gate_first, "weight_grad": gate_first}
        yield {"grad": make(2, 3, 20)} | _call(make, 2, 3, 20) | options
    options = {"eps": 0.5, "groups": 3, "gate_first": True, "weight_grad": True}
    yield {"grad": make(5, 3)} | _call(make, 5, 3) | options  # groups of one


def _eager(x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    return F.rms_norm(x * F.silu(gate), weight.shape, weight, 1e-6)


ENTRIES = (
    Entry(
        "gated_rms_norm",
        _calls,
        _bad,
        tuple(
            Benchmark(
                "1024×1536",
                "Mamba2-130M",
                lambda make: _call(make, make.count(1024, 1), 1536),
                _eager,
                backward=backward,
            )
            for backward in (False, True)
        ),
    ),
    Entry(
        "_gated_rms_norm_backward", _backwards, lambda make: [("grad", {"grad": make(2, 3, 19, dtype=torch.float32)})]
    ),
)
