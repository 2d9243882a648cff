import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import brotensor_torch as bt
from brotensor_torch._ops.recurrent import reference as delta
from brotensor_torch._ops.recurrent.delta_cases import tokens
from brotensor_torch._testing.entry import Make, map_tensors
from brotensor_torch.compat import fla
from tests.support.backends import EMULATED, internal
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, with_gradients
from tests.support.processes import python


@pytest.mark.parametrize("repeats", [False, True], ids=["random keys", "one key throughout"])
def test_a_gpus_chunks_keep_the_state_far_closer_than_bfloat16s_rounding(repeats):
    sample = tokens(Make(torch.bfloat16), 300, sizes=(128, 16), l2norm_qk=True)
    sample["g"] /= 20  # a long memory
    if repeats:  # where inverting a chunk's triangle is at its worst
        sample["k"] = sample["k"][:, :1].expand_as(sample["k"])
    exact = bt.gated_delta_rule(**map_tensors(torch.Tensor.double, sample))[1]
    with EMULATED.active():
        internal.take_launched()
        state = bt.gated_delta_rule(**sample)[1]
        assert internal.take_launched() == ["DeltaChunked", "DeltaPrepare"]
    assert (state - exact).abs().max() < 5e-5 * exact.abs().max()


def operands(length, device="cpu", sequences=1):
    """q, k, v, g, beta and a state, with K != V and Hv > H."""
    make = Make(torch.float32, device)
    return [t.requires_grad_() for t in (*tokens(make, length, (2, 4), (12, 20)).values(), make(sequences, 4, 12, 20))]


def by_qwen(rule, q, k, v, g, beta, state):
    q, k = (t.repeat_interleave(2, 2) for t in (q, k))
    return rule(q, k, v, g, beta, initial_state=state, output_final_state=True, use_qk_l2norm_in_kernel=True)


@pytest.mark.parametrize("rule", [qwen.torch_chunk_gated_delta_rule, qwen.torch_recurrent_gated_delta_rule])
def test_it_and_its_reference_are_qwens(backend, rule):
    inputs = operands(70, backend.device)
    for function in (bt.gated_delta_rule, delta.gated_delta_rule):
        assert_same_function(function(*inputs, l2norm_qk=True), by_qwen(rule, *inputs), inputs)


@torch.no_grad()
@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 1025])
def test_prefill_and_steps_equal_one_call(backend, length):
    *sequence, first = operands(length + 3, backend.device)
    o, state = bt.gated_delta_rule(*(t[:, :length] for t in sequence), first)
    steps = [bt.gated_delta_rule_step(*(t[:, i, None] for t in sequence), state) for i in range(length, length + 3)]
    assert_close((torch.cat([o, *steps], 1), state), bt.gated_delta_rule(*sequence, first))


@pytest.mark.parametrize("decay", [-20.0, -1e4, 0.0])
def test_any_steady_decay_equals_the_recurrence(backend, decay):
    inputs = operands(130, backend.device)
    inputs[3] = torch.full_like(inputs[3], decay).requires_grad_()
    theirs = by_qwen(qwen.torch_recurrent_gated_delta_rule, *inputs)
    assert_same_function(bt.gated_delta_rule(*inputs, l2norm_qk=True), theirs, inputs)


def test_packed_sequences_equal_separate_runs(backend):
    inputs = *sequence, first = operands(110, backend.device, sequences=4)
    offsets = [0, 37, 37, 38, 104]
    parts = [
        bt.gated_delta_rule(*(t[:, offsets[i] : offsets[i + 1]] for t in sequence), first[i, None]) for i in range(4)
    ]
    theirs = F.pad(torch.cat([o for o, _ in parts], 1), (0, 0, 0, 0, 0, 6)), torch.cat([state for _, state in parts])
    assert_same_function(bt.gated_delta_rule(*inputs, torch.tensor(offsets, device=backend.device)), theirs, inputs)


@torch.no_grad()
@pytest.mark.parametrize("which", range(5))
def test_a_nan_does_not_travel_back_in_time(backend, which):
    inputs = operands(20, backend.device)
    expected = bt.gated_delta_rule(*inputs)[0][:, :11]
    inputs[which][:, 11] = torch.nan
    assert torch.equal(bt.gated_delta_rule(*inputs)[0][:, :11], expected)


def test_the_state_alone_can_give_the_gradient(backend):
    inputs = operands(9, backend.device)
    ours, theirs = (f(*inputs)[1] for f in (bt.gated_delta_rule, delta.gated_delta_rule))
    assert_close(with_gradients(ours, inputs[1:]), with_gradients(theirs, inputs[1:]))


def test_the_backward_keeps_no_state_for_each_token():
    code = """if True:
        import torch, brotensor_torch as bt
        from tests.support.processes import peak_bytes
        def run(n):
            q, k, v = (torch.randn(1, n, 1, 128, requires_grad=True) for _ in range(3))
            bt.gated_delta_rule(q, k, v, -torch.rand(1, n, 1), torch.rand(1, n, 1), l2norm_qk=True)[0].sum().backward()
            return peak_bytes()
        before = run(64)
        print(run(8192) - before)
    """
    assert 0 < int(*python(code)) < 8192 * 128 * 128 * 4 / 8


def test_autocast_leaves_the_gates_and_the_state_in_float32():
    *sequence, state = (t.detach() for t in operands(3))
    expected = bt.gated_delta_rule(*(t.bfloat16() for t in sequence[:3]), *sequence[3:], state)
    with torch.autocast("cpu"):
        assert_close(bt.gated_delta_rule(*sequence, state), expected, rtol=0, atol=0)
        assert_close((bt.gated_delta_rule_step(*sequence, state), state), expected, rtol=0, atol=0)


