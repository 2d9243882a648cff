import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import vjp, vjps, wide


def _complex(z: Tensor) -> Tensor:
    return torch.complex(*wide(z).unbind(-1))


def _each_row(transform: Callable[..., Tensor], t: Tensor, n: int | None, norm: str) -> Tensor:
    if t.numel() > 0:
        return transform(t, n, norm=norm)
    spare = transform(F.pad(t.flatten(0, -2), (0, 0, 0, 1)), n, norm=norm)  # MKL and cuFFT refuse an empty batch
    return spare[:0].unflatten(0, t.shape[:-1])


def fft(z: Tensor, norm: str = "backward") -> Tensor:
    return torch.view_as_real(_each_row(torch.fft.fft, _complex(z), None, norm))


def ifft(z: Tensor, norm: str = "backward") -> Tensor:
    return torch.view_as_real(_each_row(torch.fft.ifft, _complex(z), None, norm))


def rfft(x: Tensor, norm: str = "backward") -> Tensor:
    return torch.view_as_real(_each_row(torch.fft.rfft, wide(x), None, norm))


def irfft(z: Tensor, length: int, norm: str = "backward") -> Tensor:
    return _each_row(torch.fft.irfft, _complex(z), length, norm)


def complex_mul(a: Tensor, b: Tensor, conjugate: bool = False) -> Tensor:
    (p, q), (r, s) = wide(a).unbind(-1), wide(b).unbind(-1)
    s = -s if conjugate else s
    return torch.stack([p * r - q * s, q * r + p * s], -1)


def complex_abs(z: Tensor) -> Tensor:
    return _complex(z).abs()


def complex_angle(z: Tensor) -> Tensor:
    return _complex(z).angle()


def complex_from_polar(magnitude: Tensor, phase: Tensor) -> Tensor:
    return wide(magnitude)[..., None] * torch.stack([wide(phase).cos(), wide(phase).sin()], -1)


def _divisor(z: Tensor) -> Tensor:
    """The magnitude, `[..., 1]`. At the origin it is infinite, and its own gradient is 0."""
    origin = (z == 0).all(-1, keepdim=True)
    return torch.hypot(*wide(z).masked_fill(origin, 1).chunk(2, -1)).masked_fill(origin, torch.inf)


def _complex_abs_backward(grad: Tensor, z: Tensor) -> Tensor:
    return grad[..., None] * (z / _divisor(z))


def _complex_angle_backward(grad: Tensor, z: Tensor) -> Tensor:
    size = _divisor(z)
    return grad[..., None] / size * (torch.stack([-z[..., 1], z[..., 0]], -1) / size)


def _complex_from_polar_backward(grad: Tensor, magnitude: Tensor, phase: Tensor) -> tuple[Tensor, Tensor]:
    (re, im), cos, sin = wide(grad).unbind(-1), wide(phase).cos(), wide(phase).sin()
    return re * cos + im * sin, magnitude * (im * cos - re * sin)


