from collections.abc import Iterator

import torch
import torch.nn.functional as F

from ..reference._shared import ACTIVATIONS
from ._entry import SMALL_EDGES, Benchmark, Entry, Make, Sample


def _call(
    make: Make, rows: tuple[int, ...], outputs: int, depth: int, activation: str = "none", mixed: bool = False
) -> Sample:
    dtype = make.mixed if mixed else None
    weight = make(outputs, depth, scale=max(depth, 1) ** -0.5, dtype=dtype)
    return {"x": make(*rows, depth), "weight": weight, "bias": make(outputs, dtype=dtype), "activation": activation}


def _forwards(make: Make) -> Iterator[Sample]:
    yield _call(make, (2, 7), 11, 20, "gelu")
    yield _call(make, (2,), 11, 19) | {"bias": None}


def _linears(make: Make) -> Iterator[Sample]:
    yield from _forwards(make)
    yield _call(make, (), 9, 24)
    for rows in (1, 3, 20):
        yield _call(make, (rows,), 21, 40, mixed=True)
    for activation in ACTIVATIONS:
        yield _call(make, (3,), 17, 16, activation)
        yield _call(make, (17,), 17, 16, activation)
    for rows in (0, 1, 2, 4, 5, 6, 7, 8, 9, 12, 13, 127, 129, 385):
        yield _call(make, (rows,), 10, 18, "silu")
    for size in (*SMALL_EDGES, 63, 65, 257, 514):
        yield _call(make, (2,), size, 12)
        yield _call(make, (1,), 5, size)
    for size in (0, 1, 15, 17, 31, 33, 63, 65, 257, 514, 1026):
        yield _call(make, (14,), size, 12, "silu")
        yield _call(make, (14,), 5, size, "silu")
    yield _call(make, (40,), 150, 300)  # several threads
    yield _call(make, (2,), 200, 300)


def _bad(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "x", {"x": make.below(9, 2, 20)}
    yield "weight", {"weight": make(20)}
    yield "weight", {"weight": make(11, 21)}
    yield "weight", {"weight": make.below(9, 11, 20, dtype=torch.int8)}
    yield "bias", {"bias": make(1)}
    yield "activation", {"activation": "GELU"}


def _benchmark(
    model: str, rows: int, outputs: int, depth: int, dtype: torch.dtype, backward: bool = False
) -> Benchmark:
    return Benchmark(
        f"{rows}×{depth} by {outputs}×{depth}",
        model,
        lambda make: {"x": make(rows, depth), "weight": make(outputs, depth, scale=depth**-0.5)},
        lambda x, weight: F.linear(x, weight),
        dtype,
        compiled=False,
        backward=backward,
        flops=(6 if backward else 2) * rows * outputs * depth,
    )


def _entry(name: str, **rest: object) -> Entry:
    return Entry(
        name,
        bad=_bad,
        differentiable=("x", "weight", "bias"),
        has_vendor_route=True,
        same_bits_for_any_strides=False,  # strides choose the kernel, and with it the order of the sum
        rounds_on_gpu=lambda sample: sample["weight"].dtype != sample["x"].dtype,
        rounds_in_backward=lambda sample: sample["activation"] != "none",
        **rest,  # type: ignore[arg-type]
    )


ENTRIES = (
    _entry(
        "linear",
        samples=_linears,
        twice_differentiable=True,
        benchmarks=(
            _benchmark("Llama-3.2-1B", 256, 2048, 2048, torch.bfloat16),
            _benchmark("Llama-3.2-1B", 256, 2048, 2048, torch.float16),
            _benchmark("Llama-3.2-1B", 256, 2048, 2048, torch.float32),
            _benchmark("Llama-3.2-1B", 256, 2048, 2048, torch.float32, backward=True),
            _benchmark("Llama-3.2-1B", 256, 2048, 2048, torch.bfloat16, backward=True),
            _benchmark("Llama-3.2-1B", 8, 8192, 2048, torch.bfloat16),
            _benchmark("SmolLM2-135M", 32, 3072, 576, torch.bfloat16),
            _benchmark("GPT-J-6B", 1, 16384, 4096, torch.bfloat16),
            _benchmark("GPT-J-6B", 1, 16384, 4096, torch.float32),
        ),
    ),
    _entry("_linear_forward", samples=_forwards),
)
