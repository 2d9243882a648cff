"""Values to GGUF's blocks, in plain PyTorch. Each function takes float32 `[..., values of a block]`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .reference_decode import E2M1, IQ4_LEVELS


def _bytes(fields: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes get 8 / bits runs of fields, the first in the lowest bits."""
    shifts = torch.arange(0, 8, bits, device=fields.device)[:, None]
    runs = fields.long().unflatten(-1, (fields.shape[-1] // (run * 8 // bits), 8 // bits, run))
    return ((runs & (1 << bits) - 1) << shifts).sum(-2).flatten(-2).to(torch.uint8)


def half_bytes(x: Tensor) -> Tensor:
    bits = x.half().view(torch.int16)
    return torch.cat([bits & 255, bits >> 8 & 255], -1).to(torch.uint8)


def ratio(a: Tensor | float, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)


def _extreme(x: Tensor) -> Tensor:
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _nearest(x: Tensor, levels: Sequence[float]) -> tuple[Tensor, Tensor]:
    """The index and the value of the nearest of ascending levels, or of the lower of two."""
    table = torch.tensor(levels, dtype=torch.float32, device=x.device)
    index = (x[..., None] > (table[1:] + table[:-1]) / 2).sum(-1)
    return index, table[index]


def _candidates(values: Sequence[float], x: Tensor) -> Tensor:
    return torch.tensor(values, dtype=torch.float32, device=x.device).view(-1, *[1] * x.dim())


def _best_fit(x: Tensor, q: Tensor, low: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The scale and the minimum of the best least-squares fit of any q[i] to x. Without `low` the minimum is 0."""
    x1, q1, qq, xq = (t.sum(-1, True) for t in (x, q, q * q, x * q))
    minimum = torch.zeros_like(qq)
    if low is not None:
        minimum = torch.where(qq == 0, low, ratio(qq * x1 - q1 * xq, x.shape[-1] * qq - q1 * q1).clamp(max=0))
    scale = ratio(xq - minimum * q1, qq)
    best = (scale * xq + minimum * x1).argmax(0, True)
    return scale.gather(0, best)[0], minimum.gather(0, best)[0]


class _KType(NamedTuple):
    group: int  # the values that share a scale
    top: int
    zero: int
    end: int  # the s of a block's largest scale; a negative one starts a signed range


_K_TYPES = {
    "Q2_K": _KType(16, 3, 0, 15),
    "Q3_K": _KType(16, 7, 4, -32),
    "Q4_K": _KType(32, 15, 0, 63),
    "Q5_K": _KType(32, 31, 0, 63),
    "Q6_K": _KType(16, 63, 32, -128),
}


def _search(x: Tensor, form: _KType) -> tuple[Tensor, Tensor]:
    """Over nine grids, and for two bits over two more, each from the best fit so far."""
    grids = _candidates([i / 4 for i in range(-4, 5)], x)
    if form.zero:
        return _best_fit(x, (x * ratio(-form.zero - grids, _extreme(x))).round().clamp(-form.zero, form.zero - 1))
    low = x.amin(-1, True).clamp(max=0)
    q = ((x - low) * ratio(form.top + grids, x.amax(-1, True) - low)).round().clamp(0, form.top)
    for _ in range(2 if form.top == 3 else 0):
        scale, minimum = _best_fit(x, q, low)
        q = torch.cat([q, ((x - minimum) * ratio(1, scale)).round().clamp(0, form.top)[None]])
    return _best_fit(x, q, low)


def _code_scales(scales: Tensor, end: int) -> tuple[Tensor, Tensor]:
    """A block's factor, and each scale's multiple of it."""
    d = (_extreme(scales) / end).half().float()
    return d, ratio(scales, d).round().clamp(min(end, 0), max(end, -end - 1)).long()


def _k_type(x: Tensor, qtype: str) -> list[Tensor]:
    form = _K_TYPES[qtype]
    x = x.unflatten(-1, (256 // form.group, form.group))
    scale, minimum = _search(x, form)
    (d, s), (m, t) = _code_scales(scale[..., 0], form.end), _code_scales(0 - minimum[..., 0], abs(form.end))
    steps = (x + (m * t)[..., None]) * ratio(1, d * s)[..., None]
    codes = (steps + (form.zero + 0.5)).clamp(0, form.top).long().flatten(-2)
    if qtype == "Q2_K":
        return [(s | t << 4).to(torch.uint8), _bytes(codes, 2, 32), half_bytes(d), half_bytes(m)]
    if qtype == "Q3_K":
        return [
            _bytes(codes >> 2, 1, 32),
            _bytes(codes, 2, 32),
            _bytes(s + 32, 4, 8),
            _bytes(s + 32 >> 4, 2, 4),
            half_bytes(d),
        ]
    if qtype == "Q6_K":
        return [_bytes(codes, 4, 64), _bytes(codes >> 4, 2, 32), s.to(torch.uint8), half_bytes(d)]
    early, late = (torch.cat([s[..., part], t[..., part]], -1) for part in (slice(4), slice(4, 8)))
    scales = [(early | late >> 4 << 6).to(torch.uint8), _bytes(late, 4, 4)]
    fifth = [_bytes(codes >> 4, 1, 32)] if qtype == "Q5_K" else []
    return [half_bytes(d), half_bytes(m), *scales, *fifth, _bytes(codes, 4, 32)]


def _iq4_type(x: Tensor, qtype: str) -> list[Tensor]:
    """The extreme value is tried around either end of the levels, and then the best fit is made again."""
    x = x.unflatten(-1, (x.shape[-1] // 32, 32))
    ends = _candidates([end * (0.85 + 0.06 * i) for i in range(6) for end in (-127, 113)], x)
    q = _nearest(x * ratio(ends, _extreme(x)), IQ4_LEVELS)[1]
    again = _nearest(x * ratio(1, _best_fit(x, q)[0]), IQ4_LEVELS)[1]
    scale = _best_fit(x, torch.cat([q, again[None]]))[0][..., 0]
    if qtype == "IQ4_NL":
        scale = scale.half().float()
        header = [half_bytes(scale)]
    else:
        d, s = _code_scales(scale, -32)
        scale, header = d * s, [half_bytes(d), _bytes(s + 32 >> 4, 2, 1), _bytes(s + 32, 4, 1)]
    return [*header, _bytes(_nearest(x * ratio(1, scale)[..., None], IQ4_LEVELS)[0].flatten(-2), 4, 16)]


def _mxfp4(x: Tensor) -> list[Tensor]:
    """The better of the exponent that takes the largest value to between 4 and 8, and the next."""
    exponent = (x.abs().amax(-1, True).view(torch.int32) >> 23).clamp(min=4) - 2
    exponents = torch.stack([exponent, (exponent + 1).clamp(max=252)])
    scales = (exponents << 23).view(torch.float32)
    index, level = _nearest(x.abs() / scales, E2M1[:8])
    errors = ((x.abs() - level * scales) / scales[0]).square().sum(-1, True)
    exponent, index = (torch.where(errors[1] < errors[0], t[1], t[0]) for t in (exponents, index))
    return [exponent.to(torch.uint8), _bytes(index + 8 * ((x < 0) & (index > 0)), 4, 16)]


def _small_type(x: Tensor, qtype: str) -> list[Tensor]:
    if qtype == "Q8_0":
        d = x.abs().amax(-1, True) / 127
        steps = x * ratio(1, d)
        return [half_bytes(d), ((steps.abs() + 0.5).floor() * steps.sign()).long().to(torch.uint8)]
    bits = int(qtype[1])
    top = (1 << bits) - 1
    if qtype.endswith("1"):
        low, zero = x.amin(-1, True), 0
        d = (x.amax(-1, True) - low) / top
    else:
        low, zero = torch.zeros_like(x[..., :1]), 1 << bits - 1
        d = _extreme(x) / -zero
    codes = ((x - low) * ratio(1, d) + (zero + 0.5)).clamp(0, top).long()
    fifth = [_bytes(codes >> 4, 1, 1)] if bits == 5 else []
    return [half_bytes(d), *([] if zero else [half_bytes(low)]), *fifth, _bytes(codes, 4, 16)]


def encode(x: Tensor, qtype: str) -> Tensor:
    if qtype == "MXFP4":
        return torch.cat(_mxfp4(x), -1)
    parts = _k_type if qtype in _K_TYPES else _iq4_type if qtype.startswith("IQ4") else _small_type
    return torch.cat(parts(x, qtype), -1)
