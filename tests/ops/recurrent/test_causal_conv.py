import inspect

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

import brotensor_torch as bt
from brotensor_torch._ops.recurrent import reference as causal_conv
from brotensor_torch.compat import causal_conv1d as compat
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

LAYOUTS = pytest.mark.parametrize("lay", [torch.clone, lambda x: x.mT.contiguous().mT], ids=["first", "last"])


@LAYOUTS
def test_it_and_its_reference_are_qwens(backend, lay):
    inputs = x, weight, bias = leaves((2, 10, 40), (10, 4), (10,), device=backend.device)
    for function in (bt.causal_conv1d, causal_conv.causal_conv1d):
        dilated = torch.nn.functional.pad(weight[..., None], (0, 2)).flatten(1)[
            :, :-2
        ]  # transformers 5.17 cannot dilate
        theirs = qwen.causal_conv1d_fn(x, dilated, bias, "silu"), x[..., -9:]
        ours = function(lay(x), weight, bias, "silu", 3)
        assert_same_function(ours, theirs, inputs)
    assert bt.causal_conv1d(lay(x), weight)[0].stride() == lay(x).stride()


def test_a_grouped_weight_is_conv1ds(backend):
    inputs = x, weight, bias, state = leaves((2, 6, 9), (4, 3, 3), (4,), (2, 6, 5), device=backend.device)
    for function in (bt.causal_conv1d, causal_conv.causal_conv1d):
        theirs = F.conv1d(torch.cat([state[..., 1:], x], 2), weight, bias, dilation=2, groups=2), x[..., -4:]
        assert_same_function(function(x, weight, bias, "none", 2, state), theirs, inputs)


@torch.no_grad()
@LAYOUTS
@pytest.mark.parametrize("length", [0, 1, 63, 64, 65, 1025])
def test_prefill_and_steps_equal_one_call(backend, lay, length):
    x, weight, bias = leaves((2, 9, length + 7), (9, 4), (9,), device=backend.device)
    y, state = bt.causal_conv1d(lay(x[..., :length]), weight, bias, "silu")
    steps = [bt.causal_conv1d_update(x[..., length + i], state, weight, bias, "silu")[..., None] for i in range(2)]
    steps.append(bt.causal_conv1d_update(lay(x[..., length + 2 :]), state, weight, bias, "silu"))
    assert_close((torch.cat([y, *steps], 2), state), bt.causal_conv1d(x, weight, bias, "silu"))


@torch.no_grad()
@LAYOUTS
@pytest.mark.parametrize("shape", [(6, 7), (4, 3, 7)], ids=["depthwise", "grouped"])
def test_streaming_in_uneven_pieces_equals_one_call(backend, lay, shape):
    x, weight, bias = leaves((2, 6, 150), shape, shape[:1], device=backend.device)
    state = x.new_zeros(2, 6, 18)
    pieces = [
        bt.causal_conv1d_update(lay(piece), state, weight, bias, dilation=3)
        for piece in x.split([1, 5, 0, 17, 18, 19, 2, 88], 2)
    ]
    assert_close((torch.cat(pieces, 2), state), bt.causal_conv1d(x, weight, bias, dilation=3))


@LAYOUTS
def test_a_sequence_shorter_than_the_filter(backend, lay):
    inputs = x, weight, state = leaves((2, 5, 2), (5, 6), (2, 5, 5), device=backend.device)
    samples = torch.cat([state, x], 2)
    theirs = F.conv1d(samples, weight[:, None], groups=5), samples[..., 2:]
    assert_same_function(bt.causal_conv1d(lay(x), weight, initial_state=state), theirs, inputs)
    assert torch.equal(bt.causal_conv1d(lay(x), weight)[1], F.pad(x, (3, 0)))


@LAYOUTS
def test_packed_sequences_equal_separate_runs_and_padding_may_hold_nan(backend, lay):
    inputs = x, weight, bias = leaves((1, 9, 40), (9, 4), (9,), device=backend.device)
    lengths = [17, 1, 3, 17, 2]
    ids = torch.tensor([0, 1, -1, 2, 3]).repeat_interleave(torch.tensor(lengths))[None].to(backend.device)
    parts = [bt.causal_conv1d(part, weight, bias, "silu") for part in x.split(lengths, 2)]
    theirs = torch.cat([y for y, _ in parts], 2).masked_fill(ids < 0, 0), parts[-1][1]
    ours = bt.causal_conv1d(lay(x.masked_fill(ids < 0, torch.nan)), weight, bias, "silu", seq_idx=ids)
    assert_same_function(ours, theirs, inputs)


@torch.no_grad()
def test_autocast_does_not_lose_the_write_to_the_state():
    x, state, weight = leaves((1, 5), (1, 5, 3), (5, 4))
    with torch.autocast("cpu"):
        assert bt.causal_conv1d_update(x, state, weight).dtype == torch.bfloat16
    assert torch.equal(state[..., -1], x.bfloat16().float())


@torch.no_grad()
def test_the_packages_functions_in_one_graph():
    def stream(x, weight, bias, first, out):
        y, states = compat.causal_conv1d_fn(x[..., :-1], weight, bias, None, first, True, out, "swish")
        return torch.cat([y, compat.causal_conv1d_update(x[..., -1:], states, weight, bias, "silu")], 2)

    x, weight, bias, first, out = leaves((2, 5, 9), (5, 4), (5,), (2, 5, 3), (2, 5, 3))
    ours = torch.compile(stream, backend="aot_eager", fullgraph=True)(x, weight, bias, first, out)
    assert_close((ours, out), (qwen.causal_conv1d_update(x, first, weight, bias, "silu"), first))
    assert_close(compat.causal_conv1d_fn(x, weight), qwen.causal_conv1d_fn(x, weight))


