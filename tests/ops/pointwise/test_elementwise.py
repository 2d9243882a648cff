import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import brotensor_torch as bt
from brotensor_torch._ops.pointwise import elementwise
from brotensor_torch._runtime.reference import reference_of
from tests.support.backends import ALL, KINDS
from tests.support.contract import assert_expected_inline, contract
from tests.support.strategies import (
    FLOATS,
    INTEGERS,
    VALUES,
    assert_agree,
    broadcasting_to,
    dtypes,
    shapes,
    tensors,
    ulps,
)

FUNCTIONS = ["log", "exp", "round", "sin", "cos", "rsqrt"]
# 0.1 lies between two values of each dtype, and 1e5 beyond those of float16.
numbers = st.sampled_from([*VALUES, 0.1, 0.5001, 1e5]).map(float)


@pytest.mark.parametrize("on", ALL, ids=str)
@given(st.data(), st.sampled_from(FUNCTIONS))
def test_functions_and_their_references_agree_with_torch(on, data, name):
    x = data.draw(tensors(shapes, dtypes(FLOATS, on), on.device))
    with on.active():
        assert_agree(getattr(bt, name)(x), getattr(torch, name)(x))
    assert_agree(reference_of(name)(x).to(x.dtype), getattr(torch, name)(x))


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(st.data(), numbers, numbers)
def test_ops_with_numbers_and_their_references_agree_with_torch(on, data, a, b):
    x = data.draw(tensors(shapes, dtypes(FLOATS, on), on.device, writable=True))
    y = data.draw(tensors(broadcasting_to([*x.shape]), st.just(x.dtype), on.device))
    wide = torch.promote_types(x.dtype, torch.float32)
    low, high = data.draw(st.sampled_from([(a, b), (a, None), (None, b)]))
    cases = {
        "scale": ((a,), (x.to(wide) * a).to(x.dtype)),
        "axpby": ((y, a, b), (a * x.to(wide) + b * y.to(wide)).to(x.dtype)),
        "threshold_u8": ((a,), (x > a).to(torch.uint8)),
    }
    with on.active():
        for name, (arguments, expected) in cases.items():
            assert_agree(getattr(bt, name)(x, *arguments), expected)
            assert_agree(reference_of(name)(x, *arguments).to(expected.dtype), expected)
        # Which of two zeros torch's clamp gives depends on where in a row it is. 2.11's ignores a lone bound of NaN,
        # unless that is a tensor.
        bounds = [None if bound is None else x.new_tensor(bound, dtype=wide) for bound in (low, high)]
        clamped = x.to(wide).clamp(*bounds).to(x.dtype)
        assert_agree(bt.clamp(x, low, high) + 0, clamped + 0, exact=True)
        assert_agree(bt.scale_(bt.clamp_(x, low, high), 2) + 0, clamped * 2 + 0, exact=True)


@pytest.mark.parametrize("on", ALL, ids=str)
@given(st.data())
def test_cast_agrees_with_torch(on, data):
    x, dtype = (
        data.draw(tensors(shapes, dtypes(FLOATS + INTEGERS, on), on.device)),
        data.draw(dtypes(FLOATS + INTEGERS, on)),
    )
    if x.is_floating_point() and not dtype.is_floating_point and dtype != torch.bool:
        x = x.nan_to_num(0, 0, 0)  # no integer stands for these
        x = x if dtype.is_signed else x.abs()
    with on.active():
        y = bt.cast(x, dtype)
    assert_agree(y, x.to(dtype), exact=True)
    assert y.numel() == 0 or y.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize("factor", [1.0, 1.5, 1 + 2**-8, 2**-9])
