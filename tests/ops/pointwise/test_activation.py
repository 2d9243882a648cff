import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from transformers.activations import ACT2FN

import brotensor_torch as bt
from brotensor_torch._ops.pointwise import reference as activation
from brotensor_torch._ops.pointwise.activation import __all__ as NAMES
from brotensor_torch._ops.reference import ACTIVATIONS
from brotensor_torch._runtime.reference import reference_of
from tests.support.backends import ALL
from tests.support.contract import assert_expected_inline, contract
from tests.support.strategies import FLOATS, assert_agree, dtypes, saved_by, shapes, tensors, ulps

TWINS = {
    "relu": F.relu,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
    "gelu": ACT2FN["gelu_pytorch_tanh"],
    "gelu_exact": ACT2FN["gelu_python"],  # on some processors F.gelu(inf) is NaN
    "quick_gelu": ACT2FN["quick_gelu"],
    "elu": F.elu,
    "leaky_relu": F.leaky_relu,
}


@pytest.mark.parametrize("on", ALL, ids=str)
@given(st.data(), st.sampled_from(sorted(TWINS)))
def test_activations_and_their_references_agree_with_torch(on, data, name):
    x = data.draw(tensors(shapes, dtypes(FLOATS, on), on.device))
    expected = TWINS[name](x.cpu().double()).to(x.dtype)
    with on.active():
        assert_agree(getattr(bt, name)(x), expected)
    assert_agree(reference_of(name)(x).to(x.dtype), expected)


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize("name", ["gelu", "gelu_exact"])
def test_gelu_of_ten_and_more_is_its_argument(on, name):
    for dtype in FLOATS[: 3 if on.on_gpu else 4]:
        top = torch.finfo(dtype).max
        x = torch.logspace(1, math.log10(top), 2000, dtype=torch.float64).clamp(10, top)
        x = torch.cat([x, torch.tensor([10, top], dtype=torch.float64)]).to(dtype).to(on.device).requires_grad_()
        with on.active():
            y = getattr(bt, name)(x)
            assert torch.equal(y, x) and torch.equal(*torch.autograd.grad(y, x, torch.ones_like(x)), torch.ones_like(x))
            assert getattr(bt, name)(-x).abs().max().item() < 1e-21
        assert torch.equal(reference_of(name)(x).to(dtype), x)


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize(("name", "most"), [("tanh", 3), ("sigmoid", 3), ("elu", 2.5)])
def test_small_results_keep_their_relative_accuracy(on, name, most):
    x = torch.cat([torch.linspace(-80, 20, 20001), torch.linspace(-1, 1, 20001), -torch.logspace(-40, 0, 2001)])
    with on.active():
        ours = getattr(bt, name)(x.to(on.device)).cpu()
    assert ulps(ours, TWINS[name](x.double())) <= most


@pytest.mark.parametrize("name", ["relu", "elu", "leaky_relu"])
def test_the_gradient_at_the_kink_is_torchs(backend, name):
    x, parameter = torch.tensor([-0.0, 0.0], device=backend.device, requires_grad=True), [0.3] * (name != "relu")
    ours, theirs = (torch.autograd.grad(f(x, *parameter).sum(), x) for f in (getattr(bt, name), TWINS[name]))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", TWINS)
def test_an_activation_saves_one_tensor(name):
    x = torch.randn(5, requires_grad=True)
    y, saved = saved_by(lambda: getattr(bt, name)(x))
    assert saved == [(y if name in ("relu", "tanh", "sigmoid") else x).data_ptr()]


@pytest.mark.parametrize(("name", "approximate"), [("geglu", "tanh"), ("geglu_exact", "none")])
def test_geglu_activates_the_second_half_or_the_first_tensor(name, approximate):
    a, b = torch.randn(2, 3, 8) * 3
    for function in (getattr(bt, name), reference_of(name)):
        torch.testing.assert_close(function(torch.cat([a, b], -1)), a * F.gelu(b, approximate=approximate))
        torch.testing.assert_close(function(a, b), F.gelu(a, approximate=approximate) * b)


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


def test_schemas():
    assert_expected_inline(
        "\n".join(bt.op_info(name).schemas[0] for name in NAMES),
        """\
brotensor::elu(Tensor x, float alpha=1.) -> Tensor
brotensor::geglu(Tensor x, Tensor? other=None) -> Tensor
brotensor::geglu_exact(Tensor x, Tensor? other=None) -> Tensor
brotensor::gelu(Tensor x) -> Tensor
brotensor::gelu_exact(Tensor x) -> Tensor
brotensor::leaky_relu(Tensor x, float negative_slope=0.01) -> Tensor
brotensor::quick_gelu(Tensor x) -> Tensor
brotensor::relu(Tensor x) -> Tensor
brotensor::sigmoid(Tensor x) -> Tensor
brotensor::silu(Tensor x) -> Tensor
brotensor::swiglu(Tensor x, Tensor? other=None) -> Tensor
brotensor::tanh(Tensor x) -> Tensor""",
    )
