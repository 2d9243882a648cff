import pytest
import torch

import brotensor_torch as bt
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves, with_gradients


def joined(out, lse):
    return torch.cat([out.flatten(), lse.flatten()])


def test_merged_parts_equal_the_whole(backend):
    inputs = q, k, v, sinks = leaves((2, 20, 4, 16), *[(2, 70, 2, 16)] * 2, (4,), device=backend.device)
    prefix = bt.flash_attention(q, k[:, :40], v[:, :40], sinks=sinks, return_lse=True)
    middle = bt.flash_attention(q, k[:, 40:60], v[:, 40:60], mask=q.new_ones(20, 20).bool().tril(10), return_lse=True)
    # The first ten queries see none of these.
    last = bt.flash_attention(q, k[:, 60:], v[:, 60:], causal=True, return_lse=True)
    merged = bt.merge_attention(*bt.merge_attention(*last, *middle), *prefix)
    whole = bt.flash_attention(q, k, v, causal=True, sinks=sinks, return_lse=True)
    assert_same_function(joined(*merged), joined(*whole), inputs)


@pytest.mark.parametrize("infinity", [-torch.inf, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_part_that_saw_no_key_changes_nothing(backend, infinity, dtype):
    (out,), (lse,) = leaves((9, 2, 20), dtype=dtype, device=backend.device), leaves((2, 9), device=backend.device)
    empty = torch.full_like(out, torch.nan).requires_grad_(), torch.full_like(lse, infinity).requires_grad_()
    for merged in (bt.merge_attention(out, lse, *empty), bt.merge_attention(*empty, out, lse)):
        assert torch.equal(merged[0], out) and torch.equal(merged[1], lse)
        assert not any(gradient.any() for gradient in with_gradients(joined(*merged), empty)[1:])
    nothing = bt.merge_attention(*empty, *empty)
    assert not nothing[0].any() and (nothing[1] == -torch.inf).all()


def test_merge_attention_contract():
    assert_expected_inline(
        contract("merge_attention"),
        """\
brotensor::merge_attention(Tensor out_a, Tensor lse_a, Tensor out_b, Tensor lse_b) -> (Tensor, Tensor)
out_a must be [B, L, H, D] or [total, H, D], got shape [5, 12]
out_b must have shape [2, 5, 3, 12], got [2, 5, 3, 11]
lse_a must have shape [2, 3, 5], got [2, 5, 3]
lse_b must be float32, got bfloat16""",
    )
