"""The op table under opcheck and torch.compile.

Tracing with dynamic shapes is slow, so each typical sample is traced once: a public op's first by Inductor, with the
rest of its family; its others by Dynamo and AOTAutograd; and a private op's by opcheck.
"""

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._testing.compare import results, typical
from brotensor_torch._testing.entry import Make, map_tensors, tensors_in
from tests.support.backends import CPU, HARDWARE
from tests.support.table import ENTRIES, PUBLIC, copy_of, each

DEVICES = pytest.mark.parametrize("device", [on.device for on in (CPU, *HARDWARE)])


def outcome(function, entries, samples):
    """By the name of each op, what its call returns and writes, and its gradients."""
    samples = copy_of(samples)
    leaves = [entry.leaves(sample) for entry, sample in zip(entries, samples, strict=True)]
    outputs = [tensors_in(returned) for returned in function(samples)]
    if losses := [t.sin().sum() for t in tensors_in(outputs) if t.requires_grad]:
        sum(losses).backward()
    return {
        entry.name: {"results": found, "gradients": [t.grad for t in own], "arguments": tensors_in(sample)}
        for entry, sample, found, own in zip(entries, samples, outputs, leaves, strict=True)
    }


def mark_activations_dynamic(samples):
    """The batch and the length or channels, as in a model, whose weights and options are constants."""
    for t in tensors_in(samples):
        if t.dim() > 2:
            torch._dynamo.maybe_mark_dynamic(t, (0, 1))


def assert_compiles(entries, samples, compiler, all_dynamic=True):
    ops, written = [entry.op for entry in entries], [entry.written for entry in entries]

    def calls(samples):
        each_call = zip(ops, written, samples, strict=True)
        return [(op(**sample), [sample[name] for name in names]) for op, names, sample in each_call]

    compiled = torch.compile(calls, backend=compiler, fullgraph=True, dynamic=all_dynamic or None)

    def traced(samples):
        if not all_dynamic:
            mark_activations_dynamic(samples)
        return compiled(samples)

    torch.testing.assert_close(outcome(traced, entries, samples), outcome(calls, entries, samples), equal_nan=True)


def each_both_ways(entries):
    """An op that gives way to its reference is also tried with that switched off, or its kernels would not be."""
    cases = [
        pytest.param(entry, decomposed, id=entry.name + "-decomposed" * decomposed)
        for entry in entries
        for decomposed in (False, True)[: 1 + (entry.record.fusible)]
    ]
    return pytest.mark.parametrize(("entry", "decomposed"), cases)


def assert_opcheck_passes(entry, device, *checks):
    for sample in typical(entry, Make(torch.float32, device)):
        # opcheck takes NaN in an input for a change to it.
        entry.leaves(sample := copy_of(map_tensors(torch.nan_to_num, sample)))
        named = {a.name: sample.get(a.name, a.default_value) for a in entry.op._schema.arguments}
        arguments = tuple(named.pop(a.name) for a in entry.op._schema.arguments if not a.kwarg_only)
        assert set(torch.library.opcheck(entry.op, arguments, named, test_utils=checks).values()) == {"SUCCESS"}


@DEVICES
@each(ENTRIES)
def test_opcheck_of_the_schema_the_registrations_and_the_fake_kernel(entry, device):
    assert_opcheck_passes(entry, device, "test_schema", "test_autograd_registration", "test_faketensor")


@DEVICES
@each_both_ways([entry for entry in ENTRIES if entry not in PUBLIC])
def test_opcheck_traces_a_private_op(entry, decomposed, device):
    with bt.set_decompositions(decomposed):
        assert_opcheck_passes(entry, device, "test_aot_dispatch_dynamic")


@DEVICES
@pytest.mark.parametrize(
    ("family", "decomposed"),
    sorted({(e.family, on) for e in PUBLIC if not e.composed for on in (False, e.record.fusible)}),
)
def test_inductor_compiles_the_first_samples_in_one_graph(family, decomposed, device):
    entries = [entry for entry in PUBLIC if entry.family == family and (entry.record.fusible or not decomposed)]
    entries = [entry for entry in entries if not entry.composed]
    samples = [next(typical(entry, Make(torch.float32, device))) for entry in entries]
    with bt.set_decompositions(decomposed):
        assert_compiles(entries, samples, "inductor")


@DEVICES
@pytest.mark.parametrize("family", sorted({entry.family for entry in PUBLIC if entry.composed}))
def test_inductor_compiles_the_compositions(family, device):
    """With symbolic head counts Inductor spends minutes in SymPy. Below, all their samples have every size dynamic."""
    entries = [entry for entry in PUBLIC if entry.family == family and entry.composed]
    samples = [next(typical(entry, Make(torch.float32, device))) for entry in entries]
    assert_compiles(entries, samples, "inductor", all_dynamic=False)


@DEVICES
@each_both_ways([entry for entry in PUBLIC if entry.composed or len([*typical(entry, Make(torch.float32))]) > 1])
def test_each_other_sample_compiles_in_one_graph(entry, decomposed, device):
    with bt.set_decompositions(decomposed):
        for sample in [*typical(entry, Make(torch.float32, device))][0 if entry.composed else 1 :]:
            assert_compiles([entry], [sample], "aot_eager")


if torch.cuda.is_available():

    @pytest.mark.parametrize("device", ["cuda"])
    @each(PUBLIC)
    def test_cuda_graphs_capture_it_on_their_own_stream(entry, device):
        for sample in typical(entry, Make(torch.float16, device)):
            expected, graph = results(entry, entry.op, copy_of(sample)), torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                actual = results(entry, entry.op, sample)
            graph.replay()
            torch.testing.assert_close(actual, expected)
