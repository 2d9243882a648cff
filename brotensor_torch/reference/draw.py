import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .sampling import uniforms, words

Size = Sequence[int]


def _within(values: Tensor, low: float, high: float, dtype: torch.dtype | None) -> Tensor:
    """Clamps to the values of a dtype that are nearest to the bounds, and not past them."""
    exact = torch.tensor([low, high], dtype=torch.float64)
    bounds = exact.to(dtype or torch.float32)
    past = (bounds - exact) * torch.tensor([1, -1]) < 0
    return values.clamp(*bounds.nextafter(bounds.new_tensor([math.inf, -math.inf])).where(past, bounds).tolist())


def rand_uniform(rng: Tensor, size: Size, dtype: torch.dtype | None = None) -> Tensor:
    return _within(uniforms(rng, math.prod(size)), 0, 1 - 2**-24, dtype).view(size)


def rand_bernoulli(rng: Tensor, size: Size, p: float, dtype: torch.dtype | None = None) -> Tensor:
    return (words(rng, math.prod(size)) >> 8 < math.ceil(p * 2**24)).view(size).to(dtype or torch.float32)


def randn(rng: Tensor, size: Size, dtype: torch.dtype | None = None) -> Tensor:
    return randn_truncated(rng, size, -math.inf, math.inf, dtype)


def randn_truncated(
    rng: Tensor, size: Size, low: float = -2.0, high: float = 2.0, dtype: torch.dtype | None = None
) -> Tensor:
    """On the CPU, because not every device has float64; and in logarithms, for an interval that is far out."""
    w, bounds = (
        (words(rng.cpu(), math.prod(size)).double() + 0.5) * 2**-32,
        torch.tensor([low, high], dtype=torch.float64),
    )
    under, over = (
        torch.logaddexp(first + (1 - w).log(), second + w.log())
        for first, second in (torch.special.log_ndtr(bounds), torch.special.log_ndtr(-bounds))
    )
    tail = torch.minimum(under, over)
    z = -(-2 * tail).sqrt()
    for _ in range(8):  # Newton's steps
        found = torch.special.log_ndtr(z)
        z = z - (found - tail) * (found + z * z / 2).exp() * math.sqrt(math.tau)
    return _within(z.where(under < over, -z), low, high, dtype).float().view(size).to(rng.device)


def xavier_init(weight: Tensor, rng: Tensor, gain: float = 1.0) -> None:
    if weight.numel():
        bound = gain * math.sqrt(6 / (weight[0].numel() + weight[:, 0].numel()))
        scale = torch.tensor(bound, dtype=torch.float32).item()
        values = ((2 * uniforms(rng, weight.numel()) - 1) * scale).float()
        weight.copy_(_within(values, -bound, bound, weight.dtype).view(weight.shape))
