"""`linear_softmax_xent` over many tiles, against torch's loss on all the logits."""

import pytest
import torch
import torch.nn.functional as F

import brotensor_torch as bt
from benchmarks.memory import peak_bytes
from brotensor_torch._ops.loss import linear_xent
from tests.support.models import assert_near


@pytest.fixture
def narrow_tiles(monkeypatch):
    monkeypatch.setattr(linear_xent, "_TILE_ON_CPU", 1)


def head(rows=37, classes=1000, width=32):
    target = torch.randint(classes, (rows,)).index_fill(0, torch.arange(0, rows, 3), -100)
    return torch.randn(rows, width), torch.randn(classes, width) / 3, torch.randn(classes), target


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"label_smoothing": 0.1}, {"softcap": 3.0, "logit_scale": 0.7, "z_loss": 0.05}]
)
@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_any_weighting_of_the_rows_twice(narrow_tiles, trains, options, dtype, share):
    *inputs, target = head()
    inputs = [t.to(dtype).requires_grad_(trains or i == 0) for i, t in enumerate(inputs)]
    logits = F.linear(*(t.double() for t in inputs)) * options.get("logit_scale", 1)
    logits = 3 * (logits / 3).tanh() if "softcap" in options else logits
    expected = F.cross_entropy(logits, target, reduction="none", label_smoothing=options.get("label_smoothing", 0))
    expected = expected + options.get("z_loss", 0) * logits.logsumexp(1).square() * (target >= 0)
    found = bt.linear_softmax_xent(inputs[0], inputs[1], target, inputs[2], **options)
    assert_near(found.double(), expected, 1e-5)
    for _ in range(2):
        weights, wanted = torch.randn(37), inputs if trains else inputs[:1]
        before = weights.clone()
        ours, theirs = (
            torch.autograd.grad(loss, wanted, weights, retain_graph=True) for loss in (found, expected.float())
        )
        assert torch.equal(weights, before)
        for mine, other in zip(ours, theirs, strict=True):
            assert_near(mine, other, share)


@pytest.mark.parametrize("qtype", ["float", "Q4_0", "int8"])
def test_a_frozen_head_of_any_type_with_a_tile_of_classes_hidden(narrow_tiles, qtype):
    x, weight, bias, target = head()
    bias[:256], target[(target >= 0) & (target < 256)] = -torch.inf, 999
    layer = bt.nn.PackedLinear.from_float(torch.nn.Linear(32, 1000), qtype) if qtype != "float" else None
    packed = {"weight": layer.packed, "scales": layer.scales} if layer else {"weight": weight}
    found = bt.linear_softmax_xent(x.requires_grad_(), target=target, bias=bias, qtype=qtype, **packed).sum()
    expected = F.cross_entropy(
        F.linear(x, layer.weight.dequantize() if layer else weight, bias), target, reduction="sum"
    )
    assert_near(found, expected)
    assert_near(*(torch.autograd.grad(loss, x)[0] for loss in (found, expected)))


def test_a_confident_row_keeps_its_small_gradient_in_bfloat16():
    weight = torch.eye(8, dtype=torch.bfloat16)
    x, target = (9 * weight[:1]).requires_grad_(), torch.tensor([0])
    found = torch.autograd.grad(bt.linear_softmax_xent(x, weight, target).sum(), x)[0]
    assert_near(found, torch.autograd.grad(F.cross_entropy(x.double(), target), x)[0], 0.01)


def test_memory_does_not_grow_with_rows_times_classes():
    x, weight, _, target = head(1024, 32768, 16)
    x.requires_grad_(), weight.requires_grad_()
    assert peak_bytes(lambda: bt.linear_softmax_xent(x, weight, target).sum().backward()) < 4 * 1024 * 32768 / 6


@pytest.mark.parametrize(("trains", "products"), [(False, 2), (True, 4)])
def test_ignored_rows_and_a_frozen_head_cost_nothing(trains, products):
    x, weight, _, target = head()
    with torch.profiler.profile(record_shapes=True) as profile:
        bt.linear_softmax_xent(x.requires_grad_(), weight.requires_grad_(trains), target).sum().backward()
    shapes = [
        event.input_shapes[:2]
        for event in profile.events()
        if event.name in ("brotensor::linear", "brotensor::_linear_forward")
    ]
    assert [a[0] * a[1] * b[0] for a, b in shapes] == [24 * 32 * 1000] * products