def test_every_bfloat16_is_rounded_as_torch_rounds_it(on, factor):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16)
    with on.active():
        ours = bt.scale(x.to(on.device), factor).cpu()
    torch.testing.assert_close(ours, (x.float() * factor).bfloat16(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("on", ALL, ids=str)
def test_cast_rounds_either_side_of_every_bfloat16_tie(on):
    dropped = torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF])
    x = (torch.arange(-(2**15), 2**15)[:, None] * 2**16 + dropped).int().view(torch.float32)
    with on.active():
        ours = bt.cast(x.to(on.device), torch.bfloat16).cpu()
    torch.testing.assert_close(ours, x.bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_cast_keeps_all_of_an_integer(backend):
    x = torch.tensor([2**62 + 1, -(2**31) - 5, 2**24 + 1, 256], device=backend.device)
    for dtype in (*INTEGERS, torch.float32, torch.bfloat16):
        assert torch.equal(bt.cast(x, dtype), x.to(dtype))


def every_exponent(low, high):
    return torch.linspace(math.log2(low), math.log2(high), 30001, dtype=torch.float64).exp2().float()


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize(
    ("name", "x", "most"),
    [
        ("exp", torch.linspace(-104, 89, 30001), 1.5),
        ("log", torch.cat([every_exponent(1e-45, 3.4e38), torch.linspace(0.5, 2, 30001)]), 2),
        ("rsqrt", every_exponent(1e-45, 3.4e38), 2),
        *(
            (
                name,
                torch.cat([-every_exponent(1e-40, 3e38), torch.arange(40000.0).double().mul(math.pi / 2).float()]),
                2.5,
            )
            for name in ("sin", "cos")
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_functions_are_accurate_over_their_whole_range(on, name, x, most):
    with on.active():
        ours = getattr(bt, name)(x.to(on.device)).cpu()
    assert ulps(ours, getattr(torch, name)(x.double())) <= most


def test_round_goes_to_even_and_passes_its_gradient(backend):
    x = torch.tensor([-2.5, -0.5, 0.5, 1.5, 2.5, 2**23 + 1, 3e38], device=backend.device, requires_grad=True)
    y = bt.round(x)
    y.backward(upstream := torch.randn_like(x))
    assert y[:6].tolist() == [-2, 0, 0, 2, 2, 2**23 + 1] and y[6] == x[6] and torch.equal(x.grad, upstream)


@pytest.mark.parametrize("dtype", FLOATS[:3], ids=str)
def test_clamp_passes_its_gradient_on_its_bounds(backend, dtype):
    x = torch.tensor([math.nan, -1, 0.1, 0.2, 0.3, 1], dtype=dtype, device=backend.device, requires_grad=True)
    upstream = torch.full_like(x, math.inf)
    expected = torch.where(x.clamp(0.1, 0.3) == x, upstream, 0)
    assert torch.equal(torch.autograd.grad(bt.clamp(x, 0.1, 0.3), x, upstream)[0], expected)
    assert torch.equal(reference_of("_elementwise_backward")(upstream, x, "clamp", 1, 0.1, 0.3), expected)


def test_contracts():
    assert_expected_inline(
        "\n".join(map(contract, ["clamp_", "axpby", "cast"])),
        """\
brotensor::clamp_(Tensor(a!) x, float? min=None, float? max=None) -> ()
x must be float32, float16, bfloat16 or float64, got int64
x is written, so its elements must not share memory, got strides [0, 1]
min or max must be given, got None for both
brotensor::axpby(Tensor x, Tensor y, float a, float b) -> Tensor
x must be float32, float16, bfloat16 or float64, got int64
y must broadcast with x of shape [2, 1, 19], got shape [18]
y must be float32, float16 or bfloat16 beside float32 x, got int64
brotensor::cast(Tensor x, ScalarType dtype) -> Tensor
x must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got complex64
dtype must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got float8_e4m3fn""",
    )


def test_schemas():
    assert_expected_inline(
        "\n".join(bt.op_info(name).schemas[0] for name in elementwise.__all__),
        """\
brotensor::axpby(Tensor x, Tensor y, float a, float b) -> Tensor
brotensor::cast(Tensor x, ScalarType dtype) -> Tensor
brotensor::clamp(Tensor x, float? min=None, float? max=None) -> Tensor
brotensor::clamp_(Tensor(a!) x, float? min=None, float? max=None) -> ()
brotensor::cos(Tensor x) -> Tensor
brotensor::exp(Tensor x) -> Tensor
brotensor::log(Tensor x) -> Tensor
brotensor::round(Tensor x) -> Tensor
brotensor::rsqrt(Tensor x) -> Tensor
brotensor::scale(Tensor x, float factor) -> Tensor
brotensor::scale_(Tensor(a!) x, float factor) -> ()
brotensor::sin(Tensor x) -> Tensor
brotensor::threshold_u8(Tensor x, float threshold) -> Tensor""",
    )
