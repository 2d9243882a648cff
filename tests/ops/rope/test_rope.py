import pytest
import torch
from transformers import Qwen2VLTextConfig, Qwen3_5TextConfig
from transformers.models.gptj import modeling_gptj
from transformers.models.llama import modeling_llama
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen3_5 import modeling_qwen3_5

import brotensor_torch as bt
from brotensor_torch._ops.rope import reference as rope
from tests.support.contract import assert_expected_inline, contract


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


@pytest.mark.parametrize("cycle_axes", [False, True])
def test_mrope_is_qwens(backend, cycle_axes):
    sections = [11, 11, 10] if cycle_axes else [16, 24, 24]
    parameters = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}
    if cycle_axes:
        config = Qwen3_5TextConfig(head_dim=128, rope_parameters=parameters | {"partial_rotary_factor": 0.5})
        modeling, embedding = modeling_qwen3_5, modeling_qwen3_5.Qwen3_5TextRotaryEmbedding(config)
    else:
        config = Qwen2VLTextConfig(hidden_size=256, num_attention_heads=2, rope_parameters=parameters)
        modeling, embedding = modeling_llama, modeling_qwen2_vl.Qwen2VLRotaryEmbedding(config)
    x, positions = torch.randn(2, 5, 3, 128), torch.randint(40, (3, 2, 5))
    theirs, _ = modeling.apply_rotary_pos_emb(x, x, *embedding(x, positions), unsqueeze_dim=2)
    angles = torch.arange(40)[:, None] * embedding.inv_freq
    operands = [t.to(backend.device) for t in (x, angles.cos(), angles.sin(), positions)]
    torch.testing.assert_close(bt.rope_apply_mrope(*operands, sections, cycle_axes=cycle_axes).cpu(), theirs)


def test_each_head_has_its_own_angles(backend):
    x, cos, sin = (torch.randn(shape).to(backend.device) for shape in ((2, 5, 3, 8), (5, 3, 4), (5, 3, 4)))
    heads = [bt.rope_apply(x[:, :, h, None], cos[:, h], sin[:, h]) for h in range(3)]
    assert torch.equal(bt.rope_apply_perhead(x, cos, sin), torch.cat(heads, 2))


@pytest.mark.parametrize("offset", [0, -70_000, 10**6, 10**9])
def test_computed_angles_are_accurate_far_out(backend, offset):
    x = torch.randn(1, 3, 2, 64)
    angles = (offset + torch.arange(3))[:, None] * 10000 ** (-torch.arange(0, 64, 2, dtype=torch.float64) / 64)
    theirs = rope.rope_apply(x.double(), angles.cos(), angles.sin()).float()
    torch.testing.assert_close(bt.rope(x.to(backend.device), offset).cpu(), theirs)


def test_neighbouring_positions_past_65536_differ_under_bfloat16_autocast(backend):
    x = torch.ones(1, 2, 1, 8, dtype=torch.bfloat16, device=backend.device)
    with torch.autocast(backend.device, torch.bfloat16):
        y = bt.rope(x, 65_536)
    assert (y[0, 0] - y[0, 1]).abs().max() > 0.5
    assert torch.equal(y, bt.rope(x.float(), 65_536).bfloat16())


def test_a_new_offset_does_not_recompile():
    x, compiled = torch.randn(1, 1, 2, 8), torch.compile(bt.rope, backend="aot_eager", fullgraph=True, dynamic=True)
    compiled(x, 2)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert all(torch.equal(compiled(x, offset), bt.rope(x, offset)) for offset in (3, 900))


def test_the_other_contracts():
    assert_expected_inline(
        "\n".join(map(contract, ("rope", "rope_apply_perhead", "rope_apply_mrope"))),
        """\
brotensor::rope(Tensor x, Tensor? offset=None, float theta=10000., bool interleaved=False, bool inverse=False) -> Tensor
x must have heads of an even size, got shape [2, 3, 2, 17]
offset must be int32 or int64, got float32
offset must have shape [2], got [3]
theta must be finite and positive, got 0
brotensor::rope_apply_perhead(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, bool inverse=False) -> Tensor
cos must be [L, H, R/2] or [B, L, H, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 9]
cos must be [L, H, R/2] or [B, L, H, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 3, 9]
sin must have shape [2, 3, 2, 9], got [3, 2, 9]
brotensor::rope_apply_mrope(Tensor x, Tensor cos, Tensor sin, Tensor positions, int[] sections, bool interleaved=False, bool cycle_axes=False, bool inverse=False) -> Tensor
cos must be [positions, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [50, 11]
sin must have shape [50, 9], got [49, 9]
positions must be [3, B, L] for x of shape [2, 3, 2, 21], got shape [2, 3]
positions must be int32 or int64, got float32
positions must name rows of the table, got 50 for 50 rows
positions must name rows of the table, got -1 for 50 rows
sections must be three counts of pairs, got [4, 5]
sections must be three counts of pairs, got [4, 6, -1]
sections must add up to the tables' 9 pairs, got [4, 3, 3]""",
    )


def test_rope_apply_contract():
    assert_expected_inline(
        contract("rope_apply"),
        """\
brotensor::rope_apply(Tensor x, Tensor cos, Tensor sin, bool interleaved=False, bool inverse=False) -> Tensor
x must be [B, L, H, D], got shape [3, 2, 21]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 11]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [4, 9]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [3, 3, 9]
cos must be [L, R/2] or [B, L, R/2], with R at most D, for x of shape [2, 3, 2, 21], got shape [9]
sin must have shape [2, 3, 9], got [3, 9]
sin must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
