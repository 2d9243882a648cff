"""Every op under `torch.func` and forward mode, against ordinary autograd on its kernels and against loops."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jacfwd, jacrev, jvp, vjp, vmap

from brotensor_torch._testing.compare import results, typical
from brotensor_torch._testing.entry import Make, map_tensors, tensors_in
from tests.support.models import ops_of
from tests.support.table import PUBLIC, copy_of, each, first_sample

DIFFERENTIABLE = [entry for entry in PUBLIC if entry.differentiable]


def near_for(entry, sample):
    """Compares to a share of the largest value. A half tensor in the call has its gradient and its tangent rounded."""
    tensors = tensors_in([sample, results(entry, entry.op, copy_of(sample))])
    share = max([1e-4, *(2 * torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point())])

    def assert_near(ours, theirs):
        for mine, other in zip(tensors_in(ours), tensors_in(theirs), strict=True):
            is_rounded = other.numel() and other.is_floating_point()
            size = max(other.nan_to_num(0, 0, 0).abs().max().item(), 1) if is_rounded else 0
            torch.testing.assert_close(mine, other, rtol=0, atol=share * size, equal_nan=True)

    return assert_near


def as_function(entry, sample):
    """The differentiable tensors, and a function of them that is not linear in the results."""
    inputs = tuple(t for _, t in entry.wanting_gradients(sample))

    def function(*tensors):
        given = dict(zip(map(id, inputs), tensors, strict=True))
        found = results(entry, entry.op, map_tensors(lambda t: given.get(id(t), t), sample))
        return tuple(t for t in found if t.is_floating_point())

    return inputs, lambda *tensors: sum(t.float().nan_to_num(0, 0, 0).sin().sum() for t in function(*tensors))


def by_autograd(loss, inputs, create_graph=False):
    leaves = [t.detach().requires_grad_() for t in inputs]
    return leaves, torch.autograd.grad(loss(*leaves), leaves, create_graph=create_graph, materialize_grads=True)


def dot(first, second):
    return sum((a.float() * b).sum() for a, b in zip(first, second, strict=True))


@each(DIFFERENTIABLE)
def test_first_derivatives(entry):
    for sample in typical(entry, make := Make(torch.float32)):
        sample.pop("int8_activations", None)  # which forward mode does not round
        (inputs, loss), assert_near = as_function(entry, sample), near_for(entry, sample)
        everything, expected = tuple(range(len(inputs))), by_autograd(loss, inputs)[1]
        value, pull_back = vjp(loss, *inputs)
        assert_near([value, pull_back(torch.ones(()))], [loss(*inputs), expected])
        assert_near(jacrev(loss, everything)(*inputs), expected)

        tangents = tuple(make(*t.shape, dtype=t.dtype) for t in inputs)
        slope = dot(expected, tangents)
        assert_near(jvp(loss, inputs, tangents), [value, slope])
        along = jacfwd(lambda step: loss(*(t + step * d for t, d in zip(inputs, tangents, strict=True))))  # noqa: B023
        assert_near(along(torch.zeros(())), slope)
        with forward_ad.dual_level():
            assert_near(forward_ad.unpack_dual(loss(*map(forward_ad.make_dual, inputs, tangents))).tangent, slope)


@each(DIFFERENTIABLE)
def test_second_derivatives(entry):
    """Forward over reverse, as in `hessian`, and reverse over reverse. One follows the reference, and one may not."""
    sample = first_sample(entry)
    (inputs, loss), assert_near = as_function(entry, sample), near_for(entry, sample)
    gradient, make = grad(loss, tuple(range(len(inputs)))), Make(torch.float32)
    tangents = tuple(make(*t.shape, dtype=t.dtype) for t in inputs)
    expected = jvp(gradient, inputs, tangents)[1]
    assert_near(vjp(gradient, *inputs)[1](tangents), expected)
    curvature = torch.func.hessian(lambda step: loss(*(t + step * d for t, d in zip(inputs, tangents, strict=True))))
    assert_near(curvature(torch.zeros(())), dot(expected, tangents))
    is_packed = any(t.element_size() == 1 and t.dtype != torch.bool for t in tensors_in(sample))
    if entry.twice_differentiable and not is_packed:
        leaves, first = by_autograd(loss, inputs, create_graph=True)
        assert_near(torch.autograd.grad(dot(first, tangents), leaves, materialize_grads=True), expected)


@each(DIFFERENTIABLE)
def test_gradients_of_each_sample(entry):
    sample = first_sample(entry)
    (inputs, loss), assert_near = as_function(entry, sample), near_for(entry, sample)
    for varied in {0, len(inputs) - 1}:
        samples = [(*inputs[:varied], inputs[varied] * factor, *inputs[varied + 1 :]) for factor in (1, 0.5, 0.75)]
        stacked = [torch.stack([each[i] for each in samples], -1) if i == varied else t for i, t in enumerate(inputs)]
        dims = tuple(-1 if i == varied else None for i in range(len(inputs)))
        expected = [torch.stack(each) for each in zip(*(by_autograd(loss, each)[1] for each in samples), strict=True)]
        assert_near(vmap(grad(loss, tuple(range(len(inputs)))), dims)(*stacked), expected)
        assert_near(vmap(grad(loss, varied), dims)(*stacked), expected[varied])
        # And ordinary autograd, through vmap.
        assert_near(
            by_autograd(lambda *t, dims=dims: vmap(loss, dims)(*t).sum(), stacked)[1][varied].movedim(-1, 0),
            expected[varied],
        )


@each([entry for entry in PUBLIC if tensors_in(first_sample(entry))])
def test_vmap_over_each_argument_equals_a_loop(entry):
    sample = first_sample(entry)
    assert_near = near_for(entry, sample)
    for name in (name for name, value in sample.items() if isinstance(value, torch.Tensor)):
        first = sample[name]
        stacked = torch.stack([first, first * 0.5 if first.is_floating_point() else first])

        def call(t, name=name):
            return results(entry, entry.op, copy_of(sample) | {name: t})

        if entry.written:
            with pytest.raises(NotImplementedError, match=f"{entry.function_name}: .* is written in place"):
                vmap(call)(stacked)
        else:
            assert_near(vmap(call)(stacked), [torch.stack(each) for each in zip(*map(call, stacked), strict=True)])


ON_KERNELS = "rms_norm add_rms_norm layer_norm gated_rms_norm group_norm swiglu geglu geglu_exact linear softmax_xent "
ON_KERNELS += "softmax_xent_segments linear_softmax_xent mse bce_with_logits flash_attention flash_attention_varlen"


@each([entry for entry in DIFFERENTIABLE if entry.name in ON_KERNELS.split()])
def test_kernels_are_kept_under_grad_and_vmap(entry):
    (first, *others), loss = as_function(entry, first_sample(entry))
    expected = {name for name in ops_of(lambda: by_autograd(loss, [first, *others])) if name.startswith("brotensor::")}
    ran = ops_of(lambda: vmap(lambda t: grad(loss)(t, *others))(torch.stack([first, first])))
    assert {name for name in expected if "backward" in name and "activation" not in name} <= ran
    assert not ran & {"aten::rsqrt", "aten::mm", "aten::bmm", "aten::_softmax"}
