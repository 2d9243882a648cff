import pytest
import torch
from torch.testing import assert_close
from transformers.models.dac.modeling_dac import Snake1d
from transformers.models.qwen2_5_omni import modeling_qwen2_5_omni as omni

import brotensor_torch as bt
from brotensor_torch._ops.audio import reference as vocoder
from tests.support.backends import ALL
from tests.support.contract import assert_expected_inline, contract
from tests.support.gradients import assert_same_function, leaves

EVERYWHERE = pytest.mark.parametrize("on", ALL, ids=str)


def shaken(module):
    for parameter in module.parameters():
        parameter.detach().add_(torch.randn_like(parameter) / 5)
    return module


def anti_aliased(channels, up=12, down=12):
    act = omni.Qwen2_5OmniSnakeBeta(channels)
    return shaken(omni.Qwen2_5OmniAntiAliasedActivation1d(act, up_kernel_size=up, down_kernel_size=down))


def test_snake_is_dacs(backend):
    theirs, (x,) = shaken(Snake1d(5)).to(backend.device), leaves((2, 5, 33), device=backend.device)
    for function in (bt.snake, vocoder.snake):
        assert_same_function(function(x, theirs.alpha.flatten()), theirs(x), [x, theirs.alpha])


@pytest.mark.parametrize(("up", "down", "length"), [(12, 12, 40), (12, 12, 1), (4, 7, 9), (9, 6, 9), (24, 11, 3)])
def test_filtered_snake_is_the_anti_aliased_activation(backend, up, down, length):
    theirs, (x,) = anti_aliased(3, up, down).to(backend.device), leaves((2, 3, length), device=backend.device)
    for taps in theirs.buffers():
        taps += torch.randn_like(taps) / 20  # so that a reversed filter would show
    for function in (bt.filtered_snake, vocoder.filtered_snake):
        ours = function(x, theirs.act.alpha.exp(), theirs.act.beta.exp(), *theirs.buffers())
        assert_same_function(ours, theirs(x), [x, *theirs.parameters()])


@EVERYWHERE
def test_snake_is_accurate_where_the_angle_is_1e4(on):
    alpha = torch.tensor([1e4, -3.3e3, 7.7e4])
    x, beta = ((1e4 / alpha[:, None]) * (1 + torch.randn(1, 3, 500) / 10)).requires_grad_(), torch.ones(3)
    exact = vocoder.snake(x.double(), alpha.double(), beta.double())
    with on.active():
        ours = bt.snake(*(t.to(on.device) for t in (x, alpha, beta))).cpu()
        slopes = [torch.autograd.grad(y.sum(), x)[0] / alpha[:, None] for y in (ours, exact)]
    assert_close(ours.double(), exact, rtol=0, atol=1e-6)
    assert_close(*slopes, rtol=0, atol=1e-6)
    assert (vocoder.snake(x, alpha, beta) - exact).abs().max() > 1e-4  # as plain float32 is off


@EVERYWHERE
def test_the_sine_stays_within_its_bounds_at_any_angle(on):
    x = torch.logspace(-3, 3, 500).view(1, 1, -1).repeat(1, 3, 1).to(on.device)
    with on.active():
        wave = bt.snake(x, x.new_tensor([1e7, 1e12, 1e30]), x.new_full((3,), 1e-3)) - x
    assert wave.min() >= 0 and 990 < wave.max() < 1000.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_an_alpha_of_zero_is_the_identity(backend, dtype):
    (x,) = leaves((2, 3, 20), device=backend.device, dtype=dtype)
    alpha, taps = x.new_zeros(3).requires_grad_(), x.new_full((4,), 0.25)
    y = bt.snake(x, alpha)
    assert torch.equal(y, x)
    grad_x, grad_alpha = torch.autograd.grad(y.sum(), (x, alpha))
    assert (grad_x == 1).all() and not grad_alpha.any()
    y = bt.filtered_snake(x, alpha, None, taps, taps)
    assert all(t.isfinite().all() for t in (y, *torch.autograd.grad(y.sum(), (x, alpha))))


def test_a_nan_reaches_only_as_far_as_the_filters(backend):
    theirs, x = anti_aliased(2).to(backend.device), torch.randn(1, 2, 1100, device=backend.device)
    x[0, 0, [0, 500, 1013]] = torch.nan
    ours = bt.filtered_snake(x, theirs.act.alpha.exp(), theirs.act.beta.exp(), *theirs.buffers())
    assert_close(ours, theirs(x), equal_nan=True)


