"""The machinery that every op shares."""

import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import brotensor_torch as bt
from brotensor_torch._runtime import fallback as _fallback
from brotensor_torch._testing.compare import same_bits
from tests.support.backends import ALL, INSTRUCTION_SETS
from tests.support.processes import python


def test_importing_stays_light():
    added = python(
        "import sys, torch; before = set(sys.modules); import brotensor_torch; print(*set(sys.modules) - before)"
    )
    assert "brotensor_torch" in added
    assert not [name for name in added if name.startswith(("torch._dynamo", "torch._inductor", "sympy", "setuptools"))]


def test_aten_cpu_capability_is_honoured():
    code = "import torch, brotensor_torch; print(torch.ops._brotensor.instruction_set())"
    assert python(code, ATEN_CPU_CAPABILITY="default")[0].lower() == INSTRUCTION_SETS[0].name


def test_no_python_runs_when_no_gradient_is_wanted():
    x, weight, calls = torch.randn(1, 8), torch.randn(8, requires_grad=True), []
    op = torch.ops.brotensor.rms_norm.default._op
    with torch.no_grad():
        sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
        op(x, weight)
        sys.setprofile(None)
    assert calls == []


def test_changing_a_saved_tensor_makes_backward_raise():
    cache, weight, new = torch.randn(1, 4, 1, 8), torch.randn(8, requires_grad=True), torch.randn(1, 1, 1, 8)
    y = bt.rms_norm(cache, weight)
    bt.kv_cache_append(new, new, cache, torch.empty_like(cache), 0)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_an_inference_tensor_is_written_only_in_inference_mode():
    new = torch.ones(1, 1, 1, 8)
    with torch.inference_mode():
        k, v = torch.zeros(1, 2, 1, 8), torch.zeros(1, 2, 1, 8)
        bt.kv_cache_append(new, new, k, v, 0)
    with pytest.raises(RuntimeError, match="k_cache is an inference tensor"):
        bt.kv_cache_append(new, new, k, v, 1)
    assert k.sum() == 8


def test_a_dual_tensor_raises_in_an_op_with_no_derivative():
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="self has a tangent"):
        bt.mul_(torch.autograd.forward_ad.make_dual(torch.randn(4), torch.randn(4)), 2)


def test_none_for_a_tensor_and_sparse_tensors_are_refused():
    with pytest.raises(RuntimeError, match="linear: weight must be a tensor, got None"):
        bt.linear(torch.randn(2, 2), None)
    with pytest.raises(RuntimeError, match="linear: weight must be a dense tensor"):
        bt.linear(torch.randn(2, 2), torch.eye(2).to_sparse())


def test_two_half_types_do_not_mix():
    with pytest.raises(RuntimeError, match="weight must be bfloat16 or float32 beside bfloat16 x, got float16"):
        bt.rms_norm(torch.randn(4).bfloat16(), torch.randn(4).half())


def converted(t, dtype, on):
    source, targets = t.to(on.device).view(1, 1, 1, -1), torch.empty(2, 1, 1, 1, len(t), dtype=dtype, device=on.device)
    with on.active():
        bt.kv_cache_append(source, source, *targets, 0)
    return targets[0].flatten().cpu()


@pytest.mark.parametrize("on", ALL, ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_half_conversions_are_torchs_for_every_value_and_tie(on, dtype):
    every = torch.arange(-(2**15), 2**15).short().view(dtype)
    middles = ((every[:-1].double() + every[1:].double()) / 2).float()
    floats = torch.cat([every.float(), middles, middles.nextafter(2 * middles), middles.nextafter(0 * middles)])
    floats = torch.cat([floats, torch.tensor([65519.9, 65520, 1e10, 3.4e38, 1e-10])])
    for source, target in ((every, torch.float32), (floats, dtype)):
        ours, theirs = converted(source, target, on), source.to(target)
        assert torch.equal(ours.isnan(), theirs.isnan())
        assert same_bits(ours[~ours.isnan()], theirs[~theirs.isnan()])


@given(st.lists(st.integers(1, 3), min_size=4, max_size=4), *[st.lists(st.integers(0, 40), min_size=5, max_size=5)] * 2)
def test_overlap_is_found_exactly(shape, first, second):
    memory, addresses, new = torch.zeros(400), torch.arange(400), torch.ones(shape)
    cells = torch.cat([addresses.as_strided(shape, strides, offset).flatten() for offset, *strides in (first, second)])
    k, v = (memory.as_strided(shape, strides, offset) for offset, *strides in (first, second))
    if len(cells.unique()) == len(cells):
        bt.kv_cache_append(new, new, k, v, 0)
        assert memory.sum() == len(cells)
    else:
        with pytest.raises(RuntimeError, match="must not share memory"):
            bt.kv_cache_append(new, new, k, v, 0)


def test_python_threads_can_call_at_once():
    inputs, weight = torch.randn(8, 40, 300), torch.randn(200, 300)

    def work(x):
        return bt.rms_norm(bt.linear(x, weight, None, "silu"))

    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(work, inputs), map(work, inputs)))


def test_a_device_with_no_kernels_warns_once_and_runs_the_reference(monkeypatch):
    from torch._lazy import ts_backend

    ts_backend.init()
    x = torch.randn(3, 8, requires_grad=True)

    def gated(t):
        return bt.swiglu(t, t.cos()).cpu()

    with pytest.raises(RuntimeError, match=r"BROTENSOR_STRICT=1 forbids .* no kernels for lazy devices"):
        gated(x.to("lazy"))

    monkeypatch.delenv("BROTENSOR_STRICT")
    monkeypatch.setattr(_fallback, "_warned", set())
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        y = gated(x.to("lazy"))
        (gradient,) = torch.autograd.grad(y.sin().sum(), x)
    assert ["no kernels for lazy devices" in str(warning.message) for warning in caught] == [True]
    torch.testing.assert_close(y, gated(x))
    torch.testing.assert_close(gradient, *torch.autograd.grad(gated(x).sin().sum(), x))
    with pytest.raises(RuntimeError, match="swiglu: other must have shape"):
        bt.swiglu(x.to("lazy"), torch.ones(2, device="lazy"))
