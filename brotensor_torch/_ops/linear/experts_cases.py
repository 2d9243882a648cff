from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import Bad, Benchmark, Entry, Make, Sample
from ..quant.formats import TUNED_FORMATS
from .fused_linear_cases import any_weight, within_int8s_error


def _stack(make: Make, qtype: str, count: int, rows: int, depth: int) -> tuple[Tensor, Tensor | None]:
    weight, scales = any_weight(make, qtype, count * rows, depth)
    return weight.unflatten(0, (count, rows)), None if scales is None else scales.view(count, rows)


def _call(
    make: Make,
    tokens: int,
    choices: int = 2,
    count: int = 4,
    sizes: tuple[int, int] = (16, 12),
    qtypes: tuple[str, str] = ("float", "float"),
    biases: bool = False,
    outputs: int | None = None,
    **options: Any,
) -> Sample:
    """Some choices are of no expert."""
    width, inner = sizes
    rows = inner if options.get("gating") == "none" else 2 * inner
    sample = {"x": make(tokens, width), "experts": make.below(count + 1, tokens, choices)}
    sample["routing"] = make(tokens, choices).sigmoid()
    for name, qtype, shape in zip(("up", "down"), qtypes, ((rows, width), (outputs or width, inner)), strict=True):
        sample[name], scales = _stack(make, qtype, count, *shape)
        options |= {} if qtype == "float" else {f"{name}_qtype": qtype, f"{name}_scales": scales}
        options |= {f"{name}_bias": make(count, shape[0], scale=0.3)} if biases else {}
    return sample | options


def _in_columns(sample: Sample) -> Sample:
    return sample | {name: sample[name].mT.contiguous().mT for name in ("up", "down")}


def _calls(make: Make) -> Iterator[Sample]:
    # A clamp has no single derivative where rounding crosses it, so half types meet one only in tests/ops.
    limit = 1.0 if make.dtype == torch.float32 else 30.0
    clamped: Sample = {"activation": "quick_gelu", "gating": "interleaved", "limit": limit, "up_offset": 1.0}
    yield _in_columns(_call(make, 5, biases=True, **clamped))
    yield _call(make, 9, 3, 5, (32, 32), ("Q4_0", "int8"))
    for tokens in (0, 1, 70):
        yield _call(make, tokens, sizes=(40, 33), biases=True)
    yield _call(make, 3, sizes=(1, 4))
    for activation in ("relu2", "gelu"):
        yield _call(make, 3, gating="none", activation=activation)
    yield _call(make, 3, activation="gelu_exact", limit=limit) | {"routing": make(3, 2, dtype=make.mixed)}
    # A routing weight's gradient sums over the outputs. With few, the terms of that sum stay near 1.
    for qtype, form in TUNED_FORMATS.items():
        sample = _call(make, 2, 1, 1, (form.values, 5), (qtype, "float"), outputs=6)
        yield sample | {"experts": make.exact([[0], [1]])}
    yield _call(make, 2, 2, 2, (256, 256), ("IQ2_XS", "Q4_K"), outputs=9, gating="none")
    for tokens in (1, 20):
        yield _call(make, tokens, 2, 3, (64, 96), ("int8", "Q8_0"), True, int8_activations=True)
    # All go to one expert, which fills a GPU's large tiles.
    busy = {"experts": make.exact([[1]] * 140, torch.int32)}
    yield (wide := _call(make, 140, 1, 2, (72, 40)) | busy)
    yield _in_columns(wide)
    yield _call(make, 140, 1, 2, (96, 40), ("Q5_0", "float")) | busy
    yield _call(make, 3, 0)
    yield _call(make, 3, 2, 0)
    yield _call(make, 3, sizes=(8, 0), biases=True)
    mixed = _call(make, 4, biases=True)
    yield mixed | {name: mixed[name].to(make.mixed) for name in ("up", "down_bias")}


def _bad(make: Make) -> Bad:
    yield "x", {"x": make(1, 5, 16)}
    yield "experts", {"experts": make(5, 2)}
    yield "experts", {"experts": make.below(4, 4, 2)}
    yield "experts", {"experts": make.exact([[0, 5]] * 5)}
    yield "experts", {"experts": make.exact([[0, -1]] * 5)}
    yield "routing", {"routing": make(5, 3)}
    yield "up", {"up": make(24, 16)}
    yield "up", {"up": make(4, 24, 15)}
    yield "up", {"up": make(4, 23, 16), "up_bias": None}
    yield "down", {"down": make(4, 16, 24)}
    yield "down", {"down": make(3, 16, 12), "down_bias": None}
    yield "up_bias", {"up_bias": make(24)}
    yield "down_bias", {"down_bias": make(4, 12)}
    yield "activation", {"activation": "relu2"}
    yield "gating", {"gating": "joined"}
    yield "limit", {"limit": -1.0}
    yield "limit", {"gating": "none"}
    yield "up_offset", {"up_offset": torch.inf}
    yield "up_qtype", {"up_qtype": "Q4"}
    yield "down_scales", {"down_scales": make(4, 16)}
    yield "int8_activations", {"int8_activations": True}


def _eager(x: Tensor, experts: Tensor, routing: Tensor, up: Tensor, down: Tensor) -> Tensor:
    y = torch.zeros_like(x)
    for expert in experts.unique().tolist():
        tokens, choices = torch.where(experts == expert)
        gate, value = F.linear(x[tokens], up[expert]).chunk(2, -1)
        y = y.index_add(0, tokens, F.linear(F.silu(gate) * value, down[expert]) * routing[tokens, choices, None])
    return y


def _routed(make: Make) -> Sample:
    tokens, count = make.count(16, 1), make.extent(16, 4)
    sample = _call(make, tokens, 4, count, (make.extent(2048, 64), make.extent(768, 32)))
    return sample | {"experts": make(tokens, count, dtype=torch.float32).topk(4).indices}


def _products(make: Make) -> Iterator[Sample]:
    experts = make.below(4, 9, 2)
    yield {"x": make(9, 2, 8), "experts": experts, "weight": make(3, 5, 8, scale=0.3), "bias": make(3, 5)}
    for qtype in ("Q4_0", "int8"):
        weight, scales = _stack(make, qtype, 3, 5, 544)
        packed = {"weight": weight, "qtype": qtype, "scales": scales, "transposed": True}
        yield {"x": make(9, 2, 5), "experts": experts} | packed


def _outer_products(make: Make) -> Iterator[Sample]:
    for tokens, rows, columns, unrounded in ((9, 5, 8, False), (3, 7, 1, True), (70, 72, 80, False)):
        a, b = make(tokens, 2, rows, scale=tokens**-0.5), make(tokens, 2, columns)
        yield {"a": a, "b": b, "experts": make.below(4, tokens, 2), "count": 3, "unrounded": unrounded}


ENTRIES = (
    Entry(
        "moe_experts",
        _calls,
        _bad,
        (Benchmark("16 tokens, 4 of 16 experts of 2048 and 768", "Qwen3-30B-A3B", _routed, _eager, compiled=False),),
        same_bits_for_any_strides=False,
        # The first product, the gate, the second product, and packed weights in a GPU's tile.
        roundings=lambda sample: 4,
        judge=within_int8s_error,
    ),
    Entry(
        "_grouped_linear",
        _products,
        lambda make: [("transposed", {"transposed": True}), ("x", {"x": make(9, 2, 7)})],
        same_bits_for_any_strides=False,
        rounds_on_gpu=lambda sample: True,
    ),
    Entry("_grouped_outer", _outer_products, lambda make: [("count", {"count": -1}), ("b", {"b": make(9, 1, 8)})]),
)
