import pytest
import torch
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.recurrent import reference as lstm
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves


def test_it_and_its_reference_are_torchs(backend):
    layer = torch.nn.LSTM(10, 18).to(backend.device)
    x, h0, c0 = leaves((12, 3, 10), (3, 18), (3, 18), device=backend.device)
    inputs = [x, *layer.parameters(), h0, c0]
    for function in (bt.lstm, lstm.lstm):
        y, states = layer(x, (h0[None], c0[None]))
        assert_same_function(function(*inputs), (y, *states), inputs)


@torch.no_grad()
@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 1025])
def test_prefill_and_steps_equal_one_call(backend, length):
    weights, x = (
        list(torch.nn.LSTM(2, 2).to(backend.device).parameters()),
        torch.randn(length + 2, 1, 2).to(backend.device),
    )
    outputs, states = [], ()
    for piece in x.split([length, 1, 1]):
        y, *states = bt.lstm(piece, *weights, *states)
        outputs.append(y)
    assert_close((torch.cat(outputs), *states), bt.lstm(x, *weights))


def test_saturated_gates_stay_finite(backend):
    inputs = x, w_ih, w_hh = leaves((3, 2, 4), (20, 4), (20, 5), device=backend.device)
    y, _, c = bt.lstm(x * 1e30, w_ih, w_hh)
    assert all(t.isfinite().all() for t in (y, c, *torch.autograd.grad(y.sum() + c.sum(), inputs)))


def test_a_second_derivative_raises_when_only_x_wants_one():
    (x,) = leaves((3, 2, 4))
    with pytest.raises(NotImplementedError, match="has no derivative"):
        torch.autograd.grad(bt.lstm(x, torch.randn(20, 4), torch.randn(20, 5))[0].sum(), x, create_graph=True)


def test_contract():
    assert_expected_inline(
        contract("lstm"),
        """\
brotensor::lstm(Tensor x, Tensor w_ih, Tensor w_hh, Tensor? b_ih=None, Tensor? b_hh=None, Tensor? h0=None, Tensor? c0=None) -> (Tensor, Tensor, Tensor)
x must be [T, B, in], got shape [3, 7]
w_ih must have shape [20, 7], got [20, 6]
w_hh must be [4 hidden, hidden], got shape [15, 5]
b_ih must have shape [20], got [5]
b_hh must be float32, float16 or bfloat16 beside float32 x, got int64
h0 must have shape [2, 5], got [1, 2, 5]
c0 must have shape [2, 5], got [3, 5]""",
    )
