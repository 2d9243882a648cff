"""Against torchvision, which imports only beside the torch of `make check-cuda`. That command runs these."""

import pytest
import torch
import torchvision
from torch.testing import assert_close
from torchvision.models.optical_flow._utils import upsample_flow

import brotensor_torch as bt
from brotensor_torch._runtime.reference import reference_of
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.gradients import assert_same_function, leaves

WAYS = pytest.mark.parametrize("way", [lambda name: getattr(bt, name), reference_of], ids=["kernel", "reference"])


def _theirs(x, **others):
    pairs = {name: (value[0], value[-1]) for name, value in others.items() if isinstance(value, list)}
    return torchvision.ops.deform_conv2d(x, **others | pairs)


@WAYS
def test_deform_conv2d(way):
    entry = table()["deform_conv2d"]
    for sample in entry.samples(Make(torch.float64)):
        # torchvision turns an infinite offset's gradient into NaN.
        sample |= {"offset": sample["offset"].detach().clamp(-1e6, 1e6)}
        if len(sample["x"]):
            inputs = entry.leaves(sample)
            assert_same_function(way(entry.name)(**sample), _theirs(**sample), inputs)


@WAYS
def test_a_nan_offset(way):
    x, offset, weight = torch.randn(1, 3, 6, 6), torch.randn(1, 18, 4, 4), torch.randn(2, 3, 3, 3)
    offset[0, 8:10, 1, 2] = torch.tensor([torch.nan, 0.5])
    assert_close(way("deform_conv2d")(x, offset, weight), _theirs(x, offset=offset, weight=weight), equal_nan=True)


@WAYS
def test_rafts_upsampling(way):
    inputs = flow, weights = leaves((2, 2, 5, 7), (2, 9 * 64, 5, 7), dtype=torch.float64)
    assert_same_function(way("convex_upsample")(8 * flow, weights, 8), upsample_flow(flow, weights, 8), inputs)
