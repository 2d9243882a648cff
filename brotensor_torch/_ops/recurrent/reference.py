from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ..norm.reference import l2_norm
from ..reference import ACTIVATIONS, bounded, vjps, wide


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str = "none",
    dilation: int = 1,
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    x, weight = wide(x), wide(weight if weight.dim() == 3 else weight[:, None])
    (batch, channels, length), (outputs, group, taps) = x.shape, weight.shape
    reach, groups = (taps - 1) * dilation, max(channels // group, 1)
    before = x.new_zeros(batch, channels, reach) if initial_state is None else wide(initial_state)
    samples = torch.cat([before[..., before.shape[2] - reach :], x], 2)
    if length == 0:
        return x.new_zeros(batch, outputs, 0), samples
    own = x.new_zeros(batch, 1, length, dtype=torch.int64) if seq_idx is None else seq_idx[:, None]
    ids = torch.cat([own[..., :1].expand(-1, -1, reach), own], 2)

    def reaching(first: int, count: int, to: Tensor) -> Tensor:
        return samples.narrow(2, first, count).where((ids.narrow(2, first, count) == to) & (to >= 0), 0)

    y = x.new_zeros(batch, outputs, length) + (0 if bias is None else wide(bias)[:, None])
    for j in range(taps if channels else 0):
        seen = reaching(j * dilation, length, own).unflatten(1, (groups, group))
        y = y + (weight[..., j].unflatten(0, (groups, outputs // groups)) @ seen).flatten(1, 2)
    return ACTIVATIONS[activation](y).where(own >= 0, 0), reaching(length, reach, own[..., -1:])


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str = "none", dilation: int = 1
) -> Tensor:
    signal = x if x.dim() == 3 else x[..., None]
    y, _ = causal_conv1d(signal, weight, bias, activation, dilation, state)
    state.copy_(torch.cat([wide(state), wide(signal)], 2)[..., signal.shape[2] :])
    return y if x.dim() == 3 else y[..., 0]


def _causal_conv1d_backward(
    grad: Tensor,
    grad_state: Tensor | None,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str,
    dilation: int,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
    filter_grads: bool,
) -> tuple[Tensor, ...]:
    found = vjps(
        lambda x, weight, bias, first: causal_conv1d(x, weight, bias, activation, dilation, first, seq_idx),
        (x, weight, bias, initial_state),
        (grad, grad_state),
    )
    return found if filter_grads else (found[0], x.new_empty(0), x.new_empty(0), found[3])


def _recur(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = [v[:, :0]]
    for query, key, value, decay, rate in zip(*(t.unbind(1) for t in (q, k, v, g.exp(), beta)), strict=True):
        state = state * (decay[..., None] if g.dim() == 4 else decay[..., None, None])
        update = rate[..., None] * (value - (key[..., None] * state).sum(2))
        state = state + key[..., None] * update[..., None, :]
        outputs.append((query[..., None] * state).sum(2)[:, None])
    return torch.cat(outputs, 1), state


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    scale: float | None = None,
    l2norm_qk: bool = False,
) -> tuple[Tensor, Tensor]:
    q, k = ((l2_norm(t) if l2norm_qk else wide(t)).repeat_interleave(v.shape[2] // t.shape[2], 2) for t in (q, k))
    tokens = q * (q.shape[3] ** -0.5 if scale is None else scale), k, wide(v), wide(g), wide(beta)
    sequences = len(q) if cu_seqlens is None else len(cu_seqlens) - 1
    first = q.new_zeros(sequences, *q.shape[2:], v.shape[3]) if initial_state is None else wide(initial_state)
    if cu_seqlens is None:
        return _recur(*tokens, first)

    offsets = cu_seqlens.tolist()
    if offsets[0] != 0 or offsets != sorted(offsets) or offsets[-1] > q.shape[1]:
        raise RuntimeError(
            f"brotensor::gated_delta_rule: cu_seqlens must rise from 0 to at most {q.shape[1]}, got {offsets}"
        )
    outputs, states = [tokens[2][:, :0]], [first[:0]]
    for i, (begin, end) in enumerate(pairwise(offsets)):
        o, state = _recur(*(t[:, begin:end] for t in tokens), first[i : i + 1])  # type: ignore[call-arg]
        outputs.append(o)
        states.append(state)
    return F.pad(torch.cat(outputs, 1), (0, 0, 0, 0, 0, q.shape[1] - offsets[-1])), torch.cat(states)


def gated_delta_rule_step(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float | None = None,
    l2norm_qk: bool = False,
) -> Tensor:
    o, last = gated_delta_rule(q, k, v, g, beta, state, None, scale, l2norm_qk)
    state.copy_(last)
    return o


def _gated_delta_rule_backward(
    grad: Tensor,
    grad_state: Tensor | None,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor | None,
    cu_seqlens: Tensor | None,
    scale: float | None,
    l2norm_qk: bool,
) -> tuple[Tensor, ...]:
    return vjps(
        lambda *inputs: gated_delta_rule(*inputs, cu_seqlens=cu_seqlens, scale=scale, l2norm_qk=l2norm_qk),  # type: ignore[misc]
        (q, k, v, g, beta, initial_state),
        (grad, grad_state),
    )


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
    """It also serves Mamba 2, whose x has a dimension more."""
    x, steps, rates = wide(x), wide(dt) + (0 if dt_bias is None else wide(dt_bias)), wide(A)
    steps = F.softplus(steps, threshold=40) if dt_softplus else steps
    steps = steps if dt_min is None and dt_max is None else bounded(steps, dt_min, dt_max)
    B, C = (wide(t).repeat_interleave(x.shape[2] // t.shape[2], 2) for t in (B, C))
    if x.dim() == 4:
        steps, rates, B, C = steps[..., None], rates[:, None, None], B[:, :, :, None], C[:, :, :, None]
        D = D[:, None] if D is not None and D.dim() == 1 else D

    state = x.new_zeros(len(x), *x.shape[2:], B.shape[-1]) if initial_state is None else wide(initial_state)
    outputs = [x[:, :0]]
    for i, (value, step, b, c) in enumerate(zip(*(t.unbind(1) for t in (x, steps, B, C)), strict=True)):
        if seq_idx is not None and i > 0:
            state = state.where((seq_idx[:, i] == seq_idx[:, i - 1]).view(-1, *[1] * (state.dim() - 1)), 0)
        state = (step[..., None] * rates).exp() * state + (step * value)[..., None] * b
        outputs.append((state * c).sum(-1)[:, None])
    y = torch.cat(outputs, 1) + (0 if D is None else wide(D) * x)
    return y if z is None else y * F.silu(wide(z)), state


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
    y, last = selective_scan(x, dt, A, B, C, D, z, dt_bias, dt_softplus, dt_min, dt_max, state)
    state.copy_(last)
    return y


ssd_scan, ssd_scan_step = selective_scan, selective_scan_step


def _scan_backward(
    grad: Tensor,
    grad_state: Tensor | None,
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None,
    initial_state: Tensor | None,
    seq_idx: Tensor | None,
) -> tuple[Tensor, ...]:
    return vjps(
        lambda x, dt, A, B, C, first: selective_scan(x, dt, A, B, C, D, initial_state=first, seq_idx=seq_idx),
        (x, dt, A, B, C, initial_state),
        (grad, grad_state),
    )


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
