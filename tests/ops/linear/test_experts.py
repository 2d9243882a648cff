"""`moe_experts` against a loop over the experts."""

import pytest
import torch
import torch.nn.functional as F

import brotensor_torch as bt
from tests.support.models import assert_near


def layer(device="cpu", dtype=torch.float32):
    x, up, down = (torch.randn(shape, device=device).to(dtype) for shape in ((50, 32), (5, 48, 32), (5, 32, 24)))
    return x, torch.randint(3, (50, 2), device=device), torch.rand(50, 2, device=device), up / 4, down / 4


@pytest.mark.parametrize(("dtype", "share"), [(torch.float32, 1e-5), (torch.bfloat16, 0.02), (torch.float16, 0.003)])
def test_gpt_osss_clamped_gate(backend, dtype, share):
    x, experts, routing, up, down = layer(backend.device, dtype)
    expected = torch.zeros_like(x, dtype=torch.float32)
    for choice in range(2):
        z = (up[experts[:, choice]].float() @ x.float()[..., None])[..., 0]
        gate, value = z[:, ::2].clamp(max=0.7), z[:, 1::2].clamp(-0.7, 0.7)
        inner = gate * torch.sigmoid(1.702 * gate) * (value + 1)
        expected += routing[:, choice, None] * (down[experts[:, choice]].float() @ inner[..., None])[..., 0]
    found = bt.moe_experts(x, experts, routing, up, down, None, None, "quick_gelu", "interleaved", 0.7, 1.0)
    assert_near(found.float(), expected, share)


def test_experts_that_nobody_chose_are_not_read_and_get_zeros(backend):
    x, experts, routing, up, down = layer(backend.device)
    up[3:], down[3:], experts[0] = torch.nan, torch.nan, 5
    y = bt.moe_experts(x.requires_grad_(), experts, routing, up.requires_grad_(), down)
    y.sum().backward()
    assert y.isfinite().all() and not y[0].any() and x.grad.isfinite().all() and not up.grad[3:].any()
    gate, value = F.linear(x[1], up[experts[1, 0]]).chunk(2)
    alone = bt.moe_experts(x[1:2], experts[1:2, :1], torch.ones_like(routing[:1, :1]), up, down)
    assert_near(alone[0], F.linear(F.silu(gate) * value, down[experts[1, 0]]))


@pytest.mark.parametrize("wants_gradient", [False, True])
def test_an_index_out_of_range(wants_gradient):
    x, experts, *others = layer()
    with pytest.raises(RuntimeError, match="moe_experts: experts must be from 0 to 5, which means none, got 6"):
        bt.moe_experts(x.requires_grad_(wants_gradient), experts.fill_(6), *others)
