import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

import brotensor_torch as bt
from brotensor_torch._ops.linear import reference as linear
from brotensor_torch._ops.reference import ACTIVATIONS
from brotensor_torch._testing.entry import GPU_DTYPES, Make
from brotensor_torch._testing.layouts import LAYOUTS
from brotensor_torch._testing.tolerance import assert_close
from tests.support.backends import route
from tests.support.contract import assert_expected_inline, contract


def test_the_reference_is_torchs():
    x, weight, bias = torch.randn(2, 3, 8), torch.randn(5, 8), torch.randn(5)
    torch.testing.assert_close(linear.linear(x, weight, bias, "gelu_exact"), F.gelu(F.linear(x, weight, bias)))


@given(
    st.integers(1, 110),
    st.integers(1, 300),
    st.integers(1, 1100),
    st.sampled_from(GPU_DTYPES),
    *[st.sampled_from(LAYOUTS)] * 2,
)
def test_any_shape_and_pair_of_layouts(rows, outputs, depth, dtype, x_layout, weight_layout):
    make = Make(dtype)
    x, weight = x_layout(make(rows, depth)), weight_layout(make(outputs, depth, scale=depth**-0.5))
    with route("own"):
        assert_close(bt.linear(x, weight), x.double() @ weight.double().T, "linear")


@pytest.mark.parametrize("rows", [1, 20])
def test_a_nan_stays_in_its_row_and_column(backend, rows):
    x, weight = torch.randn(rows + 1, 21, device=backend.device), torch.randn(19, 21, device=backend.device)
    x[-1, 20] = weight[18, 0] = torch.nan
    with route("own"):
        y = bt.linear(x, weight, None, "relu")
    assert torch.equal(y.isnan(), F.linear(x, weight).isnan())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_is_twice_differentiable(activation):
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((3, 4), (5, 4), 5)]
    assert torch.autograd.gradgradcheck(lambda *args: bt.linear(*args, activation), inputs, fast_mode=True)


def test_a_third_derivative_raises():
    x = torch.randn(1, 1, requires_grad=True)
    y = bt.linear(x, torch.randn(1, 1), None, "silu")
    for _ in range(2):
        (y,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(NotImplementedError, match="no third derivative"):
        y.backward()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_uses_its_own_dtype(dtype):
    x, weight = torch.randn(3, 8), torch.randn(5, 8, requires_grad=True)
    with torch.autocast("cpu", dtype):
        y = bt.linear(x, weight)
        assert bt.linear(x.double(), weight.double()).dtype == torch.float64
    assert torch.equal(y, bt.linear(x.to(dtype), weight.to(dtype)))
    assert torch.autograd.grad(y.sum(), weight)[0].dtype == torch.float32


def test_a_frozen_weight_does_not_keep_the_input():
    x, weight, saved = torch.randn(3, 8, requires_grad=True), torch.randn(5, 8), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape), lambda t: t):
        bt.linear(x, weight)
    assert saved == [weight.shape]


def test_linear_contract():
    assert_expected_inline(
        contract("linear"),
        """\
brotensor::linear(Tensor x, Tensor weight, Tensor? bias=None, str activation="none") -> Tensor
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
weight must be [out, in], got shape [20]
weight must have shape [11, 20], got [11, 21]
weight must be float32, float16 or bfloat16 beside float32 x, got int8
bias must have shape [11], got [1]
activation must be none, relu, gelu, gelu_exact, silu or quick_gelu, got 'GELU'""",
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_matmul_follows_autocast_and_gives_float32_leaves_their_gradients(dtype):
    a, b = torch.randn(2, 5, 9, requires_grad=True), torch.randn(9, 4, requires_grad=True)
    with torch.autocast("cpu", dtype):
        ours, theirs = bt.matmul(a, b), torch.matmul(a, b)
    torch.testing.assert_close(ours, theirs)
    assert [t.dtype for t in torch.autograd.grad(ours.sum(), (a, b))] == [torch.float32] * 2


def test_matmul_contract():
    assert_expected_inline(
        contract("matmul"),
        """\
brotensor::matmul(Tensor a, Tensor b) -> Tensor
a must have at least one dimension, got shape []
b must have 20 rows for a of shape [2, 1, 7, 20], got shape [3, 19, 11]
b must have batch dimensions that broadcast with those of a [2, 1, 7, 20], got shape [3, 3, 20, 11]
b must be float32, float16 or bfloat16 beside float32 a, got int64""",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rows", [7, 9, 10, 13, 16, 17, 33, 64, 65])
def test_few_rows_against_a_weight_that_streams(rows, dtype):
    """With more than one slab of the depth and one band of the columns, and a part of a tile."""
    x, weight = torch.randn(rows, 1100), torch.randn(1031, 1100).to(dtype)
    expected = x.double() @ weight.double().T
    torch.testing.assert_close(bt.linear(x, weight).double(), expected, rtol=0, atol=1e-5 * expected.abs().max())
