import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import BLOCK_FORMATS, TUNED_FORMATS
from brotensor_torch._ops.quant.quant_cases import random_blocks
from brotensor_torch._testing.entry import Make
from tests.support.backends import ALL, INSTRUCTION_SETS
from tests.support.contract import assert_expected_inline, contract

each_type = pytest.mark.parametrize("qtype", TUNED_FORMATS)
each_readable_type = pytest.mark.parametrize("qtype", BLOCK_FORMATS)


def relative_error(found, wanted):
    return ((found.cpu().double() - wanted).norm() / wanted.norm()).item()


def exact_product(x, blocks, qtype):
    return x.double() @ bt.gguf_dequantize(blocks, qtype).double().T


@each_type
@pytest.mark.parametrize("on", ALL, ids=str)
def test_large_activations_and_outliers_stay_finite_and_accurate(on, qtype):
    blocks = bt.gguf_quantize(torch.randn(64, 768), qtype)
    outliers = torch.randn(20, 768)
    outliers[:, 5::200] *= 1e4
    for x in (torch.full((20, 768), 4096.0), outliers, torch.randn(20, 768) * 1e30, torch.randn(20, 768)):
        for rows in (x[:1], x):
            wanted = exact_product(rows, blocks, qtype)
            with on.active():
                assert (
                    relative_error(bt.gguf_linear(rows.to(on.device), blocks.to(on.device), qtype, None, True), wanted)
                    < 0.01
                )


def keep_pairs_within_127(x, qtype, on):
    """Without VNNI, that is what x86 needs to round integers without loss for a weight of 8-bit codes."""
    if qtype in ("Q8_0", "IQ4_NL", "IQ4_XS") and str(on) != "baseline":
        x[:, 1::2] = (x[:, ::2] + x[:, 1::2]).clamp(-127, 127) - x[:, ::2]


@pytest.mark.parametrize("on", INSTRUCTION_SETS, ids=str)
def test_no_rounding_of_a_pair_saturates_with_the_largest_codes(on):
    blocks = bt.gguf_quantize(torch.ones(8, 32), "Q8_0")
    first = torch.arange(0, 255).float() / 2  # with every tie
    x = torch.stack([first, 127 - first], 1).repeat(1, 16)
    with on.active():
        found = bt.gguf_linear(torch.cat([x, -x]), blocks, "Q8_0", None, True)
    assert (found.abs() / (16 * 127) - 1).abs().max() < 0.01


@each_type
@pytest.mark.parametrize("on", INSTRUCTION_SETS, ids=str)
def test_one_exact_row_is_exact_at_any_size_and_beside_outliers_that_the_weight_ignores(on, qtype):
    weight = torch.randn(40, 768)
    weight[:, 5::200] = 0
    blocks = bt.gguf_quantize(weight, qtype)
    for size in (1e-30, 1e-11, 1, 1e14, 1e30):
        for outlier in (1, 30, 1e3, 1e6):
            x = torch.randn(1, 768) * size
            x[:, 5::200] *= outlier
            with on.active():
                assert relative_error(bt.gguf_linear(x, blocks, qtype), exact_product(x, blocks, qtype)) < 2e-6


@each_type
@pytest.mark.parametrize("on", INSTRUCTION_SETS, ids=str)
def test_integer_products_are_exact_at_the_extremes(on, qtype):
    """These activations lose nothing to int8, so any error is the kernel's: a saturated sum, or a wrong scale."""
    weight = torch.randn(40, 768).sign() * torch.randint(1, 4, (40, 24, 1)).expand(-1, -1, 32).flatten(1)
    weight[0], weight[1, 1:] = -1, 1
    blocks = bt.gguf_quantize(weight, qtype)
    if qtype == "Q8_0":
        blocks.view(40, -1, 34)[0, :, 2:] = 128  # -128, which no quantiser writes
    x = torch.randint(-127, 128, (13, 768)).float()
    x[:, ::32], x[0], x[1] = 127, 127, -127
    keep_pairs_within_127(x, qtype, on)
    for rows in (x[:1], x[:3], x):
        with on.active():
            found = bt.gguf_linear(rows, blocks, qtype, None, True)
        assert relative_error(found, exact_product(rows, blocks, qtype)) < 2e-6


