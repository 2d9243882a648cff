"""The compositions behind `multihead.py`."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.compositions import recompute
from ..._runtime.family import Family
from ..._runtime.func.plain import may_vary
from ..._runtime.library import ops
from ..._runtime.records import Gradient, lower
from ..._runtime.torch_private import parse_schema
from .projection import (
    LARGEST_HEAD,
    Projection,
    as_mask,
    attend_with_weights,
    check_head_count,
    check_head_size,
    check_key_heads,
)

family = Family(__name__)

_WEIGHTS = "Tensor wq, Tensor wk, Tensor wv, Tensor wo"
_BIASES = "Tensor? bq=None, Tensor? bk=None, Tensor? bv=None, Tensor? bo=None"
_SCALES = "Tensor? sq=None, Tensor? sk=None, Tensor? sv=None, Tensor? so=None"
_KEY_MASK = "Tensor? key_mask=None"


# Autocast lowers activations and projections. Scales, and what is added to the scores, keep their dtype.
_LOWERED = {"x", "context", "q", "k", "v", "wq", "wk", "wv", "wo", "w_qkv", "bq", "bk", "bv", "bo", "b_qkv"}
_WITH_GRADIENTS = _LOWERED | {"bias", "rel_pos_h", "rel_pos_w"}


def _layer(schema: str, saves_only_inputs: bool = False, deterministic: bool = False) -> Callable[[Any], Any]:
    names = [argument.name for argument in parse_schema(schema).arguments]
    with_gradients = tuple(name for name in names if name in _WITH_GRADIENTS)
    return family.compose(
        schema,
        gradient=recompute(*with_gradients) if saves_only_inputs else Gradient(with_gradients, twice=True),
        autocast=lower(*(name for name in names if name in _LOWERED)),
        deterministic=deterministic,
    )


class _Layer:
    """A checked layer with four projections. Without a context it attends to x."""

    def __init__(
        self,
        op: str,
        x: Tensor,
        context: Tensor | None,
        num_heads: int,
        key_mask: Tensor | None,
        weights: tuple[Tensor, ...],
        biases: tuple[Tensor | None, ...] = (None,) * 4,
        scales: tuple[Tensor | None, ...] = (None,) * 4,
        bias: Tensor | None = None,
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

    def operands(self) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor | None]:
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


@_layer(f"attention(Tensor x, {_WEIGHTS}, {_KEY_MASK}) -> Tensor")
def _attention(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, key_mask: Tensor | None) -> Tensor:
    return _Layer("attention", x, None, 1, key_mask, (wq, wk, wv, wo)).run()


@_layer(f"mha(Tensor x, {_WEIGHTS}, int num_heads, {_BIASES}, {_KEY_MASK}) -> Tensor")
def _mha(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, *rest: Tensor | None) -> Tensor:
    bq, bk, bv, bo, key_mask = rest
    return _Layer("mha", x, None, num_heads, key_mask, (wq, wk, wv, wo), (bq, bk, bv, bo)).run()


@_layer(f"self_attention(Tensor x, {_WEIGHTS}, int num_heads, {_KEY_MASK}) -> Tensor")
def _self(x: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, key_mask: Tensor | None) -> Tensor:
    return _Layer("self_attention", x, None, num_heads, key_mask, (wq, wk, wv, wo)).run()


@_layer(f"cross_attention(Tensor x, Tensor context, {_WEIGHTS}, int num_heads, {_KEY_MASK}) -> Tensor")
def _cross(
    x: Tensor, context: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, key_mask: Tensor | None
) -> Tensor:
    Check("cross_attention", "x", x).given(context=context)
    return _Layer("cross_attention", x, context, num_heads, key_mask, (wq, wk, wv, wo)).run()


@_layer(
    f"cross_attention_with_map(Tensor x, Tensor context, {_WEIGHTS}, int num_heads, {_KEY_MASK}, Tensor? bias=None) "
    "-> (Tensor, Tensor)",
    deterministic=True,
)
def _cross_with_map(
    x: Tensor, context: Tensor, wq: Tensor, wk: Tensor, wv: Tensor, wo: Tensor, num_heads: int, *rest: Tensor | None
) -> tuple[Tensor, Tensor]:
    Check("cross_attention_with_map", "x", x).given(context=context)
    key_mask, bias = rest
    layer = _Layer("cross_attention_with_map", x, context, num_heads, key_mask, (wq, wk, wv, wo), bias=bias)
    out, weights = layer.with_weights()
    return out, (weights.sum(1) / weights.new_full((), num_heads)).to(x.dtype)


@_layer(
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
    bias: Tensor | None,
    scale: float | None,
    *rest: Tensor | None,
) -> Tensor:
    bq, bk, bv, bo, key_mask, sq, sk, sv, so = rest
    biases, scales = (bq, bk, bv, bo), (sq, sk, sv, so)
    return _Layer(
        "self_attention_bias", x, None, num_heads, key_mask, (wq, wk, wv, wo), biases, scales, bias, scale
    ).run()


@_layer(
    f"flash_attention_qkvo(Tensor x, Tensor? context, {_WEIGHTS}, int num_heads, {_BIASES}, {_KEY_MASK}, "
    f"bool causal=False, {_SCALES}) -> Tensor",
    saves_only_inputs=True,
)
def _qkvo(
    x: Tensor,
    context: Tensor | None,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    wo: Tensor,
    num_heads: int,
    bq: Tensor | None,
    bk: Tensor | None,
    bv: Tensor | None,
    bo: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    *scales: Tensor | None,
) -> Tensor:
    layer = _Layer("flash_attention_qkvo", x, context, num_heads, key_mask, (wq, wk, wv, wo), (bq, bk, bv, bo), scales)
    return layer.fused(causal)


@_layer(
    "flash_attention_project_kv(Tensor context, Tensor wk, Tensor wv, int num_heads, Tensor? bk=None, "
    "Tensor? bv=None, Tensor? sk=None, Tensor? sv=None) -> (Tensor, Tensor)",
    saves_only_inputs=True,
    deterministic=True,
)
def _project_kv(
    context: Tensor,
    wk: Tensor,
    wv: Tensor,
    num_heads: int,
    bk: Tensor | None,
    bv: Tensor | None,
    sk: Tensor | None,
    sv: Tensor | None,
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
        t if may_vary(t) else t.detach() for t in (k.heads(context, num_heads), v.heads(context, num_heads))
    )
    return keys, values


def _check_keys_and_values(check: Check, k: Tensor, v: Tensor, batch: int) -> None:
    check.rank("k", k, 4, "[B, Lk, Hk, D]")
    check.floating("k", k, (batch, *k.shape[1:]))
    check.that(k.shape[2] * k.shape[3] > 0, "k", "must have a head and a feature at least, got shape ", k.shape)
    check.rank("v", v, 4, "[B, Lk, Hk, Dv]")
    check.dtype("v", v, k.dtype, (*k.shape[:3], v.shape[3]))
    check_head_size(check, "k", k.shape[3])
    check_head_size(check, "v", v.shape[3])


@_layer(
    "flash_attention_q_with_kv_cached(Tensor x, Tensor k, Tensor v, Tensor wq, Tensor wo, Tensor? bq=None, "
    f"Tensor? bo=None, {_KEY_MASK}, bool causal=False, Tensor? sq=None, Tensor? so=None) -> Tensor",
    saves_only_inputs=True,
)
def _with_cached_kv(
    x: Tensor,
    k: Tensor,
    v: Tensor,
    wq: Tensor,
    wo: Tensor,
    bq: Tensor | None,
    bo: Tensor | None,
    key_mask: Tensor | None,
    causal: bool,
    sq: Tensor | None,
    so: Tensor | None,
) -> Tensor:
    check, q, o = (
        Check("flash_attention_q_with_kv_cached", "x", x),
        Projection("q", wq, bq, sq),
        Projection("o", wo, bo, so),
    )
    check.given(k=k, v=v)
    check.rank("x", x, 3, "[B, L, E]")
    _check_keys_and_values(check, k, v, x.shape[0])
    heads = q.check_parts(check, x.shape[2], k.shape[3], "the head size")
    check_key_heads(check, "k", k.shape[2], heads)
    o.check(check, heads * v.shape[3])
    check.dtype("key_mask", key_mask, torch.bool, k.shape[:2])
    return o(ops.flash_attention(q.heads(x, heads), k, v, as_mask(key_mask), None, causal).flatten(2))


@_layer(f"flash_attention_windowed(Tensor q, Tensor k, Tensor v, int window, {_KEY_MASK}) -> Tensor")
def _windowed(q: Tensor, k: Tensor, v: Tensor, window: int, key_mask: Tensor | None) -> Tensor:
    check = Check("flash_attention_windowed", "q", q)
    check.given(k=k, v=v)
    check.rank("q", q, 4, "[B, Lq, H, D]")
    check.that(q.shape[3] > 0, "q", "must have a feature at least, got shape ", q.shape)
    _check_keys_and_values(check, k, v, q.shape[0])
    check.shape("k", k, (*k.shape[:3], q.shape[3]))
    check_key_heads(check, "k", k.shape[2], q.shape[2])
    check.that(window >= 0, "window", "must not be negative, got ", window)
    check.dtype("key_mask", key_mask, torch.bool, k.shape[:2])
    return ops.flash_attention(q, k, v, as_mask(key_mask), None, True, window - 1)


@_layer(
    "self_attention_decomposed_rel_pos(Tensor x, Tensor w_qkv, Tensor? b_qkv, Tensor wo, Tensor? bo, "
    "Tensor rel_pos_h, Tensor rel_pos_w, int num_heads, int window=0) -> Tensor",
    deterministic=True,
)
def _sam(
    x: Tensor,
    w_qkv: Tensor,
    b_qkv: Tensor | None,
    wo: Tensor,
    bo: Tensor | None,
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
