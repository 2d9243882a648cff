import torch
from contract import assert_expected_inline, contract
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama

import brotensor_torch as bt
from brotensor_torch.reference import rope


def test_the_reference_is_llamas_and_gptjs():
    x, angles = torch.randn(2, 5, 3, 8), torch.randn(2, 5, 4)
    cos, sin = angles.cos(), angles.sin()
    halves, _ = modeling_llama.apply_rotary_pos_emb(x, x, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2), unsqueeze_dim=2)
    torch.testing.assert_close(rope.rope_apply(x, cos, sin), halves)
    torch.testing.assert_close(rope.rope_apply(x, cos, sin, True), modeling_gptj.apply_rotary_pos_emb(x, sin, cos))


def test_autocast_leaves_the_tables_alone():
    x, angles = torch.randn(1, 5, 3, 8).bfloat16(), torch.randn(5, 4)
    with torch.autocast("cpu"):
        y = bt.rope_apply(x, angles.cos(), angles.sin())
    assert torch.equal(y, bt.rope_apply(x, angles.cos(), angles.sin()))


def test_rope_apply_contract():
    assert_expected_inline(
        contract("rope_apply"),
        """\
brotensor::rope_apply(Tensor x, Tensor cos, Tensor sin, bool interleaved=False) -> Tensor
x must be [B, L, H, D], got shape [3, 2, 21]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 11]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [4, 9]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 3, 9]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [9]
sin must have shape [2, 3, 9], got [3, 9]
sin must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
