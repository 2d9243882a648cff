"""Each call that our GPU kernels would lose goes to a faster route. The emulator takes them, with stand-ins for CUDA."""

import contextlib

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import brotensor_torch as bt
from brotensor_torch._testing.compare import Expected, check_sample, typical
from brotensor_torch._testing.entry import GPU_DTYPES, Make
from brotensor_torch._testing.layouts import LAYOUTS
from brotensor_torch._testing.table import table
from brotensor_torch._testing.tolerance import assert_close
from brotensor_torch.compat import flash_attn
from tests.support import aten_stand_ins
from tests.support.backends import AS_CUDA, EMULATED, guard_bands, internal, route, running_on
from tests.support.table import each

SM90, SM80, SM75 = AS_CUDA
ATTENTION = ["flash_attention", "flash_attention_varlen", "_attention_forward", "_attention_backward"]
COMPOSITIONS = ["flash_attention_windowed", "mha", "self_attention_bias"]
PRODUCTS = ["linear", "_linear_forward", "gguf_linear", "linear_int8w", "matmul_int8w", "lstm", "_lstm_backward"]


def brief(value):
    """A test's name must be the same in every process, so it holds no tensor's values."""
    return ",".join(value) if isinstance(value, dict) else str(value)


def half(*shape, **options):
    return torch.randn(shape, dtype=torch.bfloat16, **options)


@contextlib.contextmanager
def watching(backend):
    """Gives a set that ends up with the names of our kernels and of the stand-ins that ran."""
    ran = set()
    with backend.active():
        internal.take_launched()
        aten_stand_ins.calls.clear()
        yield ran
        ran |= {name.partition("<")[0] for name in internal.take_launched()} | {n for n, _ in aten_stand_ins.calls}


@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@each([table()[name] for name in ATTENTION + COMPOSITIONS + PRODUCTS])
def test_values_and_gradients_on_atens_routes(entry, dtype):
    with guard_bands(), route("aten"):
        for sample in entry.samples(Make(dtype)):
            expected = Expected(entry, sample, dtype)
            for card in AS_CUDA if entry.name in ATTENTION else [SM90]:
                with running_on(card):
                    expected.check(sample, on_gpu=True)


@pytest.mark.parametrize("card", [SM90, SM80], ids=brief)
@pytest.mark.parametrize("layout", LAYOUTS, ids=lambda layout: layout.__name__)
def test_aten_is_given_what_it_can_read_from_any_strides(layout, card):
    entry, make = table()["flash_attention"], Make(torch.float16)
    operands = {"q": make(2, 20, 4, 16), "k": make(2, 24, 2, 16), "v": make(2, 24, 2, 16)}
    for options in ({}, {"window_left": 5}, {"bias": make(2, 4, 20, 24)}, {"mask": make(2, 1, 20, 24) > -1}):
        sample = {name: layout(t) if torch.is_tensor(t) else t for name, t in (operands | options).items()}
        with watching(card) as ran, route("aten"):
            check_sample(entry, sample, torch.float16, on_gpu=True)
        assert "AttendTiled" not in ran


def test_a_bad_offset_is_reported_before_flash_attention_reads_it():
    entry, make = table()["flash_attention_varlen"], Make(torch.bfloat16)
    call = list(typical(entry, make))[1] | {"max_seqlen_q": 2}
    for name, offsets in (("cu_seqlens_q", [0, 2, 1, 2]), ("cu_seqlens_k", [0, 3, 3, 2**32 + 8])):
        with watching(SM90) as ran, pytest.raises(RuntimeError, match=f"flash_attention_varlen: {name} must rise"):
            entry.op(**call | {name: make.exact(offsets)})
        assert ran == {"CheckOffsets"}


KEY_MASK = torch.arange(300) < 290


