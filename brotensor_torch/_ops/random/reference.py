import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ..reference import require, wide

_WORD = 0xFFFFFFFF


def _multiply(word: Tensor, constant: int) -> tuple[Tensor, Tensor]:
    product = word * constant  # int64 wraps, which keeps all 64 bits
    return (product >> 32) & _WORD, product & _WORD


def philox(counter: list[Tensor], key: list[Tensor]) -> Tensor:
    """Philox4x32-10 on 32-bit words held in int64: four of the counter and two of the key, to `[..., 4]`."""
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(10):
        (high0, low0), (high1, low1) = _multiply(c0, 0xD2511F53), _multiply(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) & _WORD, (k1 + 0xBB67AE85) & _WORD
    return torch.stack([c0, c1, c2, c3], -1)


def words(rng: Tensor, count: int) -> Tensor:
    """The first `count` words of a stream."""
    key, counter = rng.unbind()
    low = (counter & _WORD) + torch.arange((count + 3) // 4, device=rng.device)
    high = ((counter >> 32) & _WORD) + (low >> 32)
    blocks = philox([low & _WORD, high & _WORD, high >> 32, torch.zeros_like(low)], [key & _WORD, (key >> 32) & _WORD])
    return blocks.flatten()[:count]


def uniforms(rng: Tensor, count: int) -> Tensor:
    return (words(rng, count) >> 8).float() * 2.0**-24


def sample_logits(
    logits: Tensor, rng: Tensor, temperature: float = 1.0, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0
) -> Tensor:
    ranked, order = wide(logits).sort(dim=-1, descending=True, stable=True)
    best = ranked[..., :1]
    require(best > -torch.inf, "sample_logits: logits must have a token above -inf, and no NaN")
    if temperature == 0:
        return order[..., 0]
    weights = torch.where(ranked == best, 0, (ranked - best) / temperature).exp()
    rank = torch.arange(logits.shape[-1], device=logits.device)
    if top_k:
        weights = weights * (rank < top_k)
    if top_p < 1:
        running = weights.cumsum(-1)
        weights = weights * ((running - weights < top_p * running[..., -1:]) | (rank == 0))
    weights = weights * (weights >= min_p)

    running = torch.zeros_like(weights).scatter(-1, order, weights).cumsum(-1)
    target = uniforms(rng, best.numel()).reshape(best.shape) * running[..., -1:]
    return (running <= target).sum(-1)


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
