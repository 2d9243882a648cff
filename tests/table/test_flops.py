"""What torch's `FlopCounterMode` counts for our ops."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.flop_counter import FlopCounterMode

import brotensor_torch as bt
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table


def flops(function, *args, backward=False):
    with FlopCounterMode(display=False) as counter, torch.set_grad_enabled(backward):
        result = function(*(t.requires_grad_() if backward else t for t in args))
        if backward:
            (result[0] if isinstance(result, tuple) else result).sum().backward()
    return counter.get_total_flops()


def lstm_by_hand(x, w_ih, w_hh, h):
    for step in x @ w_ih.T:
        h = (step + h @ w_hh.T)[:, :4].tanh()
    return h


@pytest.mark.parametrize(
    ("ours", "theirs", "shapes"),
    [
        (bt.linear, F.linear, [(2, 3, 5), (7, 5)]),
        (bt.matmul, torch.matmul, [(2, 3, 5), (2, 5, 7)]),
        (bt.conv1d, F.conv1d, [(2, 3, 9), (5, 3, 2)]),
        (bt.conv3d, F.conv3d, [(2, 3, 4, 5, 6), (5, 3, 2, 1, 3)]),
        (bt.conv_transpose2d, F.conv_transpose2d, [(2, 3, 4, 5), (3, 5, 2, 3)]),
        (bt.causal_conv1d, lambda x, w: F.conv1d(F.pad(x, (1, 0)), w), [(2, 3, 9), (5, 3, 2)]),
        (lambda x, w: bt.deform_conv2d(x, torch.zeros(2, 8, 3, 4), w), F.conv2d, [(2, 3, 4, 5), (5, 3, 2, 2)]),
        (lambda *t: bt.lstm(*t[:3], h0=t[3]), lstm_by_hand, [(3, 2, 5), (16, 5), (16, 4), (2, 4)]),
    ],
)
@pytest.mark.parametrize("backward", [False, True])
def test_they_equal_torchs(ours, theirs, shapes, backward):
    args = [torch.randn(shape) for shape in shapes]
    assert flops(ours, *args, backward=backward) == flops(theirs, *args, backward=backward) > 0


def test_quantised_weights_count_as_floats_do():
    x, weight = torch.randn(3, 32), torch.randn(5, 32)
    blocks, (bytes_, scales) = bt.gguf_quantize(weight, "Q8_0"), bt.quantize_int8(weight)
    assert flops(lambda x: bt.gguf_linear(x, blocks, "Q8_0"), x, backward=True) == 2 * (2 * 3 * 5 * 32)
    assert flops(bt.linear_int8w, x, bytes_, scales) == flops(bt.matmul_int8w, bytes_, scales, x.T) == 2 * 3 * 5 * 32


def test_attention_counts_each_pair_of_a_query_and_a_key():
    q, k, v = torch.randn(1, 5, 4, 8), torch.randn(1, 5, 2, 8), torch.randn(1, 5, 2, 6)
    assert flops(bt.flash_attention, q, k, v) == flops(bt.flash_attention_decode, q, k, v, 5) == 2 * 4 * 25 * (8 + 6)
    offsets = torch.tensor([0, 2, 5])
    assert flops(bt.flash_attention_varlen, q[0], k[0], v[0], offsets, offsets, 3, 3) == 2 * 4 * (4 + 9) * (8 + 6)


def test_a_composition_counts_as_its_parts():
    x, weight, down, up = torch.randn(3, 8), torch.randn(5, 8), torch.randn(2, 8), torch.randn(5, 2)
    assert flops(bt.lora_linear, x, weight, None, down, up) == 2 * 3 * (5 * 8 + 2 * 8 + 5 * 2)


@pytest.mark.parametrize(("trains_head", "products"), [(False, 2), (True, 4)])
def test_the_fused_loss_counts_the_products_that_it_takes(trains_head, products):
    x, target = torch.randn(3, 8, requires_grad=True), torch.tensor([0, 1, 2])
    weight = torch.randn(5, 8, requires_grad=trains_head)
    assert flops(bt.linear_softmax_xent, x.detach(), weight.detach(), target) == 2 * 3 * 5 * 8
    assert flops(lambda: bt.linear_softmax_xent(x, weight, target), backward=True) == products * 2 * 3 * 5 * 8


def test_every_op_that_registers_a_count_or_benchmarks_flops_is_counted():
    registered = FlopCounterMode(display=False).flop_registry
    for entry in table().values():
        if entry.op.overloadpacket in registered or any(benchmark.flops for benchmark in entry.benchmarks):
            sample = next(iter(entry.samples(Make(torch.float32))))
            assert flops(lambda entry=entry, sample=sample: entry.op(**sample)) > 0, entry.name