@pytest.mark.parametrize(
    ("card", "size", "options", "kernel"),
    [
        (SM90, 64, {"causal": True}, "cudnn"),
        (SM80, 64, {"causal": True}, "flash"),
        (SM90, 256, {}, "flash"),
        (SM90, 64, {"causal": True, "window_left": 20}, "flash"),
        (SM90, 64, {"mask": KEY_MASK, "causal": True}, "cudnn"),
        (SM80, 64, {"mask": KEY_MASK}, "efficient"),
        (SM90, 64, {"bias": half(300, 300)}, "cudnn"),
    ],
    ids=brief,
)
def test_attention_goes_to_aten(card, size, options, kernel):
    q, k, v = (half(1, 300, heads, size, requires_grad=True) for heads in (2, 1, 1))
    with watching(card) as ran:
        out = bt.flash_attention(q, k, v, **options)
        out.backward(out)
    assert ran == {f"{kernel}_forward", f"{kernel}_backward"} and not out._is_view()


@pytest.mark.parametrize(
    ("card", "options"),
    [
        (SM90, {"softcap": 5.0}),
        (SM90, {"dropout_p": 0.1}),
        (SM90, {"alibi_slopes": torch.ones(1)}),
        (SM90, {"bias": torch.randn(300)}),  # which ATen would round
        (SM90, {"mask": KEY_MASK, "causal": True, "window_left": 20}),  # where ours skips nearly every tile
        (SM75, {}),  # which has nothing for bfloat16
        (EMULATED, {}),
    ],
    ids=brief,
)
def test_attention_stays_with_our_kernel(card, options):
    with watching(card) as ran:
        bt.flash_attention(*half(3, 1, 300, 1, 16), **options)
    assert ran == {"AttendTiled"} | ({"SummariseMask"} if "mask" in options else set())


def test_a_learned_bias_takes_the_kernel_that_has_its_gradient():
    q, bias = half(2, 300, 1, 16), half(300, 300, requires_grad=True)
    with watching(SM90) as ran:
        bt.flash_attention(q, q, q, bias=bias, causal=True).sum().backward()
    assert ran == {"cudnn_forward", "efficient_backward"} and bias.grad.isfinite().all()


def test_the_result_is_atens_own_tensor(monkeypatch):
    made, forward = [], aten_stand_ins.cudnn_forward
    monkeypatch.setattr(aten_stand_ins, "cudnn_forward", lambda *a, **k: made.append(forward(*a, **k)) or made[0])
    with SM90.active():
        assert bt.flash_attention(*half(3, 1, 300, 2, 16)).data_ptr() == made[0][0].data_ptr()


def test_a_causal_key_mask_is_not_expanded(monkeypatch):
    shapes, forward = [], aten_stand_ins.cudnn_forward
    monkeypatch.setattr(aten_stand_ins, "cudnn_forward", lambda *a, **k: shapes.append(a[3].shape) or forward(*a, **k))
    with SM90.active():
        bt.flash_attention(*half(3, 1, 300, 2, 16), mask=KEY_MASK.expand(1, 2, 300, 300), causal=True)
    assert shapes == [(1, 1, 1, 300)]


def test_sdpas_settings_are_followed_and_never_fail_a_call():
    operands = half(3, 1, 300, 1, 16)
    with watching(SM90) as ran, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        bt.flash_attention(*operands)
        bt.flash_attention(*operands, mask=KEY_MASK)
    assert ran == {"flash_forward", "SummariseMask", "AttendTiled"}


@pytest.mark.parametrize("packed", [False, True])
def test_flash_attns_deterministic_flag_reaches_the_backward_and_no_further(packed):
    q, offsets = half(300, 1, 16, requires_grad=True), torch.tensor([0, 300], dtype=torch.int32)
    with SM90.active():
        if packed:
            out = flash_attn.flash_attn_varlen_func(q, q, q, offsets, offsets, 300, 300, deterministic=True)
        else:
            out = flash_attn.flash_attn_func(q[None], q[None], q[None], deterministic=True)
        out.sum().backward()
    assert aten_stand_ins.calls == [("flash_forward" if packed else "cudnn_forward", False), ("flash_backward", True)]
    assert not torch.are_deterministic_algorithms_enabled()


