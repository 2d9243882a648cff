import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import brotensor_torch as bt
from brotensor_torch._runtime.reference import reference_of
from brotensor_torch._testing.layouts import stepped
from tests.support.backends import ALL, KINDS
from tests.support.contract import assert_expected_inline, contract
from tests.support.strategies import (
    FLOATS,
    INTEGERS,
    VALUES,
    assert_agree,
    broadcasting_to,
    dtypes,
    saved_by,
    shapes,
    tensors,
)

NAMES = ["add", "sub", "mul", "div"]
numbers = st.sampled_from([*VALUES, True, 0])


def alpha_for(data, name):
    return data.draw(st.sampled_from([{}, {}, {"alpha": -2}, {"alpha": 0.5}])) if name in ("add", "sub") else {}


def assert_same_outcome(ours, theirs):
    try:
        expected = theirs()
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"^brotensor::"):
            ours()
    else:
        assert_agree(ours(), expected, exact=True)


@pytest.mark.parametrize("on", ALL, ids=str)
@given(st.data(), st.sampled_from(NAMES), shapes)
def test_any_shapes_strides_and_dtypes_agree_with_torch(on, data, name, shape):
    operands = tensors(broadcasting_to(shape), dtypes(FLOATS + INTEGERS, on), on.device)
    a, b, alpha = data.draw(operands), data.draw(st.one_of(operands, operands, numbers)), alpha_for(data, name)
    a, b = data.draw(st.permutations([a, b]))
    with on.active():
        assert_same_outcome(lambda: getattr(bt, name)(a, b, **alpha), lambda: getattr(torch, name)(a, b, **alpha))


@pytest.mark.parametrize("on", KINDS, ids=str)
@given(st.data(), st.sampled_from(NAMES), shapes, st.booleans())
def test_writing_agrees_with_torch(on, data, name, shape, in_place):
    every = dtypes(FLOATS + INTEGERS, on)
    a, target = (data.draw(tensors(st.just(shape), every, on.device, writable=True)) for _ in range(2))
    b, alpha = data.draw(tensors(broadcasting_to(shape), every, on.device) | numbers), alpha_for(data, name)
    if in_place:
        ours, theirs = (
            lambda: getattr(bt, name + "_")(a, b, **alpha),
            lambda: getattr(a.clone(), name + "_")(b, **alpha),
        )
    else:
        # torch rounds a half result before it widens it, and we do not.
        if torch.result_type(a, b).is_floating_point or name == "div":
            target = target.to(torch.result_type(a, b) if torch.result_type(a, b).is_floating_point else torch.float32)
        ours = lambda: getattr(bt, name)(a, b, **alpha, out=target)  # noqa: E731
        theirs = lambda: getattr(torch, name)(a, b, **alpha, out=target.clone())  # noqa: E731
    with on.active():
        assert_same_outcome(ours, theirs)


@given(st.data(), st.sampled_from(NAMES), shapes)
def test_the_reference_is_torch(data, name, shape):
    a, b = (data.draw(tensors(broadcasting_to(shape), st.sampled_from(FLOATS + INTEGERS[:3]))) for _ in range(2))
    expected = getattr(torch, name)(a, b)
    assert_agree(reference_of(name)(a, b).to(expected.dtype), expected, exact=True)


@given(st.lists(st.integers(1, 3), min_size=2, max_size=2), *[st.lists(st.integers(0, 4), min_size=3, max_size=3)] * 2)
def test_a_write_that_overlaps_is_refused_unless_each_element_is_its_own_input(shape, first, second):
    memory = torch.arange(30.0)
    a, b = (memory.as_strided(shape, strides, offset) for offset, *strides in (first, second))
    written, read, expected = a.flatten().tolist(), b.flatten().tolist(), a + b
    if len({*written}) == len(written) and (written == read or not {*written} & {*read}):
        assert torch.equal(bt.add_(a, b), expected)
    else:
        for write in (lambda: bt.add_(a, b), lambda: bt.mul(b, b, out=a)):
            with pytest.raises(RuntimeError, match=r"(self|out) is written, so"):
                write()
        assert torch.equal(memory, torch.arange(30.0))


