"""Diffusion steps.

These are the steps of diffusers' schedulers, without clipping, for a model that predicts the noise: `eps` is its
output. A schedule value is a number, a 0-d tensor or `[B]`, of any floating dtype. It has no gradient.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._runtime.check import Check
from ..._runtime.library import fusible, gradient, ops, refuse_gradient
from ..arguments import as_real
from ..gradients import wide_dtype

__all__ = ["ddim_step", "dpmpp_2m_coefficients", "dpmpp_2m_step", "euler_step"]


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


def _register(op: OpOverload, schedule: tuple[str, ...], backward: Callable[..., dict[str, Tensor | None]]) -> None:
    """`backward` takes the gradients, and the schedule values in a shape that broadcasts."""
    names = [argument.name for argument in op._schema.arguments]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        values = {name: t for name, t in zip(names, inputs, strict=True) if name in schedule and t is not None}
        refuse_gradient(op, **values)
        ctx.save_for_backward(*values.values())

    def formula(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wide, ones = wide_dtype(grads[0]), [1] * (grads[0].dim() - 1)
        values = [t.to(wide) for t in ctx.saved_tensors]
        if "coefficients" in schedule:
            values[-1:] = values[-1].unbind(-1)
        found = backward(*(t.to(wide) for t in grads), *(t.reshape(-1, *ones) if t.dim() else t for t in values))
        return tuple(found[name] if needed else None for name, needed in zip(names, ctx.needs_input_grad, strict=False))

    gradient(op, save, formula)


def _ddim_backward(grad: Tensor, now: Tensor, prev: Tensor, sigma: Tensor | float = 0.0) -> dict[str, Tensor | None]:
    keep = (prev / now).sqrt()
    along = (1 - prev - sigma**2).clamp(min=0).sqrt() - keep * (1 - now).sqrt()
    return {"x": grad * keep, "eps": grad * along, "noise": grad * sigma if isinstance(sigma, Tensor) else None}


def _dpmpp_backward(grad: Tensor, grad_x0: Tensor, sigma: Tensor, *c: Tensor) -> dict[str, Tensor | None]:
    grad_x0 = torch.addcmul(grad_x0, grad, c[1])
    return {"x": torch.addcmul(grad_x0, grad, c[0]), "eps": grad_x0 * -sigma, "x0_prev": grad * c[2]}


_register(ops.ddim_step.default, ("alpha_bar", "alpha_bar_prev", "sigma"), _ddim_backward)
_register(
    ops.euler_step.default, ("sigma", "sigma_next"), lambda grad, now, after: {"x": grad, "eps": grad * (after - now)}
)
_register(ops.dpmpp_2m_step.default, ("sigma", "coefficients"), _dpmpp_backward)

fusible("ddim_step", "euler_step", "dpmpp_2m_step")
