"""Sampling tokens."""

import torch
from torch import Tensor

from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import GPU_DTYPES, OURS
from ..arguments import as_rng

__all__ = ["sample_logits"]

family = Family(__name__)


def sample_logits(
    logits: Tensor,
    rng: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    *,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Draws one token for each row, after temperature, top-k, top-p and min-p, in that order.

    Ties go to the lower index, the best token always survives, and one at -inf is never drawn. A row with a NaN,
    or with nothing above -inf, is an error.

    Args:
        logits: float32 or half `[..., V]`, with V up to 2 ** 24.
        rng: int64 `[key, counter]` on the logits' device. It is only read, so use a new key for each draw.
            By default one is drawn from `generator`.
        temperature: 0 gives the argmax.
        top_k: keeps the k best; 0 keeps all.
        top_p: keeps the fewest of those, best first, whose renormalised probability reaches it.
        min_p: drops tokens less likely than this share of the best.
        generator: torch's default one if None. Passing one breaks a compiled graph.

    Returns:
        int64 `[...]`.
    """
    rng = as_rng("sample_logits", rng, generator, logits.device)
    return ops.sample_logits.default(logits, rng, temperature, top_k, top_p, min_p)


family.declare("sample_logits", cpu=OURS, gpu=OURS, dtypes=GPU_DTYPES)
