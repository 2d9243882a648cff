import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.swin import modeling_swin

import brotensor_torch as bt
from brotensor_torch._ops.image import reference as layouts
from tests.support.contract import assert_expected_inline, contract


@pytest.mark.parametrize("module", [bt, layouts], ids=["kernel", "reference"])
def test_windows_are_swins(backend, module):
    x = torch.randn(2, 5, 6, 9, device=backend.device)
    found = module.window_partition(x, 3)
    assert torch.equal(found.movedim(1, -1), modeling_swin.window_partition(x.movedim(1, -1), 3))
    assert torch.equal(module.window_reverse(found, 3, 6, 9), x)


@pytest.mark.parametrize("module", [bt, layouts], ids=["kernel", "reference"])
def test_both_orders_of_merging(backend, module):
    x = torch.randn(2, 3, 4, 6, device=backend.device)
    assert torch.equal(module.spatial_merge(x, True), F.pixel_unshuffle(x, 2))
    block = torch.arange(8.0, device=backend.device).view(1, 2, 2, 2)
    assert module.spatial_merge(block).flatten().tolist() == [0, 4, 1, 5, 2, 6, 3, 7]


def test_a_sequence_is_a_copy_even_of_an_image_that_lies_like_one(backend):
    x = torch.randn(2, 4, 5, 3, device=backend.device).permute(0, 3, 1, 2)
    sequence = bt.nchw_to_sequence(x)
    assert sequence.data_ptr() != x.data_ptr() and torch.equal(sequence[1, 7], x[1, :, 1, 2])
    assert torch.equal(bt.sequence_to_nchw(sequence, 4, 5), x)


def test_every_byte_becomes_what_division_gives(backend):
    images = torch.arange(256, dtype=torch.uint8, device=backend.device).view(1, 8, 8, 4)
    x = images.permute(0, 3, 1, 2) / 255
    assert torch.equal(bt.image_u8_to_nchw(images).cpu(), images.cpu().permute(0, 3, 1, 2) / 255)
    mean, std = torch.rand(2, 4, device=backend.device) + 0.1
    assert_close(bt.image_u8_to_nchw(images, mean, std), bt.image_normalize(x, mean, std))


def test_channels_last_stays_so(backend):
    x = torch.randn(2, 4, 8, 3, device=backend.device).permute(0, 3, 1, 2)
    windows, ones = bt.window_partition(x, 2), x.new_ones(3)
    for y in (windows, bt.window_reverse(windows, 2, 4, 8), bt.spatial_merge(x), bt.image_normalize(x, ones, ones)):
        assert y.movedim(1, -1).is_contiguous()


def test_contract():
    assert_expected_inline(
        contract("window_partition"),
        """\
brotensor::window_partition(Tensor x, int window) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
window must divide the height and the width of x [2, 3, 6, 8], got 4
window must be at least 1, got 0""",
    )
    assert_expected_inline(
        contract("window_reverse"),
        """\
brotensor::window_reverse(Tensor windows, int window, SymInt height, SymInt width) -> Tensor
windows must have shape [12, 5, 2, 2], got [12, 5, 2, 3]
windows must hold 6 for each image, got shape [7, 5, 2, 2]
window must be at least 1, got 0
height must be a multiple of the window's 2, got 5
width must be at least 1, got 0""",
    )
    assert_expected_inline(
        contract("spatial_merge"),
        """\
brotensor::spatial_merge(Tensor x, bool channel_major=False) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
x must have an even height and width, got shape [2, 3, 5, 8]""",
    )
    assert_expected_inline(
        contract("nchw_to_sequence"),
        """\
brotensor::nchw_to_sequence(Tensor x) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64""",
    )
    assert_expected_inline(
        contract("sequence_to_nchw"),
        """\
brotensor::sequence_to_nchw(Tensor x, SymInt height, SymInt width) -> Tensor
x must be [N, H W, C], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
x must have shape [2, 42, 3], got [2, 35, 3]
width must be at least 0, got -7""",
    )
    assert_expected_inline(
        contract("image_normalize"),
        """\
brotensor::image_normalize(Tensor x, Tensor mean, Tensor std) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
mean must have shape [3], got [4]
std must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
    assert_expected_inline(
        contract("image_u8_to_nchw"),
        """\
brotensor::image_u8_to_nchw(Tensor images, Tensor? mean=None, Tensor? std=None, ScalarType? dtype=None) -> Tensor
images must be uint8, got float32
images must be [N, H, W, C], got shape [5, 7, 3]
dtype must be float32, float16, bfloat16 or float64, got int32
mean must have shape [3], got [4]
std must be float32, float16, bfloat16 or float64, got int64""",
    )
