import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.image import reference as resize
from brotensor_torch._ops.image.resize_cases import METHODS, _eager_convex
from tests.support.backends import KINDS
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

SIZES = st.tuples(st.integers(1, 9), st.integers(1, 40))


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(before=SIZES, after=SIZES, method=st.sampled_from(METHODS), last=st.booleans())
def test_any_two_sizes_give_torchs_values_and_gradients(on, before, after, method, last):
    inputs = (x,) = leaves((1, 3, *before), device=on.device)
    # torch's float32 positions are rounded, which only the nearest modes follow.
    theirs = F.interpolate(x.cpu().to(torch.float32 if "nearest" in method["mode"] else torch.float64), after, **method)
    with on.active():
        ours = bt.interp2d(x.contiguous(memory_format=torch.channels_last) if last else x, after, **method)
        assert_same_function(ours, theirs.to(x), inputs)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_the_nearest_pixel_is_torchs_for_every_pair_of_sizes(mode):
    for before in range(1, 100):
        ramp = torch.arange(float(before))[None, None, None]
        for size in ((1, after) for after in range(1, 100)):
            theirs = F.interpolate(ramp, size, mode=mode)
            assert all(torch.equal(module.interp2d(ramp, size, mode), theirs) for module in (bt, resize)), (
                before,
                size,
            )


def test_the_end_of_a_long_signal_is_as_accurate_as_its_start(backend):
    x = torch.randn(1, 1, 441_000)
    places = (np.arange(160_001) + 0.5) * 441_000 / 160_001 - 0.5
    exact = torch.tensor(np.interp(places, np.arange(441_000), x[0, 0]), dtype=torch.float32)[None, None]
    assert_close(bt.resample1d(x.to(backend.device), 160_001).cpu(), exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize("mode", ["nearest", "nearest-exact"])
def test_past_the_reach_of_float32_the_nearest_sample_is_exact(mode):
    before, after = 5_000_011, 1003
    inputs = (x,) = leaves((1, 1, before))
    places = (2 * torch.arange(after) + (mode != "nearest")) * before // (2 * after)
    assert_same_function(bt.resample1d(x, after, mode), x[..., places], inputs)


@pytest.mark.parametrize("last", [False, True])
def test_a_pixel_that_weighs_nothing_is_not_read(backend, last):
    x = torch.ones(1, 2, 5, 21, device=backend.device)
    x[:, :, 2, 10], x[:, :, 4, 20] = torch.inf, torch.nan
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    assert_close(bt.interp2d(x, (5, 21), "bicubic"), x, equal_nan=True)
    assert_close(bt.downsample_avg_2x(x), F.avg_pool2d(x, 2))
    assert_close(bt.adaptive_avg_pool2d(x, (2, 8)), F.adaptive_avg_pool2d(x, (2, 8)), equal_nan=True)


def test_nearest_copies_the_sign_of_a_zero(backend):
    assert bt.upsample_nearest_2x(torch.full((1, 2, 3, 9), -0.0, device=backend.device)).signbit().all()


def test_convex_upsampling_is_rafts(backend):
    inputs = leaves((2, 2, 5, 7), (2, 9 * 16, 5, 7), device=backend.device)
    assert_same_function(bt.convex_upsample(*inputs, 4), _eager_convex(*inputs, 4), inputs)


def test_channels_last_stays_so(backend):
    x = torch.randn(2, 4, 6, 3, device=backend.device).permute(0, 3, 1, 2)
    weights = x.new_zeros(2, 36, 4, 6)
    for y in (
        bt.interp2d(x, 5),
        bt.downsample_avg_2x(x),
        bt.resample1d(x[:, :, 0], 9),
        bt.convex_upsample(x, weights, 2),
    ):
        assert y.movedim(1, -1).is_contiguous()


def test_contract():
    assert_expected_inline(
        contract("interp2d"),
        """\
brotensor::interp2d(Tensor x, SymInt[2] size, str mode="bilinear", bool align_corners=False) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
x must have a pixel, got shape [2, 3, 0, 8]
size must be at least 1, got 0
size must be one integer or 2, got 3
mode must be nearest, nearest-exact, bilinear, bicubic or area, got 'linear'
align_corners must be False with the mode nearest, got True""",
    )
    assert_expected_inline(
        contract("resample1d"),
        """\
brotensor::resample1d(Tensor x, SymInt length, str mode="linear") -> Tensor
x must be [N, C, L], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
length must be at least 1, got 0
mode must be nearest, nearest-exact, linear or area, got 'bilinear'""",
    )
    assert_expected_inline(
        contract("upsample_nearest_2x"),
        """\
brotensor::upsample_nearest_2x(Tensor x) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64""",
    )
    assert_expected_inline(
        contract("upsample_bilinear_2x"),
        """\
brotensor::upsample_bilinear_2x(Tensor x) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64""",
    )
    assert_expected_inline(
        contract("downsample_avg_2x"),
        """\
brotensor::downsample_avg_2x(Tensor x) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
x must be at least 2 by 2, got shape [2, 3, 1, 8]""",
    )
    assert_expected_inline(
        contract("adaptive_avg_pool2d"),
        """\
brotensor::adaptive_avg_pool2d(Tensor x, SymInt[2] size) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
size must be at least 0, got -1""",
    )
    assert_expected_inline(
        contract("convex_upsample"),
        """\
brotensor::convex_upsample(Tensor x, Tensor weights, int factor, str mode="zeros") -> Tensor
x must be [N, C, H, W], got shape [3, 4]
x must be at least 2 by 2 to reflect, got shape [1, 2, 1, 4]
weights must have shape [2, 36, 3, 4], got [2, 9, 3, 4]
factor must be from 1 to 16384, got 0
mode must be zeros, reflect or replicate, got 'constant'""",
    )