def _centred(window: Tensor, n_fft: int) -> Tensor:
    spare = n_fft - window.shape[0]
    return F.pad(wide(window), (spare // 2, spare - spare // 2))


def _samples(frames: int, n_fft: int, hop_length: int, device: torch.device) -> Tensor:
    """Where each frame's samples lie in the padded signal."""
    return torch.arange(frames, device=device)[:, None] * hop_length + torch.arange(n_fft, device=device)


def stft(
    x: Tensor, window: Tensor, n_fft: int, hop_length: int, center: bool = True, normalized: bool = False
) -> Tensor:
    pad, last = n_fft // 2 * center, x.shape[-1] - 1
    places = _samples((last + 1 + 2 * pad - n_fft) // hop_length + 1, n_fft, hop_length, x.device) - pad
    frames = wide(x)[..., last - (last - places.abs()).abs()] * _centred(window, n_fft)
    return rfft(frames, "ortho" if normalized else "backward").transpose(-2, -3)


def istft(
    z: Tensor,
    window: Tensor,
    n_fft: int,
    hop_length: int,
    center: bool = True,
    normalized: bool = False,
    length: int | None = None,
) -> Tensor:
    pad, count, window = n_fft // 2 * center, z.shape[-2], _centred(window, n_fft)
    span, places = (count - 1) * hop_length + n_fft, _samples(count, n_fft, hop_length, z.device).flatten()
    length = span - 2 * pad if length is None else length

    def overlap_add(frames: Tensor) -> Tensor:
        sums = frames.new_zeros(*frames.shape[:-2], max(span, pad + length))
        return sums.index_add(-1, places, frames.flatten(-2))[..., pad : pad + length]

    frames = irfft(z.transpose(-2, -3), n_fft, "ortho" if normalized else "backward") * window
    envelope = overlap_add(window.square().expand(count, n_fft))
    return overlap_add(frames) / envelope.masked_fill(envelope <= 1e-11, torch.inf)


def _stft_backward(
    grad: Tensor, window: Tensor, n_fft: int, hop_length: int, center: bool, normalized: bool, length: int
) -> Tensor:
    x = wide(grad).new_zeros(*grad.shape[:-3], length)
    pairs = wide(grad).clone(memory_format=torch.contiguous_format)  # torch views them as complex numbers
    return vjp(lambda x: stft(x, window.clone(), n_fft, hop_length, center, normalized), x, pairs)


def _istft_backward(
    grad: Tensor, window: Tensor, n_fft: int, hop_length: int, center: bool, normalized: bool, frames: int
) -> Tensor:
    z, length = wide(grad).new_zeros(*grad.shape[:-1], n_fft // 2 + 1, frames, 2), grad.shape[-1]
    return vjp(lambda z: istft(z, window.clone(), n_fft, hop_length, center, normalized, length), z, wide(grad))


def snake(x: Tensor, alpha: Tensor, beta: Tensor | None = None) -> Tensor:
    x, alpha, beta = wide(x), wide(alpha)[:, None], wide(alpha if beta is None else beta)[:, None]
    return x + torch.sin(alpha * x).square() / (beta + 1e-9)


def filtered_snake(x: Tensor, alpha: Tensor, beta: Tensor | None, up_filter: Tensor, down_filter: Tensor) -> Tensor:
    if x.numel() == 0:
        return snake(x, alpha, beta)
    up, down = wide(up_filter).reshape(1, 1, -1), wide(down_filter).reshape(1, 1, -1)
    (batch, channels, length), up_taps, down_taps = x.shape, up.shape[-1], down.shape[-1]
    padded = F.pad(wide(x).reshape(-1, 1, length), (up_taps, up_taps), "replicate")
    doubled = F.conv_transpose1d(padded, 2 * up, stride=2).narrow(-1, 2 * up_taps + (up_taps - 2) // 2, 2 * length)
    activated = snake(doubled.reshape(batch, channels, -1), alpha, beta).reshape(-1, 1, 2 * length)
    padded = F.pad(activated, ((down_taps - 1) // 2, down_taps // 2), "replicate")
    return F.conv1d(padded, down, stride=2).reshape(x.shape)


def _snake_backward(grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None) -> tuple[Tensor, ...]:
    return vjps(lambda *inputs: [snake(*inputs)], (x, alpha, beta), [grad])


def _filtered_snake_backward(
    grad: Tensor, x: Tensor, alpha: Tensor, beta: Tensor | None, up_filter: Tensor, down_filter: Tensor
) -> tuple[Tensor, ...]:
    def function(x: Tensor, alpha: Tensor, beta: Tensor | None) -> list[Tensor]:
        return [filtered_snake(x, alpha, beta, up_filter.clone(), down_filter.clone())]

    return vjps(function, (x, alpha, beta), [grad])


def vq_encode(x: Tensor, codebook: Tensor) -> tuple[Tensor, Tensor]:
    codes = wide(codebook)
    rows = wide(x.detach()).reshape(math.prod(x.shape[:-1]), x.shape[-1])
    distances = torch.cdist(rows, codes, compute_mode="donot_use_mm_for_euclid_dist")
    indices = distances.masked_fill(distances.isnan(), torch.inf).argmin(1).view(x.shape[:-1])
    # A copy of x, and so its gradient, with other values.
    quantised = wide(x).clone()
    quantised.detach().copy_(codes[indices])
    return quantised, indices


def fsq_quantize(x: Tensor, levels: Sequence[int], eps: float = 1e-3) -> tuple[Tensor, Tensor]:
    x = wide(x)
    spans, offsets = [(count - 1) * (1 - eps) / 2 for count in levels], [0.5 - count % 2 / 2 for count in levels]
    shifts = [math.tan(offset / span) for offset, span in zip(offsets, spans, strict=True)]
    span, offset, shift, half = x.new_tensor([spans, offsets, shifts, [count // 2 for count in levels]])
    bounded = span * torch.tanh(x + shift) - offset
    rounded = bounded.detach().round()
    places = torch.tensor([math.prod(levels[:d]) for d in range(len(levels))], device=x.device)
    return (rounded + (bounded - bounded.detach())) / half, ((rounded + half).nan_to_num(0).long() * places).sum(-1)


def _fsq_quantize_backward(grad: Tensor, x: Tensor, levels: Sequence[int], eps: float) -> Tensor:
    return vjp(lambda x: fsq_quantize(x, levels, eps)[0], wide(x), wide(grad))
