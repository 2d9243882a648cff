import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._runtime.reference import reference_of
from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

PLAIN = ["conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d"]


@pytest.mark.parametrize("name", PLAIN)
def test_each_and_its_reference_are_torchs(name):
    for sample in typical(table()[name], Make(torch.float32)):
        inputs = table()[name].leaves(sample)
        options = {key: value for key, value in sample.items() if key != "x"}
        for function in (getattr(bt, name), reference_of(name)):
            assert_same_function(function(**sample), getattr(F, name)(sample["x"], **options), inputs)


@pytest.mark.parametrize("groups", [1, 3])
def test_a_large_int8_weight_is_expanded_in_parts(groups):
    inputs = x, bias = leaves((1, 400 * groups, 3, 4), (600,))
    codes, scales = bt.quantize_int8(torch.randn(600, 400, 3, 3) / 60)
    theirs = F.conv2d(x, codes * scales.view(-1, 1, 1, 1), bias, padding=1, groups=groups)
    with torch.profiler.profile(profile_memory=True) as profile:
        assert_same_function(bt.conv2d_int8w(x, codes, scales, bias, padding=1, groups=groups), theirs, inputs)
    parts = [event for event in profile.events() if event.name == "aten::convolution"]
    assert len(parts) == 2


@pytest.mark.parametrize("last", [False, True])
def test_a_single_clip_takes_a_large_int8_weight_in_parts(last):
    inputs = x, bias = leaves((1, 288, 3, 3, 8), (272,))
    codes, scales = bt.quantize_int8(torch.randn(272, 288, 3, 3, 3) / 90)
    clip = x.contiguous(memory_format=torch.channels_last_3d) if last else x
    theirs = F.conv3d(x, codes * scales.view(-1, 1, 1, 1, 1), bias)
    assert_same_function(bt.conv3d_int8w(clip, codes, scales, bias), theirs, inputs)


