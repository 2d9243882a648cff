"""What every op in the table must do, on every back end."""

import re
from itertools import filterfalse

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import brotensor_torch
from brotensor_torch._runtime.library import all_ops, written_arguments
from brotensor_torch._testing.compare import (
    assert_close,
    check_sample,
    describe,
    is_unchanged,
    results,
    same_bits,
    typical,
)
from brotensor_torch._testing.entry import GPU_DTYPES, Make
from brotensor_torch._testing.layouts import LAYOUTS, broadcast
from brotensor_torch._testing.table import table
from tests.support.backends import (
    ALL,
    AS_CUDA,
    EMULATED,
    HARDWARE,
    INSTRUCTION_SETS,
    KINDS,
    MOCK_METAL,
    guard_bands,
    internal,
    route,
    threads,
)

ENTRIES = list(table().values())
PUBLIC = [entry for entry in ENTRIES if not entry.name.startswith("_")]


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def each_on(backends):
    cases = [
        pytest.param(entry, on, dtype, id=f"{entry.name}-{on}-{str(dtype).removeprefix('torch.')}")
        for entry in ENTRIES
        for on in backends
        for dtype in entry.dtypes(on.on_gpu)
    ]
    return pytest.mark.parametrize(("entry", "on", "dtype"), cases)


def copy_of(sample):
    return tree_map_only(torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), sample)


def test_every_registered_op_has_an_entry():
    assert {entry.op for entry in ENTRIES} == set(all_ops())


@each(PUBLIC)
def test_public_op_has_a_documented_function_and_a_benchmark(entry):
    function = getattr(brotensor_torch, entry.function_name)
    assert function.__doc__
    assert entry.benchmarks
    for sample in typical(entry, Make(torch.float32)):
        ours, theirs = (results(entry, f, copy_of(sample)) for f in (function, entry.op))
        assert all(same_bits(a, b) for a, b in zip(ours, theirs, strict=True))


@each_on(ALL)
def test_values_and_gradients(entry, on, dtype):
    with on.active(), guard_bands(), route("own"):
        for sample in entry.samples(Make(dtype, on.device)):
            check_sample(entry, sample, dtype, on.on_gpu)


@pytest.mark.parametrize("name", ["vendor", "automatic"])
@each([entry for entry in ENTRIES if entry.has_aten_route])
def test_other_routes(entry, name, backend):
    with guard_bands(), route(name):
        for dtype in entry.dtypes(backend.on_gpu):
            for sample in entry.samples(Make(dtype, backend.device)):
                check_sample(entry, sample, dtype, backend.on_gpu)


@each_on([*INSTRUCTION_SETS, EMULATED, *HARDWARE])
def test_any_strides(entry, on, dtype):
    written = written_arguments(entry.op)
    with on.active(), guard_bands(), route("own"):
        for layout in LAYOUTS:
            for sample in typical(entry, Make(dtype, on.device)):
                laid = {
                    name: value
                    if layout is broadcast and name in written
                    else tree_map_only(torch.Tensor, layout, value)
                    for name, value in sample.items()
                }
                expected = results(entry, entry.op, copy_of(laid))
                actual = check_sample(entry, laid, dtype, on.on_gpu)
                if entry.same_bits_for_any_strides:
                    assert all(map(same_bits, actual, expected)), f"{layout.__name__}: {describe(sample)}"


@each(ENTRIES)
def test_same_bits_on_any_number_of_threads(entry):
    def everything():
        for sample in filterfalse(entry.always_by_aten, entry.samples(make := Make(torch.float32))):
            leaves = entry.leaves(sample)
            outputs = results(entry, entry.op, sample)
            yield from outputs
            if leaves and outputs[0].is_floating_point():
                yield from torch.autograd.grad(outputs[0], leaves, make(*outputs[0].shape))

    with route("own"):
        with threads(1):
            alone = list(everything())
        with threads(3):
            assert all(same_bits(a, b) for a, b in zip(alone, everything(), strict=True))


@pytest.mark.parametrize("first", KINDS, ids=str)
@each(PUBLIC)
def test_deterministic_mode_gives_the_same_bits_in_either_order_of_gpu_threads(entry, first):
    def everything(on):
        with on.active(), route("own"):
            for sample in typical(entry, make := Make(torch.float32, on.device)):
                leaves, outputs = entry.leaves(sample), results(entry, entry.op, sample)
                yield from outputs
                if leaves and outputs[0].is_floating_point():
                    yield from torch.autograd.grad(outputs[0], leaves, make(*outputs[0].shape))

    torch.use_deterministic_algorithms(True)
    try:
        second = MOCK_METAL if first is EMULATED else first
        assert all(map(same_bits, list(everything(first)), list(everything(second))))
    finally:
        torch.use_deterministic_algorithms(False)


@each(ENTRIES)
def test_bad_input_is_named_and_nothing_is_written(entry, strict_backend):
    make = Make(torch.float32)
    first = next(iter(entry.samples(make)))
    op = re.escape(entry.function_name) if not entry.name.endswith("_forward") else r"\w+"
    for name, change in entry.bad(make):
        sample = first | change
        before = copy_of(sample)
        if strict_backend.on_gpu and entry.name in ("_embedding_backward", "scatter_rows_", "scatter_rows_add_"):
            op = r"\w+"  # a kernel reports in the name of the public op, out of place
        with pytest.raises(RuntimeError, match=rf"^brotensor::{op}: {name} \w"):
            entry.op(**sample)
        assert is_unchanged(sample, before)


