import torch

import brotensor_torch as bt
from brotensor_torch._ops.attention import reference as maps
from tests.support.contract import assert_expected_inline, contract


def test_moments_of_a_map_that_is_known(backend):
    grid = torch.zeros(1, 3, 4, 3)
    grid[0, 2, 1, 0], grid[0, 0, 0, 1], grid[0, 1, 3, 1] = 0.5, 1, 3
    for function in (bt.attention_token_moments, maps.attention_token_moments):
        mass, centroid = function(grid.flatten(1, 2).to(backend.device), 3, 4)
        assert mass.tolist() == [[0.5, 4, 0]] and centroid.tolist() == [[[2, 1], [0.75, 2.25], [0, 0]]]


def test_the_masks_equal_their_definitions(backend):
    x = torch.rand(6, 7, device=backend.device)
    assert torch.equal(bt.build_slot_mask(x, 3, 6, 7), x[:, 3] > 0.5)
    assert bt.build_causal_mask_row(2, 5).tolist() == [True, True, True, False, False]
    positions = torch.arange(5, device=backend.device)[:, None]
    assert torch.equal(bt.build_causal_mask_row(positions, 5).cpu(), torch.ones(5, 5, dtype=torch.bool).tril())


def test_attention_token_moments_contract():
    assert_expected_inline(
        contract("attention_token_moments"),
        """\
brotensor::attention_token_moments(Tensor attention_map, int grid_h, int grid_w) -> (Tensor, Tensor)
attention_map must be [B, Lq, Lk], got shape [15, 7]
attention_map must be float32, float16, bfloat16 or float64, got int64
attention_map must have grid_h * grid_w queries, which is 4 * 5, got 15
grid_h must be from 0 to 2^24, got -3
grid_w must be from 0 to 2^24, got 4611686018427387904""",
    )


def test_build_slot_mask_contract():
    assert_expected_inline(
        contract("build_slot_mask"),
        """\
brotensor::build_slot_mask(Tensor x, int offset, int count, int stride) -> Tensor
x must be float32, float16, bfloat16 or float64, got int64
offset must name one of x's 36 elements, got -1
offset must name one of x's 36 elements, got 36
count must not be negative, got -1
count must stay within x's 36 elements, got 13 from 2 with a stride of 3
count must stay within x's 36 elements, got 11 from 2 with a stride of -1
count must stay within x's 36 elements, got 11 from 2 with a stride of 9223372036854775807""",
    )


def test_build_causal_mask_row_contract():
    assert_expected_inline(
        contract("build_causal_mask_row"),
        """\
brotensor::build_causal_mask_row(Tensor position, SymInt length) -> Tensor
position must be int32 or int64, got float32
position must be [] or [..., 1], got shape [2]
length must not be negative, got -1""",
    )
