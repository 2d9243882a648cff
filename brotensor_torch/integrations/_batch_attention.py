"""Attention in a step of transformers' continuous batching, whose one row holds the new tokens of many requests."""

from typing import Any

from torch import Tensor

from .._runtime.library import ops
from .._runtime.torch_private import disable_dynamo
from ._packing import PACKING

_VARLEN, _APPEND, _DECODE = (
    ops.flash_attention_varlen.default,
    ops.kv_cache_append.default,
    ops.flash_attention_decode.default,
)


@disable_dynamo  # a graph that wrote to views of the pool would copy all of it
def _attend_to_pages(q: Tensor, k: Tensor, v: Tensor, scoring: tuple[Any, ...], arguments: dict[str, Any]) -> Tensor:
    caches, table = (arguments["k_cache"], arguments["v_cache"]), arguments["block_table"]
    offsets, lengths = arguments["cu_seq_lens_q"], arguments["cu_seq_lens_k"].diff()
    _APPEND(k, v, *caches, lengths - offsets.diff(), table, offsets)
    return _DECODE(q, *caches, lengths, None, *scoring, table, offsets, arguments["max_length_q"])


def attend_in_batch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    bias: Tensor | None,
    sinks: Tensor | None,
    scale: float | None,
    softcap: float,
    arguments: dict[str, Any],
) -> Tensor:
    """With a block table, the keys are the new ones alone, and writing them is left to us. Otherwise they are all."""
    if bias is not None or not isinstance(arguments["cu_seq_lens_k"], Tensor):
        cause = "adds a position bias" if bias is not None else "does not update the cache"
        raise ValueError(f"brotensor: continuous batching cannot serve an attention layer that {cause}")
    q, k, v = query[0].transpose(0, 1), key[0].transpose(0, 1), value[0].transpose(0, 1)
    window = arguments.get("sliding_window") or 0
    if arguments.get("block_table") is not None:
        return _attend_to_pages(q, k, v, (window, scale, softcap, 0, None, sinks), arguments)[None]
    packing = (arguments[name] for name in PACKING)
    return _VARLEN(q, k, v, *packing, True, window - 1, -1, scale, softcap, sinks=sinks)[None]