def test_integers_are_exact_and_wrap(backend):
    big = torch.tensor([2**62 + 1, -(2**63), 2**53 + 1], device=backend.device)
    small = torch.tensor([2**31 - 1, -(2**31), 2**24 + 1], dtype=torch.int32, device=backend.device)
    for a, b in ((big, big), (big, small), (small, small), (big, 2**60 + 1), (small, 2**40 + 3)):
        assert torch.equal(bt.mul(a, b), a * b) and torch.equal(bt.sub(a, b, alpha=3), torch.sub(a, b, alpha=3))


def test_a_number_is_not_rounded_to_a_half_dtype(backend):
    x = torch.tensor([2.0**-10], dtype=torch.float16, device=backend.device)
    for factor in (2.0**20, torch.tensor(2.0**20), torch.tensor(2.0**20, dtype=torch.float64)):
        assert bt.mul(x, factor).item() == bt.mul(factor, x).item() == 1024


def test_division_follows_the_default_dtype():
    torch.set_default_dtype(torch.float64)
    try:
        assert bt.div(torch.tensor([1]), 3).item() == 1 / 3
    finally:
        torch.set_default_dtype(torch.float32)


def test_what_is_saved():
    a, b, constant = torch.randn(3, 4, requires_grad=True), torch.randn(4, requires_grad=True), torch.randn(4)
    for call in (lambda: bt.add(a, b), lambda: bt.sub(a, b, alpha=2), lambda: bt.mul(a, 2), lambda: bt.div(a, 2)):
        assert saved_by(call)[1] == []
    assert saved_by(lambda: bt.mul(a, b))[1] == [a.data_ptr(), b.data_ptr()]
    assert saved_by(lambda: bt.mul(a, constant))[1] == saved_by(lambda: bt.div(a, constant))[1] == [constant.data_ptr()]


def test_a_fraction_has_a_third_derivative():
    a, b = torch.randn(2, 3, dtype=torch.float64, requires_grad=True), torch.rand(3, dtype=torch.float64) + 1

    def gradients(a, b):
        return torch.autograd.grad(bt.div(a, b).square().sum(), (a, b), create_graph=True)

    assert torch.autograd.gradgradcheck(gradients, (a, b.requires_grad_()), fast_mode=True)


@pytest.mark.parametrize("name", NAMES)
def test_a_float32_scalar_beside_half_activations_gets_an_unrounded_gradient(backend, name):
    x = torch.full((300, 333), 2.0, dtype=torch.float16, device=backend.device)
    scalar = torch.tensor(1.0, requires_grad=True)
    getattr(bt, name)(x, scalar).backward(torch.ones_like(x))
    assert scalar.grad.item() == 99900 * {"add": 1, "sub": -1, "mul": 2, "div": -2}[name]


@pytest.mark.parametrize("shape", [(2, 3, 5), (2, 3, 4, 5), (2, 3, 4, 5, 6)], ids=str)
def test_channels_last_stays_and_all_else_is_contiguous(shape):
    x, bias = torch.randn(shape), torch.randn(3, *[1] * (len(shape) - 2))
    last = x.movedim(1, -1).contiguous().movedim(-1, 1)
    assert bt.add(last, bias).stride() == bt.mul(bias, last).stride() == bt.silu(last).stride() == last.stride()
    assert bt.add(x, last).is_contiguous() and bt.add(x.transpose(0, 1), 1).is_contiguous()
    assert bt.add(stepped(x), bias).is_contiguous()


def test_a_write_bumps_the_version_and_returns_its_target():
    x, out = torch.ones(3), torch.empty(3)
    assert bt.mul_(x, 2) is x and bt.add(x, 1, out=out) is out
    assert (x._version, out._version, out.tolist()) == (1, 1, [3, 3, 3])