@pytest.mark.parametrize("enabled", [True, False])
def test_a_single_clip_goes_to_onednn_unless_that_is_switched_off(enabled, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", enabled)
    inputs = x, weight = leaves((1, 6, 5, 8, 87), (3, 6, 3, 3, 3))
    with torch.profiler.profile() as profile:
        torch.autograd.grad(bt.conv3d(x, weight).sum(), inputs)
    used = {"aten::mkldnn_convolution", "aten::to_mkldnn"} & {event.name for event in profile.events()}
    expected = enabled and torch.backends.mkldnn.is_available() and "AVX" in torch.ops._brotensor.instruction_set()
    assert len(used) == 2 * expected


def test_no_input_channels_give_the_bias(backend):
    inputs = x, weight, bias = leaves((2, 0, 4, 4), (3, 0, 3, 3), (3,), device=backend.device)
    y = bt.conv2d(x, weight, bias)
    assert torch.equal(y, bias[:, None, None].expand(2, 3, 2, 2))
    assert torch.autograd.grad(y.sum(), inputs)[2].tolist() == [8, 8, 8]


@pytest.mark.parametrize("shape", [(2, 3, 9), (2, 3, 5, 6), (2, 3, 4, 5, 6)])
@pytest.mark.parametrize("last", [False, True])
def test_the_layout_follows_x_and_not_the_weight(shape, last):
    make = Make(torch.float32)
    x, weight = make.image(*shape, last=last).requires_grad_(), make.image(4, 3, *[2] * len(shape[2:]), last=not last)
    y = getattr(bt, f"conv{len(shape) - 2}d")(x, weight)
    assert (y.movedim(1, -1) if last else y).is_contiguous()
    y.relu_().sum().backward()  # so the result is no view
    assert x.grad.any()


def test_autocast_lowers_the_operands_and_the_weight_keeps_a_float32_gradient():
    x, weight = leaves((1, 4, 5, 5), (3, 4, 3, 3))
    with torch.autocast("cpu", torch.bfloat16):
        y = bt.conv2d(x, weight)
        assert bt.conv2d_int8w(x, *bt.quantize_int8(weight.detach())).dtype == torch.bfloat16
    assert_close(y, F.conv2d(x.bfloat16().float(), weight.bfloat16().float()).bfloat16())
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_an_int8_convolution_is_twice_differentiable(backend):
    inputs = (x,) = leaves((1, 4, 5, 5), device=backend.device)
    codes, scales = bt.quantize_int8(torch.randn(3, 4, 3, 3, device=backend.device) / 6)

    def slope(y):
        return torch.autograd.grad(y.sin().sum(), x, create_graph=True)[0]

    theirs = F.conv2d(x, codes * scales.view(-1, 1, 1, 1))
    assert_same_function(slope(bt.conv2d_int8w(x, codes, scales)), slope(theirs), inputs)


def test_contract():
    assert_expected_inline(
        contract("conv1d"),
        """\
brotensor::conv1d(Tensor x, Tensor weight, Tensor? bias=None, int[1] stride=[1], int[1] padding=[0], int[1] dilation=[1], int groups=1) -> Tensor
x must be [N, C, L], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2]
weight must take 2 channels, got shape [6, 1, 2]
weight must be float32, float16 or bfloat16 beside float32 x, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer, got 4
groups must divide the channels of x [2, 4, 7] and the first size of weight [6, 2, 2], got 3
weight must fit in the padded size of 9, got taps that span 21""",
    )
    assert_expected_inline(
        contract("conv2d"),
        """\
brotensor::conv2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, int groups=1) -> Tensor
x must be [N, C, H, W], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2, 3]
weight must take 2 channels, got shape [6, 1, 2, 3]
weight must be float32, float16 or bfloat16 beside float32 x, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer or 2, got 4
groups must divide the channels of x [2, 4, 5, 7] and the first size of weight [6, 2, 2, 3], got 3
weight must fit in the padded size of 7, got taps that span 21""",
    )
    assert_expected_inline(
        contract("conv3d"),
        """\
brotensor::conv3d(Tensor x, Tensor weight, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, int groups=1) -> Tensor
x must be [N, C, D, H, W], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0, 0, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2, 3, 2]
weight must take 2 channels, got shape [6, 1, 2, 3, 2]
weight must be float32, float16 or bfloat16 beside float32 x, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer or 3, got 4
groups must divide the channels of x [2, 4, 4, 5, 7] and the first size of weight [6, 2, 2, 3, 2], got 3
weight must fit in the padded size of 6, got taps that span 21""",
    )
    assert_expected_inline(
        contract("conv1d_int8w"),
        """\
brotensor::conv1d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[1] stride=[1], int[1] padding=[0], int[1] dilation=[1], int groups=1) -> Tensor
x must be [N, C, L], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2]
weight must take 2 channels, got shape [6, 1, 2]
weight must be int8, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer, got 4
groups must divide the channels of x [2, 4, 7] and the first size of weight [6, 2, 2], got 3
weight must fit in the padded size of 9, got taps that span 21
scales must have shape [6], got [5]""",
    )
    assert_expected_inline(
        contract("conv2d_int8w"),
        """\
brotensor::conv2d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1, int groups=1) -> Tensor
x must be [N, C, H, W], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2, 3]
weight must take 2 channels, got shape [6, 1, 2, 3]
weight must be int8, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer or 2, got 4
groups must divide the channels of x [2, 4, 5, 7] and the first size of weight [6, 2, 2, 3], got 3
weight must fit in the padded size of 7, got taps that span 21
scales must have shape [6], got [5]""",
    )
    assert_expected_inline(
        contract("conv3d_int8w"),
        """\
brotensor::conv3d_int8w(Tensor x, Tensor weight, Tensor scales, Tensor? bias=None, int[3] stride=1, int[3] padding=0, int[3] dilation=1, int groups=1) -> Tensor
x must be [N, C, D, H, W], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0, 0, 0]
weight must be [out, in / groups] and a size for each axis, got shape [2, 2, 3, 2]
weight must take 2 channels, got shape [6, 1, 2, 3, 2]
weight must be int8, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer or 3, got 4
groups must divide the channels of x [2, 4, 4, 5, 7] and the first size of weight [6, 2, 2, 3, 2], got 3
weight must fit in the padded size of 6, got taps that span 21
scales must have shape [6], got [5]""",
    )
    assert_expected_inline(
        contract("conv_transpose1d"),
        """\
brotensor::conv_transpose1d(Tensor x, Tensor weight, Tensor? bias=None, int[1] stride=[1], int[1] padding=[0], int[1] output_padding=[0], int groups=1, int[1] dilation=[1]) -> Tensor
x must be [N, C, L], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0]
weight must be [in, out / groups] and a size for each axis, got shape [3, 2]
weight must take 4 channels, got shape [2, 3, 2]
weight must be float32, float16 or bfloat16 beside float32 x, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer, got 4
groups must divide the channels of x [2, 4, 7] and the first size of weight [4, 3, 2], got 3
output_padding must be less than the stride or the dilation, got 2
padding must leave a result, got 20 for x [2, 4, 7]""",
    )
    assert_expected_inline(
        contract("conv_transpose2d"),
        """\
brotensor::conv_transpose2d(Tensor x, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] output_padding=0, int groups=1, int[2] dilation=1) -> Tensor
x must be [N, C, H, W], got shape [4, 5]
x must have a position along each axis, got shape [2, 4, 0, 0]
weight must be [in, out / groups] and a size for each axis, got shape [3, 2, 3]
weight must take 4 channels, got shape [2, 3, 2, 3]
weight must be float32, float16 or bfloat16 beside float32 x, got int32
bias must have shape [6], got [5]
stride must be at least 1, got 0
padding must be at least 0, got -1
dilation must be one integer or 2, got 4
groups must divide the channels of x [2, 4, 5, 7] and the first size of weight [4, 3, 2, 3], got 3
output_padding must be less than the stride or the dilation, got 2
padding must leave a result, got 20 for x [2, 4, 5, 7]""",
    )


def test_a_channels_last_weight_of_one_column_has_its_gradient():
    x = torch.randn(1, 6, 4, 5).to(memory_format=torch.channels_last)
    weight = torch.empty_strided((4, 6, 6, 1), (36, 1, 6, 1)).normal_().requires_grad_()
    theirs = torch.nn.functional.conv2d(x.contiguous(), weight.contiguous(), padding=1)
    ours, theirs = (torch.autograd.grad(y.sum(), weight) for y in (bt.conv2d(x, weight, padding=1), theirs))
    torch.testing.assert_close(ours, theirs)
