from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..norm.reference import rms_norm
from ..random.reference import uniforms
from ..reference import require, vjps, wide
from ..rope.reference import rope_apply


def _rows(offsets: Tensor, longest: int, total: int) -> Tensor:
    """`[sequences, length]`: the rows of each packed sequence, and after its end `total`, a row that is added."""
    sizes, longest = offsets.diff(), min(longest, total)
    require((offsets >= 0) & (offsets <= total), "attention: cu_seqlens must stay within the rows")
    require((sizes >= 0) & (sizes <= longest), "attention: cu_seqlens must rise by 0 to max_seqlen")
    rows = offsets[:-1, None].long() + torch.arange(longest, device=offsets.device)
    return rows.masked_fill(rows >= offsets[1:, None], total)


def _log(total: Tensor) -> Tensor:
    """Its -inf passes on no gradient, where that of `log` is NaN."""
    return total.masked_fill(total == 0, 1).log().masked_fill(total == 0, -torch.inf)


class _Call(NamedTuple):
    """The arguments that the private ops share, in order, and a cache's lengths."""

    q: Tensor
    k: Tensor
    v: Tensor
    mask: Tensor | None = None
    bias: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int = 0
    max_seqlen_k: int = 0
    causal: bool = False
    window_left: int = -1
    window_right: int = -1
    scale: float | None = None
    softcap: float = 0.0
    dropout_p: float = 0.0
    rng: Tensor | None = None
    alibi_slopes: Tensor | None = None
    rel_pos_h: Tensor | None = None
    rel_pos_w: Tensor | None = None
    grid_h: int = 0
    grid_w: int = 0
    deterministic: bool = False
    sinks: Tensor | None = None
    lengths: Tensor | None = None

    def by_head(self, t: Tensor, of_keys: bool = False) -> Tensor:
        """A tensor like q or k as `[B, H, L, size]`. Packed sequences are padded with zeros."""
        offsets, longest = (self.cu_seqlens_k, self.max_seqlen_k) if of_keys else (self.cu_seqlens_q, self.max_seqlen_q)
        if offsets is not None:
            t = F.pad(t, (0, 0, 0, 0, 0, 1))[_rows(offsets, longest, len(t))]
        return wide(t).repeat_interleave(self.q.shape[-2] // t.shape[2] if of_keys else 1, 2).transpose(1, 2)

    def like_q(self, t: Tensor, outside: float = 0.0) -> Tensor:
        """The inverse, with `outside` in the rows of no sequence."""
        t = t.transpose(1, 2)
        if self.cu_seqlens_q is None:
            return t
        rows = _rows(self.cu_seqlens_q, self.max_seqlen_q, len(self.q))
        return t.new_full((len(self.q) + 1, *t.shape[2:]), outside).index_put((rows,), t)[:-1]

    def with_sinks(self, scores: Tensor) -> Tensor:
        """With one more score for each query, which is -inf if there are no sinks."""
        if self.sinks is None:
            return F.pad(scores, (0, 1), value=-torch.inf)
        return torch.cat([scores, self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:3], 1)], 3)

    def scores(self) -> tuple[Tensor, Tensor]:
        """The scores `[B, H, Lq, Lk]`, -inf where hidden, and the values."""
        q, k, v = self.by_head(self.q), self.by_head(self.k, True), self.by_head(self.v, True)
        query, key = torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device)
        queries, keys = (
            query.new_full((), n) if count is None else count.to(q.device).view(-1, 1, 1, 1)
            for n, count in (
                (q.shape[2], None if self.cu_seqlens_q is None else self.cu_seqlens_q.diff()),
                (k.shape[2], self.lengths if self.cu_seqlens_k is None else self.cu_seqlens_k.diff()),
            )
        )
        ahead, right = key - (query + keys - queries), 0 if self.causal else self.window_right
        keep = (query < queries) & (key < keys) & (True if self.mask is None else self.mask)
        keep = keep & ((-ahead <= self.window_left) | (self.window_left < 0)) & ((ahead <= right) | (right < 0))
        k, v = (t.masked_fill(~keep.any(-2)[..., None], 0) for t in (k, v))

        scores = q @ k.mT * (q.shape[3] ** -0.5 if self.scale is None else self.scale)
        if self.softcap > 0:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        if self.bias is not None:
            scores = scores + wide(self.bias)
        if self.alibi_slopes is not None:
            scores = scores - self.alibi_slopes[..., None, None].to(q.dtype) * ahead.abs()
        if self.rel_pos_h is not None and self.rel_pos_w is not None:
            vertical = query // self.grid_w - key // self.grid_w + self.grid_h - 1
            horizontal = query % self.grid_w - key % self.grid_w + self.grid_w - 1
            for table, distance in ((self.rel_pos_h, vertical), (self.rel_pos_w, horizontal)):
                scores = scores + (q @ wide(table).T).gather(3, distance.expand(scores.shape))
        return scores.masked_fill(~keep, -torch.inf), v

    def dropped(self, weights: Tensor) -> Tensor:
        """Each token and head in turn takes as many uniforms as there are keys, rounded up to a multiple of 4."""
        if self.rng is None or self.dropout_p == 0:
            return weights
        keys = weights.shape[3]
        pitch = (keys + 3) // 4 * 4
        draws = uniforms(self.rng, self.q.shape[:-1].numel() * pitch).view(*self.q.shape[:-1], pitch)[..., :keys]
        kept = self.by_head(draws) >= -(-self.dropout_p * 2**24 // 1) / 2**24
        return weights * kept * (1 / (1 - self.dropout_p) if self.dropout_p < 1 else 0)

    def forward(self) -> tuple[Tensor, Tensor, Tensor]:
        """The result, the log-sum-exp and the statistics."""
        scores, v = self.scores()
        scores = self.with_sinks(scores)
        peak = scores.detach().amax(3, keepdim=True)
        peak = peak.masked_fill(peak == -torch.inf, 0)
        weights = (scores - peak).exp()
        total = weights.sum(3, keepdim=True)
        inverse = 1 / total.masked_fill(total == 0, torch.inf)
        statistics = torch.cat([peak, inverse.detach()], 3) * (v.shape[3] > 0)
        lse = self.like_q(peak + _log(total), -torch.inf)[..., 0].mT
        return self.like_q(self.dropped(weights[..., :-1] * inverse) @ v), lse, self.like_q(statistics)


def _call_and_last(args: tuple[Any, ...], kwargs: dict[str, Any], last: str) -> tuple[_Call, Any]:
    """A private op has one argument of its own after those that they share."""
    named = dict(zip((*_Call._fields[:-1], last), args, strict=False)) | kwargs
    own = named.pop(last, None)
    return _Call(**named), own


def _attention_forward(keep_remainder: bool, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    call, return_lse = _call_and_last(args, kwargs, "return_lse")
    out, lse, statistics = call.forward()
    remainder = (out - out.to(call.q.dtype)).detach() if keep_remainder else out.new_empty(0)
    return out, lse if return_lse else out.new_empty(0), statistics, remainder


def _attention_backward(
    grad: Tensor, out: Tensor, statistics: Tensor, remainder: Tensor | None, bias_grad: bool, *args: Any, **kwargs: Any
) -> tuple[Tensor, ...]:
    call, grad_lse = _call_and_last(args, kwargs, "grad_lse")
    names = ("q", "k", "v", "bias", "rel_pos_h", "rel_pos_w", "sinks")

    def surrogates(result: Tensor, pairs: Tensor, *inputs: Any) -> tuple[Tensor, Tensor]:
        """With the statistics held still, the sum of the weights stands in for the log-sum-exp."""
        again = call._replace(**dict(zip(names, inputs, strict=True)))
        (scores, v), result, pairs = again.scores(), again.by_head(result.detach()), again.by_head(pairs.detach())
        weights = (again.with_sinks(scores) - pairs[..., :1]).exp() * pairs[..., 1:]
        total = weights.sum(3, keepdim=True)
        return again.like_q(again.dropped(weights[..., :-1]) @ v - result * total), again.like_q(total)[..., 0].mT

    result = out if remainder is None else wide(out) + remainder
    found = vjps(surrogates, (result, statistics, *(getattr(call, name) for name in names)), (grad, grad_lse))[2:]
    return found if bias_grad else (*found[:3], *[grad.new_empty(0)] * 3, found[-1])


def _public_call(first: tuple[str, ...], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call:
    scoring = _Call._fields[_Call._fields.index("causal") : _Call._fields.index("rel_pos_h")]
    names = ("q", "k", "v", *first, *scoring, "deterministic", "sinks")
    return _Call(**dict(zip(names, args, strict=False)), **kwargs)


def flash_attention_lse(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _public_call(("mask", "bias"), args, kwargs).forward()[:2]


def flash_attention(*args: Any, **kwargs: Any) -> Tensor:
    return flash_attention_lse(*args, **kwargs)[0]


def flash_attention_varlen_lse(*args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
    return _public_call(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), args, kwargs).forward()[:2]


def flash_attention_varlen(*args: Any, **kwargs: Any) -> Tensor:
    return flash_attention_varlen_lse(*args, **kwargs)[0]


def signed_weights(**arguments: Any) -> Tensor:
    """`[B, H, Lq, Lk]`: the softmax of a call, with the weights that its dropout drops negated."""
    call = _Call(**arguments)
    scores = call.scores()[0]
    weights = scores.softmax(3).masked_fill(scores == -torch.inf, 0)
    return weights.where(call.dropped(torch.ones_like(weights)) > 0, -weights)


def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    both = torch.stack([lse_a, lse_b])
    both = both.masked_fill(both == torch.inf, -torch.inf)
    peak = both.detach().amax(0)
    peak = peak.masked_fill(peak == -torch.inf, 0)
    shares = (both - peak).exp()
    total = shares.sum(0)
    weights = (shares / total.masked_fill(total == 0, 1)).mT[..., None]
    parts = torch.stack([wide(out_a), wide(out_b)]).masked_fill(weights == 0, 0)
    return (parts * weights).sum(0), peak + _log(total)


def _merge_attention_backward(
    grad: Tensor, grad_lse: Tensor, out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor
) -> tuple[Tensor, ...]:
    return vjps(merge_attention, (out_a, lse_a, out_b, lse_b), (grad, grad_lse))


def rel_pos_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    grid_h: int,
    grid_w: int,
    scale: float | None = None,
) -> Tensor:
    call = _Call(q, k, v, scale=scale, rel_pos_h=rel_pos_h, rel_pos_w=rel_pos_w, grid_h=grid_h, grid_w=grid_w)
    return call.forward()[0]


def _slots(
    op: str, cache: Tensor, block_table: Tensor | None, positions: Tensor, used: Tensor
) -> tuple[Tensor, Tensor]:
    """The first two indices in a cache of `[B, n]` positions. They are 0 for those that are not `used`."""
    positions = positions * used
    if block_table is None:
        return torch.arange(len(positions), device=cache.device)[:, None] * used, positions
    size = max(cache.shape[1], 1)
    blocks = F.pad(block_table, (0, 1)).gather(1, positions // size).long() * used
    require(~used | ((blocks >= 0) & (blocks < len(cache))), f"{op}: block_table must name blocks of the cache")
    return blocks, positions % size


def _capacity(cache: Tensor, block_table: Tensor | None) -> int:
    return cache.shape[1] * (1 if block_table is None else block_table.shape[1])


def kv_cache_append(
    k: Tensor,
    v: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Tensor,
    block_table: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
) -> None:
    if cu_seqlens is None:
        is_new = torch.ones(k.shape[:2], dtype=torch.bool, device=k.device)
    else:
        rows = _rows(cu_seqlens, len(k), len(k))
        is_new = rows < len(k)
        k, v = (F.pad(t, (0, 0, 0, 0, 0, 1))[rows] for t in (k, v))
    start = start.to(k.device).expand(len(k))
    fits = (start >= 0) & (start <= _capacity(k_cache, block_table) - is_new.sum(1))
    require(fits, "kv_cache_append: start must leave room in the cache")
    positions = start[:, None] + torch.arange(k.shape[1], device=k.device)
    blocks, rows = _slots("kv_cache_append", k_cache, block_table, positions, is_new)
    chosen = ... if cu_seqlens is None else is_new
    k_cache[blocks[chosen], rows[chosen]] = k[chosen].to(k_cache.dtype)
    v_cache[blocks[chosen], rows[chosen]] = v[chosen].to(v_cache.dtype)


def qkv_rope_append(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    start: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    interleaved: bool = False,
) -> Tensor:
    def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
        return rope_apply(x if weight is None else rms_norm(x, weight, eps, weight_offset), cos, sin, interleaved)

    kv_heads = k_cache.shape[2]
    q, k, v = qkv.split([qkv.shape[2] - 2 * kv_heads, kv_heads, kv_heads], 2)
    require(
        (start >= 0) & (start <= k_cache.shape[1] - q.shape[1]), "qkv_rope_append: start must leave room in the cache"
    )
    kv_cache_append(prepared(k, k_weight), v, k_cache, v_cache, start)
    return prepared(q, q_weight)


def flash_attention_decode_lse(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    key_mask: Tensor | None = None,
    window: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    lookahead: int = 0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    block_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_splits: int = 0,
) -> tuple[Tensor, Tensor]:
    capacity = _capacity(k_cache, block_table)
    require((lengths >= 0) & (lengths <= capacity), "flash_attention_decode: lengths must fit in the cache")
    if block_table is not None:
        ends = lengths.to(q.device).expand(len(block_table))[:, None]
        queries = q.shape[1] if cu_seqlens_q is None else cu_seqlens_q.diff()[:, None]
        keys = torch.arange(capacity, device=q.device)
        used = (keys < ends) & (queries > 0) & ((ends - queries - keys < window) | (window == 0))
        slots = _slots("flash_attention_decode", k_cache, block_table, keys, used)
        # With no block at all, no key is used.
        k_cache, v_cache = (F.pad(t, (0,) * 7 + (int(len(t) == 0),))[slots] for t in (k_cache, v_cache))
    return _Call(
        q,
        k_cache,
        v_cache,
        None if key_mask is None else key_mask[:, None, None],
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=len(q) if max_seqlen_q is None else max_seqlen_q,
        window_left=window - 1,
        window_right=lookahead,
        scale=scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        lengths=lengths,
    ).forward()[:2]


def flash_attention_decode(*args: Any, **kwargs: Any) -> Tensor:
    return flash_attention_decode_lse(*args, **kwargs)[0]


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
    bands = F.pad(x, (0, 0, 0, -width % window, 0, -height % window)).split(window, 1)
    out = torch.cat([torch.cat([*map(attend, band.split(window, 2))], 2) for band in bands], 1)
    return out[:, :height, :width]


def attention_token_moments(attention_map: Tensor, grid_h: int, grid_w: int) -> tuple[Tensor, Tensor]:
    weights = wide(attention_map)
    cells = torch.cartesian_prod(*(torch.arange(size, device=weights.device) for size in (grid_h, grid_w)))
    mass = weights.sum(1)
    return mass, weights.mT @ cells.to(weights.dtype) / mass.masked_fill(mass == 0, torch.inf)[..., None]


def build_slot_mask(x: Tensor, offset: int, count: int, stride: int) -> Tensor:
    return x.flatten()[offset + stride * torch.arange(count, device=x.device)] > 0.5


def build_causal_mask_row(position: Tensor, length: int) -> Tensor:
    return torch.arange(length, device=position.device) <= position
