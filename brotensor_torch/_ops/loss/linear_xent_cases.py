from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..linear.fused_linear_cases import any_weight
from . import reference


def _call(make: Make, *rows: int, classes: int = 19, width: int = 8, qtype: str = "float", **options: Any) -> Sample:
    weight, scales = any_weight(make, qtype, classes, width)
    sample = {"x": make(*rows, width), "weight": weight, "target": make.below(classes, *rows)}
    return sample | ({} if qtype == "float" else {"qtype": qtype, "scales": scales}) | options


_SHAPED: Sample = {"softcap": 2.0, "logit_scale": 1.5, "z_loss": 0.1}


def _calls(make: Make) -> Iterator[Sample]:
    adapted: Sample = {"bias": make(19), "lora_x": make(2, 3, 4), "lora_up": make(19, 4, scale=0.3)}
    first = _call(make, 2, 3, label_smoothing=0.1, **_SHAPED, **adapted)
    yield first | {"target": make.exact([[3, 5, 18], [5, 0, 1]]), "ignore_index": 5}
    yield _call(make, 4) | {"target": make.exact([3, -100, 15, 0], torch.int32)}
    yield _call(make)
    yield _call(make, 0)
    yield _call(make, 2, bias=make(19)) | {"target": make.exact([-100, -100])}
    yield _call(make, 3, logit_scale=0.25, label_smoothing=1.0)
    yield _call(make, 3, bias=make(19).index_fill(0, make.exact([4]), -torch.inf)) | {"target": make.exact([0, 1, 18])}
    yield (mixed := _call(make, 5)) | {"weight": mixed["weight"].to(make.mixed)}
    if make.dtype != torch.float64:
        yield _call(make, 5, width=32, qtype="Q4_0", **_SHAPED)
        yield _call(make, 5, width=32, qtype="int8", bias=make(19))


def _bad(make: Make) -> Bad:
    yield "weight", {"weight": make(19, 7)}
    yield "weight", {"weight": make(8)}
    yield "target", {"target": make(2, 3)}
    yield "target", {"target": make.below(19, 6)}
    yield "target", {"target": make.exact([[0, 19, 0], [0, 0, 0]])}
    yield "target", {"target": make.exact([[0, -100, 0], [0, 0, 0]])}
    yield "bias", {"bias": make(18)}
    yield "label_smoothing", {"label_smoothing": 1.5}
    yield "softcap", {"softcap": -1.0}
    yield "logit_scale", {"logit_scale": torch.inf}
    yield "z_loss", {"z_loss": torch.nan}
    yield "qtype", {"qtype": "Q4"}
    yield "scales", {"scales": make(19)}
    yield "lora_x", {"lora_x": make(2, 3, 5)}
    yield "lora_up", {"lora_up": None}


def _forwards(make: Make) -> Iterator[Sample]:
    yield {"with_gradient": True} | _call(make, 4, bias=make(19), **_SHAPED) | {"target": make.exact([3, -100, 15, 0])}
    yield {"with_gradient": False} | _call(make, 4, label_smoothing=0.2)


def _backwards(make: Make) -> Iterator[Sample]:
    sample = _call(make, 4, bias=make(19), **_SHAPED)
    lse = reference._linear_xent_forward(False, **sample)[1]
    yield {"grad": make(4, dtype=make.wide), "lse": lse, "wanted": [True, True, True, False, False]} | sample


def _head(make: Make) -> Sample:
    rows, classes, width = make.count(512, 8), make.extent(49152, 2048), make.extent(576, 64)
    return {"x": make(rows, width), "weight": make(classes, width, scale=0.05), "target": make.below(classes, rows)}


def _eager(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.cross_entropy(F.linear(x, weight).float(), target, reduction="none")


def _roundings(sample: Sample) -> int:
    """The logits' gradient, before its products."""
    return 1


_BENCHMARKS = tuple(
    Benchmark(
        f"512 tokens of 576, 49,152 classes{note}",
        "SmolLM2-135M",
        _head,
        _eager,
        backward=backward,
        constant=frozen,
        flops=products * 2 * 512 * 576 * 49152,
    )
    for note, backward, frozen, products in (
        ("", False, (), 1),
        ("", True, (), 3),
        (", frozen head", True, ("weight",), 2),
    )
)
_FACTS: dict[str, Any] = {"roundings": _roundings, "same_bits_for_any_strides": False}
ENTRIES = (
    Entry("linear_softmax_xent", _calls, _bad, _BENCHMARKS, **_FACTS),
    Entry("_linear_xent_forward", _forwards, lambda make: [("with_gradient", {"label_smoothing": 0.5})], **_FACTS),
    Entry(
        "_linear_xent_backward",
        _backwards,
        lambda make: [("grad", {"grad": make(3)}), ("wanted", {"wanted": [True]})],
        **_FACTS,
    ),
)
