import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._ops.stylegan import reference as modulated
from brotensor_torch._ops.stylegan.modulated_cases import _grouped
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves


@pytest.mark.parametrize("function", [bt.modulated_conv2d, modulated.modulated_conv2d], ids=["kernel", "reference"])
def test_it_is_a_convolution_with_each_samples_own_filters(backend, function):
    inputs = leaves((3, 4, 6, 7), (5, 4, 3, 3), (3, 4), device=backend.device)
    assert_same_function(function(*inputs, padding=1), _grouped(*inputs, 1), inputs)


def test_the_backward_repeats_no_convolution():
    y = bt.modulated_conv2d(*leaves((3, 4, 6, 7), (5, 4, 3, 3), (3, 4)))
    with torch.profiler.profile() as profile:
        y.sum().backward()
    names = [event.name for event in profile.events()]
    assert (names.count("aten::convolution"), names.count("aten::convolution_backward")) == (0, 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_zero_styles_and_filters_give_zeros(backend, dtype):
    x, weight, styles = (torch.randn(shape).to(backend.device, dtype) for shape in ((2, 3, 4, 4), (2, 3, 3, 3), (2, 3)))
    styles[0], weight[1] = 0, 0
    y = bt.modulated_conv2d(x, weight, styles)
    assert not y[0].any() and not y[:, 1].any() and y[1, 0].all()


def test_contract():
    assert_expected_inline(
        contract("modulated_conv2d"),
        """\
brotensor::modulated_conv2d(Tensor x, Tensor weight, Tensor styles, bool demodulate=True, int padding=0, float eps=1e-08) -> Tensor
x must be [N, C, H, W], got shape [3, 4, 5]
weight must have shape [4, 3, 3, 2], got [4, 2, 3, 2]
weight must fit in the padded size of 6, got shape [4, 3, 9, 2]
styles must have shape [2, 3], got [3]
padding must be from 0 to 2^30, got -1
eps must be finite and at least 0, got -1.0""",
    )
