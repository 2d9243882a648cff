import pytest
import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import eager_attention_forward

import brotensor_torch as bt
from brotensor_torch._ops.attention import reference as decode
from tests.support.backends import EMULATED, internal
from tests.support.contract import assert_expected_inline, contract


def test_the_reference_is_sdpas_and_gemmas():
    q, k, v = torch.randn(2, 3, 6, 8), torch.randn(2, 10, 2, 8), torch.randn(2, 10, 2, 8)
    heads_first = q.transpose(1, 2), k[:, :9].transpose(1, 2), v[:, :9].transpose(1, 2)
    keep = torch.ones(3, 9, dtype=torch.bool).tril(6).triu(3)  # bottom-right, the last four keys
    sdpa = F.scaled_dot_product_attention(*heads_first, keep, enable_gqa=True).transpose(1, 2)
    torch.testing.assert_close(decode.flash_attention_decode(q, k, v, torch.tensor(9), window=4), sdpa)

    module = torch.nn.Module()
    module.num_key_value_groups = 3
    gemma, _ = eager_attention_forward(module, *heads_first, keep.log()[None, None], scaling=0.5, softcap=1.5)
    torch.testing.assert_close(decode.flash_attention_decode(q, k, v, torch.tensor(9), None, 4, 0.5, 1.5), gemma)


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_unused_cache_rows_changes_nothing(backend, queries):
    q, k, v = (torch.randn(2, n, 2, 16, device=backend.device) for n in (queries, 300, 300))
    lengths, mask = torch.tensor([290, 41], device=backend.device), torch.rand(2, 300, device=backend.device) < 0.8
    clean = bt.flash_attention_decode(q, k, v, lengths, mask)
    unused = ~mask | (torch.arange(300, device=backend.device) >= lengths[:, None])
    k[unused] = v[unused] = torch.nan
    assert torch.equal(bt.flash_attention_decode(q, k, v, lengths, mask), clean)


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_visible_key_shows(backend, queries):
    q, k = (torch.randn(1, n, 1, 16, device=backend.device) for n in (queries, 600))
    v, k[0, 0, 0, 3] = k.clone(), torch.nan
    assert bt.flash_attention_decode(q, k, v, 600).isnan().all()


def test_appending_to_a_full_cache_raises_and_writes_nothing():
    new, k, v = torch.ones(2, 1, 1, 4), torch.zeros(2, 3, 1, 4), torch.zeros(2, 3, 1, 4)
    with pytest.raises(RuntimeError, match="start must leave room in the cache, got 3"):
        bt.kv_cache_append(new, new, k, v, torch.tensor([0, 3]))
    assert not k.any() and not v.any() and k._version == 0


def test_a_gpu_skips_the_sequence_that_does_not_fit():
    new, k, v = torch.ones(2, 2, 1, 4), torch.zeros(2, 3, 1, 4), torch.zeros(2, 3, 1, 4)
    with EMULATED.active(), pytest.raises(RuntimeError, match="start must leave room in the cache, got 2"):
        bt.kv_cache_append(new, new, k, v, torch.tensor([0, 2]))
    assert k.sum((1, 2, 3)).tolist() == [8, 0]


def test_the_halves_of_one_tensor_can_be_the_caches(backend):
    new, both = torch.randn(2, 1, 2, 3, 8, device=backend.device), torch.zeros(1, 5, 2, 3, 8, device=backend.device)
    bt.kv_cache_append(*new, both[:, :, 0], both[:, :, 1], 1)
    assert torch.equal(both[:, 1:3].movedim(2, 0), new) and not both[:, [0, 3, 4]].any()


def test_prefill_equals_steps(backend):
    q, k, v = (torch.randn(1, 20, heads, 32, device=backend.device) for heads in (4, 2, 2))
    caches, steps = (torch.empty_like(k), torch.empty_like(v)), []
    for i in range(20):
        bt.kv_cache_append(k[:, i : i + 1], v[:, i : i + 1], *caches, i)
        steps.append(bt.flash_attention_decode(q[:, i : i + 1], *caches, i + 1))
    torch.testing.assert_close(torch.cat(steps, 1), bt.flash_attention_decode(q, k, v, 20))


