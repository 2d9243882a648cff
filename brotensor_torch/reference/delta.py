from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import pull_backs, wide
from .norm import l2_norm


def _recur(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    outputs = [v[:, :0]]
    for query, key, value, decay, rate in zip(*(t.unbind(1) for t in (q, k, v, g.exp(), beta)), strict=True):
        state = state * decay[..., None, None]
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
    return pull_backs(
        lambda *inputs: gated_delta_rule(*inputs, cu_seqlens=cu_seqlens, scale=scale, l2norm_qk=l2norm_qk),  # type: ignore[misc]
        (q, k, v, g, beta, initial_state),
        (grad, grad_state),
    )
