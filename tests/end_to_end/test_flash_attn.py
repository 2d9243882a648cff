"""brotensor_torch.compat.flash_attn, against what flash-attn's manual says, computed with SDPA."""

import functools
import inspect

import pytest
import torch
from torch.testing import assert_close

from brotensor_torch._ops.attention.flash_cases import sdpa
from brotensor_torch.compat import flash_attn
from tests.support.contract import assert_expected_inline
from tests.support.gradients import assert_same_function, leaves


def expected(q, k, v, causal=False, window_size=(-1, -1), alibi_slopes=None, softmax_scale=None):
    ahead = torch.arange(k.shape[1]) - torch.arange(q.shape[1])[:, None] - k.shape[1] + q.shape[1]
    left, right = (size if size >= 0 else 10**9 for size in window_size)
    bias = torch.zeros(ahead.shape) if alibi_slopes is None else -alibi_slopes[..., None, None] * ahead.abs()
    hidden = (ahead < -left) | (ahead > (0 if causal else right))
    return sdpa(q, k, v, bias.masked_fill(hidden, -torch.inf).to(q.device), scale=softmax_scale)


def rotated(x, cos, sin, positions, interleaved):
    """As complex numbers."""
    pairs = x[..., : 2 * cos.shape[1]].unflatten(-1, (-1, 2) if interleaved else (2, -1))
    turned = torch.complex(*pairs.unbind(-1 if interleaved else -2)) * torch.complex(cos, sin)[positions, None]
    return torch.cat(
        [torch.stack([turned.real, turned.imag], -1 if interleaved else -2).flatten(-2), x[..., 2 * cos.shape[1] :]], -1
    )


OPTIONS = pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "alibi_slopes": torch.tensor([0.5, 0.25, 0.125, 0.0625])},
        {"window_size": (3, 1), "softmax_scale": 0.2},
    ],
    ids=["plain", "causal", "window"],
)


@OPTIONS
def test_dense_functions(options):
    qkv, q, kv = leaves((2, 21, 3, 4, 8), (2, 9, 4, 8), (2, 21, 2, 2, 8))
    assert_same_function(
        flash_attn.flash_attn_qkvpacked_func(qkv, **options), expected(*qkv.unbind(2), **options), [qkv]
    )
    for out in (
        flash_attn.flash_attn_func(q, *kv.unbind(2), deterministic=True, **options),
        flash_attn.flash_attn_kvpacked_func(q, kv, **options),
    ):
        assert_same_function(out, expected(q, *kv.unbind(2), **options), [q, kv])


@OPTIONS
def test_varlen_functions(options):
    (qkv,), offsets = leaves((25, 3, 4, 8)), torch.tensor([0, 7, 25], dtype=torch.int32)
    for out in (
        flash_attn.flash_attn_varlen_func(*qkv.unbind(1), offsets, offsets, 18, 18, **options),
        flash_attn.flash_attn_varlen_kvpacked_func(qkv[:, 0], qkv[:, 1:], offsets, offsets, 18, 18, **options),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv, offsets, 18, **options),
    ):
        parts = [expected(*part[None].unbind(2), **options)[0] for part in qkv.split([7, 18])]
        assert_same_function(out, torch.cat(parts), [qkv])


def cache_call():
    angles = torch.randn(20, 3)
    shapes = {"q": (3, 4), "k_cache": (20, 2), "v_cache": (20, 2), "k": (3, 2), "v": (3, 2)}
    call = {name: torch.randn(2, *shape, 8) for name, shape in shapes.items()}
    counts = torch.tensor([[5, 17], [2, 0]], dtype=torch.int32)
    return call | {
        "rotary_cos": angles.cos(),
        "rotary_sin": angles.sin(),
        "cache_seqlens": counts[0],
        "cache_leftpad": counts[1],
    }


@OPTIONS
@pytest.mark.parametrize("interleaved", [True, False])
def test_the_cache_is_rotated_appended_to_and_attended(options, interleaved):
    call = cache_call()
    k_cache, v_cache, tables = (
        call["k_cache"].clone(),
        call["v_cache"].clone(),
        (call["rotary_cos"], call["rotary_sin"]),
    )
    out = flash_attn.flash_attn_with_kvcache(**call, **options, rotary_interleaved=interleaved)
    for b, (start, pad) in enumerate([(5, 2), (17, 0)]):
        rows = start + torch.arange(3)
        k_cache[b, rows], v_cache[b, rows] = rotated(call["k"][b], *tables, rows, interleaved), call["v"][b]
        q = rotated(call["q"][b], *tables, rows if options else rows[[0, 0, 0]], interleaved)
        seen = (t[b, None, pad : start + 3] for t in (k_cache, v_cache))
        assert_close(out[b], expected(q[None], *seen, **options)[0])
    assert_close((call["k_cache"], call["v_cache"]), (k_cache, v_cache))
    assert call["cache_seqlens"].tolist() == [5, 17]


