"""Our attention, with the arguments of transformers' attention interface.

Its masks are those of transformers' "sdpa": bool `[B, 1, Lq, Lk]`, or None where nothing is padded. Model code knows
that form, and the kernels skip the tiles that it hides.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._ops.arguments import as_rng
from .._ops.attention.projection import LARGEST_HEAD
from .._ops.gradients import wide_dtype
from .._runtime.library import ops
from ._calls import needs_torchs_ops
from ._packing import numbers_from_offsets, sequence_numbers

NAME = "brotensor"
_FLASH_ATTENTION = ops.flash_attention.default


class SharedMasks:
    """Travels with one call of a model, as `shared_masks`, so that its layers derive a mask once and all save that one.

    Attributes:
        only_hide: transformers built this call's masks, so one of floats holds nothing but 0 and its lowest value.
    """

    def __init__(self, only_hide: bool) -> None:
        self.only_hide = only_hide
        self._derived: dict[Any, tuple[Tensor | None, Tensor]] = {}

    def derive(self, purpose: Any, mask: Tensor | None, make: Callable[[], Tensor]) -> Tensor:
        if torch.compiler.is_compiling():  # the compiler merges equal expressions
            return make()
        if (key := (purpose, id(mask))) not in self._derived:
            self._derived[key] = mask, make()  # held, so that no other tensor takes its id
        return self._derived[key][1]


def bias_for(query: Tensor, bias: Tensor | None) -> Tensor | None:
    """A bias in a dtype that the kernels take with these queries."""
    return bias if bias is None or bias.dtype == query.dtype else bias.to(wide_dtype(query))


def _with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    scale: float | None,
    softcap: float,
    dropout: float,
) -> tuple[Tensor, Tensor]:
    """In plain PyTorch, on `[B, H, L, D]`, for the calls that the kernels cannot serve."""
    k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    scores = (q @ k.mT).to(wide_dtype(q))
    scores = scores * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if bias is None else scores + bias
    if mask is None:
        weights = scores.softmax(-1)
    else:
        weights = scores.masked_fill(~mask, torch.finfo(scores.dtype).min).softmax(-1) * mask
    weights = torch.nn.functional.dropout(weights.to(q.dtype), dropout)
    return (weights @ v).transpose(1, 2).contiguous(), weights


def _within_sequences(arguments: dict[str, Any], batch: int, queries: int, keys: int, mask: Tensor | None) -> Tensor:
    """The mask, less what lies in another sequence."""
    of_queries: Any = sequence_numbers(arguments, batch, queries)
    if (offsets := arguments.get("cu_seq_lens_k")) is not None:
        of_queries = numbers_from_offsets(arguments["cu_seq_lens_q"], batch, queries)
        of_keys = numbers_from_offsets(offsets, batch, keys)
    elif keys == queries:
        of_keys = of_queries
    else:
        raise ValueError(f"brotensor: packed input needs cu_seq_lens_k when {queries} queries have {keys} keys")
    within = of_queries[:, None, :, None] == of_keys[:, None, None, :]
    return within if mask is None else mask & within


def attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    position_bias: Tensor | None = None,
    softcap: float | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Takes `[B, H, L, D]` and returns `[B, L, H, D]`. The mask already holds any sliding window."""
    for name in ("s_aux", "sinks"):
        if arguments.get(name) is not None:
            raise NotImplementedError(
                f'attn_implementation="{NAME}": {name} must be None, as it has no attention sinks'
            )
    (batch, _, queries, size), keys = query.shape, key.shape[2]
    mask, bias, causal, softcap = attention_mask, position_bias, False, softcap or 0.0
    if mask is not None:
        mask = mask[..., :keys] if mask.shape[-1] > keys else mask
        if mask.dtype != torch.bool:
            bias = mask if bias is None else bias + mask
            mask = None
    elif queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        causal = True  # and not a symbolic comparison
    bias = bias_for(query, bias)
    if key.dtype != value.dtype:  # under autocast, where only the keys went through a float32 norm
        key, value = key.to(query.dtype), value.to(query.dtype)
    if key.shape[0] != batch:  # learned queries, say
        batch = max(batch, key.shape[0])
        query, key, value = (t.expand(batch, -1, -1, -1) for t in (query, key, value))
    if (wanted := arguments.get("output_attentions")) is None:
        wanted = getattr(getattr(module, "config", None), "output_attentions", False)
    if causal and keys > queries and not wanted and arguments.get("cu_seq_lens_k") is None:
        # With no mask, causal means top-left: this is the first fill of a static cache.
        keys, key, value = queries, key[:, :, :queries], value[:, :, :queries]
        bias = None if bias is None else bias[..., :queries]

    in_torch = wanted or max(size, value.shape[-1]) > LARGEST_HEAD or needs_torchs_ops()
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    rng = as_rng("flash_attention", None, None, q.device) if dropout and not in_torch else None

    if arguments.get("seq_idx") is not None or arguments.get("cu_seq_lens_q") is not None:
        packing = [arguments.get(name) for name in ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")]
        if all(part is not None for part in packing) and mask is None and bias is None and not in_torch:
            q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
            out = ops.flash_attention_varlen.default(q, k, v, *packing, causal, -1, -1, scaling, softcap, dropout, rng)
            return out.unflatten(0, (batch, queries)), None
        shared = arguments.get("shared_masks") or SharedMasks(only_hide=False)
        separate = functools.partial(_within_sequences, arguments, batch, queries, keys, mask)
        mask = shared.derive(("packed", keys, q.device), attention_mask, separate)
    if causal and (in_torch or keys != queries):
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
        mask, causal = earlier if mask is None else mask & earlier, False
    if in_torch:
        out, weights = _with_weights(query, key, value, mask, bias, scaling, softcap, dropout)
        return out, weights if wanted else None
    return _FLASH_ATTENTION(q, k, v, mask, bias, causal, -1, -1, scaling, softcap, dropout, rng), None
