"""Each derivative agrees with finite differences, and each that an op lacks raises."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from brotensor_torch._testing.compare import results, typical
from brotensor_torch._testing.entry import Make
from tests.support.table import PUBLIC, copy_of, each, first_sample


@each([entry for entry in PUBLIC if entry.differentiable and entry.float64 and not entry.straight_through])
def test_gradcheck(entry):
    for sample in typical(entry, Make(torch.float64)):
        inputs = entry.leaves(sample)

        def call(*tensors, sample=sample, inputs=inputs):
            given = dict(zip(inputs, tensors, strict=True))
            return tuple(results(entry, entry.op, tree_map_only(torch.Tensor, lambda t: given.get(t, t), sample)))

        assert torch.autograd.gradcheck(call, inputs, fast_mode=True)
        if entry.twice_differentiable:
            assert torch.autograd.gradgradcheck(call, inputs, fast_mode=True)


@each([entry for entry in PUBLIC if entry.differentiable and not entry.twice_differentiable])
def test_a_second_derivative_raises(entry):
    sample = first_sample(entry)
    x = sample[entry.differentiable[0]].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no derivative"):
        torch.autograd.grad(results(entry, entry.op, sample)[0].square().sum(), x, create_graph=True)


def floating_arguments(sample):
    return [name for name, value in sample.items() if isinstance(value, torch.Tensor) and value.is_floating_point()]


@each([entry for entry in PUBLIC if floating_arguments(first_sample(entry))])
def test_a_missing_gradient_raises(entry):
    floats = floating_arguments(sample := first_sample(entry))
    returns_integers = not any(t.is_floating_point() for t in results(entry, entry.op, copy_of(sample)))
    for name in set(floats) - set(entry.differentiable):
        wanting = sample | {name: sample[name].clone().requires_grad_()}
        if returns_integers:
            assert not entry.op(**wanting).requires_grad
        else:
            with pytest.raises(NotImplementedError, match=f"{entry.function_name}: {name} requires a gradient"):
                entry.op(**wanting)

            def call(t, name=name):
                return results(entry, entry.op, copy_of(sample) | {name: t.clone()})[0].sum()

            with pytest.raises(NotImplementedError, match=f"{entry.function_name}: {name} requires a gradient"):
                torch.func.grad(call)(sample[name])
            with pytest.raises(NotImplementedError, match=f"{entry.function_name}: {name} has a tangent"):
                torch.func.jvp(call, (sample[name],), (sample[name],))