@pytest.mark.parametrize("length", [None, 7])
def test_a_cache_alone(length):
    q, k, v = torch.randn(2, 2, 4, 8), *torch.randn(2, 2, 12, 2, 8)
    assert_close(
        flash_attn.flash_attn_with_kvcache(q, k, v, cache_seqlens=length), expected(q, k[:, :length], v[:, :length])
    )


@pytest.mark.parametrize("form", ["block_table", "cache_batch_idx"])
def test_a_cache_that_lies_elsewhere(form):
    plain, moved = (options := cache_call()), {name: t.clone() for name, t in options.items()}
    order = torch.randperm(8, dtype=torch.int32) if form == "block_table" else torch.tensor([1, 0], dtype=torch.int32)

    def move(cache):
        return cache.reshape(len(order), -1, 2, 8)[order.argsort()]

    moved |= {name: move(plain[name]) for name in ("k_cache", "v_cache")} | {form: order.view(2, -1).squeeze(1)}
    found = flash_attn.flash_attn_with_kvcache(**moved, causal=True, num_splits=3, return_softmax_lse=True)
    assert_close(found, flash_attn.flash_attn_with_kvcache(**plain, causal=True, return_softmax_lse=True))
    assert torch.equal(moved["k_cache"], move(plain["k_cache"])) and found[1].shape == (2, 4, 3)


def test_a_bad_block_before_the_new_rows_leaves_the_cache():
    new, pools = torch.ones(3, 1, 1, 1, 4), torch.zeros(2, 3, 2, 1, 4)
    with pytest.raises(RuntimeError, match="block_table must name blocks of the cache"):
        flash_attn.flash_attn_with_kvcache(
            new[0], *pools, *new[1:], cache_seqlens=3, block_table=torch.tensor([[3, 1]])
        )
    assert not pools.any()


@OPTIONS
def test_packed_queries_on_a_paged_cache(options):
    inputs = q, k, v = leaves((7, 4, 8), *[(6, 4, 2, 8)] * 2)
    offsets, table = torch.tensor([[0, 2, 7], [0, 10, 15]], dtype=torch.int32), torch.tensor([[5, 0, 3], [2, 4, -1]])
    parts = [
        expected(rows[None], *(t[blocks].flatten(0, 1)[None, :length] for t in (k, v)), **options)[0]
        for rows, blocks, length in zip(q.split([2, 5]), table, (10, 5), strict=True)
    ]
    call = functools.partial(flash_attn.flash_attn_varlen_func, q, k, v, *offsets, 5, 10, block_table=table, **options)
    assert_same_function(call(), torch.cat(parts), inputs)
    recorded = call(return_attn_probs=True)
    with torch.no_grad():
        assert_close(call(return_attn_probs=True), recorded)


def test_the_log_sum_exp_is_inf_where_no_key_is_seen():
    q, kv = torch.randn(2, 5, 3, 8), torch.randn(2, 3, 2, 3, 8)
    out, lse, weights = flash_attn.flash_attn_kvpacked_func(
        q, kv, softmax_scale=1.0, causal=True, return_attn_probs=True
    )
    scores = torch.einsum("bqhd,bkhd->bhqk", q, kv[:, :, 0]) + torch.ones(5, 3).tril(-2).log()
    assert_close(lse[..., 2:], scores.logsumexp(3)[..., 2:])
    assert (lse[..., :2] == torch.inf).all() and not out[:, :2].any() and weights.numel() == 0


def test_the_returned_weights_show_the_dropout():
    qkv, offsets = torch.randn(2, 9, 3, 2, 8), torch.tensor([0, 9, 18], dtype=torch.int32)
    for out, _, weights in (
        flash_attn.flash_attn_qkvpacked_func(qkv, 0.25, return_attn_probs=True),
        flash_attn.flash_attn_varlen_qkvpacked_func(qkv.flatten(0, 1), offsets, 9, 0.25, return_attn_probs=True),
    ):
        assert weights.shape == (2, 2, 128, 128) and 0.15 < (weights[..., :9, :9] < 0).float().mean() < 0.35
        assert_close(weights.abs().sum(3)[..., :9], torch.ones(2, 2, 9))
        kept = weights[..., :9, :9].relu() / 0.75
        assert_close(out.view(2, 9, 2, 8), torch.einsum("bhqk,bkhd->bqhd", kept, qkv[:, :, 2]))


