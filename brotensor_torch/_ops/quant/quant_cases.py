import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.library import ops
from ..._runtime.torch_private import weight_int8pack_mm
from ..._testing.entry import EDGES, SMALL_EDGES, Benchmark, Entry, Make, Sample
from . import reference
from .formats import BLOCK_FORMATS, TUNED_FORMATS
from .reference_encode import half_bytes

# Where a type's float16 factors are, if they are not its first two bytes, and the size of its values when they are 1.
_FACTORS_AT = {"Q4_1": (0, 2), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2), "Q2_K": (80, 82), "Q3_K": (108,)}
_FACTORS_AT |= {"Q6_K": (208,), "TQ1_0": (52,), "TQ2_0": (64,)}
_SPREAD = {"Q8_0": 70, "Q2_K": 20, "Q3_K": 40, "Q4_K": 300, "Q5_K": 600, "Q6_K": 1300, "IQ4_NL": 70, "IQ4_XS": 1300}
_SPREAD |= {"IQ2_XXS": 50, "IQ2_XS": 50, "IQ2_S": 50, "IQ3_XXS": 150, "IQ3_S": 150, "TQ1_0": 1, "TQ2_0": 1}


def random_blocks(make: Make, qtype: str, rows: int, count: int) -> Tensor:
    """Random bytes, with scales that make products with unit activations about 1."""
    form = BLOCK_FORMATS[qtype]
    blocks = make.below(256, rows, count, form.bytes, dtype=torch.uint8)
    spread = _SPREAD.get(qtype, 10) * max(count * form.values, 1) ** 0.5
    factors = half_bytes(make(2, rows, count, 1, scale=1 / spread, dtype=torch.float32))
    if qtype == "MXFP4":
        blocks[..., 0] = blocks[..., 0] % 4 + (127 - round(math.log2(spread)))
    elif qtype == "NVFP4":
        blocks[..., :4] %= 16
    elif qtype == "IQ1_M":
        nibbles = torch.stack([factors[0] << 4, factors[0] & 0xF0], -1).flatten(-2)
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | nibbles
    else:
        for at, factor in zip(_FACTORS_AT.get(qtype, (0,)), factors, strict=False):
            blocks[..., at : at + 2] = factor
    return blocks.flatten(1)


def _weights(make: Make) -> Iterator[Sample]:
    yield {"weight": make(3, 256), "qtype": "Q5_0"}
    yield {"weight": make(2, 2, 256), "qtype": "Q4_K"}
    for qtype, form in TUNED_FORMATS.items():
        yield {"weight": make(17, 3 * form.values, scale=0.02), "qtype": qtype}
        yield {"weight": make(2, 768).abs() * make.exact([[1], [-1]], make.dtype), "qtype": qtype}
        yield {"weight": make(3, 256) * 0 + make.exact([[0], [0.5], [-2]], make.dtype), "qtype": qtype}
    yield {"weight": make(0, 32), "qtype": "Q4_0"}
    yield {"weight": make(3, 0), "qtype": "Q6_K"}