def test_autocast_neither_copies_a_cache_nor_loses_a_write():
    new, k, v = torch.randn(1, 2, 1, 8), torch.zeros(1, 4, 1, 8), torch.zeros(1, 4, 1, 8)
    with torch.autocast("cpu", torch.float16):
        bt.kv_cache_append(new, new, k, v, 0)
        out = bt.flash_attention_decode(new, k, v, 2)
    assert torch.equal(k[:, :2], new)
    assert torch.equal(out, bt.flash_attention_decode(new.half(), k, v, 2))


def test_a_gpu_splits_a_long_cache_and_tiles_a_prefill():
    q, cache = torch.randn(1, 32, 4, 16).half(), torch.randn(1, 2048, 1, 16).half()
    with EMULATED.active():
        internal.take_launched()
        bt.flash_attention_decode(q[:, :1], cache, cache, 2000)
        assert internal.take_launched() == ["AttendTiled<f16, 64, 16, 32>", "MergeSplits"]
        bt.flash_attention_decode(q.repeat(1, 3, 1, 1), cache, cache, 96)
        assert internal.take_launched() == ["AttendTiled<f16, 64, 128, 64>"]


@pytest.mark.parametrize("block_size", [1, 7, 16])
def test_a_server_that_pages_packs_and_shares_gets_each_requests_own_attention(backend, block_size):
    lengths, shared = [50, 44, 3], 2 * block_size
    q, k, v = ([torch.randn(n, heads, 16, device=backend.device) for n in lengths] for heads in (4, 2, 2))
    k[1][:shared], v[1][:shared] = k[0][:shared], v[0][:shared]
    pools = torch.full((2, 150, block_size, 2, 16), torch.nan, device=backend.device)
    table = torch.randperm(150).view(3, 50).to(backend.device)
    table[1, :2] = table[0, :2]
    # The second request starts after the blocks that the first has filled. The third waits for a step.
    done = [0, shared, 0]
    for ends in ([40, shared, 0], [41, 43, 2], lengths):
        rows = [torch.cat([t[a:b] for t, a, b in zip(each, done, ends, strict=True)]) for each in (q, k, v)]
        start, end = torch.tensor([done, ends], device=backend.device)
        offsets = F.pad((end - start).cumsum(0), (1, 0))
        in_use = table.masked_fill(torch.arange(50, device=backend.device) * block_size >= end[:, None], 2**40)
        bt.kv_cache_append(*rows[1:], *pools, start, in_use, offsets)
        out = bt.flash_attention_decode(rows[0], *pools, end, block_table=in_use, cu_seqlens_q=offsets)
        alone = [
            bt.flash_attention(q[i][None, a:b], k[i][None, :b], v[i][None, :b], causal=True)[0]
            for i, (a, b) in enumerate(zip(done, ends, strict=True))
        ]
        torch.testing.assert_close(out, torch.cat(alone))
        done = ends


def test_keys_and_values_can_share_one_pool_of_blocks(backend):
    new, pool = torch.randn(2, 1, 6, 1, 8, device=backend.device), torch.zeros(4, 3, 1, 8, device=backend.device)
    table = torch.tensor([[2, 0]], device=backend.device)
    bt.kv_cache_append(*new, pool[:-1], pool[1:], 0, table)
    assert torch.equal(pool[[2, 0, 3, 1]].view_as(new), new)
    with pytest.raises(RuntimeError, match="k_cache is written, so it must not share memory with v_cache"):
        bt.kv_cache_append(*new, pool, pool, 0, table)


def test_a_latent_cache_holds_keys_alone(backend):
    q, k = torch.randn(1, 5, 4, 576, device=backend.device), torch.randn(1, 5, 1, 576, device=backend.device)
    bt.kv_cache_append(k, None, cache := k.new_empty(1, 9, 1, 576), None, 0)
    expected = bt.flash_attention(q, k, k[..., :512].clone(), causal=True)
    torch.testing.assert_close(bt.flash_attention_decode(q, cache, cache[..., :512], 5), expected)