def test_several_queries_split_a_long_cache():
    q, (k, v) = half(1, 8, 4, 16), half(2, 1, 2000, 1, 16)
    mask = torch.ones(8, 2000, dtype=torch.bool).tril(1992)
    with watching(SM90) as ran:
        bt.flash_attention_decode(q, k, v, 2000)
    assert ran == {"AttendTiled", "MergeSplits"}
    with watching(SM90) as ran:
        bt.flash_attention(q, k, v, mask)
    assert ran == {"SummariseMask", "AttendTiled", "MergeSplits"}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_one_nan_query_spoils_no_other_row(dtype):
    q, k, v = torch.randn(3, 1, 70, 1, 16, dtype=dtype)
    q[0, 3] = torch.nan
    with EMULATED.active():
        assert bt.flash_attention(q, k, v).isnan().any(3).nonzero().tolist() == [[0, 3, 0]]


def test_an_activation_follows_a_float32_product():
    with watching(SM90) as ran:
        bt.linear(half(20, 16), half(8, 16), half(8), "gelu")
    assert ran == {"product", "ProductEpilogue"}


def test_a_float32_weights_gradient_comes_from_half_operands():
    x, weight = half(40, 16, requires_grad=True), torch.randn(24, 16, requires_grad=True)
    with watching(SM90) as ran:
        bt.linear(x, weight).backward(grad := half(40, 24))
    assert ran == {"product", "ProductEpilogue"}
    assert_close(weight.grad, grad.double().T @ x.double(), "the gradient")


@pytest.mark.parametrize(("rows", "kernel"), [(8, "PackedOnFragments"), (16, "PackedStaged"), (17, "ExpandWeight")])
def test_many_rows_expand_a_packed_weight(rows, kernel):
    blocks = bt.gguf_quantize(torch.randn(8, 256), "Q4_K")
    with watching(SM90) as ran:
        bt.gguf_linear(half(rows, 256), blocks, "Q4_K")
    assert ran == {kernel}


def test_a_large_packed_weight_is_expanded_in_several_panels():
    """A panel has about 2^24 values: here 4096 rows going forward, and 4096 columns going backward."""
    entry, make = table()["gguf_linear"], Make(torch.float32)
    blocks = bt.gguf_quantize(make(4104, 4352, scale=0.02), "Q8_0")
    sample = {"x": make(17, 4352), "blocks": blocks, "qtype": "Q8_0", "bias": make(4104)}
    with SM90.active(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        Expected(entry, sample, torch.float32).check_gradients(sample, on_gpu=True)
    assert [event.name for event in profile.events()].count("aten::addmm") == 2


@pytest.mark.parametrize(("batch", "by_aten"), [(32, False), (33, True)])
def test_a_large_batch_goes_to_atens_lstm(batch, by_aten):
    with watching(SM90) as ran:
        bt.lstm(half(2, batch, 8), *half(2, 32, 8))
    assert (not ran) == by_aten


@pytest.mark.parametrize(("count", "kernels"), [(128, set()), (129, {"SumSegments"})])
def test_a_frequent_index_is_summed_in_segments(count, kernels):
    with watching(EMULATED) as ran:
        total = bt.scatter_rows_add(torch.zeros(2, 3), torch.ones(count, dtype=torch.int64), torch.ones(count, 3))
    assert ran == {"ScatterRows"} | kernels and total.tolist() == [[0] * 3, [count] * 3]


def test_a_long_row_is_split_and_gives_what_it_gives_whole():
    """A row among 65 has a block to itself."""
    rows, rng = torch.randn(1, 16500).mul(3).bfloat16().expand(65, -1), torch.tensor([5, 0])
    with watching(EMULATED) as ran:
        for options in ({"top_p": 0.9}, {"top_k": 40, "min_p": 0.01}):
            assert bt.sample_logits(rows[:2], rng=rng, **options).equal(bt.sample_logits(rows, rng=rng, **options)[:2])
    assert ran == {"Sample", "SampleInParts"}


@pytest.mark.parametrize(("value", "complaint"), [(torch.nan, "must not hold NaN"), (-torch.inf, "above -inf")])
def test_a_split_row_with_no_token_is_reported(value, complaint):
    logits = torch.randn(2, 16384).index_fill(0, torch.tensor(1), value)
    with EMULATED.active(), pytest.raises(RuntimeError, match=f"{complaint}, got .* in row 1"):
        bt.sample_logits(logits, top_k=5, top_p=0.5)
