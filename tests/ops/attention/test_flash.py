import types

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.gpt_oss.modeling_gpt_oss import eager_attention_forward as gpt_oss_attention

import brotensor_torch as bt
from brotensor_torch._ops.attention import reference as attention
from brotensor_torch._ops.attention.flash_cases import sdpa
from brotensor_torch._ops.random.reference import uniforms
from tests.support.backends import EMULATED, internal, route, threads
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves, with_gradients
from tests.support.processes import python


@pytest.mark.parametrize("size", [40, 64, 80, 128, 160, 256, 512])
def test_it_is_sdpa(backend, size):
    inputs = q, k, v, bias = leaves((2, 35, 4, size), *[(2, 50, 2, size)] * 2, (4, 35, 50), device=backend.device)
    mask = (torch.rand(2, 1, 35, 50) < 0.8).to(backend.device)
    theirs = sdpa(q, k, v, bias.masked_fill(~mask.tril(15), -torch.inf))
    assert_same_function(bt.flash_attention(q, k, v, mask, bias, causal=True), theirs, inputs)


def test_the_reference_is_sdpas():
    q, k, v, bias, slopes = leaves((2, 5, 4, 8), (2, 9, 2, 8), (2, 9, 2, 6), (5, 9), (4,))
    distance = (torch.arange(5)[:, None] + 4 - torch.arange(9)).abs()
    added = (bias - slopes[:, None, None] * distance).masked_fill(~torch.ones(5, 9).tril(5).triu(2).bool(), -torch.inf)
    ours = attention.flash_attention(q, k, v, None, bias, False, 2, 1, 0.7, alibi_slopes=slopes)
    assert_same_function(ours, sdpa(q, k, v, added, scale=0.7), [q, k, v, bias])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [0.125, 1.0])
def test_half_results_and_gradients_are_as_close_as_sdpas(backend, dtype, scale):
    def errors(function, inputs):
        exact = [t.detach().cpu().double().requires_grad_() for t in inputs]
        upstream = torch.randn(1, 96, 2, 64, generator=torch.Generator().manual_seed(1)).to(dtype)
        outs = function(*inputs, scale=scale), sdpa(*exact, scale=scale)
        found = [(o, *torch.autograd.grad(o, i, upstream.to(o))) for o, i in zip(outs, (inputs, exact), strict=True)]
        return torch.stack([(a.cpu() - b).norm() for a, b in zip(*found, strict=True)])

    inputs = leaves(*[(1, 96, 2, 64)] * 3, dtype=dtype, device=backend.device)
    with route("own"):
        ours = errors(bt.flash_attention, inputs)
    assert (ours < 1.1 * errors(sdpa, [t.detach().cpu().requires_grad_() for t in inputs])).all()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_an_offset_in_the_values_does_not_spoil_half_gradients(backend, dtype):
    q, k, v = leaves(*[(1, 40, 2, 16)] * 3, dtype=dtype, device=backend.device)
    v, keep, upstream = v.detach() + 30, q.new_ones((), dtype=torch.bool), torch.randn_like(q)
    ours = torch.autograd.grad(bt.flash_attention(q, k, v, keep), (q, k), upstream)
    exact = torch.autograd.grad(sdpa(q.float(), k.float(), v.float()), (q, k), upstream.float())
    for a, b in zip(ours, exact, strict=True):
        assert (a - b).norm() < torch.finfo(dtype).eps * b.norm()


@pytest.mark.parametrize("queries", [1, 40])
def test_a_fully_masked_row_gives_zeros_and_finite_gradients(backend, queries):
    inputs = leaves((1, queries, 2, 16), (1, 70, 2, 16), (1, 70, 2, 16), (queries, 70), device=backend.device)
    mask = torch.ones(queries, 70, dtype=torch.bool, device=backend.device).index_fill(0, torch.tensor(0), False)
    out, *gradients = with_gradients(bt.flash_attention(*inputs[:3], mask, inputs[3]), inputs)
    assert not out[:, 0].any() and not gradients[0][:, 0].any() and not gradients[3][0].any()
    assert all(t.isfinite().all() for t in gradients)


