"""Gradients are right when the forward is computed again: under checkpointing, or an activation memory budget."""

import pytest
import torch
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import brotensor_torch as bt
from brotensor_torch._testing.compare import same_bits, typical
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table

TOKENS = 8


def total(outputs):
    return sum(t.square().sum() for t in tree_leaves(outputs) if t is not None and t.requires_grad)


@pytest.mark.parametrize("entry", [e for e in table().values() if e.differentiable], ids=lambda entry: entry.name)
def test_every_gradient_is_the_same_under_a_checkpoint(entry):
    """There, a backward can read its saved tensors only once."""
    compared = 0
    for sample in typical(entry, Make(torch.float64 if entry.float64 else torch.float32)):
        if not entry.wanting_gradients(sample):
            continue
        leaves = entry.leaves(sample)

        def loss(second_order, sample=sample, leaves=leaves):
            value = total(entry.op(**sample))
            if second_order and torch.is_tensor(value):
                return total(torch.autograd.grad(value, leaves, create_graph=True, allow_unused=True))
            return value

        for second_order in {False, entry.twice_differentiable}:
            if not torch.is_tensor(plain := loss(second_order)):
                continue  # nothing that it returns has a gradient
            again = checkpoint(loss, second_order, use_reentrant=False)
            expected, found = (torch.autograd.grad(t, leaves, materialize_grads=True) for t in (plain, again))
            assert all(map(same_bits, found, expected))
            compared += 1
    assert compared


def attention(q, v, **options):
    return bt.flash_attention(q[None, :, None], q[None, :, None], v[None, :, None], dropout_p=0.5, **options)[0, :, 0]


def packed_attention(q, v):
    offsets = torch.tensor([0, 3, TOKENS], dtype=torch.int32)
    return bt.flash_attention_varlen(q[:, None], q[:, None], v[:, None], offsets, offsets, 5, 5, dropout_p=0.5)[:, 0]


# Each is a random matrix times v.
RANDOM = {
    "attention": attention,
    "packed attention": packed_attention,
    "a key of the user's": lambda q, v: attention(q, v, rng=torch.randint(2**40, (3, 2))[1]),
    "a mask": lambda q, v: (bt.rand_bernoulli((TOKENS, TOKENS)) * q.exp()) @ v,
    "noise": lambda q, v: bt.randn((TOKENS, TOKENS)).sin() @ v,
    "a checkpoint": lambda q, v: checkpoint(attention, q, v, use_reentrant=False),
}


def assert_the_backward_sees_the_forwards_draw(function, backend):
    """With the identity for v, the result is the matrix itself."""
    compiled, results = torch.compile(function, backend=backend, fullgraph=True), []
    q, grad = torch.randn(2, TOKENS, TOKENS)
    for _ in range(2):
        v = torch.eye(TOKENS, requires_grad=True)
        results.append(matrix := compiled(q, v))
        torch.testing.assert_close(torch.autograd.grad(matrix, v, grad)[0], matrix.T @ grad)
    assert not torch.equal(*results)


@pytest.mark.parametrize("budget", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", RANDOM)
def test_a_random_key_is_kept_under_a_memory_budget(name, backend, budget):
    with torch._functorch.config.patch(activation_memory_budget=budget):
        assert_the_backward_sees_the_forwards_draw(RANDOM[name], backend)


@pytest.mark.parametrize(
    ("backend", "budget"), [("aot_eager", 0.0), pytest.param("inductor", 0.5, marks=pytest.mark.slow)]
)
def test_an_adapters_dropout_is_kept_too(backend, budget):
    layer = bt.nn.LoRALinear(torch.nn.Linear(64, 64, bias=False), 64, dropout=0.75)
    layer.load_state_dict({"base.weight": torch.zeros(64, 64), "down": torch.eye(64), "up": torch.eye(64)})
    x = torch.ones(32, 64, requires_grad=True)
    with torch._functorch.config.patch(activation_memory_budget=budget):
        (y := torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)(x)).sum().backward()
    assert torch.equal(x.grad, y) and y.unique().tolist() == [0, 4] and y.mean().item() == pytest.approx(1, abs=0.15)


def test_inductor_keeps_it_too():
    with torch._functorch.config.patch(activation_memory_budget=0.9):
        assert_the_backward_sees_the_forwards_draw(attention, "inductor")


@pytest.mark.skipif(not hasattr(torch.autograd.graph, "region_activation_memory_budget"), reason="this torch has none")
def test_a_regions_budget_keeps_the_key_or_is_refused():
    def within(budget):
        def function(q, v):
            with torch.autograd.graph.region_activation_memory_budget(budget):
                return attention(q, v)

        return function

    assert_the_backward_sees_the_forwards_draw(within(1e-9), "aot_eager")
    torch.compiler.reset()
    with pytest.raises(Exception, match="region_activation_memory_budget must be above 0"):
        assert_the_backward_sees_the_forwards_draw(within(0.0), "aot_eager")
