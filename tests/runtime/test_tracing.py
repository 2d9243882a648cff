"""What ops do while torch.compile traces them. The single-pass ones give way to their references."""

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import brotensor_torch as bt
from tests.support.processes import python, run


def chain(x, weight):
    return bt.geglu(bt.tanh(bt.clamp(bt.silu(bt.add(bt.mul(x, weight), 1.0)), -0.2, 2.0)))


def our_ops_in(graph):
    return [str(node.target) for node in graph.nodes if str(node.target).startswith("brotensor.")]


def test_inductor_fuses_a_chain_into_one_loop_and_its_cache_knows_the_switch():
    x, weight = torch.randn(8, 64), torch.randn(64)
    for decomposed in (True, False):
        torch.compiler.reset()
        with bt.set_decompositions(decomposed):
            y, (code,) = run_and_get_code(torch.compile(chain, fullgraph=True), x, weight)
        torch.testing.assert_close(y, chain(x, weight))
        assert code.count(" = torch.ops.brotensor.") == (0 if decomposed else 6)
        assert code.count("async_compile.cpp_pybinding") == decomposed


@pytest.mark.parametrize("function", [bt.gelu, lambda x: torch.ops.brotensor.gelu(x)], ids=["function", "op"])
def test_a_compiled_function_follows_the_switch_and_compiles_once_for_each_value(function):
    compiled_graphs, ran = [], []

    def keep(module, inputs):
        compiled_graphs.append(ops := our_ops_in(module.graph))
        return make_boxed_func(lambda *args: ran.append(ops) or module(*args))

    compiled = torch.compile(function, backend=aot_autograd(fw_compiler=keep), fullgraph=True)
    for decomposed in (True, False, True, False):
        with bt.set_decompositions(decomposed):
            compiled(torch.randn(3))
    assert ran == [[], ["brotensor.gelu.default"]] * 2 and len(compiled_graphs) == 2


@pytest.mark.parametrize("decomposed", [True, False])
def test_the_backward_gives_way_too_and_other_ops_do_not(decomposed):
    graphs = []

    def keep(module, inputs):
        graphs.append(our_ops_in(module.graph))
        return make_boxed_func(module)

    x, weight = torch.randn(3, 8, requires_grad=True), torch.randn(8, requires_grad=True)
    with bt.set_decompositions(decomposed):
        torch.compile(lambda: bt.rms_norm(chain(x, weight)), backend=aot_autograd(fw_compiler=keep))().sum().backward()
    assert [all("rms_norm" in name for name in graph) and len(graph) == 1 for graph in graphs] == [decomposed] * 2


def test_an_exported_program_keeps_the_ops():
    class Block(torch.nn.Module):
        def forward(self, x):
            return bt.scale_(bt.gelu(bt.add(x, x)), 2.0)

    program = torch.export.export(Block(), (x := torch.randn(3, 8),))
    assert our_ops_in(program.graph) == ["brotensor.add.Tensor", "brotensor.gelu.default", "brotensor.scale_.default"]
    functional = program.run_decompositions()
    assert our_ops_in(functional.graph) == ["brotensor.add.Tensor", "brotensor.gelu.default"]
    assert torch.equal(functional.module()(x), Block()(x))


@pytest.mark.parametrize("dynamic", [False, True])
def test_results_keep_their_dtype_layout_and_edge_cases(dynamic):
    def calls(image, x):
        views = bt.relu(x.T).view(-1), bt.cast(x, x.dtype)
        return bt.add(image, image[:1, :, :1, :1]), bt.gelu(x), bt.gelu_exact(x), bt.threshold_u8(x, 0.1), *views

    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    x = torch.tensor([[0.1, 10, torch.finfo(torch.bfloat16).max], [torch.nan, -10, 1]], dtype=torch.bfloat16).repeat(
        1, 9
    )
    for ours, eager in zip(
        torch.compile(calls, fullgraph=True, dynamic=dynamic)(image, x), calls(image, x), strict=True
    ):
        torch.testing.assert_close(ours, eager, equal_nan=True, check_stride=True)
        assert ours.data_ptr() != x.data_ptr()


@pytest.mark.parametrize("decomposed", [True, False])
def test_a_write_to_a_slice_at_a_symbolic_offset_is_right_or_raises(decomposed):
    stack, x = torch.zeros(4, 3, 5), torch.randn(3, 5)
    compiled = torch.compile(lambda stack, x: bt.add_(stack[2], x).sum(), fullgraph=True, dynamic=True)
    with bt.set_decompositions(decomposed):
        if decomposed:
            compiled(stack, x)
        else:
            with pytest.raises(Exception, match="self is written, so it must not be a view at a symbolic offset"):
                compiled(stack, x)
    assert torch.equal(stack[2], x * decomposed) and not stack[[0, 1, 3]].any()


def test_the_switch_is_restored_and_refuses_other_values():
    tag = torch.compiler.config.cache_key_tag
    with bt.set_decompositions(False), bt.set_decompositions(False):
        assert torch.compiler.config.cache_key_tag != tag
    assert torch.compiler.config.cache_key_tag == tag and bt._runtime.tracing._decomposing
    with pytest.raises(TypeError, match="enabled must be True or False, got 'off'"):
        bt.set_decompositions("off")


def test_the_environment_sets_the_switch():
    assert python("import brotensor_torch as bt; print(bt._runtime.tracing._decomposing)", BROTENSOR_DECOMPOSE="0") == [
        "False"
    ]
    assert "must be 0 or 1, got 'no'" in run("-c", "import brotensor_torch", BROTENSOR_DECOMPOSE="no").stderr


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