def test_they_compile_as_one_graph():
    def everything(qkv, offsets, call):
        options = {"causal": True, "window_size": (4, 0), "alibi_slopes": torch.ones(4)}
        return (
            flash_attn.flash_attn_func(*qkv.unbind(2), 0.0, softcap=5.0, **options),
            flash_attn.flash_attn_qkvpacked_func(qkv, **options),
            flash_attn.flash_attn_varlen_func(*qkv[0].unbind(1), offsets, offsets, 9, 9, **options),
            flash_attn.flash_attn_with_kvcache(**call, **options),
            flash_attn.flash_attn_with_kvcache(**call, cache_batch_idx=1 - offsets[:2] // 2, return_softmax_lse=True)[
                1
            ],
            flash_attn.flash_attn_qkvpacked_func(qkv, return_attn_probs=True)[1],
            call["k_cache"],
        )

    (qkv,), offsets, call = leaves((2, 11, 3, 4, 8)), torch.tensor([0, 2, 11], dtype=torch.int32), cache_call()
    compiled = torch.compile(everything, fullgraph=True, dynamic=True)
    copy = {name: t.clone() for name, t in call.items()}
    ours, theirs = (
        torch.cat([t.flatten() for t in outs])
        for outs in (compiled(qkv, offsets, call), everything(qkv, offsets, copy))
    )
    assert_same_function(ours, theirs, [qkv])


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("cache_batch_idx", torch.tensor([1, 2], dtype=torch.int32), "must name entries of the cache"),
        ("block_table", torch.zeros(2, 1), "must be int32 or int64"),
        ("block_table", torch.tensor([[0], [-1]]), "must name blocks of the cache"),
        ("num_splits", -2, "must not be negative"),
        ("v", None, "must be given with k"),
        ("cache_seqlens", None, "must be given with k"),
        ("rotary_sin", None, "must be given with rotary_cos"),
        ("rotary_sin", torch.ones(20, 2), "must have shape"),
        ("window_size", (1, 2, 3), "must be"),
        ("softcap", -1.0, "must be"),
        ("alibi_slopes", torch.ones(3), "must have shape"),
        ("cache_leftpad", torch.ones(3, dtype=torch.int32), "must have shape"),
    ],
)
def test_a_refused_call_names_the_option_and_leaves_the_cache(name, value, error):
    call = cache_call()
    before = call["k_cache"].clone()
    with pytest.raises(RuntimeError, match=rf"^brotensor::\w+: {name} {error}"):
        flash_attn.flash_attn_with_kvcache(**call | {name: value})
    assert torch.equal(call["k_cache"], before)


def test_other_refusals():
    q, offsets = torch.ones(1, 2, 1, 4), torch.tensor([0, 2])
    with pytest.raises(RuntimeError, match="flash_attn_varlen_func: block_table must be "):
        flash_attn.flash_attn_varlen_func(q[0], q, q, offsets, offsets, 2, 2, block_table=offsets)
    with pytest.raises(RuntimeError, match=r"qkv must be \[B, L, 3, H, D\], got shape \[1, 2, 1, 4\]"):
        flash_attn.flash_attn_qkvpacked_func(q)


def test_signatures():
    def brief(name):
        parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
        return f"{name}({', '.join(str(p.replace(annotation=p.empty)) for p in parameters)})"

    assert_expected_inline(
        "\n".join(map(brief, flash_attn.__all__)),
        """\
flash_attn_func(q, k, v, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_kvpacked_func(q, kv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_qkvpacked_func(qkv, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False, block_table=None)
flash_attn_varlen_kvpacked_func(q, kv, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_varlen_qkvpacked_func(qkv, cu_seqlens, max_seqlen, dropout_p=0.0, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, alibi_slopes=None, deterministic=False, return_attn_probs=False)
flash_attn_with_kvcache(q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0, rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False)""",
    )


def test_the_cached_call_takes_tensors_that_require_gradients():
    (q, k, v), caches = torch.randn(3, 1, 1, 2, 8, requires_grad=True), torch.randn(2, 1, 4, 2, 8)
    with torch.no_grad():
        expected = flash_attn.flash_attn_with_kvcache(q, *caches.clone(), k, v, cache_seqlens=2)
    found = flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=2)
    assert torch.equal(found, expected) and not found.requires_grad