def _bad_weights(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "weight", {"weight": make()}
    yield "weight", {"weight": make(3, 48)}
    yield "weight", {"weight": make(3, 576), "qtype": "Q4_K"}
    yield "qtype", {"qtype": "Q4_K_M"}
    yield "qtype", {"qtype": "IQ2_XS"}


def _as_good_as_the_reference(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    """A search may settle a near tie either way, so the types that have one are held to the error, not to the bytes."""
    if sample["qtype"].endswith(("_0", "_1")) or ours.numel() == 0:
        return False
    weight = sample["weight"].detach().cpu().float()
    found, wanted = ((reference.gguf_dequantize(b.cpu(), sample["qtype"]) - weight).norm() for b in (ours, theirs))
    assert found <= 1.005 * wanted + 1e-6, f"{sample['qtype']}: an error of {found}, not {wanted}"
    return True


def _expansions(make: Make) -> Iterator[Sample]:
    dtype = make.dtype if make.dtype != torch.float32 else None
    for qtype in dict.fromkeys(("Q6_K", *BLOCK_FORMATS)):
        yield {"blocks": random_blocks(make, qtype, 4, 3), "qtype": qtype, "dtype": dtype}
    yield {"blocks": random_blocks(make, "Q4_K", 40, 5), "qtype": "Q4_K", "dtype": dtype}  # several pieces and threads
    yield {"blocks": random_blocks(make, "Q4_0", 2, 0), "qtype": "Q4_0", "dtype": dtype}


def _bad_expansions(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "blocks", {"blocks": make.below(9, 4, 211, dtype=torch.uint8)}
    yield "blocks", {"blocks": make.below(9, 4, 210, dtype=torch.int8)}
    yield "qtype", {"qtype": "q6_k"}
    yield "dtype", {"dtype": torch.float64}


def _lookups(make: Make) -> Iterator[Sample]:
    for i, sample in enumerate(_expansions(make)):
        yield sample | {"indices": make.below(2, 2, 3, dtype=torch.int32 if i % 2 else torch.int64)}
    yield {"blocks": random_blocks(make, "Q8_0", 9, 2), "qtype": "Q8_0", "indices": make.exact(8)}
    yield {"blocks": random_blocks(make, "Q8_0", 9, 2), "qtype": "Q8_0", "indices": make.below(9, 0)}


def _bad_lookups(make: Make) -> Iterator[tuple[str, Sample]]:
    yield from _bad_expansions(make)
    yield "indices", {"indices": make(2)}
    yield "indices", {"indices": make.exact([4])}
    yield "indices", {"indices": make.exact([-1])}


def _product(make: Make, qtype: str, rows: tuple[int, ...], outputs: int, count: int, **rest: Any) -> Sample:
    x = make(*rows, count * BLOCK_FORMATS[qtype].values)
    return {"x": x, "blocks": random_blocks(make, qtype, outputs, count), "qtype": qtype, "bias": make(outputs), **rest}


def _products(make: Make) -> Iterator[Sample]:
    yield _product(make, "Q4_K", (2, 7), 11, 1)
    yield _product(make, "Q5_0", (1,), 40, 3, int8_activations=True, bias=None)
    for qtype in TUNED_FORMATS:
        for rows, integers in ((1, False), (3, True), (13, True)):
            yield _product(make, qtype, (rows,), 37, 3, int8_activations=integers)
        yield _product(make, qtype, (65,), 66, 1)  # a GPU's large tile
    for i, qtype in enumerate(name for name in BLOCK_FORMATS if name not in TUNED_FORMATS):
        yield _product(make, qtype, (1 + i % 3,), 19, 2, int8_activations=i % 2 == 0)
    yield _product(make, "IQ2_XS", (40,), 19, 2)
    for rows in (3, 7, 17):
        yield _product(make, "Q5_1", (rows,), 37, 9)
    yield _product(make, "Q4_K", (8,), 2064, 10)  # more blocks than a GPU has warps for, and too many rows to split
    yield _product(make, "Q3_K", (2,), 20, 10)  # a GPU splits the depth
    for integers in (False, True):
        for outputs in (1, 15, 17, 65):
            yield _product(make, "Q4_1", (2 if outputs < 16 else 14,), outputs, 1, int8_activations=integers)
        yield _product(make, "Q8_0", (49,), 270, 47, int8_activations=integers)  # several slabs and threads
        yield _product(make, "Q6_K", (9,), 20, 7, int8_activations=integers)
        yield _product(make, "Q4_0", (), 1100, 1, int8_activations=integers, bias=make(1100, dtype=make.mixed))
        for rows, outputs, count in ((0, 3, 1), (2, 0, 1), (1, 3, 0), (20, 3, 0)):
            yield _product(make, "Q4_0", (rows,), outputs, count, int8_activations=integers)


def _bad_products(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "x", {"x": make()}
    yield "blocks", {"x": make(2, 512)}
    yield "blocks", {"qtype": "Q5_K"}
    yield "blocks", {"blocks": random_blocks(make, "Q4_K", 1, 1)[0]}
    yield "qtype", {"qtype": "int8"}
    yield "bias", {"bias": make(12)}


def _within_int8s_error(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    if not sample.get("int8_activations") or sample["x"].numel() == 0 or ours.numel() == 0:
        return False
    if "scales" in sample:
        weight = sample["weight"].cpu() * sample["scales"].detach().cpu().double()[:, None]
    else:
        weight = reference.gguf_dequantize(sample["blocks"].cpu(), sample["qtype"])
    # 1% of the size that the product has on average: a few results can be much smaller by chance.
    x = sample["x"].detach().cpu().double()
    allowed = 0.01 * x.norm() * weight.norm() / x.shape[-1] ** 0.5 + torch.finfo(ours.dtype).eps / 2 * theirs.norm()
    error = (ours.detach().cpu() - theirs).norm()
    assert error <= allowed, f"{sample.get('qtype', 'int8')}: an error of {error}, not at most {allowed}"
    return True


def _rows(make: Make) -> Iterator[Sample]:
    yield {"weight": make(5, 19)}
    yield {"weight": make(3, 2, 8) * make.exact([1, 0, 1e-3], make.dtype)[:, None, None]}
    yield {"weight": make(0, 8)}
    for width in (*EDGES, 1025):
        yield {"weight": make(3, width)}


def _int8(make: Make, outputs: int, depth: int) -> Sample:
    scales = make(outputs, scale=1 / (70 * max(depth, 1) ** 0.5), dtype=make.wide)
    return {"weight": (make.below(256, outputs, depth) - 128).to(torch.int8), "scales": scales}


def _int8_products(make: Make) -> Iterator[Sample]:
    shapes = [(14, 11, 24), (1, 9, 19), (0, 3, 8), (3, 0, 8), (40, 270, 600), (2, 300, 136)]
    shapes += [(rows, 5, depth) for rows in (1, 13) for depth in (*SMALL_EDGES, 65)]
    for rows, outputs, depth in shapes:
        yield {"x": make(rows, depth), **_int8(make, outputs, depth), "bias": make(outputs) if depth % 2 == 0 else None}
    for rows, outputs, depth in ((1, 70, 64), (14, 37, 1056), (9, 17, 75), (2, 3, 0)):
        yield {"x": make(rows, depth), **_int8(make, outputs, depth), "bias": make(outputs), "int8_activations": True}


def _int8_matmuls(make: Make) -> Iterator[Sample]:
    for columns, outputs, depth in ((14, 11, 24), (1, 9, 19), (3, 17, 33), (0, 3, 8), (2, 3, 0), (70, 65, 40)):
        yield {**_int8(make, outputs, depth), "x": make(depth, columns)}


def _bad_int8(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "weight", {"weight": make.below(9, 11, 24, dtype=torch.uint8)}
    yield "weight", {"weight": make.below(9, 24, dtype=torch.int8)}
    yield "scales", {"scales": make(11, 1)}
    yield "x", {"x": make()}


def _backwards(make: Make) -> Iterator[Sample]:
    yield {"grad": make(3, 11), **_int8(make, 11, 24), "qtype": "int8"}
    yield {"grad": make(2, 3, 11), "weight": random_blocks(make, "Q6_K", 11, 1), "scales": None, "qtype": "Q6_K"}
    for qtype, rows in (("MXFP4", 3), ("NVFP4", 49), ("IQ3_S", 3)):
        yield {"grad": make(rows, 19), "weight": random_blocks(make, qtype, 19, 3), "scales": None, "qtype": qtype}
    # Several stretches of the sum, too many rows to take so, and a GPU's large tile with the depth split.
    for rows, outputs in ((2, 270), (49, 11), (65, 520)):
        yield {
            "grad": make(rows, outputs),
            "weight": random_blocks(make, "Q4_K", outputs, 2),
            "scales": None,
            "qtype": "Q4_K",
        }


def _bad_backwards(make: Make) -> Iterator[tuple[str, Sample]]:
    yield "weight", {"grad": make(3, 12)}
    yield "scales", {"scales": None}
    yield "scales", {"qtype": "Q8_0"}


def _packed(make: Make, qtype: str, outputs: int, depth: int) -> Tensor:
    return ops.gguf_quantize(make(outputs, depth, scale=depth**-0.5), qtype)


def _close_in_rms(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    return bool((ours.float() - theirs.float()).norm() < 0.01 * theirs.float().norm())


def _gguf_benchmark(qtype: str, rows: int, integers: bool, backward: bool = False) -> Benchmark:
    """The peer is F.linear on the weight already expanded, which is what loading the file in transformers gives."""
    expanded: dict[str, Tensor] = {}

    def sample(make: Make) -> Sample:
        blocks = _packed(make, qtype, make.count(8192, 128), depth := make.extent(2048, 256))
        expanded["weight"] = reference.gguf_dequantize(blocks, qtype).to(make.dtype)
        return {"x": make(rows, depth), "blocks": blocks, "qtype": qtype, "bias": None, "int8_activations": integers}

    name = f"{rows}×2048 by 8192×2048 in {qtype}" + ", int8 activations" * integers
    return Benchmark(
        name,
        "Llama-3.2-1B",
        sample,
        lambda x, *_: F.linear(x, expanded["weight"]),
        compiled=False,
        backward=backward,
        arithmetic=torch.int8 if integers else None,
        flops=(4 if backward else 2) * rows * 8192 * 2048,
        agree=_close_in_rms,
    )


def _eager_int8(x: Tensor, weight: Tensor, scales: Tensor) -> Tensor:
    """ATen's kernel has no derivative."""
    return F.linear(x, weight.to(x.dtype)) * scales if x.requires_grad else weight_int8pack_mm(x, weight, scales)


def _int8_benchmark(rows: int) -> Benchmark:
    def sample(make: Make) -> Sample:
        packed = _int8(make, make.count(16384, 128), depth := make.extent(4096, 256))
        return {"x": make(rows, depth), **packed, "scales": packed["scales"].to(make.dtype)}

    return Benchmark(
        f"{rows}×4096 by 16384×4096",
        "GPT-J-6B",
        sample,
        _eager_int8,
        torch.bfloat16,
        compiled=False,
        flops=2 * rows * 16384 * 4096,
    )


def _same_error(sample: Sample, ours: Tensor, theirs: Tensor) -> bool:
    return _as_good_as_the_reference(sample, ours, theirs.cpu()) or torch.equal(ours, theirs)


# A half tile rounds the expanded weight, and strides choose the kernel.
_PRODUCT: Sample = {"rounds_on_gpu": lambda sample: True, "same_bits_for_any_strides": False}

ENTRIES = (
    Entry(
        "gguf_quantize",
        _weights,
        _bad_weights,
        tuple(
            Benchmark(
                f"512×2048 to {qtype}",
                "Llama-3.2-1B",
                lambda make, qtype=qtype: {"weight": make(make.count(512, 2), 2048), "qtype": qtype},  # type: ignore[misc]
                reference.gguf_quantize,
                compiled=False,
                agree=_same_error,
            )
            for qtype in ("Q8_0", "Q4_K")
        ),
        judge=_as_good_as_the_reference,
    ),
    Entry(
        "gguf_dequantize",
        _expansions,
        _bad_expansions,
        (
            Benchmark(
                "2048×2048 in Q4_K",
                "Llama-3.2-1B",
                lambda make: {
                    "blocks": _packed(make, "Q4_K", make.count(2048, 2), 2048),
                    "qtype": "Q4_K",
                    "dtype": make.dtype,
                },
                lambda blocks, qtype, dtype: reference.gguf_dequantize(blocks, qtype).to(dtype),
            ),
        ),
    ),
    Entry(
        "gguf_embedding",
        _lookups,
        _bad_lookups,
        (
            Benchmark(
                "2048 of 49152×576 in Q8_0",
                "SmolLM2-135M",
                lambda make: {
                    "blocks": _packed(make, "Q8_0", 49152, 576),
                    "qtype": "Q8_0",
                    "indices": make.below(49152, make.count(2048, 4)),
                    "dtype": make.dtype,
                },
                lambda blocks, qtype, indices, dtype: reference.gguf_dequantize(blocks[indices], qtype).to(dtype),
                traffic=2048 * (612 + 4 * 576),
            ),
        ),
    ),
    Entry(
        "gguf_linear",
        _products,
        _bad_products,
        (
            *(
                _gguf_benchmark(qtype, rows, integers)
                for qtype in ("Q4_K", "Q8_0")
                for rows in (1, 256)
                for integers in (False, True)
            ),
            _gguf_benchmark("Q4_K", 256, False, backward=True),
        ),
        judge=_within_int8s_error,
        **_PRODUCT,
    ),
    Entry(
        "quantize_int8",
        _rows,
        lambda make: [("weight", {"weight": make(5)}), ("weight", {"weight": make.below(9, 5, 5)})],
        (
            Benchmark(
                "2048×2048",
                "Llama-3.2-1B",
                lambda make: {"weight": make(make.count(2048, 2), 2048)},
                reference.quantize_int8,
            ),
        ),
    ),
    Entry(
        "linear_int8w",
        _int8_products,
        _bad_int8,
        (_int8_benchmark(1), _int8_benchmark(32)),
        judge=_within_int8s_error,
        **_PRODUCT,
    ),
    Entry(
        "matmul_int8w",
        _int8_matmuls,
        _bad_int8,
        (
            Benchmark(
                "2048×2048 by 2048×16",
                "Llama-3.2-1B",
                lambda make: {
                    **_int8(make, make.count(2048, 128), depth := make.extent(2048, 128)),
                    "x": make(depth, 16),
                },
                reference.matmul_int8w,
                flops=2 * 16 * 2048 * 2048,
            ),
        ),
        **_PRODUCT,
    ),
    Entry("_packed_backward", _backwards, _bad_backwards, **_PRODUCT),
)