@pytest.mark.parametrize("name", ["cache_seqlens", "conv_state_indices", "activation"])
def test_a_bad_option_is_refused_by_name(name):
    x, state, weight = torch.ones(1, 5), torch.zeros(1, 5, 3), torch.ones(5, 4)
    with pytest.raises(RuntimeError, match=f"^brotensor::causal_conv1d_update: {name} "):
        compat.causal_conv1d_update(x, state, weight, **{name: "relu" if name == "activation" else torch.zeros(1)})
    assert not state.any()


@pytest.mark.parametrize("length", [3, 7])
@pytest.mark.parametrize("indices", [None, [4, -1, 0], [-1, -1, -1]], ids=str)
@pytest.mark.parametrize("circular", [False, True])
def test_the_packages_update_on_circular_and_indexed_states(length, indices, circular):
    x, weight, states = torch.randn(3, 5, 20), torch.randn(5, 4), torch.zeros(6 if indices else 3, 5, length)
    rows, starts = torch.tensor(indices or [0, 1, 2], dtype=torch.int32), torch.tensor([0, 5, 100], dtype=torch.int32)
    is_real, update = rows >= 0, torch.compile(compat.causal_conv1d_update, backend="aot_eager", fullgraph=True)
    torch.compiler.reset()
    pieces = []
    for begin, end in ((0, 1), (1, 11), (11, 13), (13, 20)):
        options = starts + begin if circular else None, rows if indices else None
        function = update if begin == 11 else compat.causal_conv1d_update
        pieces.append(function(x[..., begin:end].squeeze(2), states, weight, None, "silu", *options).view(3, 5, -1))
    assert_close(torch.cat(pieces, 2), compat.causal_conv1d_fn(x, weight, activation="silu") * is_real[:, None, None])
    expected = torch.zeros_like(states)
    for sequence in is_real.nonzero()[:, 0]:
        expected[rows[sequence]] = x[sequence, :, -length:].roll(int(starts[sequence] + 20) * circular, 1)
    assert torch.equal(states, expected)


def test_an_index_past_the_states_changes_none():
    states, indices = torch.zeros(2, 5, 3), torch.tensor([0, 2], dtype=torch.int32)
    with pytest.raises(RuntimeError, match="conv_state_indices must name states of conv_state"):
        compat.causal_conv1d_update(torch.ones(2, 5), states, torch.ones(5, 4), conv_state_indices=indices)
    assert not states.any()


def test_the_packages_update_takes_a_layers_parameters_and_gives_no_gradient():
    inputs = leaves((2, 10), (2, 10, 3), (10, 4), (10,))
    copies = [t.detach().clone() for t in inputs]
    y = compat.causal_conv1d_update(*inputs, "silu")
    assert torch.equal(y, bt.causal_conv1d_update(*copies, "silu")) and not y.requires_grad
    assert torch.equal(inputs[1], copies[1]) and torch.equal(inputs[1][..., -1], inputs[0])


def test_the_packages_signatures():
    found = (" ".join(inspect.signature(getattr(compat, name)).parameters) for name in compat.__all__)
    assert_expected_inline(
        "\n".join(found),
        """\
x weight bias seq_idx initial_states return_final_states final_states_out activation
x conv_state weight bias activation cache_seqlens conv_state_indices""",
    )


def test_contracts():
    assert_expected_inline(
        contract("causal_conv1d") + "\n" + contract("causal_conv1d_update"),
        """\
brotensor::causal_conv1d(Tensor x, Tensor weight, Tensor? bias=None, str activation="none", int dilation=1, Tensor? initial_state=None, Tensor? seq_idx=None) -> (Tensor, Tensor)
x must be [B, C, T], got shape [6, 19]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 19], got shape [5, 3]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 19], got shape [6, 0]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 19], got shape [6, 4, 3]
weight must be float32, float16 or bfloat16 beside float32 x, got int64
bias must have shape [6], got [5]
activation must be none, relu, gelu, gelu_exact, silu or quick_gelu, got 'swish'
dilation must be between 1 and 2147483648, got 0
initial_state must be [2, 6, at least 4], got shape [2, 6, 3]
seq_idx must be int32 or int64, got float32
seq_idx must have shape [2, 19], got [19]
brotensor::causal_conv1d_update(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias=None, str activation="none", int dilation=1) -> Tensor
x must be [B, C] or [B, C, T], got shape [6]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 3], got shape [5, 3]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 3], got shape [6, 0]
weight must be [C, W] or [out, C / groups, W], with W at least 1, for x of shape [2, 6, 3], got shape [6, 4, 3]
weight must be float32, float16 or bfloat16 beside float32 x, got int64
bias must have shape [6], got [5]
activation must be none, relu, gelu, gelu_exact, silu or quick_gelu, got 'swish'
dilation must be between 1 and 2147483648, got 0
state must be [2, 6, at least 4], got shape [2, 6, 3]
state is written, so its elements must not share memory, got strides [0, 5, 1]
state is written, so it must not share memory with x""",
    )
