import torch
from torch import Tensor

from ._shared import ACTIVATIONS, pull_backs, wide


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
    found = pull_backs(
        lambda x, weight, bias, first: causal_conv1d(x, weight, bias, activation, dilation, first, seq_idx),
        (x, weight, bias, initial_state),
        (grad, grad_state),
    )
    return found if filter_grads else (found[0], x.new_empty(0), x.new_empty(0), found[3])
