"""brotensor_torch.compat.flash_attn, against what flash-attn's manual says, computed with SDPA."""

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


def test_they_compile_as_one_graph():
    def everything(qkv, offsets, call):
        options = {"causal": True, "window_size": (4, 0), "alibi_slopes": torch.ones(4)}
        return (
            flash_attn.flash_attn_func(*qkv.unbind(2), 0.0, softcap=5.0, **options),
            flash_attn.flash_attn_qkvpacked_func(qkv, **options),
            flash_attn.flash_attn_varlen_func(*qkv[0].unbind(1), offsets, offsets, 9, 9, **options),
            flash_attn.flash_attn_with_kvcache(**call, **options),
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
        ("cache_batch_idx", torch.tensor([1, 0]), "is not supported"),
        ("block_table", torch.zeros(2, 1), "is not supported"),
        ("num_splits", 2, "is not supported, so it must be 0, got 2"),
        ("return_softmax_lse", True, "is not supported"),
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
    with pytest.raises(NotImplementedError, match="flash_attn_func: return_attn_probs is not supported"):
        flash_attn.flash_attn_func(q, q, q, return_attn_probs=True)
    with pytest.raises(NotImplementedError, match="flash_attn_varlen_func: block_table is not supported"):
        flash_attn.flash_attn_varlen_func(*[q[0]] * 3, offsets, offsets, 2, 2, block_table=offsets)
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
