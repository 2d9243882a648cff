from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._shared import wide
from .attention import _Call, rel_pos_attention

Maybe = Tensor | None


def _project(x: Tensor, weight: Tensor, bias: Maybe = None, scales: Maybe = None) -> Tensor:
    weight = wide(weight) if scales is None else weight * wide(scales)[:, None]
    return F.linear(wide(x), weight, None if bias is None else wide(bias))


def _hiding(key_mask: Maybe) -> Maybe:
    return None if key_mask is None else key_mask[:, None, None]


def _layer(
    x: Tensor, context: Maybe, weights: tuple[Tensor, ...], num_heads: int, key_mask: Maybe = None, **options: Any
) -> tuple[Tensor, Tensor]:
    """The result and the map. `options` holds biases and scales by their names, and what `flash_attention` takes."""
    wq, wk, wv, wo = (
        (weight, options.pop(f"b{letter}", None), options.pop(f"s{letter}", None))
        for letter, weight in zip("qkvo", weights, strict=True)
    )
    if context is not None and key_mask is not None:
        context = context.masked_fill(~key_mask[..., None], 0)
    kv_heads = num_heads * len(wk[0]) // len(wq[0])
    k, v = (_heads(x if context is None else context, kv_heads, *w) for w in (wk, wv))
    call = _Call(_heads(x, num_heads, *wq), k, v, _hiding(key_mask), **options)
    scores = call.scores()[0]
    blind = (scores == -torch.inf).all(3, keepdim=True)
    softmax = scores.masked_fill(blind, 0).softmax(3).masked_fill(blind, 0)
    return _project(call.forward()[0].flatten(2), *wo), softmax.mean(1)


def _heads(x: Tensor, count: int, weight: Tensor, bias: Maybe, scales: Maybe) -> Tensor:
    return _project(x, weight, bias, scales).unflatten(2, (count, len(weight) // count))


def attention(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, key_mask: Maybe = None) -> Tensor:
    return _layer(x, None, (wq, wk, wv, wo), 1, key_mask)[0]


def cross_attention_with_map(
    x: Tensor, context: Maybe, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, **options: Any
) -> tuple[Tensor, Tensor]:
    return _layer(x, context, (wq, wk, wv, wo), num_heads, **options)


def flash_attention_qkvo(*args: Any, **options: Any) -> Tensor:
    return cross_attention_with_map(*args, **options)[0]


def mha(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, **options: Any) -> Tensor:
    return _layer(x, None, (wq, wk, wv, wo), num_heads, **options)[0]


# These differ only in the options that they take.
cross_attention = flash_attention_qkvo
self_attention = self_attention_bias = mha


def flash_attention_project_kv(
    context: Tensor,
    wk: Tensor,
    wv: Tensor,
    num_heads: int,
    bk: Maybe = None,
    bv: Maybe = None,
    sk: Maybe = None,
    sv: Maybe = None,
) -> tuple[Tensor, Tensor]:
    return _heads(context, num_heads, wk, bk, sk), _heads(context, num_heads, wv, bv, sv)


def flash_attention_q_with_kv_cached(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    wq: Tensor,
    wo: Tensor,
    bq: Maybe = None,
    bo: Maybe = None,
    key_mask: Maybe = None,
    causal: bool = False,
    sq: Maybe = None,
    so: Maybe = None,
) -> Tensor:
    call = _Call(_heads(x, len(wq) // k.shape[3], wq, bq, sq), k, v, _hiding(key_mask), causal=causal)
    return _project(call.forward()[0].flatten(2), wo, bo, so)


def flash_attention_windowed(q: Tensor, k: Tensor, v: Tensor, window: int, key_mask: Maybe = None) -> Tensor:
    return _Call(q, k, v, _hiding(key_mask), causal=True, window_left=window - 1).forward()[0]


def self_attention_decomposed_rel_pos(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Maybe,
    wo: Tensor,
    bo: Maybe,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    num_heads: int,
    window: int = 0,
) -> Tensor:
    def attend(tile: Tensor) -> Tensor:
        q, k, v = _heads(tile.flatten(1, 2), 3 * num_heads, w_qkv, b_qkv, None).chunk(3, 2)
        out = rel_pos_attention(q, k, v, rel_pos_h, rel_pos_w, tile.shape[1], tile.shape[2])
        return _project(out.flatten(2), wo, bo).unflatten(1, tile.shape[1:3])

    if not window:
        return attend(x)
    _, height, width, _ = x.shape
    lines = F.pad(x, (0, 0, 0, -width % window, 0, -height % window)).split(window, 1)
    out = torch.cat([torch.cat([*map(attend, line.split(window, 2))], 2) for line in lines], 1)
    return out[:, :height, :width]
