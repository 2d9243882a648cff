import torch
from torch import Tensor

from ._shared import require, wide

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
