"""The hot GPU kernels use whole sectors, meet no bank conflict, read their input once, and fill a large GPU."""

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._ops.recurrent.delta_cases import tokens
from brotensor_torch._testing.entry import Make, map_tensors, tensors_in
from tests.support.backends import EMULATED, counting, route

MULTIPROCESSORS = 132  # of an H100


def half(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def traffic_of(function, *arguments, backward=False, what="accesses"):
    arguments = map_tensors(lambda t: t.requires_grad_(backward and t.is_floating_point()), arguments)
    with EMULATED.active(), route("own"), counting(what) as traffic:
        result = tensors_in(function(*arguments))[0]
        if backward:
            result.backward(torch.empty_like(result))
    return traffic


def causal(q, k, v):
    return bt.flash_attention(q, k, v, causal=True)


def attention(length, size):
    return half(1, length, 2, size), half(1, length, 1, size), half(1, length, 1, size)


def delta():
    return tokens(Make(torch.bfloat16), 64, sizes=(128, 64)).values()


@pytest.mark.parametrize(
    ("function", "arguments", "kernels"),
    [
        (
            causal,
            lambda: attention(128, 128),
            ["AttendTiled<bf16, 128, 128, 32>", "AttendBackward<bf16, 128, 128, 32>"],
        ),
        (causal, lambda: attention(64, 64), ["AttendTiled<bf16, 64, 128, 64>", "AttendBackward<bf16, 64, 64, 32>"]),
        (causal, lambda: attention(32, 256), ["AttendTiled<bf16, 256, 64, 32>"]),
        (causal, lambda: (half(1, 1, 4, 128), *half(2, 1, 128, 1, 128)), ["AttendTiled<bf16, 128, 16, 32>"]),
        (bt.linear, lambda: half(2, 128, 128), ["LinearTiled<bf16, 128>"]),
        (bt.linear, lambda: half(2, 64, 64), ["LinearTiled<bf16, 64>"]),
        (bt.gated_delta_rule, delta, ["DeltaChunked", "DeltaChunkedSweeps"]),
    ],
    ids=["heads of 128", "heads of 64", "heads of 256", "decode", "large GEMM", "small GEMM", "delta rule"],
)
def test_the_matrix_kernels_meet_no_bank_conflict_and_waste_no_sector(function, arguments, kernels):
    traffic = traffic_of(function, *arguments(), backward=len(kernels) > 1)
    for counts in (traffic[kernel] for kernel in kernels):
        assert counts.bank_conflicts == 0
        # A float32 pack is two accesses, each to half of every sector. Only the delta rule's last state has those.
        assert counts.sectors * 32 <= counts.bytes * (1.4 if function is bt.gated_delta_rule else 1.01)


ROWS, WIDTH = 4, 4096


@pytest.mark.parametrize(
    ("function", "others", "kernel", "matrices"),
    [
        (bt.rms_norm, lambda: [], "DenseRmsNorm<bf16>", 2),
        (bt.rms_norm, lambda: [], "DenseRmsNormBackward<bf16>", 3),
        (bt.add_rms_norm, lambda: [half(ROWS, WIDTH)], "DenseRmsNorm<bf16>", 4),
        (bt.layer_norm, lambda: [], "DenseReduction<LayerNorm, bf16>", 2),
        (bt.layer_norm, lambda: [], "DenseReduction<LayerNormBackward, bf16>", 3),
        (bt.softmax, lambda: [], "DenseReduction<Softmax<false>, bf16>", 2),
        (bt.softmax, lambda: [], "DenseReduction<SoftmaxBackward, bf16>", 3),
        (bt.softmax_xent, lambda: [torch.arange(ROWS)], "XentOfClasses<bf16>", 1),
        (bt.softmax_xent, lambda: [torch.arange(ROWS)], "DenseReduction<XentBackward<kOnlyClasses>, bf16>", 2),
        (bt.swiglu, lambda: [], "DensePointwise<Gated<kSilu>, bf16>", 1.5),
        (bt.swiglu, lambda: [], "DensePointwise<SwigluBackward, bf16>", 2.5),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_memory_bound_kernel_moves_each_byte_once(function, others, kernel, matrices):
    counts = traffic_of(function, half(ROWS, WIDTH), *others(), backward=True)[kernel]
    least = matrices * ROWS * WIDTH * 2
    assert least <= counts.bytes and counts.sectors * 32 <= 1.05 * least


def empty(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def decode(q, cache):
    return bt.flash_attention_decode(q, cache, cache, cache.shape[1])


@pytest.mark.parametrize(
    ("function", "arguments", "kernel"),
    [
        (causal, lambda: (empty(1, 1024, 32, 128), *empty(2, 1, 1024, 8, 128)), "AttendTiled"),
        (decode, lambda: (empty(1, 1, 32, 128), empty(1, 4096, 8, 128)), "AttendTiled"),
        (decode, lambda: (empty(1, 8, 32, 128), empty(1, 8192, 8, 128)), "AttendTiled"),
        (bt.linear, lambda: (empty(16, 4096), empty(4096, 4096)), "LinearTiled"),
        (bt.linear, lambda: (empty(128, 4096), empty(4096, 4096)), "LinearTiled"),
        (
            bt.gguf_linear,
            lambda: (empty(1, 4096), torch.empty(4096, 2304, dtype=torch.uint8), "Q4_K"),
            "PackedOnFragments",
        ),
        (bt.rms_norm, lambda: (empty(1024, 4096),), "DenseRmsNorm"),
    ],
    ids=["prefill", "decode", "eight queries", "16 rows", "128 rows", "packed", "norm"],
)
def test_llamas_shapes_fill_a_large_gpu(function, arguments, kernel):
    traffic = traffic_of(function, *arguments(), what="blocks")
    (blocks,) = (counts.blocks for name, counts in traffic.items() if name.startswith(kernel))
    assert blocks >= MULTIPROCESSORS
