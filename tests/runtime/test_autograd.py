"""How gradients are recorded. The table checks their values."""

import gc
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import brotensor_torch as bt

INDICES = torch.tensor([2, 0, 2])

# Ours and torch's, of a [4, 6] and a [6]. Between them they have every kind of argument and result.
CASES = {
    "a keyword": (lambda x, w: bt.sub(x, w, alpha=3), lambda x, w: torch.sub(x, w, alpha=3)),
    "a number": (lambda x, w: bt.mul(x, 2.5) + w, lambda x, w: x * 2.5 + w),
    "saved inputs": (bt.div, torch.div),
    "a saved result": (lambda x, w: bt.tanh(x * w), lambda x, w: (x * w).tanh()),
    "an absent bound": (lambda x, w: bt.clamp(x * w, max=0.5), lambda x, w: (x * w).clamp(max=0.5)),
    "a dtype": (lambda x, w: bt.cast(x * w, torch.float64), lambda x, w: (x * w).double()),
    "indices": (lambda x, w: bt.gather_rows(x * w, INDICES), lambda x, w: (x * w)[INDICES]),
    "a list": (lambda x, w: bt.concat_rows([x, x.detach(), w[None]]), lambda x, w: torch.cat([x, x.detach(), w[None]])),
    "an unused result": (lambda x, w: bt.split_rows(x * w, [1, 3])[1], lambda x, w: (x * w)[1:]),
    "a private forward": (lambda x, w: bt.rms_norm(x, w, eps=1e-5), lambda x, w: F.rms_norm(x, [6], w, 1e-5)),
}
each_case = pytest.mark.parametrize("ours, theirs", CASES.values(), ids=CASES)


def leaves(rows=4):
    random = torch.Generator().manual_seed(rows)
    return [(torch.rand(shape, generator=random) + 0.25).requires_grad_() for shape in ((rows, 6), (6,))]


def gradients(f, rows=4):
    inputs = leaves(rows)
    f(*inputs).square().sum().backward()
    return [t.grad for t in inputs]


@each_case
def test_compiled_autograd_runs_a_backward(ours, theirs):
    torch._dynamo.reset()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager")):
        found = gradients(ours)
    torch.testing.assert_close(found, gradients(theirs))


def test_compiled_autograd_tells_apart_ops_options_and_shapes():
    torch._dynamo.reset()
    for name, alpha, rows in [("add", 2.0, 4), ("sub", 2.0, 4), ("sub", 0.5, 4), ("sub", 0.5, 5), ("add", 2.0, 4)]:
        ours, theirs = (partial(getattr(pack, name), alpha=alpha) for pack in (bt, torch))
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            found = gradients(ours, rows)
        torch.testing.assert_close(found, gradients(theirs, rows))


@each_case
def test_a_checkpoint_recomputes_what_was_saved(ours, theirs):
    torch.testing.assert_close(gradients(lambda *t: checkpoint(ours, *t, use_reentrant=False)), gradients(theirs))


@each_case
def test_a_dispatch_mode_sees_the_op_and_keeps_its_gradient(ours, theirs):
    seen = set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.add(op.namespace)
            return op(*args, **kwargs or {})

    with Watch():
        found = gradients(ours)
    assert "brotensor" in seen
    torch.testing.assert_close(found, gradients(theirs))


@each_case
def test_a_graph_is_freed_with_its_result(ours, theirs):
    x, w = leaves()
    gc.disable()
    try:
        between = x * 1
        y = ours(between, w)
        storages = [weakref.ref(t.untyped_storage()) for t in (between, y)]
        del between, y
        assert [storage() for storage in storages] == [None, None]
    finally:
        gc.enable()


def test_a_saved_tensor_that_was_written_is_noticed():
    y = bt.sigmoid(leaves()[0])
    y.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_runs_twice_only_if_it_is_retained():
    x, w = leaves()
    total = bt.mul(x, w).sum()
    total.backward(retain_graph=True)
    total.backward()
    torch.testing.assert_close(x.grad, 2 * w.detach().expand_as(x))
    with pytest.raises(RuntimeError, match="second time"):
        total.backward()


def test_a_symbolic_alpha_reaches_the_gradient():
    torch._dynamo.reset()
    ours = torch.compile(lambda x, w: bt.sub(x, w, alpha=x.shape[0]), backend="aot_eager", dynamic=True, fullgraph=True)
    for rows in (4, 5):
        expected = gradients(lambda x, w: torch.sub(x, w, alpha=x.shape[0]), rows)
        torch.testing.assert_close(gradients(ours, rows), expected)


def test_vmap_keeps_the_gradient():
    ours, theirs = (torch.vmap(pack.mul, in_dims=(0, None)) for pack in (bt, torch))
    torch.testing.assert_close(gradients(ours), gradients(theirs))


def test_a_product_saves_only_the_factors_that_a_gradient_reads():
    x, w = leaves()
    of_one, of_both, total = bt.mul(x.detach(), w), bt.mul(x, w), bt.add(x, w)
    assert [t is w for t in of_one.grad_fn.saved_tensors] == [False]
    assert len(of_both.grad_fn.saved_tensors) == 2 and not total.grad_fn.saved_tensors


def test_the_gradient_of_a_tiny_divisor_does_not_overflow():
    x, y = torch.tensor([1e-30]), torch.tensor([1e-30], requires_grad=True)
    torch.testing.assert_close(torch.autograd.grad(bt.div(x, y), y)[0], torch.tensor([-1e30]))
