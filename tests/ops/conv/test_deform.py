"""beside_torchvision.py holds the op and its reference against torchvision's."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.conv import reference as deform
from brotensor_torch._ops.conv.deform_cases import _by_grid_sample, _call
from brotensor_torch._testing.compare import check_sample
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves, with_gradients
from tests.support.processes import python


def test_without_offsets_it_is_a_convolution(backend):
    inputs = x, weight, bias = leaves((2, 4, 7, 8), (6, 2, 3, 2), (6,), device=backend.device)
    theirs = F.conv2d(x, weight, bias, (2, 1), (1, 2), (1, 3), 2)
    offset = x.new_zeros(2, 12, *theirs.shape[2:])
    assert_same_function(bt.deform_conv2d(x, offset, weight, bias, (2, 1), (1, 2), (1, 3)), theirs, inputs)


@pytest.mark.parametrize("function", [bt.deform_conv2d, deform.deform_conv2d], ids=["kernel", "reference"])
def test_it_samples_as_grid_sample_does(backend, function):
    sample = _call(Make(torch.float32, backend.device), (2, 3, 6, 6), 4, (3, 3), padding=[1])
    inputs = table()["deform_conv2d"].leaves(sample)
    assert_same_function(function(**sample), _by_grid_sample(**sample), inputs)


def test_each_of_33_images_gets_the_gradients_that_it_gets_alone(backend):
    x, offset, weight = leaves((33, 3, 5, 5), (33, 18, 3, 3), (2, 3, 3, 3), device=backend.device)
    alone = torch.cat([bt.deform_conv2d(x[i : i + 1], offset[i : i + 1], weight) for i in range(33)])
    assert_same_function(bt.deform_conv2d(x, offset, weight), alone, (x, offset, weight))


@pytest.mark.parametrize("shape", [(1, 160, 19, 21), (5, 160, 11, 12)], ids=["part of an image", "whole images"])
def test_several_tiles(shape):
    sample = _call(Make(torch.float32), shape, 4, (3, 3), 2, 2, padding=[1])
    check_sample(table()["deform_conv2d"], sample, torch.float32, False)


@pytest.mark.parametrize("axes", [[0], [1], [0, 1]])
def test_a_nan_offset_spoils_its_own_pixel_alone(backend, axes):
    x, offset, weight = leaves((1, 3, 6, 6), (1, 18, 4, 4), (2, 3, 3, 3), device=backend.device)
    spoilt = offset.detach().clone()
    spoilt[0, axes, 1, 2] = torch.nan
    y, grad_x = with_gradients(bt.deform_conv2d(x, spoilt, weight), [x])
    expected = bt.deform_conv2d(x, offset, weight).detach()
    expected[0, :, 1, 2] = torch.nan
    assert_close(y, expected, equal_nan=True)
    assert grad_x.isfinite().all()
    check_sample(
        table()["deform_conv2d"], {"x": x.detach(), "offset": spoilt, "weight": weight.detach()}, x.dtype, True
    )


@pytest.mark.parametrize("far", [7.0, 2.0**31, 2.0**32 + 2**9, 1e30, torch.inf])
def test_far_offsets_read_zeros_and_move_nothing(backend, far):
    inputs = x, weight, bias = leaves((1, 3, 6, 6), (2, 3, 3, 3), (2,), device=backend.device)
    offset = (torch.randn(1, 18, 4, 4, device=backend.device).sign() * far).requires_grad_()
    y, *grads = with_gradients(bt.deform_conv2d(x, offset, weight, bias), [offset, *inputs[:2]])
    assert torch.equal(y, bias[:, None, None].expand_as(y)) and not any(t.any() for t in grads)


def test_the_samples_never_exist_whole():
    (grown,) = python("""
import torch, brotensor_torch as bt
from tests.support.processes import peak_bytes
x, offset, weight = (torch.randn(s, requires_grad=True) for s in ((1, 64, 200, 200), (1, 50, 200, 200), (4, 64, 5, 5)))
before = peak_bytes()
bt.deform_conv2d(x, offset, weight, padding=2).sum().backward()
print(peak_bytes() - before)""")
    assert int(grown) < 25 * 64 * 200 * 200 * 4 / 3


def test_contract():
    assert_expected_inline(
        contract("deform_conv2d"),
        """\
brotensor::deform_conv2d(Tensor x, Tensor offset, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, Tensor? mask=None) -> Tensor
x must be [N, C, H, W], got shape [6, 5, 6]
offset must have 12 channels for each of some equal groups of the 6 of x, got shape [2, 48, 3, 6]
offset must have shape [2, 36, 3, 6], got [2, 36, 3, 5]
weight must part its outputs and the 6 channels of x into as many groups, got shape [4, 4, 2, 3]
weight must fit in the padded size of 7, got taps that span 9
stride must be at least 1, got 0
mask must have shape [2, 18, 3, 6], got [2, 6, 3, 6]
bias must have shape [4], got [6]""",
    )
