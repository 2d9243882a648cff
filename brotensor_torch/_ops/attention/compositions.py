"""The compositions behind `multihead.py`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.composed import decomposed, opaque, recompute
from ..._runtime.library import autocast, ops
from .projection import (
    LARGEST_HEAD,
    Projection,
    as_mask,
    attend_with_weights,
    check_head_count,
    check_head_size,
    check_key_heads,
)

Maybe = Tensor | None

_WEIGHTS = "Tensor wq, Tensor wk, Tensor wv, Tensor wo"
_BIASES = "Tensor? bq=None, Tensor? bk=None, Tensor? bv=None, Tensor? bo=None"
_SCALES = "Tensor? sq=None, Tensor? sk=None, Tensor? sv=None, Tensor? so=None"
_KEY_MASK = "Tensor? key_mask=None"


class _Layer:
    """A checked layer with four projections. Without a context it attends to x."""

    def __init__(
        self,
        op: str,
        x: Tensor,
        context: Maybe,
        num_heads: int,
        key_mask: Maybe,
        weights: tuple[Tensor, ...],
        biases: tuple[Maybe, ...] = (None,) * 4,
        scales: tuple[Maybe, ...] = (None,) * 4,
        bias: Maybe = None,
        scale: float | None = None,
    ) -> None:
        self.check = check = Check(op, "x", x)
        check.rank("x", x, 3, "[B, L, E]")
        if context is not None:
            check.rank("context", context, 3, "[B, Lk, E]")
            check.floating("context", context, (x.shape[0], *context.shape[1:]))
        source = x if context is None else context
        check_head_count(check, num_heads)
        self.q, self.k, self.v, self.o = map(Projection, "qkvo", weights, biases, scales)
        self.size = self.q.check_parts(check, x.shape[2], num_heads, "num_heads")
        self.kv_heads = self.k.check_parts(check, source.shape[2], self.size, "the head size")
        check_key_heads(check, "wk", self.kv_heads, num_heads)
        self.value_size = self.v.check_parts(check, source.shape[2], self.kv_heads, "the number of key heads")
        self.o.check(check, num_heads * self.value_size)
        check.dtype("key_mask", key_mask, torch.bool, source.shape[:2])
        check.broadcasts("bias", bias, (x.shape[0], num_heads, x.shape[1], source.shape[1]), "[B, H, Lq, Lk]")
        check.that(scale is None or abs(scale) < torch.inf, "scale", "must be finite, got ", scale)
        self.x, self.context, self.heads, self.key_mask = x, context, num_heads, key_mask
        self.bias, self.scale = bias, scale

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Maybe, Maybe]:
        source = self.x if self.context is None else self.context.to(self.x.dtype)
        if self.context is not None and self.key_mask is not None:
            source = source.masked_fill(~self.key_mask[..., None], 0)  # or its NaN would reach the weights' gradients
        k, v = self.k.heads(source, self.kv_heads), self.v.heads(source, self.kv_heads)
        return self.q.heads(self.x, self.heads), k, v, as_mask(self.key_mask), self.bias

    def fused(self, causal: bool = False) -> Tensor:
        check_head_size(self.check, "wq", self.size)
        check_head_size(self.check, "wv", self.value_size)
        return self.o(ops.flash_attention(*self.operands(), causal, scale=self.scale).flatten(2))

    def with_weights(self) -> tuple[Tensor, Tensor]:
        out, weights = attend_with_weights(*self.operands(), self.scale)
        return self.o(out.flatten(2)), weights

    def run(self) -> Tensor:
        return self.fused() if self.size <= LARGEST_HEAD and self.value_size <= LARGEST_HEAD else self.with_weights()[0]


@decomposed(f"attention(Tensor x, {_WEIGHTS}, {_KEY_MASK}) -> Tensor")
def _attention(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, key_mask: Maybe) -> Tensor:
    return _Layer("attention", x, None, 1, key_mask, (wq, wk, wv, wo)).run()


@decomposed(f"mha(Tensor x, {_WEIGHTS}, int num_heads, {_BIASES}, {_KEY_MASK}) -> Tensor")
def _mha(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, *rest: Maybe) -> Tensor:
    return _Layer("mha", x, None, num_heads, rest[4], (wq, wk, wv, wo), rest[:4]).run()


@decomposed(f"self_attention(Tensor x, {_WEIGHTS}, int num_heads, {_KEY_MASK}) -> Tensor")
def _self(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, key_mask: Maybe) -> Tensor:
    return _Layer("self_attention", x, None, num_heads, key_mask, (wq, wk, wv, wo)).run()


@decomposed(f"cross_attention(Tensor x, Tensor context, {_WEIGHTS}, int num_heads, {_KEY_MASK}) -> Tensor")
def _cross(
    x: Tensor, context: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, key_mask: Maybe
) -> Tensor:
    Check("cross_attention", "x", x).given(context=context)
    return _Layer("cross_attention", x, context, num_heads, key_mask, (wq, wk, wv, wo)).run()


@decomposed(
    f"cross_attention_with_map(Tensor x, Tensor context, {_WEIGHTS}, int num_heads, {_KEY_MASK}, Tensor? bias=None) "
    "-> (Tensor, Tensor)"
)
def _cross_with_map(
    x: Tensor, context: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, *rest: Maybe
) -> tuple[Tensor, Tensor]:
    Check("cross_attention_with_map", "x", x).given(context=context)
    layer = _Layer("cross_attention_with_map", x, context, num_heads, rest[0], (wq, wk, wv, wo), bias=rest[1])
    out, weights = layer.with_weights()
    return out, (weights.sum(1) / weights.new_full((), num_heads)).to(x.dtype)


@decomposed(
    f"self_attention_bias(Tensor x, {_WEIGHTS}, int num_heads, Tensor? bias, float? scale=None, {_BIASES}, "
    f"{_KEY_MASK}, {_SCALES}) -> Tensor"
)
def _self_with_bias(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bias: Maybe,
    scale: float | None,
    *rest: Maybe,
) -> Tensor:
    biases, key_mask, scales = rest[:4], rest[4], rest[5:]
    return _Layer(
        "self_attention_bias", x, None, num_heads, key_mask, (wq, wk, wv, wo), biases, scales, bias, scale
    ).run()


@opaque(
    f"flash_attention_qkvo(Tensor x, Tensor? context, {_WEIGHTS}, int num_heads, {_BIASES}, {_KEY_MASK}, "
    f"bool causal=False, {_SCALES}) -> Tensor"
)
def _qkvo(
    x: Tensor,
    context: Maybe,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bq: Maybe,
    bk: Maybe,
    bv: Maybe,
    bo: Maybe,
    key_mask: Maybe,
    causal: bool,
    *scales: Maybe,
) -> Tensor:
    layer = _Layer("flash_attention_qkvo", x, context, num_heads, key_mask, (wq, wk, wv, wo), (bq, bk, bv, bo), scales)
    return layer.fused(causal)


@opaque(
    "flash_attention_project_kv(Tensor context, Tensor wk, Tensor wv, int num_heads, Tensor? bk=None, "
    "Tensor? bv=None, Tensor? sk=None, Tensor? sv=None) -> (Tensor, Tensor)"
)
def _project_kv(
    context: Tensor, wk: Tensor, wv: Tensor, num_heads: int, bk: Maybe, bv: Maybe, sk: Maybe, sv: Maybe
) -> tuple[Tensor, Tensor]:
    check, k, v = (
        Check("flash_attention_project_kv", "context", context),
        Projection("k", wk, bk, sk),
        Projection("v", wv, bv, sv),
    )
    check.rank("context", context, 3, "[B, Lk, E]")
    check_head_count(check, num_heads)
    for projection in (k, v):
        projection.check_parts(check, context.shape[2], num_heads, "num_heads")
    # Detached, because autograd refuses a write to a view that a custom op returns.
    keys, values = (
        t if t.requires_grad else t.detach() for t in (k.heads(context, num_heads), v.heads(context, num_heads))
    )
    return keys, values


@opaque(
    "flash_attention_q_with_kv_cached(Tensor x, Tensor k, Tensor v, Tensor wq, Tensor wo, Tensor? bq=None, "
    f"Tensor? bo=None, {_KEY_MASK}, bool causal=False, Tensor? sq=None, Tensor? so=None) -> Tensor"
)
def _with_cached_kv(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    wq: Tensor,
    wo: Tensor,
    bq: Maybe,
    bo: Maybe,
    key_mask: Maybe,
    causal: bool,
    sq: Maybe,
    so: Maybe,
) -> Tensor:
    check, q, o = (
        Check("flash_attention_q_with_kv_cached", "x", x),
        Projection("q", wq, bq, sq),
        Projection("o", wo, bo, so),
    )
    check.given(k=k, v=v)
    check.rank("x", x, 3, "[B, L, E]")
    check.rank("k", k, 4, "[B, Lk, Hk, D]")
    check.floating("k", k, (x.shape[0], *k.shape[1:]))
    check.that(k.shape[2] * k.shape[3] > 0, "k", "must have a head and a feature at least, got shape ", k.shape)
    check.rank("v", v, 4, "[B, Lk, Hk, Dv]")
    check.dtype("v", v, k.dtype, (*k.shape[:3], v.shape[3]))
    check_head_size(check, "k", k.shape[3])
    check_head_size(check, "v", v.shape[3])
    heads = q.check_parts(check, x.shape[2], k.shape[3], "the head size")
    check_key_heads(check, "k", k.shape[2], heads)
    o.check(check, heads * v.shape[3])
    check.dtype("key_mask", key_mask, torch.bool, k.shape[:2])
    return o(ops.flash_attention(q.heads(x, heads), k, v, as_mask(key_mask), None, causal).flatten(2))


@decomposed(f"flash_attention_windowed(Tensor q, Tensor k, Tensor v, int window, {_KEY_MASK}) -> Tensor")
def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int, key_mask: Maybe) -> Tensor:
    check = Check("flash_attention_windowed", "q", q)
    check.given(k=k)
    check.rank("q", q, 4, "[B, Lq, H, D]")
    check.rank("k", k, 4, "[B, Lk, Hk, D]")
    check.that(window >= 0, "window", "must not be negative, got ", window)
    check.dtype("key_mask", key_mask, torch.bool, (q.shape[0], k.shape[1]))
    try:
        return ops.flash_attention(q, k, v, as_mask(key_mask), None, True, window - 1)
    except RuntimeError as error:  # it checks the rest, under the same names
        error.args = (str(error).replace("brotensor::flash_attention:", "brotensor::flash_attention_windowed:"),)
        raise


@decomposed(
    "self_attention_decomposed_rel_pos(Tensor x, Tensor w_qkv, Tensor? b_qkv, Tensor wo, Tensor? bo, "
    "Tensor rel_pos_h, Tensor rel_pos_w, int num_heads, int window=0) -> Tensor"
)
def _sam(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Maybe,
    wo: Tensor,
    bo: Maybe,
    rel_pos_h: Tensor,
    rel_pos_w: Tensor,
    num_heads: int,
    window: int,
) -> Tensor:
    check = Check("self_attention_decomposed_rel_pos", "x", x)
    qkv, o = Projection("_qkv", w_qkv, b_qkv), Projection("o", wo, bo)
    check.given(rel_pos_h=rel_pos_h, rel_pos_w=rel_pos_w)
    check.rank("x", x, 4, "[B, H, W, E]")
    batch, height, width, features = x.shape
    check_head_count(check, num_heads)
    check.that(window >= 0, "window", "must not be negative, got ", window)
    check.that(window > 0 or height * width > 0, "x", "must have a token, or a window, got shape ", x.shape)
    size = qkv.check_parts(check, features, 3 * num_heads, "three times num_heads")
    check_head_size(check, "w_qkv", size)
    o.check(check, num_heads * size)
    grid_h, grid_w = (window, window) if window else (int(height), int(width))
    check.floating("rel_pos_h", rel_pos_h, (2 * grid_h - 1, size))
    check.floating("rel_pos_w", rel_pos_w, (2 * grid_w - 1, size))

    down, across = (height + grid_h - 1) // grid_h, (width + grid_w - 1) // grid_w
    if window:
        x = F.pad(x, (0, 0, 0, across * window - width, 0, down * window - height))
        x = x.reshape(batch, down, window, across, window, features).transpose(2, 3)
    tiles = x.reshape(batch * down * across, grid_h * grid_w, features)
    q, k, v = qkv(tiles).unflatten(2, (3, num_heads, size)).unbind(2)
    out = ops.rel_pos_attention(q, k, v, rel_pos_h, rel_pos_w, grid_h, grid_w)
    out = out.view(batch, down, across, grid_h, grid_w, num_heads * size).transpose(2, 3)
    return o(out.reshape(batch, down * grid_h, across * grid_w, num_heads * size)[:, :height, :width])


for _op in (ops.flash_attention_qkvo, ops.flash_attention_project_kv, ops.flash_attention_q_with_kv_cached):
    recompute(_op.default, without=("sq", "sk", "sv", "so"))


def lower_products(names: list[str]) -> None:
    """Autocast lowers activations and projections. Scales and what is added to the scores keep their dtype."""
    lowered = ("x", "context", "q", "k", "v", *(kind + letter for kind in "wb" for letter in (*"qkvo", "_qkv")))
    for name in names:
        autocast(getattr(ops, name).default, lower=lowered)
