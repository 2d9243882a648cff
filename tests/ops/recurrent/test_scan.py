"""The scans, through mamba-ssm's signatures, against transformers' own functions."""

import pytest
import torch
from transformers.models.mamba import modeling_mamba
from transformers.models.mamba2 import modeling_mamba2

import brotensor_torch as bt
from benchmarks.memory import peak_bytes
from brotensor_torch.compat import mamba_ssm
from tests.support.models import assert_near


def drawn(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_alike(ours, theirs, inputs):
    upstream = [torch.randn_like(t) for t in theirs]
    gradients = [torch.autograd.grad(results, inputs, upstream, retain_graph=True) for results in (ours, theirs)]
    for mine, other in zip((*ours, *gradients[0]), (*theirs, *gradients[1]), strict=True):
        assert_near(mine, other, 1e-4)


def test_selective_scan_fn():
    inputs = u, dt, A, B, C, D, z, bias = drawn(
        (2, 20, 50), (2, 20, 50), (20, 6), (2, 6, 50), (2, 6, 50), 20, (2, 20, 50), 20
    )
    arguments = u, dt, -A.exp(), B, C, D, z, bias, True, True
    assert_alike(mamba_ssm.selective_scan_fn(*arguments), modeling_mamba.mamba_selective_scan(*arguments), inputs)


@pytest.mark.parametrize("size", [5, 80])
def test_mamba_chunk_scan_combined(size):
    shapes = (2, 100, 4, size), (2, 100, 4), 4, (2, 100, 2, 12), (2, 100, 2, 12), 4, 4, (2, 4, size, 12)
    inputs = x, dt, A, B, C, D, bias, state = drawn(*shapes)
    arguments = x, dt, -(A - 2).exp(), B, C, 16
    options = {
        "D": D,
        "dt_bias": bias,
        "initial_states": state,
        "dt_softplus": True,
        "dt_limit": (0.1, 2.0),
        "return_final_states": True,
    }
    assert_alike(
        mamba_ssm.mamba_chunk_scan_combined(*arguments, **options),
        modeling_mamba2.mamba2_chunk_scan(*arguments, **options),
        inputs,
    )


@torch.no_grad()
def test_selective_state_update_on_chosen_rows():
    state, x, dt, A, B, C, D, z = drawn((3, 20, 6), (2, 20), (2, 20), (20, 6), (2, 6), (2, 6), 20, (2, 20))
    rows, before = torch.tensor([2, 0]), state.clone()
    theirs = state[rows]
    expected = modeling_mamba.mamba_selective_state_update(theirs, x, dt, -A.exp(), B, C, D, z=z, dt_softplus=True)
    assert_near(mamba_ssm.selective_state_update(state, x, dt, -A.exp(), B, C, D, z, None, True, rows), expected)
    assert_near(state, before.index_copy(0, rows, theirs))


def test_packed_sequences_equal_separate_ones():
    inputs = x, dt, A, B, C = drawn((1, 90, 2, 5), (1, 90, 2), 2, (1, 90, 1, 4), (1, 90, 1, 4))
    numbers, parts = torch.tensor([[0] * 32 + [1] * 45 + [2] * 13]), [t.split([32, 45, 13], 1) for t in (x, dt, B, C)]
    apart = [bt.ssd_scan(x, dt, -(A - 3).exp(), B, C, dt_softplus=True) for x, dt, B, C in zip(*parts, strict=True)]
    together = bt.ssd_scan(x, dt, -(A - 3).exp(), B, C, dt_softplus=True, seq_idx=numbers)
    assert_alike(together, (torch.cat([y for y, _ in apart], 1), apart[-1][1]), inputs)


def test_the_backward_keeps_no_state_for_each_token():
    x, dt, A, B, C = drawn((1, 512, 64), (1, 512, 64), (64, 32), (1, 512, 1, 32), (1, 512, 1, 32))
    peak = peak_bytes(lambda: bt.selective_scan(x, dt.abs(), -A.abs(), B, C)[0].sum().backward())
    assert peak < 32 * x.nbytes / 2


def test_what_the_package_has_and_we_lack_is_refused():
    x, dt, A, B = drawn((1, 3, 2, 4), (1, 3, 2), 2, (1, 3, 1, 4))
    with pytest.raises(NotImplementedError, match="mamba_chunk_scan_combined: return_varlen_states"):
        mamba_ssm.mamba_chunk_scan_combined(x, dt, A, B, B, 8, return_varlen_states=True)
