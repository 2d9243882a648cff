import pytest
import torch
from torch.testing import assert_close

import brotensor_torch as bt
from brotensor_torch._ops.diffusion import reference as schedulers
from tests.support.contract import assert_expected_inline, contract

diffusers = pytest.importorskip("diffusers", reason="`make gpu-report` installs nothing")

BOTH = pytest.mark.parametrize("module", [bt, schedulers], ids=["kernel", "reference"])


def twenty_steps(kind, **options):
    scheduler = kind(beta_start=0.00085, beta_end=0.012, beta_schedule="scaled_linear", **options)
    scheduler.set_timesteps(20)
    return scheduler


def model(x, step):
    return (0.8 * x + 0.3 * torch.sin(2 * x + step / 100)).tanh() * 1.5


def assert_on_course(ours, theirs):
    assert_close(ours.cpu(), theirs, rtol=0, atol=2e-5 * theirs.abs().max().item())


@BOTH
@pytest.mark.parametrize("eta", [0.0, 1.0])
def test_ddim_follows_diffusers(backend, module, eta):
    scheduler = twenty_steps(diffusers.DDIMScheduler, clip_sample=False)
    x = (theirs := torch.randn(2, 4, 5, 5)).to(backend.device)
    for step in scheduler.timesteps:
        noise, before = torch.randn(x.shape), step - 50
        theirs = scheduler.step(model(theirs, step), step, theirs, eta, variance_noise=noise).prev_sample
        prev = scheduler.alphas_cumprod[before] if before >= 0 else scheduler.final_alpha_cumprod
        random = (eta * scheduler._get_variance(step, before).sqrt(), noise.to(x)) if eta else ()
        x = module.ddim_step(x, model(x, step), scheduler.alphas_cumprod[step], prev, *random)
        assert_on_course(x, theirs)
    assert prev == 1


@BOTH
def test_euler_follows_diffusers(backend, module):
    scheduler = twenty_steps(diffusers.EulerDiscreteScheduler)
    x = (theirs := torch.randn(2, 4, 5, 5) * scheduler.init_noise_sigma).to(backend.device)
    for step, sigma, after in zip(scheduler.timesteps, scheduler.sigmas[:-1], scheduler.sigmas[1:], strict=True):
        theirs = scheduler.step(model(scheduler.scale_model_input(theirs, step), step), step, theirs).prev_sample
        x = module.euler_step(x, model(x / (1 + sigma**2).sqrt(), step), sigma, after)
        assert_on_course(x, theirs)
    assert after == 0


@BOTH
@pytest.mark.parametrize("karras", [False, True])
def test_dpmpp_follows_diffusers(backend, module, karras):
    scheduler = twenty_steps(diffusers.DPMSolverMultistepScheduler, use_karras_sigmas=karras)
    sigmas, theirs = scheduler.sigmas, torch.randn(2, 4, 5, 5)
    sizes, coefficients = (1 + sigmas**2).sqrt(), bt.dpmpp_2m_coefficients(sigmas.to(backend.device))
    x = (theirs * sizes[0]).to(backend.device)
    x0 = torch.full_like(x, torch.nan)
    for i, step in enumerate(scheduler.timesteps):
        theirs = scheduler.step(model(theirs, step), step, theirs).prev_sample
        x, x0 = module.dpmpp_2m_step(x, model(x / sizes[i], step), x0, sigmas[i], coefficients[i])
        assert_on_course(x / sizes[i + 1], theirs)
    assert sigmas[-1] == 0 and coefficients[-1].tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    "sigmas", [[1.0], [1.0, 1.0], [1.0, 0.0, 0.0], [2.0, -1.0], [torch.inf, 1.0], [2.0, torch.nan]]
)
def test_sigmas_that_do_not_fall_are_refused(sigmas):
    with pytest.raises(RuntimeError, match=r"^brotensor::dpmpp_2m_coefficients: sigmas must"):
        bt.dpmpp_2m_coefficients(sigmas)


@pytest.mark.parametrize("decomposed", [False, True])
@pytest.mark.parametrize("numbers", [False, True])
def test_a_sampling_loop_compiles_its_step_once(decomposed, numbers):
    def step(x, x0, time, sigma, after, row):
        eps = model(x, bt.timestep_embedding(time, 8).sum())
        x = bt.ddim_step(bt.euler_step(x, eps, sigma, after), eps, 1 / (1 + sigma), 1 / (1 + after))
        return bt.dpmpp_2m_step(x, eps, x0, sigma, row)

    sigmas = torch.linspace(3, 0, 21)
    values = sigmas.tolist() if numbers else sigmas
    compiled = torch.compile(step, fullgraph=True, dynamic=numbers)
    state = torch.randn(2, 4, 5, 5), torch.zeros(2, 4, 5, 5)
    with bt.set_decompositions(decomposed):
        for i, row in enumerate(bt.dpmpp_2m_coefficients(sigmas)):
            given = *state, torch.tensor([950 - 50 * i]), values[i], values[i + 1], row
            with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
                assert_close(state := compiled(*given), step(*given), rtol=1e-4, atol=1e-4)


def test_contract():
    assert_expected_inline(
        contract("ddim_step"),
        """\
brotensor::ddim_step(Tensor x, Tensor eps, Tensor alpha_bar, Tensor alpha_bar_prev, Tensor? sigma=None, Tensor? noise=None) -> Tensor
x must have at least one dimension, got shape []
eps must have shape [2, 3, 5], got [2, 3, 1]
alpha_bar_prev must have shape [2], got [3]
alpha_bar_prev must be floating, got int64
sigma must be given with noise, got None
noise must have shape [2, 3, 5], got [2]""",
    )
    assert_expected_inline(
        contract("euler_step"),
        """\
brotensor::euler_step(Tensor x, Tensor eps, Tensor sigma, Tensor sigma_next) -> Tensor
x must have at least one dimension, got shape []
eps must have shape [2, 3, 5], got [2, 3, 1]
sigma must have shape [2], got [3]
sigma must be floating, got int64""",
    )
    assert_expected_inline(
        contract("dpmpp_2m_step"),
        """\
brotensor::dpmpp_2m_step(Tensor x, Tensor eps, Tensor x0_prev, Tensor sigma, Tensor coefficients) -> (Tensor, Tensor)
x must have at least one dimension, got shape []
eps must have shape [2, 3, 5], got [2, 3, 1]
sigma must have shape [2], got [3]
sigma must be floating, got int64
coefficients must have shape [3], got [2]
x0_prev must have shape [2, 3, 5], got [2]""",
    )