def negative_view(t):
    """The same values, stored as their negatives."""
    return torch._neg_view(-t) if t.is_floating_point() else t


@each([entry for entry in ENTRIES if written_arguments(entry.op)])
def test_a_negative_view_is_read_and_never_written(entry):
    sample, written = next(iter(entry.samples(Make(torch.float32)))), written_arguments(entry.op)
    views = tree_map_only(torch.Tensor, negative_view, copy_of(sample))
    found = results(entry, entry.op, views | {name: copy_of(sample[name]) for name in written if name in sample})
    assert all(map(same_bits, found, results(entry, entry.op, copy_of(sample))))
    for name in written:
        if any(t.is_neg() for t in tree_leaves(views.get(name, []))):
            with pytest.raises(
                RuntimeError, match=f"^brotensor::{entry.function_name}: {name} is written, so .* negative"
            ):
                entry.op(**sample | {name: views[name]})
            assert is_unchanged(views[name], sample[name])
            conjugate = tree_map_only(torch.Tensor, lambda t: t.cfloat().conj(), sample[name])
            with pytest.raises(RuntimeError, match=f"^brotensor::{entry.function_name}: .*complex64"):
                entry.op(**sample | {name: conjugate})


@each([entry for entry in ENTRIES if sum("Tensor" in str(a.type) for a in entry.op._schema.arguments) > 1])
def test_each_tensor_must_be_on_the_same_device(entry):
    sample = next(iter(entry.samples(Make(torch.float32))))
    for name in [name for name, value in sample.items() if isinstance(value, torch.Tensor)]:
        with pytest.raises(RuntimeError, match=r"^brotensor::\w+: \w+ must be on (cpu|meta) like"):
            entry.op(**sample | {name: sample[name].to("meta")})


@each([entry for entry in ENTRIES if entry.name != "build_causal_mask_row"])  # which has no floating operand
def test_float64_is_refused_where_it_has_no_kernel(entry):
    on = EMULATED if entry.float64 else INSTRUCTION_SETS[-1]
    with (
        on.active(),
        pytest.raises(RuntimeError, match=r"must be float32, float16 or bfloat16( on a GPU)?, got float64"),
    ):
        entry.op(**next(iter(entry.samples(Make(torch.float64)))))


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
    sample = next(iter(entry.samples(Make(torch.float32))))
    x = sample[entry.differentiable[0]].requires_grad_()
    with pytest.raises(NotImplementedError, match="has no derivative"):
        torch.autograd.grad(results(entry, entry.op, sample)[0].square().sum(), x, create_graph=True)


@each(PUBLIC)
def test_a_missing_gradient_raises(entry):
    sample = next(iter(entry.samples(Make(torch.float32))))
    floats = [name for name, value in sample.items() if isinstance(value, torch.Tensor) and value.is_floating_point()]
    returns_integers = not any(t.is_floating_point() for t in results(entry, entry.op, copy_of(sample)))
    for name in set(floats) - set(entry.differentiable):
        wanting = sample | {name: sample[name].clone().requires_grad_()}
        if returns_integers:
            assert not entry.op(**wanting).requires_grad
        else:
            with pytest.raises(NotImplementedError, match=f"{entry.function_name}: {name} requires a gradient"):
                entry.op(**wanting)
    for name in floats:
        with pytest.raises(NotImplementedError, match=f"{entry.function_name}: {name} has a tangent"):
            torch.func.jvp(lambda t, name=name: entry.op(**sample | {name: t}), (sample[name],), (sample[name],))


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
@each([entry for entry in ENTRIES if not entry.composed])  # a composition's parts fall back
def test_the_fallback_runs_and_differentiates_the_reference(entry, monkeypatch):
    monkeypatch.delenv("BROTENSOR_STRICT")

    def fallback(**sample):
        return entry.op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, **sample)

    for dtype in GPU_DTYPES:
        for sample in typical(entry, Make(dtype)):
            with torch.inference_mode():
                pairs = zip(
                    results(entry, fallback, copy_of(sample)), results(entry, entry.op, copy_of(sample)), strict=True
                )
            for theirs, ours in pairs:
                assert theirs.dtype == ours.dtype
                if not entry.judge(sample, ours, theirs):
                    assert_close(theirs, ours, entry.name, dtype)


def test_every_gpu_kernel_is_launched_by_some_sample():
    internal.take_launched()
    with EMULATED.active(), route("own"):
        for entry in ENTRIES:
            for dtype in GPU_DTYPES:
                for sample in entry.samples(Make(dtype)):
                    entry.op(**sample)
    with AS_CUDA[0].active():
        for entry in ENTRIES:
            for sample in entry.samples(Make(torch.bfloat16)) if entry.has_aten_route else ():
                entry.op(**sample)
    ours = {name for name in internal.kernel_names() if not name.startswith("Probe") and "<User" not in name}
    assert set(internal.take_launched()) == ours
