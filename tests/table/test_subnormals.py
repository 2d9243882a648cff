"""Kernels that multiply by exp(x) flush subnormals, which Intel's processors are slow on, and leave no trace of it."""

import platform

import pytest
import torch

import brotensor_torch as bt
from tests.support.processes import python

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 has the penalty")


def has_subnormals(*tensors):
    return any(((t != 0) & (t.abs() < torch.finfo(t.dtype).tiny)).any() for t in tensors)


def with_a_sink(*shape):
    """Scores of which the first is from 80 to 90 above the others."""
    return (torch.rand(shape) * -10).index_fill(-1, torch.tensor(0), 80).requires_grad_()


def test_attention_with_a_sink():
    q, k = torch.zeros(2, 1, 200, 2, 16)
    v = torch.randn(1, 200, 2, 16).index_fill(1, torch.tensor(0), 0).requires_grad_()
    bias = with_a_sink(1, 2, 200, 200)
    out = bt.flash_attention(q, k, v, bias=bias)
    assert not has_subnormals(out, *torch.autograd.grad(out, (v, bias), torch.randn_like(out) * 1e-3))
    assert not has_subnormals(bt.flash_attention(q[:, :1], k, v.detach() * 1e-5, bias=bias.detach()[:, :, :1]))


def test_softmax_and_cross_entropy_with_a_sink():
    x = with_a_sink(64, 1000)
    y, loss = bt.softmax(x), bt.softmax_xent(x, torch.zeros(64, dtype=torch.int64)).mean()
    assert not has_subnormals(y, *torch.autograd.grad(y, x, torch.randn_like(y)), *torch.autograd.grad(loss, x))
    torch.testing.assert_close(y, x.softmax(-1), rtol=1e-4, atol=2 * torch.finfo().tiny)


def test_a_delta_rules_state_decays_to_zero():
    q, k, v = torch.randn(3, 1, 100, 1, 8)
    beta = (torch.arange(100) == 0).float().view(1, 100, 1)
    assert not has_subnormals(*bt.gated_delta_rule(q, k, v, torch.full((1, 100, 1), -1.0), beta))


def test_no_thread_goes_on_flushing():
    """In a new process, where the softmax is what starts the pool's threads."""
    code = """if True:
        import numpy, torch, brotensor_torch as bt
        torch.set_num_threads(3)
        bt.softmax(torch.from_numpy(numpy.zeros((300, 1000), "float32")))
        tiny = torch.full((300_000,), 1e-30)
        print(*(int((product.view(torch.int32) == 0).sum()) for product in (tiny * 1e-10, bt.mul(tiny, 1e-10))))
    """
    assert python(code) == ["0", "0"]
