"""Our attention, with the arguments of transformers' attention interface.

Its masks are those of transformers' "sdpa" or "eager": `[B, 1, Lq, Lk]`, or None where nothing is padded. Of a lazy one
it reads only the parts. Of a dense one, the kernels skip the tiles that it hides.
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
from ._batch_attention import attend_in_batch
from ._calls import is_for_another_runtime
from ._lazy_mask import LazyMask, is_intact
from ._packing import PACKING, numbers_from_offsets, sequence_numbers

NAME = "brotensor"
_FLASH_ATTENTION = ops.flash_attention.default


class SharedMasks:
    """Travels with one call of a model, as `shared_masks`, so that its layers derive a mask once and all save that one.

    Attributes:
        only_hide: transformers built this call's masks, so one of floats hides a key by its lowest value.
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


def with_weights(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    bias: Tensor | None,
    sinks: Tensor | None,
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
    scores = scores if mask is None else scores.masked_fill(~mask, torch.finfo(scores.dtype).min)
    if sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = (sinks[:, None, None] if sinks.dim() == 1 else sinks).expand(*scores.shape[:3], 1)
        weights = torch.cat([scores, sinks.to(scores.dtype)], -1).softmax(-1)[..., :-1]
    weights = weights if mask is None else weights * mask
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


def is_marked(arguments: dict[str, Any]) -> bool:
    """Whether they say that rows hold several sequences."""
    return arguments.get("seq_idx") is not None or arguments.get("cu_seq_lens_q") is not None


def _has_offsets(arguments: dict[str, Any]) -> bool:
    return all(arguments.get(name) is not None for name in PACKING)


def _packing(arguments: dict[str, Any], lazy: LazyMask | None) -> list[Any]:
    """The offsets and longest lengths of the sequences that the arguments mark, cut again where the mask's start."""
    if lazy is None or lazy.offsets is None:
        return [arguments[name] for name in PACKING]
    offsets, longest = lazy.offsets, lazy.shape[2] if torch.compiler.is_compiling() else lazy.longest
    if is_marked(arguments):  # an offset that both have leaves an empty sequence between the two
        offsets = torch.cat([offsets, arguments["cu_seq_lens_q"].to(offsets)]).sort().values
    return [offsets, offsets, longest, longest]


def _suits_kernels(lazy: Any, shape: tuple[int, ...], bias: Tensor | None, arguments: dict[str, Any]) -> bool:
    """Whether its parts can stand for a lazy mask. Packed sequences take no padding and no bias."""
    if lazy.shape != shape:
        return False
    if lazy.offsets is None and not is_marked(arguments):
        return True
    knows_offsets = _has_offsets(arguments) or not is_marked(arguments)
    return knows_offsets and bias is None and not lazy.has_padding and shape[2] == shape[3]


def _dense(mask: Tensor, keys: int, shared: SharedMasks | None) -> Tensor:
    if shared is not None and mask.dtype != torch.bool and is_intact(mask):
        return shared.derive("bool", mask, lambda: mask == 0)[..., :keys]
    return mask[..., :keys] if mask.shape[-1] > keys or isinstance(mask, LazyMask) else mask


def _with_sinks(op: Any, operands: tuple[Any, ...], sinks: Tensor | None) -> Tensor:
    """`sinks` is `[H]`, or one for each query, `[B, H, Lq, 1]`."""
    if sinks is None or sinks.dim() == 1:
        return op.default(*operands, sinks=sinks)
    out, lse = op.lse(*operands)
    share = (lse.mT - sinks.transpose(1, 2).reshape(out.shape[:-1])).sigmoid()
    return (out * share[..., None]).to(out.dtype)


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
    sinks, softcap = arguments.get("s_aux"), softcap or 0.0
    sinks = bias_for(query, arguments.get("sinks") if sinks is None else sinks)
    if key.dtype != value.dtype:  # under autocast, where only the keys went through a float32 norm
        key, value = key.to(query.dtype), value.to(query.dtype)
    is_batched = "write_index" in arguments  # by transformers' continuous batching, whose masks keep sequences apart
    if is_batched and attention_mask is None:
        return attend_in_batch(query, key, value, position_bias, sinks, scaling, softcap, arguments), None

    (batch, _, queries, size), keys = query.shape, key.shape[2]
    if key.shape[0] != batch:  # learned queries, say
        batch = max(batch, key.shape[0])
        query, key, value = (t.expand(batch, -1, -1, -1) for t in (query, key, value))
    if (wanted := arguments.get("output_attentions")) is None:
        wanted = getattr(getattr(module, "config", None), "output_attentions", False)
    in_torch = wanted or max(size, value.shape[-1]) > LARGEST_HEAD or is_for_another_runtime()
    is_packed, shared = not is_batched and is_marked(arguments), arguments.get("shared_masks")

    # What hides a key: a mask, a bias, and a band from `left` to `right` around the query.
    mask: Any = attention_mask
    bias, left, right, used, lazy = position_bias, -1, -1, keys, None
    if is_intact(mask) and not in_torch and _suits_kernels(mask, (batch, 1, queries, keys), bias, arguments):
        lazy, left, right, used = mask, mask.left, mask.right, keys - mask.spare
        is_packed = is_packed or lazy.offsets is not None
        mask = lazy.kept[:, None, None, :used] if lazy.has_padding else None
    elif mask is not None:
        mask = _dense(mask, keys, shared)
        if mask.dtype != torch.bool:
            bias, mask = mask if bias is None else bias + mask, None
    elif queries > 1 and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        right = 0
        # With no mask, causal means top-left: this is the first fill of a static cache.
        if keys > queries and not wanted and arguments.get("cu_seq_lens_k") is None:
            used = queries
    if used != keys:
        keys, key, value = used, key[:, :, :used], value[:, :, :used]
        bias = None if bias is None else bias[..., :used]

    q, k, v, bias = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), bias_for(query, bias)
    rng = as_rng("flash_attention", None, None, q.device) if dropout and not in_torch else None
    if is_packed:
        if lazy is not None or (_has_offsets(arguments) and mask is None and bias is None and not in_torch):
            rows, packing = (q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)), _packing(arguments, lazy)
            operands = *rows, *packing, False, left, right, scaling, softcap, dropout, rng
            return _with_sinks(ops.flash_attention_varlen, operands, sinks).unflatten(0, (batch, queries)), None
        separate = functools.partial(_within_sequences, arguments, batch, queries, keys, mask)
        mask = (shared or SharedMasks(only_hide=False)).derive(("packed", keys, q.device), attention_mask, separate)
    if right == 0 and lazy is None and (in_torch or keys != queries):
        earlier = torch.ones(queries, keys, dtype=torch.bool, device=q.device).tril()
        mask, right = earlier if mask is None else mask & earlier, -1
    if in_torch:
        out, weights = with_weights(query, key, value, mask, bias, sinks, scaling, softcap, dropout)
        return out, weights if wanted else None
    operands = q, k, v, mask, bias, False, left, right, scaling, softcap, dropout, rng
    return _FLASH_ATTENTION(*operands) if sinks is None else _with_sinks(ops.flash_attention, operands, sinks), None