def test_causal_with_more_queries_than_keys(backend):
    inputs = q, k, v = leaves((1, 90, 2, 16), (1, 20, 2, 16), (1, 20, 2, 16), device=backend.device)
    theirs = F.pad(sdpa(q[:, 70:], k, v, causal=True), (0, 0, 0, 0, 70, 0))
    assert_same_function(bt.flash_attention(q, k, v, causal=True), theirs, inputs)


def test_a_mask_of_the_lowest_float_in_the_bias_keeps_its_gradients(backend):
    # A log-sum-exp would lose the row's total beside such a peak.
    inputs = q, k, v = leaves(*[(1, 20, 1, 8)] * 3, device=backend.device)
    bias = torch.full((20, 20), torch.finfo(torch.float32).min, device=backend.device)
    out, *_, grad_v = with_gradients(bt.flash_attention(q, k, v, bias=bias), inputs)
    assert_close((out, grad_v), with_gradients(v.mean(1, keepdim=True).expand_as(v), [v]))


def test_packed_sequences_equal_separate_calls(backend):
    inputs = q, k, v = leaves((3, 9, 16), (10, 3, 16), (10, 3, 16), device=backend.device)
    offsets = torch.tensor([[0, 1, 1, 2], [0, 3, 3, 8]], dtype=torch.int32, device=backend.device)
    parts = sdpa(q[None, :1], k[None, :3], v[None, :3]), sdpa(q[None, 1:2], k[None, 3:8], v[None, 3:8])
    theirs = torch.cat([*parts, torch.zeros_like(parts[0])], 1)[0]
    assert_same_function(bt.flash_attention_varlen(q, k, v, *offsets, 1, 5), theirs, inputs)


def test_keys_with_no_queries_get_zero_gradients(backend):
    inputs = leaves((4, 2, 8), (90, 2, 8), (90, 2, 8), device=backend.device)
    offsets = torch.tensor([[0, 0, 4], [0, 70, 90]], device=backend.device)
    for gradient in with_gradients(bt.flash_attention_varlen(*inputs, *offsets, 4, 70), inputs)[2:]:
        assert not gradient[:70].any() and gradient[70:].all()


def test_sinks_are_gpt_osss(backend):
    inputs = q, k, v, sinks = leaves((2, 35, 4, 16), *[(2, 35, 2, 16)] * 2, (4,), device=backend.device)
    module = types.SimpleNamespace(num_key_value_groups=2, sinks=sinks, training=False)
    hidden = torch.ones(35, 35, device=backend.device).tril().log()
    theirs, _ = gpt_oss_attention(module, *(t.transpose(1, 2) for t in (q, k, v)), hidden, scaling=0.25)
    assert_same_function(bt.flash_attention(q, k, v, causal=True, sinks=sinks), theirs, inputs)


def test_the_log_sum_exp_is_that_of_the_scores(backend):
    inputs = q, k, bias = leaves((2, 35, 3, 16), (2, 50, 3, 16), (3, 35, 1), device=backend.device)
    lse = bt.flash_attention(q, k, k.detach(), bias=bias, scale=0.3, return_lse=True)[1]
    assert_same_function(lse, (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.3 + bias).logsumexp(3), inputs)


def test_the_packet_takes_the_default_overload():
    q = torch.randn(1, 3, 1, 4)
    assert torch.equal(
        torch.ops.brotensor.flash_attention(q, q, q), torch.ops.brotensor.flash_attention.lse(q, q, q)[0]
    )


def test_values_may_be_a_view_of_the_keys(backend):
    inputs = q, k = leaves((1, 20, 4, 576), (1, 30, 1, 576), device=backend.device)
    assert_same_function(bt.flash_attention(q, k, k[..., :512]), sdpa(q, k, k[..., :512]), inputs)


