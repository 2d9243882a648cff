"""`fused_linear` against torch's layers."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import brotensor_torch as bt


@pytest.mark.parametrize("rows", [1, 40])
def test_a_gated_mlp_is_two_calls(backend, rows):
    x, gain = torch.randn(rows, 64, device=backend.device), torch.randn(64, device=backend.device)
    gate, up, down = (torch.randn(shape, device=backend.device) / 8 for shape in ((96, 64), (96, 64), (64, 96)))
    normed = F.rms_norm(x, (64,), gain, 1e-6)
    inner = bt.fused_linear(x, [gate, up], norm_weight=gain, activation="silu", gated=True)
    wanted = x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)
    assert_close(bt.fused_linear(inner, [down], residual=x), wanted)


def test_int8_activations_are_those_of_gguf_linear():
    x, blocks = torch.randn(3, 256), [bt.gguf_quantize(torch.randn(40, 256), qtype) for qtype in ("Q4_K", "Q8_0")]
    wanted = torch.cat([bt.gguf_linear(x, *part, None, True) for part in zip(blocks, ("Q4_K", "Q8_0"), strict=True)], 1)
    assert torch.equal(bt.fused_linear(x, blocks, "Q4_K Q8_0", int8_activations=True), wanted)


def test_refusals_name_it_also_when_a_gradient_is_wanted():
    x, (codes, scales) = torch.randn(2, 8, requires_grad=True), bt.quantize_int8(torch.randn(4, 8))
    with pytest.raises(RuntimeError, match=r"fused_linear: weights must have rows of 8 values, got shape \[4, 7\]"):
        bt.fused_linear(x, [torch.ones(4, 7)])
    with pytest.raises(NotImplementedError, match="fused_linear: scales requires a gradient"):
        bt.fused_linear(x, [codes], "int8", [scales.requires_grad_()])
    with pytest.raises(TypeError, match="fused_linear: weights must be a list"):
        bt.fused_linear(x, torch.ones(4, 8))
