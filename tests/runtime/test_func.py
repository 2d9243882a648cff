"""What `torch.func` needs beyond the op table: memory, randomness, autocast and the compiler."""

import pytest
import torch
from torch.func import grad, vmap
from torch.testing import assert_close

import brotensor_torch as bt
from benchmarks.memory import peak_bytes


def test_attention_keeps_its_linear_memory_and_makes_one_call():
    q, k, v = torch.randn(3, 4, 1, 2048, 1, 8)
    gradients = vmap(grad(lambda q, k, v: bt.flash_attention(q, k, v, causal=True).square().sum(), (0, 1, 2)))
    assert peak_bytes(lambda: gradients(q, k, v)) < 4 * 2048 * 2048 / 2
    with torch.profiler.profile() as profile:
        gradients(q, k, v)
    assert (
        sum(
            event.name == "brotensor::_attention_backward" and not event.cpu_parent.name.startswith("brotensor::")
            for event in profile.events()
        )
        == 1
    )


def _drawn(x):
    return x + bt.randn((5,))


def _sampled(x):
    return bt.sample_logits(x.expand(64, 5))


def _dropped(x):
    q = x.new_ones(1, 16, 1, 8)
    return bt.flash_attention(q, q, q + x[0], dropout_p=0.5)


@pytest.mark.parametrize("function", [_drawn, _sampled, _dropped])
def test_random_ops_follow_vmaps_randomness(function):
    x = torch.zeros(2, 5)
    assert torch.equal(*vmap(function, randomness="same")(x))
    assert not torch.equal(*vmap(function, randomness="different")(x))
    with pytest.raises(RuntimeError, match="randomness"):
        vmap(function)(x)


def test_autocast():
    x, weight = torch.randn(3, 4, 8), torch.randn(5, 8)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(vmap(bt.linear, (0, None))(x, weight), bt.linear(x, weight))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_transform(backend):
    def loss(weight, x):
        return bt.swiglu(bt.rms_norm(bt.linear(x, weight), weight[0])).sin().sum()

    function, inputs = vmap(grad(loss), (None, 0)), (torch.randn(8, 8), torch.randn(3, 4, 8))
    assert_close(torch.compile(function, backend=backend, fullgraph=True)(*inputs), function(*inputs))


def test_an_argument_with_no_derivative_raises_from_an_outer_transform_too():
    x, sin = torch.randn(2, 1, 3, 1, 4), torch.randn(3, 2)

    def rotated(cos):
        return vmap(lambda x, cos: bt.rope_apply(x, cos, sin))(x, cos.expand(2, 3, 2)).sum()

    with pytest.raises(NotImplementedError, match="rope_apply: cos requires a gradient"):
        grad(rotated)(sin)
    with pytest.raises(NotImplementedError, match="rope_apply: cos has a tangent"):
        torch.func.jacfwd(rotated)(sin)


def test_a_bad_argument_or_index_is_named():
    with pytest.raises(RuntimeError, match=r"brotensor::modulate: scale must"):
        vmap(bt.modulate)(torch.ones(2, 1, 3, 4), torch.ones(2, 5), torch.ones(2, 4))
    with pytest.raises(RuntimeError, match="brotensor::gather_rows"):
        vmap(bt.gather_rows, (None, 0))(torch.ones(3, 2), torch.tensor([[0], [3]]))


def test_vmap_over_rows_is_one_call():
    with torch.profiler.profile() as profile:
        vmap(bt.rms_norm, (0, None))(torch.randn(50, 3, 8), torch.ones(8))
    assert sum(event.name == "brotensor::rms_norm" for event in profile.events()) < 10