def test_with_one_split_a_gpu_gives_a_sequence_the_same_bits_in_any_batch():
    q, cache = torch.randn(3, 1, 2, 16), torch.randn(3, 900, 1, 16)
    with EMULATED.active():
        internal.take_launched()
        together = bt.flash_attention_decode(q, cache, cache, torch.tensor([500, 900, 2]), max_splits=1)
        assert "MergeSplits" not in internal.take_launched()
        assert torch.equal(together[:1], bt.flash_attention_decode(q[:1], *[cache[:1, :500]] * 2, 500, max_splits=1))


def test_kv_cache_append_contract():
    assert_expected_inline(
        contract("kv_cache_append"),
        """\
brotensor::kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start, Tensor? block_table=None, Tensor? cu_seqlens=None) -> ()
k must be [B, L, Hk, D], got shape [4, 3, 16]
k must have shape [2, 4, 3, 16], got [2, 4, 2, 16]
v must have shape [2, 4, 3, 11], got [2, 3, 3, 11]
k_cache must have shape [2, 9, 3, 16], got [2, 9, 3, 15]
k_cache is written, so its elements must not share memory, got strides [0, 48, 16, 1]
v_cache must have shape [2, 9, 3, 11], got [2, 8, 3, 11]
v_cache must be float32, got bfloat16
k_cache is written, so it must not share memory with v_cache
k_cache is written, so it must not share memory with k
start must have shape [2], got [1]
start must be int32 or int64, got float32
start must leave room in the cache, got 6 with 4 new rows and a capacity of 9
start must leave room in the cache, got 6 with 4 new rows and a capacity of 9
start must leave room in the cache, got -1 with 4 new rows and a capacity of 9
start must leave room in the cache, got 9223372036854775807 with 4 new rows and a capacity of 9
block_table must be int32 or int64, got float32
block_table must be [B, blocks of a sequence], got shape [2]
block_table must have shape [2, 1], got [1, 1]
block_table must name blocks of the cache, got 2 at [1, 0] for 2 blocks
block_table must name blocks of the cache, got -1 at [1, 1] for 2 blocks
start must leave room in the cache, got 6 with 4 new rows and a capacity of 9
k must be [total, Hk, D] with cu_seqlens, got shape [2, 4, 3, 16]
cu_seqlens must stay within the 7 rows of k, got 8
cu_seqlens must not decrease, got 2 after 3
start must leave room in the cache, got 6 with 4 new rows and a capacity of 9""",
    )


def test_flash_attention_decode_contract():
    assert_expected_inline(
        contract("flash_attention_decode"),
        """\
brotensor::flash_attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? key_mask=None, int window=0, float? scale=None, float softcap=0., int lookahead=0, Tensor? alibi_slopes=None, Tensor? sinks=None, Tensor? block_table=None, Tensor? cu_seqlens_q=None, SymInt? max_seqlen_q=None, int max_splits=0) -> Tensor
q must be [B, Lq, H, D], got shape [2, 4, 24]
q must have a head size from 1 to 576, got 577
k_cache must have a number of heads that divides q's 3, got 2
k_cache must have shape [2, 23, 2, 24], got [1, 23, 2, 24]
v_cache must have shape [2, 23, 2, 11], got [2, 22, 2, 11]
v_cache must have a head size of at most 576, got 577
lengths must have shape [2], got [3]
lengths must fit in the cache, got 24 with a capacity of 23
lengths must fit in the cache, got -1 with a capacity of 23
key_mask must be bool, got float32
key_mask must have shape [2, 23], got [2, 21]
window must not be negative, got -1
lookahead must be -1 or more, got -2
alibi_slopes must have shape [4], got [3]
scale must be finite, got nan
softcap must be finite and at least 0, got -1
sinks must have shape [4], got [2, 4]
block_table must have shape [2, 1], got [1, 1]
block_table must name blocks of the cache, got 2 at [1, 0] for 2 blocks
block_table must name blocks of the cache, got -1 at [0, 0] for 2 blocks
key_mask must have shape [2, 46], got [2, 23]
q must be [total, H, D] with cu_seqlens_q, got shape [2, 2, 4, 24]
cu_seqlens_q must stay within the 4 rows of q, got 5
cu_seqlens_q must rise by at most max_seqlen_q, 2, got 4 after 1
max_seqlen_q must come with cu_seqlens_q, got 2 without it
max_splits must not be negative, got -1""",
    )
