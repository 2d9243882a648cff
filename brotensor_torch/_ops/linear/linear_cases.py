import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._testing.entry import SMALL_EDGES, Benchmark, Entry, Make, Sample
from ..reference import ACTIVATIONS


def _call(
    make: Make, rows: tuple[int, ...], outputs: int, depth: int, activation: str = "none", mixed: bool = False
) -> Sample:
    dtype = make.mixed if mixed else None
    weight = make(outputs, depth, scale=max(depth, 1) ** -0.5, dtype=dtype)
    return {"x": make(*rows, depth), "weight": weight, "bias": make(outputs, dtype=dtype), "activation": activation}


def _forwards(make: Make) -> Iterator[Sample]:
    yield _call(make, (2, 7), 11, 20, "gelu")
    yield _call(make, (2,), 11, 19) | {"bias": None}


def _unrounded_too(make: Make) -> Iterator[Sample]:
    yield from _forwards(make)
    for rows in (2, 40):
        yield _call(make, (rows,), 11, 33) | {"bias": None, "unrounded": True}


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
    yield _call(make, (130,), 70, 520, "gelu")  # a GPU's large tile, with the depth split
    yield _call(make, (65,), 137, 70, mixed=True)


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
    def sample(make: Make) -> Sample:
        width = make.extent(depth, 128)
        return {
            "x": make(make.count(rows, 4), width),
            "weight": make(make.extent(outputs, 128), width, scale=width**-0.5),
        }

    return Benchmark(
        f"{rows}×{depth} by {outputs}×{depth}",
        model,
        sample,
        lambda x, weight: F.linear(x, weight),
        dtype,
        compiled=False,
        backward=backward,
        flops=(6 if backward else 2) * rows * outputs * depth,
    )


def _factors(make: Make, a: tuple[int, ...], b: tuple[int, ...], dtype: torch.dtype | None = None) -> Sample:
    return {"a": make(*a), "b": make(*b, scale=max(a[-1], 1) ** -0.5, dtype=dtype)}


def _products(make: Make) -> Iterator[Sample]:
    yield _factors(make, (2, 1, 7, 20), (3, 20, 11))
    yield _factors(make, (2, 7, 20), (20, 11))
    for a, b in (((9,), (9,)), ((9,), (9, 5)), ((5, 9), (9,)), ((9,), (2, 9, 5)), ((2, 5, 9), (9,))):
        yield _factors(make, a, b)
    for a, b in (((0, 9), (9, 5)), ((2, 5, 0), (2, 0, 3)), ((5, 9), (0, 9, 3)), ((5, 0), (0, 3))):
        yield _factors(make, a, b)
    yield _factors(make, (5, 9), (2, 9, 4))
    yield _factors(make, (2, 5, 9), (1, 1, 9, 4))
    yield _factors(make, (2, 1, 2, 3, 9), (3, 1, 9, 4), make.mixed)
    yield _factors(make, (14, 9), (9, 4), make.mixed)
    for rows in (1, 4, 5, 13):
        yield _factors(make, (rows, 43), (43, 67))
    yield _factors(make, (5, 70, 130), (5, 130, 90))  # several threads


def _bad_products(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "a", {"a": make()}
    yield "b", {"b": make(3, 19, 11)}
    yield "b", {"b": make(3, 3, 20, 11)}
    yield "b", {"b": make.below(3, 20, 11)}


def _product(model: str, a: tuple[int, ...], b: tuple[int, ...], dtype: torch.dtype, wide: bool = False) -> Benchmark:
    """With `wide`, the peer multiplies float32 copies, which are made beforehand."""
    copies: list[Tensor] = []

    def sample(make: Make) -> Sample:
        depth = make.extent(a[-1], 64)
        factors = _factors(make, (*a[:-2], make.count(a[-2], 8, 256), depth), (*b[:-2], depth, make.extent(b[-1], 64)))
        copies[:] = [t.float() for t in factors.values() if wide]
        return factors

    return Benchmark(
        " by ".join("×".join(map(str, shape)) for shape in (a, b)) + ", beside float32" * wide,
        model,
        sample,
        lambda a, b: torch.matmul(*copies or (a, b)),
        dtype,
        compiled=False,
        flops=2 * math.prod(a) * b[-1],
    )


def _entry(name: str, **rest: object) -> Entry:
    return Entry(
        name,
        bad=_bad,
        same_bits_for_any_strides=False,  # strides choose the kernel, and with it the order of the sum
        rounds_on_gpu=lambda sample: sample["weight"].dtype != sample["x"].dtype,
        # The activation's argument is saved, or the gradient is wider than the operands.
        rounds_in_backward=lambda sample: sample["activation"] != "none" or sample.get("unrounded", False),
        **rest,  # type: ignore[arg-type]
    )


ENTRIES = (
    _entry(
        "linear",
        samples=_linears,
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
    _entry("_linear_forward", samples=_unrounded_too, own_gradient_test=True),
    Entry(
        "matmul",
        _products,
        _bad_products,
        (
            _product("BERT-large", (1024, 1024), (1024, 1024), torch.bfloat16),
            _product("BERT-large", (1024, 1024), (1024, 1024), torch.bfloat16, wide=True),
            _product("BERT-large", (1024, 1024), (1024, 1024), torch.float16),
            _product("BERT-large", (1024, 1024), (1024, 1024), torch.float32),
            _product("BERT-large", (16, 512, 64), (16, 64, 512), torch.float32),
            _product("GPT-2 XL", (1, 1600), (1600, 6400), torch.bfloat16),
        ),
        same_bits_for_any_strides=False,
        rounds_on_gpu=lambda sample: sample["a"].dtype != sample["b"].dtype,
    ),
)