@each_readable_type
@pytest.mark.parametrize("on", INSTRUCTION_SETS, ids=str)
def test_every_number_of_rows_gives_the_product_of_random_blocks(on, qtype):
    """Each group of x holds 127, so that int8 loses nothing. The width is not whole slabs."""
    form = BLOCK_FORMATS[qtype]
    blocks = random_blocks(Make(torch.float32, torch.device("cpu")), qtype, 37, 512 // form.values + 1)
    x = torch.randint(-127, 128, (135, 512 + form.values)).float()
    x[:, ::32] = 127
    keep_pairs_within_127(x, qtype, on)
    wanted = exact_product(x, blocks, qtype)
    for rows in (*range(1, 19), 32, 33, 135):
        for integers in (False, True):
            with on.active():
                found = bt.gguf_linear(x[:rows], blocks, qtype, None, integers)
            assert relative_error(found, wanted[:rows]) < 2e-6, (rows, integers)


@pytest.mark.parametrize("qtype", [*TUNED_FORMATS, "int8"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_few_half_rows_are_rounded_once_however_the_weight_is_aligned(backend, qtype, dtype):
    """A GPU takes these on fragments, and splits the depth. A slice of a wider weight has rows at any address."""
    wide, x = torch.randn(19, 4096, device=backend.device), torch.randn(16, 2304, device=backend.device).to(dtype)
    for rows, first in ((1, 0), (9, 1), (16, 0)):
        if qtype == "int8":
            codes, scales = bt.quantize_int8(wide)
            weight = codes[:, first : first + 2304]
            found, expanded = bt.linear_int8w(x[:rows], weight, scales), weight * scales[:, None]
        else:
            _, values, size = TUNED_FORMATS[qtype]
            weight = bt.gguf_quantize(wide[:, :256], qtype).repeat(1, 16)[:, first * size :][:, : 2304 // values * size]
            found, expanded = bt.gguf_linear(x[:rows], weight, qtype), bt.gguf_dequantize(weight, qtype)
        assert relative_error(found, x[:rows].cpu().double() @ expanded.cpu().double().T) < torch.finfo(dtype).eps / 3


@pytest.mark.parametrize("on", INSTRUCTION_SETS, ids=str)
@pytest.mark.parametrize(
    "rows, outputs, depth", [(1, 5, 7), (3, 33, 100), (14, 300, 384), (270, 17, 48), (5, 3, 140_000)]
)
def test_int8_by_int8_is_the_integer_sum_with_a_scale_for_each_row(on, rows, outputs, depth):
    """The extremes would saturate a sum of two products in 16 bits, and the longest rows overflow 32."""
    weight, x = torch.randint(-128, 128, (outputs, depth)).char(), torch.randint(-127, 128, (rows, depth)).float()
    weight[0], weight[1], x[:, 0], x[0], x[1:2] = 127, -128, 127, -127, 127
    steps, scales, bias = 2.0 ** torch.randint(-20, 20, (rows, 1)), torch.rand(outputs), torch.randn(outputs)
    noise = (torch.rand(rows, depth) - 0.5) * 0.9 * (x.abs() < 127)
    with on.active():
        found = bt.linear_int8w((x + noise) * steps, weight, scales, bias, int8_activations=True)
    product = x.double() @ weight.double().T * steps * scales
    assert ((found - (product + bias)).abs() <= 1e-6 * (product.abs() + bias.abs() + 1e3 * steps)).all()


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_int8_by_int8_spoils_only_the_row_that_is_not_finite(backend, poison):
    x, weight = torch.randn(3, 70, device=backend.device), bt.quantize_int8(torch.randn(9, 70, device=backend.device))
    x[1, 69], x[2] = poison, 0
    y = bt.linear_int8w(x, *weight, int8_activations=True)
    assert y.isfinite().sum(1).tolist() == [9, 0, 9] and not y[2].any()


@pytest.mark.parametrize("rows", [2, 20])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_an_activation_that_is_not_finite_spoils_only_its_row(backend, rows, poison):
    x, blocks = (
        torch.randn(rows, 256, device=backend.device),
        bt.gguf_quantize(torch.randn(9, 256, device=backend.device), "Q4_K"),
    )
    x[1, 70] = poison
    assert bt.gguf_linear(x, blocks, "Q4_K", None, True).isfinite().sum(1).tolist() == [9, 0] + [9] * (rows - 2)


@each_type
def test_row_and_block_slices_work(backend, qtype):
    form = BLOCK_FORMATS[qtype]
    blocks, x = (
        bt.gguf_quantize(torch.randn(9, 4 * form.values, device=backend.device), qtype),
        torch.randn(1, 3 * form.values, device=backend.device),
    )
    part = blocks[1::2, form.bytes :]
    assert torch.equal(bt.gguf_dequantize(part, qtype), bt.gguf_dequantize(blocks, qtype)[1::2, form.values :])
    for integers in (False, True):
        assert torch.equal(*(bt.gguf_linear(x, b, qtype, None, integers) for b in (part, part.clone())))


@each_type
@pytest.mark.parametrize("poison", [torch.nan, -torch.inf])
def test_a_weight_that_is_not_finite_reads_back_as_nan(backend, qtype, poison):
    weight = torch.randn(2, 256, device=backend.device)
    weight[1, 200] = poison
    for back in (
        bt.gguf_dequantize(bt.gguf_quantize(weight, qtype), qtype),
        bt.quantize_int8(weight)[1][:, None].expand(2, 256),
    ):
        assert back[0].isfinite().all() and not back[1, 200].isfinite()
        assert back[1, 200].isnan() or qtype == "MXFP4"  # which has no NaN


def test_int8_is_torchs(backend):
    weight, x = torch.randn(16, 64), torch.randn(3, 64)
    codes, scales = (t.cpu() for t in bt.quantize_int8(weight.to(backend.device)))
    assert torch.equal(scales, weight.abs().amax(1) / 127) and torch.equal(
        codes, (weight / scales[:, None]).round().char()
    )
    found = bt.linear_int8w(*(t.to(backend.device) for t in (x, codes, scales)))
    torch.testing.assert_close(found.cpu(), torch._weight_int8pack_mm(x, codes, scales))


def test_no_product_expands_the_weight():
    blocks, x = bt.gguf_quantize(torch.randn(4096, 2048), "Q4_K"), torch.randn(32, 2048, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        bt.gguf_linear(x, blocks, "Q4_K").sum().backward()
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < blocks.nbytes


def test_quantize_int8_contract():
    assert_expected_inline(
        contract("quantize_int8"),
        """\
brotensor::quantize_int8(Tensor weight) -> (Tensor, Tensor)
weight must be [out, ...], got shape [5]
weight must be float32, float16, bfloat16 or float64, got int64""",
    )


def test_linear_int8w_contract():
    assert_expected_inline(
        contract("linear_int8w"),
        """\
brotensor::linear_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, bool int8_activations=False) -> Tensor
weight must be int8, got uint8
weight must be [out, in], got shape [24]
scales must have shape [11], got [11, 1]
x must have at least one dimension, got shape []""",
    )


def test_matmul_int8w_contract():
    assert_expected_inline(
        contract("matmul_int8w"),
        """\
brotensor::matmul_int8w(Tensor weight, Tensor scales, Tensor x) -> Tensor
weight must be int8, got uint8
weight must be [out, in], got shape [24]
scales must have shape [11], got [11, 1]
x must be [in, B], got shape []""",
    )


def test_gguf_quantize_contract():
    assert_expected_inline(
        contract("gguf_quantize"),
        """\
brotensor::gguf_quantize(Tensor weight, str qtype) -> Tensor
weight must have at least one dimension, got shape []
weight must have rows of whole Q5_0 blocks, 32 values each, got shape [3, 48]
weight must have rows of whole Q4_K blocks, 256 values each, got shape [3, 576]
qtype must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS or MXFP4, got 'Q4_K_M'
qtype must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS or MXFP4, got 'IQ2_XS'""",
    )


def test_gguf_dequantize_contract():
    assert_expected_inline(
        contract("gguf_dequantize"),
        """\
brotensor::gguf_dequantize(Tensor blocks, str qtype, ScalarType? dtype=None) -> Tensor
blocks must have rows of whole Q6_K blocks, 210 bytes each, got shape [4, 211]
blocks must be uint8, got int8
qtype must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0 or NVFP4, got 'q6_k'
dtype must be float32, float16 or bfloat16, got float64""",
    )


def test_gguf_embedding_contract():
    assert_expected_inline(
        contract("gguf_embedding"),
        """\
brotensor::gguf_embedding(Tensor blocks, str qtype, Tensor indices, ScalarType? dtype=None) -> Tensor
blocks must have rows of whole Q6_K blocks, 210 bytes each, got shape [4, 211]
blocks must be uint8, got int8
qtype must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0 or NVFP4, got 'q6_k'
dtype must be float32, float16 or bfloat16, got float64
indices must be int32 or int64, got float32
indices must name rows of the table, got 4 for 4 rows
indices must name rows of the table, got -1 for 4 rows""",
    )


def test_gguf_linear_contract():
    assert_expected_inline(
        contract("gguf_linear"),
        """\
brotensor::gguf_linear(Tensor x, Tensor blocks, str qtype, Tensor? bias=None, bool int8_activations=False) -> Tensor
x must have at least one dimension, got shape []
blocks must have rows of x's 512 values, got shape [11, 144], which is 256 in Q4_K
blocks must have rows of whole Q5_K blocks, 176 bytes each, got shape [11, 144]
blocks must be [out, bytes per row], got shape [144]
qtype must be Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS, MXFP4, IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, TQ1_0, TQ2_0 or NVFP4, got 'int8'
bias must have shape [11], got [12]""",
    )
