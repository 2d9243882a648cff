"""GGUF's blocks to values, in plain PyTorch. Each function takes uint8 `[..., bytes of a block]`."""

import functools
import re
from collections.abc import Sequence

import torch
from torch import Tensor

from ..._build.layout import CSRC

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)
E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
_BOOK_LEVELS = {"IQ1": (-1, 0, 1), "IQ3_XXS": (4, 12, 20, 28, 36, 44, 52, 62), "IQ3_S": (1, 3, 5, 7, 9, 11, 13, 15)}


def _fields(data: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold 8 / bits runs of fields, the first in the lowest bits."""
    shifts = torch.arange(0, 8, bits, device=data.device)[:, None]
    return (data.long().unflatten(-1, (data.shape[-1] // run, 1, run)) >> shifts & (1 << bits) - 1).flatten(-3)


def _integers(data: Tensor, size: int) -> Tensor:
    """Unsigned ones of `size` bytes."""
    return (
        data.long().unflatten(-1, (data.shape[-1] // size, size)) << 8 * torch.arange(size, device=data.device)
    ).sum(-1)


def _split(integers: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each."""
    return (integers[..., None] >> bits * torch.arange(count, device=integers.device) & (1 << bits) - 1).flatten(-2)


def _half(data: Tensor) -> Tensor:
    return (data[..., :1].short() | data[..., 1:2].short() << 8).view(torch.float16).float()


def _pick(levels: Sequence[float], indices: Tensor) -> Tensor:
    return torch.tensor(levels, dtype=torch.float32, device=indices.device)[indices]


def _spread(scales: Tensor) -> Tensor:
    """To each of a block's 256 values."""
    return scales.repeat_interleave(256 // scales.shape[-1], -1)


def _k_type(b: Tensor, qtype: str) -> Tensor:
    if qtype == "Q2_K":
        scale, minimum = _half(b[..., 80:]) * (b[..., :16] & 15), _half(b[..., 82:]) * (b[..., :16] >> 4)
        return _spread(scale) * _fields(b[..., 16:80], 2, 32) - _spread(minimum)
    if qtype == "Q3_K":
        codes = _fields(b[..., 32:96], 2, 32) | _fields(b[..., :32], 1, 32) << 2
        s = _fields(b[..., 96:104], 4, 8) | _fields(b[..., 104:108], 2, 4) << 4
        return _spread(_half(b[..., 108:]) * (s - 32)) * (codes - 4)
    if qtype == "Q6_K":
        codes = _fields(b[..., :128], 4, 64) | _fields(b[..., 128:192], 2, 32) << 4
        return _spread(_half(b[..., 208:]) * b[..., 192:208].to(torch.int8)) * (codes - 32)
    codes = _fields(b[..., -128:], 4, 32) | (_fields(b[..., 16:48], 1, 32) << 4 if qtype == "Q5_K" else 0)
    early, late = b[..., 4:12].long(), _fields(b[..., 12:16], 4, 4)
    s, t = torch.stack([early & 63, late | early >> 6 << 4], -2).tensor_split(2, -1)
    return _spread(_half(b) * s.flatten(-2)) * codes - _spread(_half(b[..., 2:]) * t.flatten(-2))


def _levelled_type(b: Tensor, qtype: str) -> Tensor:
    if qtype == "IQ4_NL":
        return _half(b) * _pick(IQ4_LEVELS, _fields(b[..., 2:], 4, 16))
    if qtype == "IQ4_XS":
        s = _fields(b[..., 4:8], 4, 1) | _fields(b[..., 2:4], 2, 1) << 4
        return _spread(_half(b) * (s - 32)) * _pick(IQ4_LEVELS, _fields(b[..., 8:], 4, 16))
    if qtype == "MXFP4":
        return _pick([2.0 ** (e - 128) for e in range(256)], b[..., :1].long()) * (
            2 * _pick(E2M1, _fields(b[..., 1:], 4, 16))
        )
    e4m3 = [(i % 8 + 8 * (i > 7)) * 2.0 ** (max(i // 8, 1) - 10) for i in range(128)]
    scales = _pick([*e4m3[:127], 0, *e4m3], b[..., :4].long())
    return scales.repeat_interleave(16, -1) * _pick(E2M1, _fields(b[..., 4:], 4, 8))


def _ternary_type(b: Tensor, qtype: str) -> Tensor:
    if qtype == "TQ2_0":
        return _half(b[..., 64:]) * (_fields(b[..., :64], 2, 32) - 1)
    parts = ((b[..., :32], 5), (b[..., 32:48], 5), (b[..., 48:52], 4))
    fractions = torch.cat([part.long() * 3**k % 256 for part, digits in parts for k in range(digits)], -1)
    return _half(b[..., 52:]) * (fractions * 3 // 256 - 1)


@functools.cache
def _code_book(name: str) -> list[int]:
    """The books are data of the format, and stand once, beside the kernels."""
    text = (CSRC / "ops/quant/code_books.h").read_text(encoding="ascii")
    return [int(entry, 16) for entry in re.findall(r"0x\w+", text.split(f"kBook{name}[")[1].split(";")[0])]


def _look_up(book: str, indices: Tensor) -> Tensor:
    entries = torch.tensor(_code_book(book), device=indices.device)[indices.long()]
    fields = _split(entries, 4, 4) if book.startswith("IQ3") else _split(entries, 2, 8)
    return _pick(_BOOK_LEVELS.get(book, (8, 25, 43)), fields)


def _even_signs(sevens: Tensor) -> Tensor:
    """Seven bits, and an eighth that makes their count even."""
    bits = _split(sevens[..., None], 1, 7)
    return torch.cat([bits, bits.sum(-1, True) % 2], -1).flatten(-2)


def _iq1_type(b: Tensor, qtype: str) -> Tensor:
    if qtype == "IQ1_S":
        upper = _integers(b[..., 34:], 2)
        d, s, down, indices = _half(b), upper >> 12 & 7, upper >> 15, b[..., 2:34] | _split(upper, 3, 4) << 8
    else:
        upper, scales = _fields(b[..., 32:48], 4, 1), _integers(b[..., 48:], 2)
        top = b[..., 49::2] >> 4
        d = _half(top[..., ::2] | top[..., 1::2] << 4)
        s, down, indices = _split(scales, 3, 4), upper >> 3, b[..., :32] | (upper & 7) << 8
    return _spread(d * (2 * s + 1)) * (_look_up("IQ1", indices) + _spread(0.125 - 0.25 * down.float()))


def _signed_book_type(b: Tensor, qtype: str) -> Tensor:
    if qtype == "IQ2_XXS":
        words = _integers(b[..., 2:], 4)
        indices, s, signs = (
            _split(words[..., ::2], 8, 4),
            words[..., 1::2] >> 28,
            _even_signs(_split(words[..., 1::2], 7, 4)),
        )
    elif qtype == "IQ2_XS":
        halves = _integers(b[..., 2:66], 2)
        indices, s, signs = halves & 511, _fields(b[..., 66:], 4, 1), _even_signs(halves >> 9)
    elif qtype == "IQ2_S":
        indices = b[..., 2:34] | _fields(b[..., 66:74], 2, 1) << 8
        s, signs = _fields(b[..., 74:], 4, 1), _fields(b[..., 34:66], 1, 1)
    elif qtype == "IQ3_XXS":
        words = _integers(b[..., 66:], 4)
        indices, s, signs = b[..., 2:66], words >> 28, _even_signs(_split(words, 7, 4))
    else:
        indices = b[..., 2:66] | _fields(b[..., 66:74], 1, 1) << 8
        s, signs = _fields(b[..., 106:], 4, 1), _fields(b[..., 74:106], 1, 1)
    divisor = {"IQ3_S": 1, "IQ3_XXS": 4}.get(qtype, 8)
    return _spread(_half(b) * (2 * s + 1) / divisor) * _look_up(qtype, indices) * (1 - 2 * signs)


def decode(b: Tensor, qtype: str) -> Tensor:
    if qtype.endswith("K"):
        return _k_type(b, qtype)
    if qtype.startswith("IQ4") or qtype.endswith("FP4"):
        return _levelled_type(b, qtype)
    if qtype.startswith("IQ"):
        return _iq1_type(b, qtype) if qtype.startswith("IQ1") else _signed_book_type(b, qtype)
    if qtype.startswith("TQ"):
        return _ternary_type(b, qtype)
    if qtype == "Q8_0":
        return _half(b) * b[..., 2:].to(torch.int8)
    bits = int(qtype[1])
    codes = _fields(b[..., -16:], 4, 16) | (_fields(b[..., -20:-16], 1, 1) << 4 if bits == 5 else 0)
    return _half(b) * codes + _half(b[..., 2:]) if qtype.endswith("1") else _half(b) * (codes - (1 << bits - 1))
