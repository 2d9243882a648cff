import torch
import torch.nn.functional as F
from transformers.models.gemma2.modeling_gemma2 import Gemma2RMSNorm

import brotensor_torch as bt
from brotensor_torch._ops.norm import reference as norm
from tests.support.contract import assert_expected_inline, contract


def test_the_reference_is_torchs_and_gemmas():
    x, residual, gemma = torch.randn(3, 20), torch.randn(3, 20), Gemma2RMSNorm(20, eps=0.1)
    weight = gemma.weight.detach().normal_()
    torch.testing.assert_close(norm.rms_norm(x, weight, 0.1), F.rms_norm(x, [20], weight, 0.1))
    torch.testing.assert_close(norm.add_rms_norm(x, residual, weight, 0.1, 1.0), (gemma(x + residual), x + residual))


def test_a_long_row_keeps_its_accuracy(backend):
    x = torch.rand(1, 1 << 20) + 1
    torch.testing.assert_close(
        bt.rms_norm(x.to(backend.device)).cpu(), norm.rms_norm(x.double()).float(), rtol=1e-6, atol=0
    )


def test_either_result_alone_has_its_gradient(backend):
    x, residual, weight = (
        torch.randn(shape, device=backend.device, requires_grad=True) for shape in ((3, 9), (3, 9), 9)
    )
    for i in (0, 1):
        ours, theirs = (f(x, residual, weight)[i].square().sum() for f in (bt.add_rms_norm, norm.add_rms_norm))
        gradients = (
            torch.autograd.grad(loss, (x, residual, weight), materialize_grads=True) for loss in (ours, theirs)
        )
        torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_autocast_keeps_a_float32_residual_stream():
    x, residual = torch.randn(2, 8).bfloat16(), torch.randn(2, 8)
    with torch.autocast("cpu"):
        assert torch.equal(bt.add_rms_norm(x, residual)[1], x + residual)
        assert bt.rms_norm(x, torch.ones(8)).dtype == bt.add_rms_norm(x, x)[1].dtype == torch.bfloat16


def test_rms_norm_contract():
    assert_expected_inline(
        contract("rms_norm"),
        """\
brotensor::rms_norm(Tensor x, Tensor? weight=None, float eps=9.9999999999999995e-07, float weight_offset=0.) -> Tensor
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
weight must have shape [19], got [18]
weight must have shape [19], got [1, 19]
weight must be float32, float16 or bfloat16 beside float32 x, got int64
weight_offset needs a weight to be added to, got 1
weight_offset must be finite, got inf
eps must be finite and at least 0, got -1
eps must be finite and at least 0, got nan""",
    )


def test_add_rms_norm_contract():
    assert_expected_inline(
        contract("add_rms_norm"),
        """\
brotensor::add_rms_norm(Tensor x, Tensor residual, Tensor? weight=None, float eps=9.9999999999999995e-07, float weight_offset=0.) -> (Tensor, Tensor)
x must have at least one dimension, got shape []
x must be float32, float16, bfloat16 or float64, got int64
weight must have shape [19], got [18]
weight must have shape [19], got [1, 19]
weight must be float32, float16 or bfloat16 beside float32 x, got int64
weight_offset needs a weight to be added to, got 1
weight_offset must be finite, got inf
eps must be finite and at least 0, got -1
eps must be finite and at least 0, got nan
residual must have shape [2, 3, 19], got [3, 19]
residual must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )


def test_l2_norm_is_qwens(backend):
    from transformers.models.qwen3_5.modeling_qwen3_5 import l2norm

    x = torch.randn(4, 3, 20).index_fill(0, torch.tensor(1), 0).to(backend.device)
    torch.testing.assert_close(bt.l2_norm(x), l2norm(x))


def test_l2_norm_contract():
    assert_expected_inline(
        contract("l2_norm"),
        """\
brotensor::l2_norm(Tensor x, float eps=9.9999999999999995e-07) -> Tensor
x must have at least one dimension, got shape []
eps must be finite and at least 0, got -1""",
    )
