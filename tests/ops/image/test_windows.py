import pytest
import torch
import torch.nn.functional as F
from hypothesis import assume, given
from hypothesis import strategies as st
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.image import reference as windows
from tests.support.backends import KINDS
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves


def test_unfolding_and_its_reference_are_torchs(backend):
    inputs = (x,) = leaves((2, 3, 7, 9), device=backend.device)
    for function in (bt.unfold2d, windows.unfold2d):
        ours = function(x, [2, 3], [2, 1], [2, 2, 1, 1]).flatten(3).flatten(1, 2)
        assert_same_function(ours, F.unfold(x, (2, 3), 1, (1, 2), (2, 1)), inputs)


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(
    size=st.tuples(st.integers(1, 5), st.integers(1, 12)),
    padding=st.lists(st.integers(-3, 6), min_size=4, max_size=4),
    mode=st.sampled_from(["zeros", "reflect", "replicate"]),
    last=st.booleans(),
)
def test_padding_is_torchs_wherever_it_is_allowed(on, size, padding, mode, last):
    inputs = (x,) = leaves((2, 3, *size), device=on.device)
    x = x.contiguous(memory_format=torch.channels_last) if last else x
    try:
        theirs = F.pad(x, padding, "constant" if mode == "zeros" else mode)
    except RuntimeError:
        assume(False)
    assume(all(n + min(a, 0) + min(b, 0) >= 0 for n, a, b in zip(size[::-1], padding[::2], padding[1::2], strict=True)))
    with on.active():
        assert_same_function(bt.pad2d(x, padding, mode), theirs, inputs)


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(
    size=st.tuples(st.integers(1, 7), st.integers(1, 40)),
    kernel=st.tuples(st.integers(1, 4), st.integers(1, 5)),
    stride=st.tuples(st.integers(1, 4), st.integers(1, 4)),
    padded=st.booleans(),
    last=st.booleans(),
)
def test_max_pooling_picks_torchs_pixel_among_ties_and_nans(on, size, kernel, stride, padded, last):
    padding = [k // 2 * padded for k in kernel]
    assume(all(n + 2 * p >= k for n, p, k in zip(size, padding, kernel, strict=True)))
    x = torch.tensor([-torch.inf] * 4 + [0, 1, 1, 2, torch.inf, torch.nan])[torch.randint(10, (2, 3, *size))]
    theirs = F.max_pool2d(x, kernel, stride, padding, return_indices=True)
    x = x.to(on.device, memory_format=torch.channels_last if last else torch.contiguous_format)
    with on.active():
        assert_close(
            bt.max_pool2d(x, kernel, stride, padding), theirs, rtol=0, atol=0, equal_nan=True, check_device=False
        )


def test_channels_last_stays_so(backend):
    x = torch.randn(2, 6, 7, 3, device=backend.device).permute(0, 3, 1, 2)
    for y in (bt.pad2d(x, 1), bt.slice2d(x, 1, 1, 3, 3), *bt.max_pool2d(x, 2), bt.pad1d(x[:, :, 0], 2)):
        assert y.movedim(1, -1).is_contiguous()


def test_a_slice_of_a_symbolic_size_compiles_once():
    crop = torch.compile(
        lambda x: bt.slice2d(x, 1, 2, x.shape[2] - 2, x.shape[3] - 3), backend="aot_eager", dynamic=True
    )
    for i, size in enumerate((7, 8, 12)):
        inputs = (x,) = leaves((2, 3, size, size + 2))
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            assert_same_function(crop(x), x[:, :, 1:-1, 2:-1], inputs)


def test_contract():
    assert_expected_inline(
        contract("pad1d"),
        """\
brotensor::pad1d(Tensor x, int[2] padding, str mode="zeros") -> Tensor
x must be [N, C, L], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
padding must be one integer or 2, got 3
padding must be less than the size to reflect, got 8 for a size of 8
padding must not crop more than the 8 there are, got -5 and -4
padding must be at most 1073741824, got 1099511627776
mode must be zeros, reflect or replicate, got 'circular'""",
    )
    assert_expected_inline(
        contract("pad2d"),
        """\
brotensor::pad2d(Tensor x, int[4] padding, str mode="zeros") -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
padding must be one integer or 4, got 3
padding must be less than the size to reflect, got 8 for a size of 8
padding must not crop more than the 8 there are, got -5 and -4
padding must be at most 1073741824, got 1099511627776
mode must be zeros, reflect or replicate, got 'circular'""",
    )
    assert_expected_inline(
        contract("slice2d"),
        """\
brotensor::slice2d(Tensor x, SymInt top, SymInt left, SymInt height, SymInt width) -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
top must be from 0 to 6, got -1
left must be from 0 to 8, got 9
height must be from 0 to 5, got 6
width must be from 0 to 6, got -1""",
    )
    assert_expected_inline(
        contract("unfold2d"),
        """\
brotensor::unfold2d(Tensor x, int[2] kernel_size, int[2] stride=1, int[4] padding=0, str mode="zeros") -> Tensor
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
kernel_size must be at least 1, got 0
kernel_size must fit in the padded size of 11, got 12
stride must be at least 1, got 0
padding must be one integer or 4, got 3
padding must be less than the size to reflect, got 8 for a size of 8
padding must not crop more than the 8 there are, got -5 and -4
padding must be at most 1073741824, got 1099511627776
mode must be zeros, reflect or replicate, got 'circular'""",
    )
    assert_expected_inline(
        contract("max_pool2d"),
        """\
brotensor::max_pool2d(Tensor x, int[2] kernel_size, int[2] stride=[], int[2] padding=0) -> (Tensor, Tensor)
x must be [N, C, H, W], got shape [3, 6]
x must be float32, float16, bfloat16 or float64, got int64
kernel_size must be at least 1, got 0
kernel_size must fit in the padded size of 10, got 12
stride must be at least 1, got 0
x must have a pixel, got shape [2, 3, 0, 8]
padding must be at most half of the kernel's 3, got 2""",
    )
