import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.loss import reference as loss
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves
from tests.support.processes import python

MODULES = pytest.mark.parametrize("module", [bt, loss])


@MODULES
@pytest.mark.parametrize("smoothing", [0.0, 0.2])
def test_cross_entropy_is_torchs(backend, module, smoothing):
    inputs = logits, soft = leaves((5, 37), (5, 37), device=backend.device)
    for target, wanted in (
        (torch.tensor([3, 36, -100, 0, 9], device=backend.device), inputs[:1]),
        (soft.softmax(1), inputs),
    ):
        theirs = F.cross_entropy(logits, target, reduction="none", label_smoothing=smoothing)
        ours = module.softmax_xent(logits, target, label_smoothing=smoothing)
        assert_close(ours, theirs)
        assert_close(*(torch.autograd.grad(y.square().sum(), wanted, retain_graph=True) for y in (ours, theirs)))


@MODULES
def test_the_others_are_torchs(backend, module):
    inputs = x, y = leaves((4, 3, 9), (4, 3, 9), device=backend.device)
    keep, weight = (torch.arange(9) % 4 > 0).to(backend.device), x.new_tensor(3.0)
    assert_same_function(module.softmax(x, keep), x.masked_fill(~keep, -torch.inf).softmax(2), [x])
    for reduction in ("mean", "sum", "none"):
        assert_same_function(module.mse(x, y, reduction), F.mse_loss(x, y, reduction=reduction), inputs)
    assert_same_function(module.mse(x, y, "per_sample"), (x - y).square().mean((1, 2)), inputs)
    theirs = F.binary_cross_entropy_with_logits(x, y.sigmoid(), reduction="none", pos_weight=weight)[..., keep].sum(2)
    assert_same_function(module.bce_with_logits(x, y.sigmoid(), keep, 3.0), theirs, inputs)
    theirs = sum(F.cross_entropy(x[..., a:b].mT, y[..., a:b].mT, reduction="none") for a, b in ((1, 4), (4, 8)))
    assert_same_function(module.softmax_xent_segments(x, y, [1, 4, 8]), theirs, inputs)


def test_a_mask_is_the_same_as_leaving_the_entries_out(backend):
    (logits,), target = leaves((3, 9), device=backend.device), torch.tensor([0, 2, 5], device=backend.device)
    ours = bt.softmax_xent(logits, target, torch.arange(9, device=backend.device) < 6, label_smoothing=0.3)
    assert_same_function(ours, F.cross_entropy(logits[:, :6], target, reduction="none", label_smoothing=0.3), [logits])


def test_each_row_is_weighted_by_its_own_upstream_gradient(backend):
    (logits,), target = leaves((2, 5), device=backend.device), torch.tensor([1, 3], device=backend.device)
    (found,) = torch.autograd.grad(bt.softmax_xent(logits, target), logits, logits.new_tensor([0, 1]))
    assert not found[0].any()
    assert_close(found[1], logits[1].softmax(0) - F.one_hot(target[1], 5))


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
def test_a_row_that_is_all_ignored_or_all_masked_gives_zero(backend, smoothing):
    logits = torch.full((2, 5), torch.nan, device=backend.device, requires_grad=True)
    target, none = torch.tensor([1, 1], device=backend.device), logits.new_zeros((), dtype=torch.bool)
    for found in (
        bt.softmax_xent(logits, target, None, 1, smoothing),
        bt.softmax_xent(logits, target, none, label_smoothing=smoothing),
        bt.softmax_xent(logits, logits, none, label_smoothing=smoothing),
        bt.softmax_xent_segments(logits, logits, [0, 2, 5], none),
        bt.bce_with_logits(logits, logits, none),
        bt.softmax(logits, none),
    ):
        assert not found.any() and not torch.autograd.grad(found.sum(), logits)[0].any()


def test_a_nan_that_is_kept_shows(backend):
    x = torch.zeros(2, 40, device=backend.device).index_fill(1, torch.tensor([33], device=backend.device), torch.nan)
    assert bt.softmax(x).isnan().all() and bt.softmax_xent(x, x.new_zeros(2, dtype=torch.int64)).isnan().all()


def test_a_confident_bce_keeps_its_relative_accuracy(backend):
    x = torch.linspace(5, 80, 50)[:, None]
    ours = bt.bce_with_logits(x.to(backend.device), torch.ones_like(x, device=backend.device))
    assert_close(ours.cpu(), F.softplus(-x.double()).float()[:, 0], rtol=1e-6, atol=0)


def test_the_peak_memory_of_cross_entropy_is_under_two_thirds_of_torchs():
    code = """if True:
        import torch, brotensor_torch as bt
        from tests.support.processes import peak_bytes
        def run(function, rows):
            logits = torch.randn(rows, 49152, requires_grad=True)
            function(logits, torch.zeros(rows, dtype=torch.int64)).sum().backward()
            return peak_bytes()
        before = [run(f, 1) for f in (bt.softmax_xent, torch.nn.functional.cross_entropy)][1]
        print(run(bt.softmax_xent, 512) - before, run(torch.nn.functional.cross_entropy, 512) - before)
    """
    ours, theirs = map(int, python(code))
    assert 0 < ours < theirs * 2 / 3


def test_contracts():
    names = "softmax", "softmax_xent", "softmax_xent_segments", "mse", "bce_with_logits"
    assert_expected_inline(
        "\n".join(map(contract, names)),
        """\
brotensor::softmax(Tensor x, Tensor? mask=None) -> Tensor
x must have at least one dimension, got shape []
mask must be bool, got float32
mask must broadcast to [2, 3, 19], got shape [2, 19]
brotensor::softmax_xent(Tensor logits, Tensor target, Tensor? mask=None, int ignore_index=-100, float label_smoothing=0.) -> Tensor
logits must have at least one dimension, got shape []
target must have shape [2, 3, 19], got [2, 3]
target must have shape [2, 3], got [6]
target must be int32 or int64, got bool
target must be a class or ignore_index, got 19 for 19 classes
target must be a class or ignore_index, got -1 for 19 classes
mask must be bool, got float32
mask must broadcast to [2, 3, 19], got shape [2, 19]
ignore_index needs a target of classes, got 0 beside probabilities
label_smoothing must be between 0 and 1, got 1.5
brotensor::softmax_xent_segments(Tensor logits, Tensor target, int[] offsets, Tensor? mask=None) -> Tensor
target must be float32, float16 or bfloat16 beside float32 logits, got int64
offsets must rise within the 19 columns, got []
offsets must rise within the 19 columns, got [-1, 4]
offsets must rise within the 19 columns, got [0, 5, 4]
offsets must rise within the 19 columns, got [0, 20]
brotensor::mse(Tensor prediction, Tensor target, str reduction="mean") -> Tensor
target must have shape [2, 3, 19], got [3, 19]
reduction must be mean, sum, none or per_sample, got 'batchmean'
brotensor::bce_with_logits(Tensor logits, Tensor target, Tensor? mask=None, float pos_weight=1.) -> Tensor
target must be float32, float16 or bfloat16 beside float32 logits, got int64
mask must be bool, got float32
mask must broadcast to [2, 3, 19], got shape [2, 19]
pos_weight must be finite, got inf""",
    )