def test_more_heads_than_a_cuda_grid_has_rows(backend):
    inputs = q, k, v = leaves(*[(4100, 2, 16, 1)] * 3, device=backend.device)
    if backend is EMULATED:  # where each block takes a while
        q, k, v = q[:, :1].detach(), k.detach(), v.detach()
        assert_close(bt.flash_attention(q, k, v), sdpa(q, k, v))
    else:
        assert_same_function(bt.flash_attention(q, k, v), sdpa(q, k, v), inputs)


def test_dropout_draws_the_documented_uniforms(backend):
    q, v, rng = torch.zeros(2, 30, 3, 1), torch.eye(50)[None, :, None].expand(2, 50, 1, 50), torch.tensor([9, 11])
    operands = [t.to(backend.device) for t in (q, v[..., :1], v)]
    weights = bt.flash_attention(*operands, dropout_p=0.25, rng=rng.to(backend.device))
    kept = uniforms(rng, 2 * 30 * 3 * 52).view(2, 30, 3, 52)[..., :50] >= 0.25
    assert_close(weights.cpu(), kept / (50 * 0.75))
    assert abs(kept.float().mean() - 0.75) < 0.015


def test_dropout_follows_torchs_seed_and_differs_within_a_graph():
    def twice(q):
        return [bt.flash_attention(q, q, q, dropout_p=0.5) for _ in range(2)]

    q = torch.randn(1, 20, 2, 8)
    for function in (twice, torch.compile(twice, backend="aot_eager", fullgraph=True)):
        torch.manual_seed(3)
        first, second = function(q)
        torch.manual_seed(3)
        assert not torch.equal(first, second) and torch.equal(function(q)[0], first)
    drawn = [bt.flash_attention(q, q, q, dropout_p=0.5, generator=torch.Generator().manual_seed(1)) for _ in range(2)]
    assert torch.equal(*drawn)


def test_a_shared_bias_gets_the_same_bits_in_any_order_of_blocks_when_that_is_asked():
    inputs = leaves(*[(3, 70, 2, 8)] * 3, (70, 70))

    def bias_gradient(backwards):
        internal.emulate("direct", backwards)
        return with_gradients(bt.flash_attention(*inputs[:3], bias=inputs[3]), inputs)[4]

    torch.use_deterministic_algorithms(True)
    try:
        with EMULATED.active():
            assert torch.equal(bias_gradient(False), bias_gradient(True))
    finally:
        torch.use_deterministic_algorithms(False)


def test_one_long_head_gets_the_same_gradients_on_many_threads():
    inputs = leaves(*[(1, 1700, 1, 8)] * 3, (1700,))
    found = []
    for count in (1, 7):
        with threads(count):
            found.append(with_gradients(bt.flash_attention(*inputs[:3], None, inputs[3], False, 500, 100), inputs))
    assert all(map(torch.equal, *found))


def test_autocast_lowers_the_operands_and_leaves_the_bias():
    q, bias = leaves((1, 20, 2, 8), (20, 20))
    with torch.autocast("cpu", torch.float16):
        out = bt.flash_attention(q, q, q, bias=bias)
    assert torch.equal(out, bt.flash_attention(*[q.half()] * 3, bias=bias))
    assert with_gradients(out, [bias])[1].dtype == torch.float32


@pytest.mark.parametrize(
    "call",
    [
        "bt.flash_attention(q, k, v, keep, causal=True)",
        "bt.flash_attention_varlen(q[0], k[0], v[0], *ends, n, n, True)",
    ],
)
def test_memory_at_16k_tokens_is_under_twice_the_operands_the_result_and_their_gradients(call):
    code = f"""if True:
        import torch, brotensor_torch as bt
        from tests.support.processes import peak_bytes
        def run(n):
            q, k, v = (torch.randn(1, n, 1, 64, requires_grad=True) for _ in range(3))
            keep, ends = torch.rand(n) < 0.9, torch.tensor([[0, n]] * 2)
            out = {call}
            out.backward(torch.ones_like(out))
            return peak_bytes()
        before = run(64)
        print(run(16384) - before)
    """
    assert 0 < int(*python(code)) < 2 * 8 * 16384 * 64 * 4