def test_autocast_promotes():
    with torch.autocast("cpu", torch.bfloat16):
        assert bt.add(torch.ones(2).bfloat16(), torch.ones(2)).dtype == torch.float32
        assert bt.mul(torch.ones(2).bfloat16(), torch.ones(2).bfloat16()).dtype == torch.bfloat16


def test_two_numbers_are_refused():
    with pytest.raises(RuntimeError, match="add: self or other must be a tensor, got 1 and 2"):
        bt.add(1, 2)
    with pytest.raises(RuntimeError, match="div: self must be a tensor or a real number, got '1'"):
        bt.div("1", torch.ones(2))


def test_sub_contract():
    assert_expected_inline(
        "\n".join(map(contract, ["sub.Tensor", "sub.Scalar", "sub.out", "sub_.Tensor"])),
        """\
brotensor::sub.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
self must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got complex64
alpha must be a number for a result in float32, got True
self must be a number to subtract from, got bool
other must broadcast with self of shape [2, 1, 19], got shape [3, 18]
alpha must be an integer for a result in int32, got the float -1.5
brotensor::sub.Scalar(Tensor self, Scalar other, *, Scalar alpha=1) -> Tensor
self must be float32, float16, bfloat16, float64, a signed integer, uint8 or bool, got complex64
alpha must be a number for a result in float32, got True
self must be a number to subtract from, got bool
other must be real, got (0,2)
brotensor::sub.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> ()
out must have shape [2, 3, 19], got [0]
out must be able to hold a result in float32, got int32
out is written, so it must be the same view as other or share no memory with it
brotensor::sub_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> ()
self must have shape [3, 19], got [19]
self is written, so its elements must not share memory, got strides [0, 1]
self must be able to hold a result in float32, got int32
self is written, so it must be the same view as other or share no memory with it""",
    )


def test_schemas():
    names = [name + place for name in ("add", "mul", "div") for place in ("", "_")]
    assert_expected_inline(
        "\n".join(schema for name in names for schema in bt.op_info(name).schemas),
        """\
brotensor::add.Tensor(Tensor self, Tensor other, *, Scalar alpha=1) -> Tensor
brotensor::add.Scalar(Tensor self, Scalar other, *, Scalar alpha=1) -> Tensor
brotensor::add.out(Tensor self, Tensor other, *, Scalar alpha=1, Tensor(a!) out) -> ()
brotensor::add_.Tensor(Tensor(a!) self, Tensor other, *, Scalar alpha=1) -> ()
brotensor::add_.Scalar(Tensor(a!) self, Scalar other, *, Scalar alpha=1) -> ()
brotensor::mul.Tensor(Tensor self, Tensor other) -> Tensor
brotensor::mul.Scalar(Tensor self, Scalar other) -> Tensor
brotensor::mul.out(Tensor self, Tensor other, *, Tensor(a!) out) -> ()
brotensor::mul_.Tensor(Tensor(a!) self, Tensor other) -> ()
brotensor::mul_.Scalar(Tensor(a!) self, Scalar other) -> ()
brotensor::div.Tensor(Tensor self, Tensor other) -> Tensor
brotensor::div.Scalar(Tensor self, Scalar other) -> Tensor
brotensor::div.out(Tensor self, Tensor other, *, Tensor(a!) out) -> ()
brotensor::div_.Tensor(Tensor(a!) self, Tensor other) -> ()
brotensor::div_.Scalar(Tensor(a!) self, Scalar other) -> ()""",
    )


@pytest.mark.parametrize("number", [-1, 300])
def test_a_number_does_not_wrap_beside_a_narrow_integer_in_a_quotient(number):
    t = torch.tensor(160, dtype=torch.uint8)
    assert bt.div(number, t) == torch.div(number, t)
    assert bt.div(t, number, out=torch.empty(())) == torch.div(t, number)
