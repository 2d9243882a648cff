import torch
from torch import Tensor

from ._shared import wide

Maybe = Tensor | None


def _or_zeros(t: Maybe, like: Tensor, *shape: int) -> Tensor:
    return like.new_zeros(shape) if t is None else wide(t)


def lstm(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Maybe = None, b_hh: Maybe = None, h0: Maybe = None, c0: Maybe = None
) -> tuple[Tensor, ...]:
    return _lstm_forward(x, w_ih, w_hh, b_ih, b_hh, h0, c0)[:3]


def _lstm_forward(
    x: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Maybe, b_hh: Maybe, h0: Maybe, c0: Maybe
) -> tuple[Tensor, ...]:
    x, batch, size = wide(x), x.shape[1], w_hh.shape[1]
    h, c = _or_zeros(h0, x, batch, size), _or_zeros(c0, x, batch, size)
    projected = x @ wide(w_ih).T + _or_zeros(b_ih, x, 4 * size) + _or_zeros(b_hh, x, 4 * size)
    steps = [(projected[:0, :, :size], projected[:0], projected[:0, :, :size])]
    for sums in projected:
        i, f, g, o = (sums + h @ wide(w_hh).T).tensor_split(4, 1)
        i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
        c = f * c + i * g
        h = o * c.tanh()
        steps.append((h[None], torch.cat([i, f, g, o], 1)[None], c[None]))
    y, gates, cells = map(torch.cat, zip(*steps, strict=True))
    return y, h, c, gates, cells


def _lstm_backward(
    grad_y: Maybe, grad_h: Maybe, grad_c: Maybe, w_hh: Tensor, c0: Maybe, gates: Tensor, cells: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grad_h, grad_c, first = (_or_zeros(t, cells, *cells.shape[1:]) for t in (grad_h, grad_c, c0))
    grad_gates = torch.empty_like(gates)
    for t in reversed(range(len(cells))):
        (i, f, g, o), squashed = gates[t].tensor_split(4, 1), cells[t].tanh()
        grad_h = grad_h + (0 if grad_y is None else wide(grad_y[t]))
        total, before = grad_c + grad_h * o * (1 - squashed**2), cells[t - 1] if t else first
        parts = total * g * i * (1 - i), total * before * f * (1 - f), total * i * (1 - g**2)
        grad_gates[t] = torch.cat([*parts, grad_h * squashed * o * (1 - o)], 1)
        grad_h, grad_c = grad_gates[t] @ wide(w_hh), total * f
    return grad_gates, grad_h, grad_c
