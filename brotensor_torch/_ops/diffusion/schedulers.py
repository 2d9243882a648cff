"""Diffusion steps.

These are the steps of diffusers' schedulers, without clipping, for a model that predicts the noise: `eps` is its
output. A schedule value is a number, a 0-d tensor or `[B]`, of any floating dtype. It has no gradient.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward
from ..arguments import as_real
from ..gradients import wide_dtype

__all__ = ["ddim_step", "dpmpp_2m_coefficients", "dpmpp_2m_step", "euler_step"]

family = Family(__name__)


def ddim_step(
    x: Tensor,
    eps: Tensor,
    alpha_bar: Tensor | float,
    alpha_bar_prev: Tensor | float,
    sigma: Tensor | float | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    """A step of `DDIMScheduler`, to `sqrt(prev) * x0 + sqrt(1 - prev - sigma ** 2) * eps + sigma * noise`.

    Args:
        x: `[B, ...]`, which is `sqrt(alpha_bar) * x0 + sqrt(1 - alpha_bar) * eps`.
        alpha_bar: the product of the alphas at this timestep, and `alpha_bar_prev` at the next, less noisy one. Like
            sigma, each is a number, a 0-d tensor or `[B]`.
        sigma: eta times the square root of the step's variance. Without `noise`, the result is the step's mean.
    """
    spread = None if sigma is None else as_real(sigma)
    return ops.ddim_step.default(x, eps, as_real(alpha_bar), as_real(alpha_bar_prev), spread, noise)


def euler_step(x: Tensor, eps: Tensor, sigma: Tensor | float, sigma_next: Tensor | float) -> Tensor:
    """A step of `EulerDiscreteScheduler`: `x + (sigma_next - sigma) * eps`.

    x is `x0 + sigma * noise`, and the model sees `x / sqrt(1 + sigma ** 2)`. A sigma is a number, 0-d or `[B]`.
    """
    return ops.euler_step.default(x, eps, as_real(sigma), as_real(sigma_next))


def dpmpp_2m_step(
    x: Tensor, eps: Tensor, x0_prev: Tensor, sigma: Tensor | float, coefficients: Tensor
) -> tuple[Tensor, Tensor]:
    """A step of DPM-Solver++ (2M), on x as in `euler_step`.

    `x / sqrt(1 + sigma ** 2)` is what the model sees, and the sample of `DPMSolverMultistepScheduler`.

    Args:
        x0_prev: the last step's second result. Where its coefficient is 0, as at the first step, it may hold anything.
        coefficients: a row c of `dpmpp_2m_coefficients`, or `[B, 3]`.

    Returns:
        `c[0] * x + c[1] * x0 + c[2] * x0_prev`, and x0, which is `x - sigma * eps`.
    """
    return ops.dpmpp_2m_step.default(x, eps, x0_prev, as_real(sigma), coefficients)


def dpmpp_2m_coefficients(sigmas: Tensor | Sequence[float]) -> Tensor:
    """The coefficients `[steps, 3]` of `dpmpp_2m_step`, for `steps + 1` falling sigmas of which the last may be 0.

    The first step is of first order, and so is one to sigma 0. The result is float32 (float64 for float64), on
    the sigmas' device. It waits for that device, so call it once, before the loop.
    """
    given = sigmas.detach() if isinstance(sigmas, Tensor) else torch.tensor(sigmas, dtype=torch.float32)
    check = Check("dpmpp_2m_coefficients", "sigmas", given)
    check.that(given.dim() == 1 and len(given) > 1, "sigmas", "must be [steps + 1], got shape ", given.shape)
    exact = given.cpu().double()
    for i, (sigma, after) in enumerate(zip(exact.tolist(), exact[1:].tolist(), strict=False)):
        falls = torch.inf > sigma > after >= 0
        check.that(
            falls, "sigmas", "must be finite, and fall to no less than 0, got ", sigma, " and ", after, " at ", i
        )
    keep = exact[1:] / exact[:-1]
    # Half of this step over the last one, in log sigma.
    lean = torch.cat([keep.new_zeros(1), keep[1:].log() / keep[:-1].log() / 2]).masked_fill(keep == 0, 0)
    return torch.stack([keep, (1 - keep) * (1 + lean), (keep - 1) * lean], 1).to(wide_dtype(given)).to(given.device)


def _shaped_for(grad: Tensor, value: Tensor) -> Tensor:
    """A schedule value in a shape that broadcasts to the gradient, and in its dtype."""
    value = value.to(grad.dtype)
    return value.reshape(-1, *(1 for _ in grad.shape[1:])) if value.dim() else value


def _ddim_backward(saved: Saved, grad: Tensor) -> Grads:
    grad = grad.to(wide_dtype(grad))
    now, prev = _shaped_for(grad, saved.alpha_bar), _shaped_for(grad, saved.alpha_bar_prev)
    sigma = 0.0 if saved.sigma is None else _shaped_for(grad, saved.sigma)
    x_slope = (prev / now).sqrt()
    eps_slope = (1 - prev - sigma**2).clamp(min=0).sqrt() - x_slope * (1 - now).sqrt()
    return {"x": grad * x_slope, "eps": grad * eps_slope, "noise": grad * sigma if saved.needs("noise") else None}


def _euler_backward(saved: Saved, grad: Tensor) -> Grads:
    grad = grad.to(wide_dtype(grad))
    return {"x": grad, "eps": grad * (_shaped_for(grad, saved.sigma_next) - _shaped_for(grad, saved.sigma))}


def _dpmpp_backward(saved: Saved, grad: Tensor, grad_x0: Tensor) -> Grads:
    grad, grad_x0 = grad.to(wide_dtype(grad)), grad_x0.to(wide_dtype(grad))
    of_x, of_x0, of_x0_prev = (_shaped_for(grad, column) for column in saved.coefficients.unbind(-1))
    grad_x0 = torch.addcmul(grad_x0, grad, of_x0)
    return {
        "x": torch.addcmul(grad_x0, grad, of_x),
        "eps": grad_x0 * -_shaped_for(grad, saved.sigma),
        "x0_prev": grad * of_x0_prev,
    }


def _declare(name: str, gradient: Backward) -> None:
    family.declare(name, cpu=OURS, gpu=OURS, gradient=gradient, fusible=True)


_declare(
    "ddim_step",
    Backward(("x", "eps", "noise"), _ddim_backward, saves=("alpha_bar", "alpha_bar_prev", "sigma"), twice=True),
)
_declare("euler_step", Backward(("x", "eps"), _euler_backward, saves=("sigma", "sigma_next"), twice=True))
_declare(
    "dpmpp_2m_step",
    Backward(
        ("x", "eps", "x0_prev"),
        _dpmpp_backward,
        saves=("sigma", "coefficients"),
        results=("x_next", "x0"),
        materialize_grads=True,
        twice=True,
    ),
)
