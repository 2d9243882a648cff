from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.library import by_name, op_named
from ..._runtime.records import Call
from ..linear.reference import expanded, linear
from ..reference import require, vjp, vjps, wide

Maybe = Tensor | None


def _kept(mask: Maybe, like: Tensor) -> Tensor:
    return torch.ones_like(like, dtype=torch.bool) if mask is None else mask.expand(like.shape)


def _weights(x: Tensor, kept: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each row's peak, the exponentials below it, and their total."""
    x = wide(x).where(kept, -torch.inf)
    peak = F.pad(x.detach(), (0, 1), value=-torch.inf).amax(-1, keepdim=True)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    weights = (x - peak).exp()
    return peak, weights, weights.sum(-1, keepdim=True)


def softmax(x: Tensor, mask: Maybe = None) -> Tensor:
    _, weights, total = _weights(x, _kept(mask, x))
    return weights / total.masked_fill(total == 0, 1)


def _softmax_backward(grad: Tensor, y: Tensor) -> Tensor:
    grad = wide(grad).where(y != 0, 0)
    return wide(y) * (grad - (grad * wide(y)).sum(-1, keepdim=True))


def _operands(logits: Tensor, target: Tensor, mask: Maybe, ignore_index: int) -> tuple[Tensor, Tensor]:
    """What is kept, and the probabilities."""
    kept, width = _kept(mask, logits), logits.shape[-1]
    if not target.is_floating_point():
        valid = (target == ignore_index) | (target >= 0) & (target < width)
        require(valid, "softmax_xent: target must be a class or ignore_index")
        kept = kept & (target != ignore_index)[..., None]
        target = (target[..., None] == torch.arange(width, device=target.device)).to(logits.dtype)
    return kept, wide(target).where(kept, 0)


def _segments(logits: Tensor, offsets: Sequence[int] | None) -> list[slice]:
    return [slice(*pair) for pair in pairwise((0, logits.shape[-1]) if offsets is None else offsets)]


def _xent_forward(
    logits: Tensor,
    target: Tensor,
    mask: Maybe,
    ignore_index: int,
    label_smoothing: float,
    offsets: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    kept, probabilities = _operands(logits, target, mask, ignore_index)
    loss, statistics = probabilities[..., :0].sum(-1), [probabilities.new_empty(0, 4, *logits.shape[:-1])]
    for columns in _segments(logits, offsets):
        x, t, own = wide(logits[..., columns]), probabilities[..., columns], kept[..., columns]
        peak, _, total = _weights(x, own)
        own, spread = own & (total != 0), label_smoothing / own.sum(-1, keepdim=True, dtype=x.dtype).clamp(min=1)
        smoothed = ((1 - label_smoothing) * t + spread).where(own, 0)
        counts = own & ((smoothed != 0) | (x != -torch.inf))
        loss = loss + (smoothed * (total.masked_fill(total == 0, 1).log() - (x - peak).where(counts, 0))).sum(-1)
        found = torch.cat([peak, total, smoothed.sum(-1, keepdim=True), spread * (total != 0)], -1)
        statistics.append(found.movedim(-1, 0)[None].detach())
    return loss, torch.cat(statistics)


def softmax_xent(
    logits: Tensor, target: Tensor, mask: Maybe = None, ignore_index: int = -100, label_smoothing: float = 0.0
) -> Tensor:
    return _xent_forward(logits, target, mask, ignore_index, label_smoothing, None)[0]


def softmax_xent_segments(logits: Tensor, target: Tensor, offsets: Sequence[int], mask: Maybe = None) -> Tensor:
    return _xent_forward(logits, target, mask, -100, 0.0, offsets)[0]


def _xent_backward(
    grad: Tensor,
    statistics: Tensor,
    target_grad: bool,
    logits: Tensor,
    target: Tensor,
    mask: Maybe,
    ignore_index: int,
    label_smoothing: float,
    offsets: Sequence[int] | None,
) -> tuple[Tensor, Tensor]:
    _, probabilities = _operands(logits, target, mask, ignore_index)
    grad, (grad_logits, grad_target) = wide(grad)[..., None], statistics.new_zeros(2, *logits.shape)
    for columns, (peak, total, mass, spread) in zip(_segments(logits, offsets), statistics[..., None], strict=True):
        d, counts = wide(logits[..., columns]) - peak, _kept(mask, logits)[..., columns] & (total != 0)
        smoothed = (1 - label_smoothing) * probabilities[..., columns] + spread
        grad_logits[..., columns] = (grad * (d.exp() * mass / total - smoothed)).where(counts, 0)
        grad_target[..., columns] = (grad * (1 - label_smoothing) * (total.log() - d)).where(counts, 0)
    return grad_logits, grad_target if target_grad else logits.new_empty(0)


def mse(prediction: Tensor, target: Tensor, reduction: str = "mean") -> Tensor:
    squares = (wide(prediction) - wide(target)).square()
    if reduction == "per_sample":
        return squares[..., None].flatten(1).mean(1)
    return squares if reduction == "none" else getattr(squares, reduction)()


def _mse_backward(grad: Tensor, prediction: Tensor, target: Tensor, reduction: str) -> Tensor:
    return vjp(lambda x: mse(x, target, reduction), wide(prediction), wide(grad))


def bce_with_logits(logits: Tensor, target: Tensor, mask: Maybe = None, pos_weight: float = 1.0) -> Tensor:
    kept = _kept(mask, logits)
    x, t = wide(logits).where(kept, 0), wide(target).where(kept, 0)
    return -(pos_weight * t * F.logsigmoid(x) + (1 - t) * F.logsigmoid(-x)).where(kept, 0).sum(-1)


def _bce_backward(
    grad: Tensor, logits: Tensor, target: Tensor, mask: Maybe, pos_weight: float, of_target: bool
) -> Tensor:
    x, t = wide(logits), wide(target)
    if of_target:
        slope = F.logsigmoid(-x) - pos_weight * F.logsigmoid(x)
    else:
        slope = (1 - t) * x.sigmoid() - pos_weight * t * (-x).sigmoid()
    return (wide(grad)[..., None] * slope).where(_kept(mask, x), 0)


def _head_call(*args: Any, **kwargs: Any) -> Call:
    return Call(**by_name(op_named("linear_softmax_xent"), args, kwargs))


def _logits(call: Call) -> Tensor:
    """What an ignored row holds does not matter."""
    counts, x = (call.target != call.ignore_index)[..., None], wide(call.x)
    logits = linear(x.where(counts, 0), expanded(call.weight, call.qtype, call.scales).to(x.dtype), call.bias)
    if call.lora_x is not None:
        logits = logits + linear(wide(call.lora_x).where(counts, 0), call.lora_up)
    logits = logits * call.logit_scale
    return call.softcap * (logits / call.softcap).tanh() if call.softcap else logits


def _loss_and_lse(call: Call) -> tuple[Tensor, Tensor]:
    logits = _logits(call)
    lse = logits.logsumexp(-1).where(call.target != call.ignore_index, 0)
    loss = softmax_xent(logits, call.target, None, call.ignore_index, call.label_smoothing)
    return loss + call.z_loss * lse.square(), lse


def linear_softmax_xent(*args: Any, **kwargs: Any) -> Tensor:
    return _loss_and_lse(_head_call(*args, **kwargs))[0]


def _linear_xent_forward(with_gradient: bool, x: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor]:
    loss, lse = _loss_and_lse(_head_call(x, *args, **kwargs))
    if not with_gradient:
        return loss, lse.detach(), loss.new_empty(0)
    gradient = vjp(lambda x: linear_softmax_xent(x, *args, **kwargs), wide(x), torch.ones_like(loss))
    return loss, lse.detach(), gradient.detach()


def _linear_xent_backward(
    grad: Tensor, lse: Tensor, wanted: list[bool], *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    call, names = _head_call(*args, **kwargs), ("x", "weight", "bias", "lora_x", "lora_up")
    logits, lse = _logits(call), lse[..., None]
    kept, probabilities = _operands(logits, call.target, None, call.ignore_index)
    smoothed = (1 - call.label_smoothing) * probabilities + call.label_smoothing / max(logits.shape[-1], 1)
    grad_logits = (grad[..., None] * ((1 + 2 * call.z_loss * lse) * (logits - lse).exp() - smoothed)).where(kept, 0)

    def logits_of(*inputs: Maybe) -> list[Tensor]:
        return [_logits(Call(**vars(call) | {name: t for name, t in zip(names, inputs, strict=True) if t is not None}))]

    inputs = [getattr(call, name) if is_wanted else None for name, is_wanted in zip(names, wanted, strict=True)]
    return vjps(logits_of, inputs, [grad_logits])