def test_flash_attention_contract():
    assert_expected_inline(
        contract("flash_attention"),
        """\
brotensor::flash_attention(Tensor q, Tensor k, Tensor v, Tensor? mask=None, Tensor? bias=None, bool causal=False, int window_left=-1, int window_right=-1, float? scale=None, float softcap=0., float dropout_p=0., Tensor? rng=None, Tensor? alibi_slopes=None, bool deterministic=False, Tensor? sinks=None) -> Tensor
q must be [B, Lq, H, D], got shape [9, 4, 8]
q must have a head size from 1 to 576, got 577
k must have shape [2, 11, 2, 8], got [2, 11, 2, 7]
k must have a number of heads that divides q's 3, got 2
v must have shape [2, 11, 2, 5], got [2, 10, 2, 5]
v must be float32, got bfloat16
mask must be bool, got float32
mask must broadcast to [B, H, Lq, Lk], which is [2, 4, 9, 11], got shape [2, 11]
bias must be float32, float16 or bfloat16 beside float32 q, got bool
bias must broadcast to [B, H, Lq, Lk], which is [2, 4, 9, 11], got shape [1, 1, 1, 9, 11]
window_left must be -1 or more, got -2
window_right must be -1 or more, got -2
scale must be finite, got inf
softcap must be finite and at least 0, got -1
dropout_p must be between 0 and 1, got 1.5
rng must be given for a dropout_p of 0.25, got None
rng must have shape [2], got [1]
alibi_slopes must have shape [2, 4], got [5, 4]
alibi_slopes must be float32, got float16
sinks must have shape [4], got [2]
sinks must be float32, float16 or bfloat16 beside float32 q, got int64""",
    )


def test_flash_attention_varlen_contract():
    assert_expected_inline(
        contract("flash_attention_varlen"),
        """\
brotensor::flash_attention_varlen(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, SymInt max_seqlen_k, bool causal=False, int window_left=-1, int window_right=-1, float? scale=None, float softcap=0., float dropout_p=0., Tensor? rng=None, Tensor? alibi_slopes=None, bool deterministic=False, Tensor? sinks=None) -> Tensor
q must be [total, H, D], got shape [1, 13, 4, 8]
v must have shape [16, 2, 5], got [15, 2, 5]
cu_seqlens_q must be int32 or int64, got float32
cu_seqlens_q must be [sequences + 1], got shape [0]
cu_seqlens_q must not decrease, got 5 after 6
cu_seqlens_q must stay within the 13 rows of q, got 14
cu_seqlens_q must stay within the 13 rows of q, got -1
cu_seqlens_q must rise by at most max_seqlen_q, 6, got 13 after 6
cu_seqlens_k must have shape [4], got [3]
cu_seqlens_k must not decrease, got 8 after 9
cu_seqlens_k must stay within the 16 rows of k, got 9223372036854775807
cu_seqlens_k must rise by at most max_seqlen_k, 8, got 9 after 0
max_seqlen_k must not be negative, got -1
window_left must be -1 or more, got -2
window_right must be -1 or more, got -2
scale must be finite, got inf
softcap must be finite and at least 0, got -1
dropout_p must be between 0 and 1, got 1.5
rng must be given for a dropout_p of 0.25, got None
rng must have shape [2], got [1]
alibi_slopes must have shape [3, 4], got [5, 4]
alibi_slopes must be float32, got float16
sinks must have shape [4], got [2]
sinks must be float32, float16 or bfloat16 beside float32 q, got int64""",
    )


def test_rel_pos_attention_contract():
    assert_expected_inline(
        contract("rel_pos_attention"),
        """\
brotensor::rel_pos_attention(Tensor q, Tensor k, Tensor v, Tensor rel_pos_h, Tensor rel_pos_w, int grid_h, int grid_w, float? scale=None) -> Tensor
q must have grid_h * grid_w tokens, which is 3 * 4, got 15
k must have grid_h * grid_w tokens, which is 3 * 5, got 14
rel_pos_h must have shape [5, 8], got [9, 8]
rel_pos_w must have shape [9, 8], got [9, 5]
grid_h must be from 1 to 2^29, got -3
scale must be finite, got nan""",
    )
