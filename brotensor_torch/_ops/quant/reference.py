import torch
from torch import Tensor

from ..reference import require, wide
from .formats import BLOCK_FORMATS

_BITS = {"Q4": 4, "Q5": 5, "Q6": 6, "Q8": 8}


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold 8 / bits runs of fields, the first in the lowest bits."""
    shifts = torch.arange(0, 8, bits, device=data.device)[:, None]
    return (data.long().unflatten(-1, (data.shape[-1] // run, 1, run)) >> shifts & (1 << bits) - 1).flatten(-3)


def _bytes(fields: Tensor, bits: int, run: int) -> Tensor:
    shifts = torch.arange(0, 8, bits, device=fields.device)[:, None]
    runs = fields.long().unflatten(-1, (fields.shape[-1] // (run * 8 // bits), 8 // bits, run))
    return ((runs & (1 << bits) - 1) << shifts).sum(-2).flatten(-2).to(torch.uint8)


def _half(data: Tensor) -> Tensor:
    return (data[..., :1].short() | data[..., 1:2].short() << 8).view(torch.float16).float()


def gguf_dequantize(blocks: Tensor, qtype: str, dtype: torch.dtype | None = None) -> Tensor:
    size, bits = BLOCK_FORMATS[qtype].bytes, _BITS[qtype[:2]]
    b = blocks.unflatten(-1, (blocks.shape[-1] // size, size))
    if qtype == "Q8_0":
        values = _half(b) * b[..., 2:].to(torch.int8)
    elif qtype == "Q6_K":
        codes = _fields(b[..., :128], 4, 64) | _fields(b[..., 128:192], 2, 32) << 4
        values = (_half(b[..., 208:]) * b[..., 192:208].to(torch.int8)).repeat_interleave(16, -1) * (codes - 32)
    elif qtype.endswith("K"):
        codes = _fields(b[..., -128:], 4, 32) | (_fields(b[..., 16:48], 1, 32) << 4 if bits == 5 else 0)
        early, late = b[..., 4:12].long(), _fields(b[..., 12:16], 4, 4)
        s, t = torch.stack([early & 63, late | early >> 6 << 4], -2).tensor_split(2, -1)
        scale, minimum = _half(b) * s.flatten(-2), _half(b[..., 2:]) * t.flatten(-2)
        values = scale.repeat_interleave(32, -1) * codes - minimum.repeat_interleave(32, -1)
    else:
        codes = _fields(b[..., -16:], 4, 16) | (_fields(b[..., -20:-16], 1, 1) << 4 if bits == 5 else 0)
        values = _half(b) * codes + _half(b[..., 2:]) if qtype.endswith("1") else _half(b) * (codes - (1 << bits - 1))
    return values.flatten(-2)


def _ratio(a: Tensor | float, b: Tensor) -> Tensor:
    return torch.where(b == 0, 0, a / b)


def _extreme(x: Tensor) -> Tensor:
    return x.gather(-1, x.abs().argmax(-1, keepdim=True))


def _half_bytes(x: Tensor) -> Tensor:
    bits = x.half().view(torch.int16)
    return torch.cat([bits & 255, bits >> 8 & 255], -1).to(torch.uint8)


def _search(x: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each group's scale and minimum: the best least-squares fit over nine grids. 63 steps are symmetric."""
    grids = torch.linspace(-1, 1, 9, device=x.device).view(9, *[1] * x.dim())
    if top == 63:
        q = (x * _ratio(-32 - grids, _extreme(x))).round().clamp(-32, 31)
    else:
        low = x.amin(-1, True).clamp(max=0)
        q = ((x - low) * _ratio(top + grids, x.amax(-1, True) - low)).round().clamp(0, top)
    x1, q1, qq, xq = (t.sum(-1, True) for t in (x, q, q * q, x * q))
    minimum = _ratio(qq * x1 - q1 * xq, 32 * qq - q1 * q1).clamp(max=0) * (top != 63)
    if top != 63:
        minimum = torch.where(qq == 0, low, minimum)
    scale = _ratio(xq - minimum * q1, qq)
    best = (scale * xq + minimum * x1).argmax(0, True)
    return scale.gather(0, best)[0, ..., 0], minimum.gather(0, best)[0, ..., 0]


