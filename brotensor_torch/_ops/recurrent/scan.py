"""The state-space layers of Mamba and Mamba 2."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import OURS, Backward, Call, lower
from ..gradients import bias_gradient, product, summed_to, wide_dtype

__all__ = ["selective_scan", "selective_scan_step", "ssd_scan", "ssd_scan_step"]

family = Family(__name__)


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba's scan. Every floating input gets a gradient, from both results. Twice differentiable.

    With `t = clamp(softplus(dt + dt_bias), dt_min, dt_max)`, each token takes a channel's state h to
    `exp(t * A) * h + t * x * B`, and gives `(h @ C + D * x) * silu(z)`. Only the inputs are saved for the backward.

    Args:
        x: `[B, L, C]`.
        dt: the same.
        A: `[C, N]`, with N up to 256 on a GPU.
        B: `[B, L, G, N]`. Channel c reads group `c // (C / G)`.
        C: the same.
        D: `[C]`.
        z: of x's shape.
        dt_bias: `[C]`.
        dt_softplus: with False there is no softplus.
        dt_min: None for no bound.
        dt_max: likewise.
        initial_state: `[B, C, N]`, or None for zeros.
        seq_idx: `[B, L]`, for several sequences in a row. The state is emptied wherever the number changes, so the
            initial state is the first sequence's, and the final state the last's.

    Returns:
        The output, like x, and the final state in float32 (float64 for float64).
    """
    return ops.selective_scan.default(
        x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_min, dt_max, initial_state, seq_idx
    )


def selective_scan_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
) -> Tensor:
    """`selective_scan` for decoding one token or several. It advances `state` in place, and has no gradient."""
    return ops.selective_scan_step.default(x, dt, A, B, C, state, D, z, dt_bias, dt_softplus, dt_min, dt_max)


def ssd_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Mamba 2's scan: `selective_scan` with one time step and one rate of decay for all of a head's state.

    Args:
        x: `[B, L, H, P]`.
        dt: `[B, L, H]`.
        A: `[H]`.
        B: `[B, L, G, N]`, with N up to 256 on a GPU. Head h reads group `h // (H / G)`.
        C: the same.
        D: `[H]` or `[H, P]`.
        z: of x's shape.
        dt_bias: `[H]`.
        dt_softplus: as in `selective_scan`.
        dt_min: likewise.
        dt_max: likewise.
        initial_state: `[B, H, P, N]`, or None for zeros.
        seq_idx: as in `selective_scan`.

    Returns:
        The output, like x, and the final state in float32 (float64 for float64).
    """
    return ops.ssd_scan.default(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_min, dt_max, initial_state, seq_idx)


def ssd_scan_step(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    state: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_min: float | None = None,
    dt_max: float | None = None,
) -> Tensor:
    """`ssd_scan` for decoding one token or several. It advances `state` in place, and has no gradient."""
    return ops.ssd_scan_step.default(x, dt, A, B, C, state, D, z, dt_bias, dt_softplus, dt_min, dt_max)


def _time_steps(saved: Saved) -> tuple[Tensor, Tensor | None]:
    """And their derivatives by dt, unless those are 1."""
    steps, slopes = saved.dt.to(wide_dtype(saved.x)).contiguous(), None
    if saved.dt_bias is not None:
        steps = steps + saved.dt_bias
    if saved.dt_softplus:
        steps, slopes = torch.nn.functional.softplus(steps, threshold=40), ops.sigmoid.default(steps)
    if saved.dt_min is not None or saved.dt_max is not None:
        free, steps = steps, steps.clamp(saved.dt_min, saved.dt_max)
        slopes = (steps == free).to(steps.dtype) if slopes is None else slopes * (steps == free)
    return steps, slopes


def _backward(saved: Saved, grad: Tensor | None, grad_state: Tensor | None) -> Grads:
    if torch.is_grad_enabled():
        return differentiate_reference(saved, grad, grad_state)
    x, wide = saved.x, wide_dtype(saved.x)
    grad = torch.zeros_like(x) if grad is None else grad
    steps, slopes = _time_steps(saved)
    operands = x, steps, saved.A, saved.B, saved.C, saved.D

    found: Grads = {}
    if saved.needs("D"):  # a long sum, so it is taken before the gate rounds the gradient
        terms = product(grad, x, wide)
        terms = terms if saved.z is None else ops.swiglu.default(saved.z.to(wide), terms)
        shape = (*saved.D.shape, 1) if saved.D.dim() < x.dim() - 2 else saved.D.shape
        found["D"] = summed_to(terms, shape, wide).view(saved.D.shape)
        del terms
    if saved.needs("z"):
        ungated = saved.op(*operands, initial_state=saved.initial_state, seq_idx=saved.seq_idx)[0]
        found["z"], grad = ops._swiglu_backward.default(grad.to(saved.z.dtype), saved.z, ungated)
    elif saved.z is not None:
        grad = ops.swiglu.default(saved.z, grad).to(x.dtype)
    gradients = ops._scan_backward.default(grad, grad_state, *operands, saved.initial_state, saved.seq_idx)
    found |= zip(("x", "dt", "A", "B", "C", "initial_state"), gradients, strict=True)
    found["dt"] = grad_dt = gradients[1] if slopes is None else gradients[1] * slopes
    if saved.needs("dt_bias"):
        found["dt_bias"] = bias_gradient(grad_dt, wide)
    return found


def _multiply_adds(call: Call) -> int:
    """Each token adds to the state, and reads it."""
    return 2 * call.x.numel() * call.B.shape[-1]


_WITH_GRADIENTS = "x", "dt", "A", "B", "C", "D", "z", "dt_bias", "initial_state"
_FACTS = {"autocast": lower("x", "B", "C", "z"), "multiply_adds": _multiply_adds}

family.declare(
    "selective_scan",
    "ssd_scan",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(_WITH_GRADIENTS, _backward, saves="inputs", results=("y", "state"), twice=True),
    **_FACTS,
)
family.declare("selective_scan_step", "ssd_scan_step", cpu=OURS, gpu=OURS, **_FACTS)
family.declare("_scan_backward", cpu=OURS, gpu=OURS, multiply_adds=lambda call: 2 * _multiply_adds(call))