FLA = pytest.mark.parametrize("function", [fla.chunk_gated_delta_rule, fla.fused_recurrent_gated_delta_rule])


@FLA
def test_flas_functions_take_raw_gates_and_turned_states_in_one_graph(function):
    q, k, v, g, beta, state = operands(9, sequences=2)
    A_log, dt_bias, offsets = torch.randn(4, requires_grad=True), torch.randn(4), torch.tensor([0, 4, 9])
    options = {"use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias, "cu_seqlens": offsets, "scale": 0.3}
    options |= dict.fromkeys(("use_beta_sigmoid_in_kernel", "allow_neg_eigval", "state_v_first"), True)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    ours = compiled(q, k, v, g=g, beta=beta, initial_state=state.mT, output_final_state=True, **options)
    o, last = bt.gated_delta_rule(
        q, k, v, -A_log.exp() * F.softplus(g + dt_bias), 2 * beta.sigmoid(), state, offsets, 0.3
    )
    assert_same_function(ours, (o, last.mT), [q, k, v, g, beta, state, A_log])


@FLA
def test_flas_functions_take_qwens_call(function):
    inputs = operands(9)

    def rule(q, k, v, g, beta, **options):
        return function(q, k, v, g=g, beta=beta, **options)

    assert_same_function(by_qwen(rule, *inputs), by_qwen(qwen.torch_chunk_gated_delta_rule, *inputs), inputs)
    assert rule(*inputs[:5])[1] is None


def test_without_gates_the_recurrent_function_is_the_plain_delta_rule():
    q, k, v, g, *_ = operands(5)
    assert_close(fla.fused_recurrent_gated_delta_rule(q, k, v)[0], bt.gated_delta_rule(q, k, v, 0 * g, 0 * g + 1)[0])


@pytest.mark.parametrize(
    ("function", "name", "value"),
    [
        *((fla.chunk_gated_delta_rule, name, True) for name in ("return_intermediate_states", "disable_recompute")),
        *((fla.chunk_gated_delta_rule, name, torch.ones(1)) for name in ("chunk_indices", "cp_context", "A_log")),
        (fla.chunk_gated_delta_rule, "chunk_size", 48),
        (fla.chunk_gated_delta_rule, "head_first", True),
        *((fla.fused_recurrent_gated_delta_rule, name, torch.ones(1)) for name in ("gk", "gv", "dt_bias", "misspelt")),
        (fla.fused_recurrent_gated_delta_rule, "allow_neg_eigval", True),
    ],
)
def test_an_option_that_would_do_nothing_is_refused_by_name(function, name, value):
    q, k, v, g, beta, _ = operands(2)
    with pytest.raises(RuntimeError, match=f"^brotensor::{function.__name__}: {name} (is not supported|needs|must be)"):
        function(q, k, v, g=g, beta=beta, **{name: value})


def test_flas_signatures():
    assert_expected_inline(
        "\n".join(" ".join(inspect.signature(getattr(fla, n)).parameters) for n in fla.__all__),
        """\
q k v g beta scale initial_state output_final_state use_qk_l2norm_in_kernel use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens cu_seqlens_cpu chunk_indices cp_context return_intermediate_states disable_recompute use_graph max_num_seqs kwargs
q k v g gk gv beta scale initial_state output_final_state use_qk_l2norm_in_kernel use_gate_in_kernel A_log dt_bias use_beta_sigmoid_in_kernel allow_neg_eigval state_v_first cu_seqlens kwargs""",
    )


def test_contracts():
    assert_expected_inline(
        contract("gated_delta_rule") + "\n" + contract("gated_delta_rule_step"),
        """\
brotensor::gated_delta_rule(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor? initial_state=None, Tensor? cu_seqlens=None, float? scale=None, bool l2norm_qk=False) -> (Tensor, Tensor)
q must be [B, T, H, K], got shape [7, 2, 6]
q must have at least one head and one feature, got shape [1, 7, 0, 6]
k must have shape [1, 7, 2, 6], got [1, 7, 2, 5]
v must have shape [1, 7, 4, 5], got [1, 6, 4, 5]
v must have a multiple of q's 2 heads, got 3
g must have shape [1, 7, 4], got [1, 7, 2]
beta must be float32, float16 or bfloat16 beside float32 q, got int64
scale must be finite, got nan
initial_state must have shape [3, 4, 6, 5], got [1, 4, 6, 5]
cu_seqlens must be int32 or int64, got float32
cu_seqlens needs a batch of 1, got 2
cu_seqlens must rise from 0 to at most the length 7, got 1 at index 0
cu_seqlens must rise from 0 to at most the length 7, got 2 at index 2
cu_seqlens must rise from 0 to at most the length 7, got 8 at index 3
brotensor::gated_delta_rule_step(Tensor q, Tensor k, Tensor v, Tensor g, Tensor beta, Tensor(a!) state, float? scale=None, bool l2norm_qk=False) -> Tensor
q must be [B, T, H, K], got shape [7, 2, 6]
q must have at least one head and one feature, got shape [1, 7, 0, 6]
k must have shape [1, 7, 2, 6], got [1, 7, 2, 5]
v must have shape [1, 7, 4, 5], got [1, 6, 4, 5]
v must have a multiple of q's 2 heads, got 3
g must have shape [1, 7, 4], got [1, 7, 2]
beta must be float32, float16 or bfloat16 beside float32 q, got int64
scale must be finite, got nan
state must have shape [1, 4, 6, 5], got [1, 4, 5, 6]
state must be float32, got bfloat16
state is written, so its elements must not share memory, got strides [0, 0, 5, 1]
state is written, so it must not share memory with v""",
    )