def test_the_modules_load_transformers_state():
    x = torch.randn(2, 4, 30)
    for ours, theirs in (
        (bt.nn.Snake(4), shaken(Snake1d(4))),
        (bt.nn.Snake(4, beta=True, logscale=True), shaken(omni.Qwen2_5OmniSnakeBeta(4))),
        (bt.nn.FilteredSnake(4), anti_aliased(4)),
        *((bt.nn.FilteredSnake(4, taps=taps), anti_aliased(4, taps, taps)) for taps in (4, 7, 9, 24)),
    ):
        ours.load_state_dict(state := theirs.state_dict())
        assert_close(ours(x), theirs(x))
        assert state.keys() == theirs.state_dict().keys()
        ours(x).sum().backward()
        assert all(parameter.grad.any() for parameter in ours.parameters())


def test_a_module_made_on_meta_loads_its_filters_too():
    theirs, x = anti_aliased(4), torch.randn(2, 4, 30)
    assigned, emptied = (bt.nn.FilteredSnake(4, device="meta") for _ in range(2))
    assigned.load_state_dict(theirs.state_dict(), assign=True)
    emptied.to_empty(device="cpu").load_state_dict(theirs.state_dict())
    assert_close((assigned(x), emptied(x)), (theirs(x),) * 2)


def test_the_stored_format():
    def stored(module):
        return {key: [round(value, 5) for value in t.tolist()] for key, t in module.state_dict().items()}

    assert stored(bt.nn.Snake(2)) == {"alpha": [1, 1]}
    assert stored(bt.nn.Snake(2, beta=True, logscale=True)) == {"alpha": [0, 0], "beta": [0, 0]}
    taps = [0.00203, 0.00939, -0.02554, -0.05766, 0.12857, 0.44321]
    filters = dict.fromkeys(("up_filter", "down_filter"), taps + taps[::-1])
    assert stored(bt.nn.FilteredSnake(1)) == {"act.alpha": [0], "act.beta": [0], **filters}
    own = {"act.alpha": torch.ones(1), "up_filter": torch.ones(4), "down_filter": torch.arange(4.0)}
    (module := bt.nn.FilteredSnake(1, beta=False, taps=4)).load_state_dict(own)
    assert_close(dict(module.state_dict()), own)


def test_the_modules_compile_and_take_half_activations():
    model, x = shaken(torch.nn.Sequential(bt.nn.Snake(3), bt.nn.FilteredSnake(3))), torch.randn(2, 3, 40)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    assert_same_function(compiled(x), model(x), list(model.parameters()))
    assert_close(model(x.bfloat16()), model(x).bfloat16(), rtol=0, atol=0.06)
    assert model.bfloat16()(x.bfloat16()).dtype == torch.bfloat16


@pytest.mark.parametrize("options", [{"channels": -1}, {"beta": 0.5}, {"logscale": None}, {"taps": 3}])
def test_the_modules_refuse_bad_arguments(options):
    with pytest.raises((ValueError, TypeError), match=f"Snake: {next(iter(options))} must be"):
        bt.nn.FilteredSnake(**{"channels": 2} | options)


def test_contracts():
    assert_expected_inline(
        contract("snake") + "\n" + contract("filtered_snake"),
        """\
brotensor::snake(Tensor x, Tensor alpha, Tensor? beta=None) -> Tensor
x must be [N, C, L], got shape [3, 19]
x must be float32, float16, bfloat16 or float64, got int64
alpha must have shape [3], got [1, 3, 1]
alpha must be float32, float16 or bfloat16 beside float32 x, got float64
beta must have shape [3], got [4]
brotensor::filtered_snake(Tensor x, Tensor alpha, Tensor? beta, Tensor up_filter, Tensor down_filter) -> Tensor
x must be [N, C, L], got shape [3, 19]
x must be float32, float16, bfloat16 or float64, got int64
alpha must have shape [3], got [1, 3, 1]
alpha must be float32, float16 or bfloat16 beside float32 x, got float64
beta must have shape [3], got [4]
up_filter must be [K] or [1, 1, K], got shape [3, 1, 12]
up_filter must have from 4 to 64 taps, got 3
down_filter must have from 1 to 64 taps, got 65
down_filter must be float32, float16 or bfloat16 beside float32 x, got int64""",
    )