def _quantize_k(x: Tensor, bits: int) -> list[Tensor]:
    top = (1 << bits) - 1
    x = x.unflatten(-1, (16, 16) if bits == 6 else (8, 32))
    scale, minimum = _search(x, top)
    d = (_extreme(scale) / (-128 if bits == 6 else 63)).half().float()
    m = (-minimum.amin(-1, True) / 63).half().float()
    s = _ratio(scale, d).round().clamp(*((-128, 127) if bits == 6 else (0, 63))).long()
    t = _ratio(-minimum, m).round().clamp(0, 63).long()
    steps = (x + (m * t)[..., None]) * _ratio(1, d * s)[..., None]
    codes = (steps + (32.5 if bits == 6 else 0.5)).clamp(0, top).long().flatten(-2)
    if bits == 6:
        return [_bytes(codes, 4, 64), _bytes(codes >> 4, 2, 32), s.to(torch.uint8), _half_bytes(d)]
    early, late = (torch.cat([s[..., part], t[..., part]], -1) for part in (slice(4), slice(4, 8)))
    fifth = [_bytes(codes >> 4, 1, 32)] if bits == 5 else []
    return [
        _half_bytes(d),
        _half_bytes(m),
        (early | late >> 4 << 6).to(torch.uint8),
        _bytes(late, 4, 4),
        *fifth,
        _bytes(codes, 4, 32),
    ]


def gguf_quantize(weight: Tensor, qtype: str) -> Tensor:
    values, bits = BLOCK_FORMATS[qtype].values, _BITS[qtype[:2]]
    x = weight.detach().float().unflatten(-1, (weight.shape[-1] // values, values))
    if qtype.endswith("K"):
        return torch.cat(_quantize_k(x, bits), -1).flatten(-2)
    if qtype == "Q8_0":
        d = x.abs().amax(-1, True) / 127
        steps = x * _ratio(1, d)
        return torch.cat(
            [_half_bytes(d), ((steps.abs() + 0.5).floor() * steps.sign()).long().to(torch.uint8)], -1
        ).flatten(-2)
    top = (1 << bits) - 1
    if qtype.endswith("1"):
        low, zero = x.amin(-1, True), 0
        d = (x.amax(-1, True) - low) / top
    else:
        low, zero = torch.zeros_like(x[..., :1]), 1 << bits - 1
        d = _extreme(x) / -zero
    codes = ((x - low) * _ratio(1, d) + (zero + 0.5)).clamp(0, top).long()
    fifth = [_bytes(codes >> 4, 1, 1)] if bits == 5 else []
    return torch.cat([_half_bytes(d), *([] if zero else [_half_bytes(low)]), *fifth, _bytes(codes, 4, 16)], -1).flatten(
        -2
    )


def gguf_embedding(blocks: Tensor, qtype: str, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    require((indices >= 0) & (indices < len(blocks)), "gguf_embedding: indices must name rows of the table")
    return gguf_dequantize(blocks[indices.reshape(-1)].reshape(*indices.shape, blocks.shape[1]), qtype)


def gguf_linear(
    x: Tensor, blocks: Tensor, qtype: str, bias: Tensor | None = None, int8_activations: bool = False
) -> Tensor:
    return wide(x) @ gguf_dequantize(blocks, qtype).to(wide(x).dtype).T + (0 if bias is None else wide(bias))


def quantize_int8(weight: Tensor) -> tuple[Tensor, Tensor]:
    rows = weight.float().flatten(1)
    scales = torch.nn.functional.pad(rows.abs(), (0, 1)).amax(1) / 127
    return _ratio(rows, scales[:, None]).round().clamp(-127, 127).to(torch.int8).reshape(weight.shape), scales


def linear_int8w(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None = None) -> Tensor:
    return wide(x) @ (weight * wide(scales)[:, None]).T + (0 if bias is None else wide(bias))


def matmul_int8w(weight: Tensor, scales: Tensor, x: Tensor) -> Tensor:
    return (weight * wide(scales)[:, None]) @ wide(x)


def _packed_backward(grad: Tensor, weight: Tensor, scales: Tensor | None, qtype: str) -> Tensor:
    dense = gguf_dequantize(weight, qtype) if scales is None else weight * wide(scales)[:, None]
    return wide(grad) @ dense.to(wide(grad).dtype)
