"""The op table under opcheck, torch.compile and torch.export."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves

import brotensor_torch as bt
from brotensor_torch._runtime.library import written_arguments
from brotensor_torch._runtime.tracing import FUSIBLE
from brotensor_torch._testing.compare import results, typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import CPU, HARDWARE
from tests.support.table import ENTRIES, PUBLIC, copy_of, each

DEVICES = pytest.mark.parametrize("device", [on.device for on in (CPU, *HARDWARE)])


def wanting_gradients(entry, sample):
    sample = copy_of(sample)
    return sample, entry.leaves(sample)


def outcome(function, entries, samples):
    """All that some calls return and write, and the gradients."""
    samples, leaves = zip(*map(wanting_gradients, entries, samples), strict=True)
    outputs = [t for t in tree_leaves(function(samples)) if t is not None]
    if leaves := tree_leaves(leaves):
        return outputs, torch.autograd.grad(sum(t.sin().sum() for t in outputs if t.requires_grad), leaves)
    return outputs, samples


def assert_compiles(entries, samples, compiler):
    ops, written = [entry.op for entry in entries], [written_arguments(entry.op) for entry in entries]

    def calls(samples):
        returned = [op(**sample) for op, sample in zip(ops, samples, strict=True)]
        return returned, [[sample[name] for name in names] for names, sample in zip(written, samples, strict=True)]

    compiled = torch.compile(calls, backend=compiler, fullgraph=True, dynamic=True)
    actual, expected = (tree_leaves(outcome(f, entries, samples)) for f in (compiled, calls))
    for a, b in zip(actual, expected, strict=True):
        if isinstance(a, torch.Tensor):
            torch.testing.assert_close(a, b, equal_nan=True)


def each_both_ways(entries):
    """An op that gives way to its reference is also tried with that switched off, or its kernels would not be."""
    cases = [
        pytest.param(entry, decomposed, id=entry.name + "-decomposed" * decomposed)
        for entry in entries
        for decomposed in (False, True)[: 1 + (entry.op in FUSIBLE)]
    ]
    return pytest.mark.parametrize(("entry", "decomposed"), cases)


@DEVICES
@each_both_ways(ENTRIES)
def test_opcheck(entry, decomposed, device):
    # The other checks never meet the rule.
    only = {"test_utils": "test_aot_dispatch_dynamic"} if decomposed else {}
    for sample in typical(entry, Make(torch.float32, device)):
        # opcheck takes NaN in an input for a change to it.
        sample = {name: t.nan_to_num() if isinstance(t, torch.Tensor) else t for name, t in sample.items()}
        sample, _ = wanting_gradients(entry, sample)
        named = {a.name: sample.get(a.name, a.default_value) for a in entry.op._schema.arguments}
        arguments = tuple(named.pop(a.name) for a in entry.op._schema.arguments if not a.kwarg_only)
        with bt.set_decompositions(decomposed):
            assert set(torch.library.opcheck(entry.op, arguments, named, **only).values()) == {"SUCCESS"}


@each_both_ways(PUBLIC)
def test_one_graph_with_dynamic_shapes(entry, decomposed):
    with bt.set_decompositions(decomposed):
        for sample in typical(entry, Make(torch.float32)):
            assert_compiles([entry], [sample], "aot_eager")


@DEVICES
@pytest.mark.parametrize(
    ("family", "decomposed"), sorted({(e.family, on) for e in PUBLIC for on in (False, e.op in FUSIBLE)})
)
def test_inductor(family, decomposed, device):
    entries = [entry for entry in PUBLIC if entry.family == family and (entry.op in FUSIBLE or not decomposed)]
    samples = [next(iter(entry.samples(Make(torch.float32, device)))) for entry in entries]
    with bt.set_decompositions(decomposed):
        assert_compiles(entries, samples, "inductor")


@pytest.mark.parametrize("dynamic", [False, True])
def test_appending_to_a_slice_of_stacked_caches_is_right_or_raises(dynamic):
    def append(new, k_caches, v_caches, start):
        torch.ops.brotensor.kv_cache_append(new, new, k_caches[1], v_caches[1], start)

    new, k, v = torch.randn(2, 3, 4, 8), torch.zeros(5, 2, 7, 4, 8), torch.zeros(5, 2, 7, 4, 8)
    compiled = torch.compile(append, fullgraph=True, dynamic=dynamic)
    if dynamic:
        with pytest.raises(Exception, match="k_cache is written, so it must not be a view at a symbolic offset"):
            compiled(new, k, v, torch.tensor([2, 2]))
        assert not k.any()
    else:
        compiled(new, k, v, torch.tensor([2, 2]))
        assert torch.equal(k[1, :, 2:5], new) and k.count_nonzero() == new.numel() and torch.equal(k, v)


def test_plain_numbers_do_not_recompile_at_each_step():
    def step(q, k, v, length):
        bt.kv_cache_append(q, q, k, v, length)
        return bt.flash_attention_decode(q, k, v, length + 1)

    q, k, v, counter = torch.randn(1, 1, 2, 8), *torch.randn(2, 1, 16, 2, 8), CompileCounterWithBackend("aot_eager")
    k, v, compiled = k.clone(), v.clone(), torch.compile(step, backend=counter, fullgraph=True)
    for length in range(2, 12):
        torch.testing.assert_close(compiled(q, k, v, length), step(q, k.clone(), v.clone(), length))
    assert counter.frame_count <= 2


def test_an_exported_program_holds_only_public_ops():
    class Block(torch.nn.Linear):
        def forward(self, x):
            return bt.swiglu(bt.linear(bt.rms_norm(x, self.bias), self.weight, None, "gelu"))

    block = Block(8, 8)
    program = torch.export.export(block, (torch.randn(3, 8),), dynamic_shapes=({0: torch.export.Dim("rows")},))
    calls = [str(node.target) for node in program.graph.nodes if node.op == "call_function"]
    assert calls == [f"brotensor.{name}.default" for name in ("rms_norm", "linear", "swiglu")]
    x = torch.randn(5, 8)
    assert torch.equal(program.module()(x), block(x))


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
