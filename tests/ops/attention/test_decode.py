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


def test_kv_cache_append_contract():
    assert_expected_inline(
        contract("kv_cache_append"),
        """\
brotensor::kv_cache_append(Tensor k, Tensor v, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor start) -> ()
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
start must leave room in the cache, got 9223372036854775807 with 4 new rows and a capacity of 9""",
    )


def test_flash_attention_decode_contract():
    assert_expected_inline(
        contract("flash_attention_decode"),
        """\
brotensor::flash_attention_decode(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? key_mask=None, int window=0, float? scale=None, float softcap=0., int lookahead=0, Tensor? alibi_slopes=None) -> Tensor
q must be [B, Lq, H, D], got shape [2, 4, 24]
q must have a head size from 1 to 256, got 257
k_cache must have a number of heads that divides q's 3, got 2
k_cache must have shape [2, 23, 2, 24], got [1, 23, 2, 24]
v_cache must have shape [2, 23, 2, 11], got [2, 22, 2, 11]
v_cache must have a head size of at most 256, got 257
lengths must have shape [2], got [3]
lengths must fit in the cache, got 24 with a capacity of 23
lengths must fit in the cache, got -1 with a capacity of 23
key_mask must be bool, got float32
key_mask must have shape [2, 23], got [2, 21]
window must not be negative, got -1
lookahead must be -1 or more, got -2
alibi_slopes must have shape [4], got [3]
scale must be finite, got nan
softcap must be finite and at least 0, got -1""",
    )
