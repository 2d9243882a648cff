import pytest
import torch
import torch.nn.functional as F
from backends import ALL
from contract import assert_expected_inline, contract
from transformers.activations import ACT2FN

import brotensor_torch as bt
from brotensor_torch.reference import activation
from brotensor_torch.reference._shared import ACTIVATIONS


def test_the_references_are_torchs_and_transformers():
    a, b = torch.randn(2, 3, 8) * 3
    torch.testing.assert_close(activation.swiglu(torch.cat([a, b], -1)), F.silu(a) * b)
    for ours, theirs in {"gelu": "gelu_new", "gelu_exact": "gelu_python", "quick_gelu": "quick_gelu"}.items():
        torch.testing.assert_close(ACTIVATIONS[ours](a), ACT2FN[theirs](a))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_swiglu_on_a_view_equals_swiglu_on_its_copy(backend, dtype):
    base = torch.randn(70, 90, device=backend.device).to(dtype)
    for view in (base.T, base[3:, 5:-1], base.flatten()[1:-89].view(69, 90), base[::2, ::3]):
        assert torch.equal(bt.swiglu(view), bt.swiglu(view.contiguous().clone()))


@pytest.mark.parametrize("on", ALL, ids=str)
def test_silu_is_accurate_to_a_few_units_everywhere(on):
    x = torch.cat([torch.linspace(-80, 100, 20001), torch.tensor([-3e38, 3e38, torch.inf, torch.nan, 1e-30])])
    with on.active():
        ours = bt.swiglu(x.to(on.device), torch.ones_like(x, device=on.device)).cpu()
    torch.testing.assert_close(ours, F.silu(x.double()).float(), rtol=5e-7, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_derivatives_stay_finite_for_the_largest_inputs(backend, name):
    x = torch.tensor([-3e38, -1e4, 1e4, 3e38], device=backend.device)
    slope, curvature = (
        torch.ops.brotensor._activation_backward(torch.ones_like(x), x, name, order) for order in (1, 2)
    )
    assert slope.tolist() == [float(name == "none")] * 2 + [1, 1]
    assert curvature.tolist() == [0] * 4


def test_swiglu_contract():
    assert_expected_inline(
        contract("swiglu"),
        """\
brotensor::swiglu(Tensor x, Tensor? other=None) -> Tensor
x must have an even last dimension, got shape [2, 3, 19]
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
other must have shape [2, 3, 19], got [19]
other must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
