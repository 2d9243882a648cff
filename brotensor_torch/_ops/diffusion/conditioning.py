"""Diffusion models' conditioning and blocks."""

import math
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.check import Check
from ..._runtime.compositions import recompute
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import FLOATS, OURS, Backward, lower

__all__ = ["broadcast_mul", "modulate", "resblock", "timestep_embedding"]

family = Family(__name__)


def modulate(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`x * (1 + scale) + shift` on `[B, L, D]`. Each vector is `[D]` or `[B, D]`."""
    return ops.modulate.default(x, scale, shift)


def broadcast_mul(x: Tensor, gate: Tensor) -> Tensor:
    """`x * gate` on `[B, L, D]`, with a gate that is `[D]` or `[B, D]`."""
    return ops.broadcast_mul.default(x, gate)


def timestep_embedding(
    timesteps: Tensor, dim: int, max_period: float = 10000.0, flip_sin_to_cos: bool = True, freq_shift: float = 0.0
) -> Tensor:
    """diffusers' `get_timestep_embedding`, as float32 `[..., dim]` (float64 for float64). Timesteps may be integers.

    Frequency i of `half = dim // 2` is `max_period ** (-i / (half - freq_shift))`. The cosines come first if
    `flip_sin_to_cos`, and else the sines; an odd `dim` ends in a zero.
    """
    return ops.timestep_embedding.default(timesteps, dim, max_period, flip_sin_to_cos, freq_shift)


def resblock(
    x: Tensor,
    gamma1: Tensor,
    beta1: Tensor,
    w1: Tensor,
    b1: Tensor | None,
    gamma2: Tensor,
    beta2: Tensor,
    w2: Tensor,
    b2: Tensor | None,
    time_shift: Tensor | None = None,
    w_skip: Tensor | None = None,
    b_skip: Tensor | None = None,
    num_groups: int = 32,
    eps: float = 1e-5,
    s1: Tensor | None = None,
    s2: Tensor | None = None,
    s_skip: Tensor | None = None,
) -> Tensor:
    """diffusers' default `ResnetBlock2D`: twice group norm, SiLU and a 3×3 convolution, plus x.

    It saves only its inputs, and its backward runs it again.

    Args:
        x: `[N, C, H, W]`.
        gamma1: with beta1, the first norm's weight and bias, `[C]`. gamma2 and beta2 are the second's.
        w1: `[middle, C, 3, 3]`, with the bias b1.
        w2: `[out, middle, 3, 3]`, with the bias b2.
        time_shift: the projected time embedding, `[N, middle]`, which is added between the two.
        w_skip: `[out, C, 1, 1]`, with the bias b_skip. It is needed if out is not C.
        s1: if given, w1 is int8 and these are its scales, as from `quantize_int8`. s2 and s_skip are likewise.
    """
    return ops.resblock.default(
        x, gamma1, beta1, w1, b1, gamma2, beta2, w2, b2, time_shift, w_skip, b_skip, num_groups, eps, s1, s2, s_skip
    )


def _check_filters(
    check: Check, suffix: str, weight: Tensor, bias: Tensor | None, scales: Tensor | None, shape: tuple[int, ...]
) -> None:
    if scales is None:
        check.floating(f"w{suffix}", weight, shape)
    else:
        check.dtype(f"w{suffix}", weight, torch.int8, shape)
        check.floating(f"s{suffix}", scales, shape[:1])
    check.floating(f"b{suffix}", bias, shape[:1])


def _convolve(x: Tensor, weight: Tensor, bias: Tensor | None, scales: Tensor | None, padding: int) -> Tensor:
    if scales is None:
        return ops.conv2d(x, weight, bias, 1, padding)
    return ops.conv2d_int8w(x, weight, scales, bias, 1, padding)


@family.compose(
    "resblock(Tensor x, Tensor gamma1, Tensor beta1, Tensor w1, Tensor? b1, Tensor gamma2, Tensor beta2, Tensor w2, "
    "Tensor? b2, Tensor? time_shift=None, Tensor? w_skip=None, Tensor? b_skip=None, int num_groups=32, "
    "float eps=1e-05, Tensor? s1=None, Tensor? s2=None, Tensor? s_skip=None) -> Tensor",
    gradient=recompute(
        "x", "gamma1", "beta1", "w1", "b1", "gamma2", "beta2", "w2", "b2", "time_shift", "w_skip", "b_skip"
    ),
    autocast=lower("x", "w1", "b1", "w2", "b2", "w_skip", "b_skip"),
)
def _resblock(x: Tensor, *args: Any) -> Tensor:
    gamma1, beta1, w1, b1, gamma2, beta2, w2, b2, time_shift, w_skip, b_skip, num_groups, eps, s1, s2, s_skip = args
    check = Check("resblock", "x", x)
    check.given(gamma1=gamma1, beta1=beta1, w1=w1, gamma2=gamma2, beta2=beta2, w2=w2)
    check.rank("x", x, 4, "[N, C, H, W]")
    check.that(x.shape[2] * x.shape[3] > 0, "x", "must have a pixel, got shape ", x.shape)
    check.rank("w1", w1, 4, "[middle, C, 3, 3]")
    check.rank("w2", w2, 4, "[out, middle, 3, 3]")
    channels, middle, out = x.shape[1], w1.shape[0], w2.shape[0]
    _check_filters(check, "1", w1, b1, s1, (middle, channels, 3, 3))
    _check_filters(check, "2", w2, b2, s2, (out, middle, 3, 3))
    for suffix, gamma, beta, size in (("1", gamma1, beta1, channels), ("2", gamma2, beta2, middle)):
        check.floating(f"gamma{suffix}", gamma, (size,))
        check.floating(f"beta{suffix}", beta, (size,))
        check.that(num_groups > 0 and size % num_groups == 0, "num_groups", "must divide ", size, ", got ", num_groups)
    check.that(0 <= eps < math.inf, "eps", "must be finite and at least 0, got ", eps)
    check.broadcasts("time_shift", time_shift, (x.shape[0], middle), "[N, middle]")
    if w_skip is None:
        check.that(out == channels, "w_skip", "must be given to turn ", channels, " channels into ", out, ", got None")
        for name, t in (("b_skip", b_skip), ("s_skip", s_skip)):
            check.that(t is None, name, "must be None without w_skip, got a tensor")
    else:
        _check_filters(check, "_skip", w_skip, b_skip, s_skip, (out, channels, 1, 1))

    h = _convolve(ops.group_norm(x, num_groups, gamma1, beta1, eps, "silu"), w1, b1, s1, 1)
    if time_shift is not None:
        h.add_(time_shift[..., None, None])
    h = _convolve(ops.group_norm(h, num_groups, gamma2, beta2, eps, "silu"), w2, b2, s2, 1)
    return h.add_(x if w_skip is None else _convolve(x, w_skip, b_skip, s_skip, 0))


def _for_vector(saved: Saved, name: str, sums: Tensor) -> Tensor:
    """From `[B, D]`, for a vector that is that or `[D]`."""
    return sums.sum(0) if saved.needs(name) and len(saved.shape_of(name)) == 1 else sums


def _modulate_backward(saved: Saved, grad: Tensor) -> Grads:
    grad_x, for_scale, for_shift = ops._modulate_backward.default(grad, saved.x, saved.scale, 1.0)
    return {
        "x": grad_x,
        "scale": _for_vector(saved, "scale", for_scale),
        "shift": _for_vector(saved, "shift", for_shift),
    }


def _gate_backward(saved: Saved, grad: Tensor) -> Grads:
    grad_x, for_gate, _ = ops._modulate_backward.default(grad, saved.x, saved.gate, 0.0)
    return {"x": grad_x, "gate": _for_vector(saved, "gate", for_gate)}


def _embedding_backward(saved: Saved, grad: Tensor) -> Tensor:
    """The derivative of each half of the embedding is the other half, times the frequency and a sign."""
    half = saved.dim // 2
    first, second = (..., slice(half)), (..., slice(half, 2 * half))
    exponents = torch.arange(half, dtype=grad.dtype, device=grad.device) / (saved.freq_shift - half)
    frequencies = saved.max_period**exponents
    grad_angles = grad[first] * saved.result[second] - grad[second] * saved.result[first]
    return (grad_angles * (-frequencies if saved.flip_sin_to_cos else frequencies)).sum(-1)


family.declare(
    "modulate",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("x", "scale", "shift"), _modulate_backward, saves=("x", "scale")),
    fusible=True,
)
family.declare(
    "broadcast_mul", cpu=OURS, gpu=OURS, gradient=Backward(("x", "gate"), _gate_backward, saves="inputs"), fusible=True
)
family.declare("_modulate_backward", cpu=OURS, gpu=OURS, fusible=True)
family.declare(
    "timestep_embedding",
    cpu=OURS,
    gpu=OURS,
    gradient=Backward(("timesteps",), _embedding_backward, saves=("result",), twice=True),
    dtypes=(*FLOATS, torch.int32, torch.int64),
)
