"""Finds a transformer's attention and its MLP in a layer's graph. Each function raises `Unreadable` if it cannot."""

from typing import Any, NamedTuple

from torch import Tensor

from .._code.evaluate import match
from .._code.source import Unreadable
from .._code.terms import Term, is_a
from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from ._layer_graph import BATCH, LENGTH, Linear

_FUSED_LINEAR = ops.fused_linear.default


class Norm(NamedTuple):
    """An RMS norm."""

    weight: Any = None
    eps: float = 0.0
    offset: float = 0.0


NO_NORM = Norm()


class Products(NamedTuple):
    """Linear layers that share an input, and what follows them, as `fused_linear` takes it."""

    weights: list[Any]
    qtypes: str
    scales: list[Any]
    biases: list[Any]
    int8_activations: bool
    activation: str
    gated: bool

    def __call__(self, x: Tensor, norm: Norm = NO_NORM, residual: Tensor | None = None) -> Tensor:
        weights, qtypes, scales, biases, rounds, activation, gated = self
        return _FUSED_LINEAR(x, weights, qtypes, scales, biases, *norm, activation, gated, residual, rounds)


def products(*layers: Linear, activation: str = "none", gated: bool = False) -> Products:
    rounds = {layer.int8_activations for layer in layers} - {None}
    if len(rounds) > 1:
        raise Unreadable("only some of the layers that share an input have int8 activations")
    if activation == "relu2":
        raise Unreadable("we cannot fuse its activation")
    weights, qtypes, scales, biases, *_ = map(list, zip(*layers, strict=True))
    return Products(weights, " ".join(qtypes), scales, biases, any(rounds), activation, gated)


def require(pattern: str, term: Any, what: str, **bound: Any) -> dict[str, Any]:
    if (found := match(pattern, term, **bound)) is None:
        raise Unreadable(f"its {what} is not one that we fuse")
    return found


def read_mlp(term: Any) -> tuple[Term, Products, Products]:
    """Its input, and its two products."""
    if not is_a(term, "linear"):
        raise Unreadable("its MLP is not one that we fuse")
    inner, down = term.args[0], products(term.args[1])
    if is_a(inner, "activation") and is_a(first := inner.args[0], "linear"):
        return first.args[0], products(first.args[1], activation=inner.args[1]), down
    found = require("activation(GATE, NAME) * UP", inner, "MLP")
    gate, up = found["GATE"], found["UP"]
    if joined := match("(chunk(JOINED, 2, -1)[0], chunk(JOINED, 2, -1)[1])", (gate, up)):
        layers = [joined["JOINED"]]
    else:
        layers = [gate, up]
    if not all(is_a(each, "linear") and each.args[0] is layers[0].args[0] for each in layers):
        raise Unreadable("its MLP is not one that we fuse")
    if len({each.args[1].out_features for each in layers}) > 1:
        raise Unreadable("its gate has another width than what it multiplies")
    return layers[0].args[0], products(*(each.args[1] for each in layers), activation=found["NAME"], gated=True), down


class _Heads(NamedTuple):
    """The queries, keys or values: these columns of a product, as `[B, H, L, size]`."""

    product: Term
    start: int
    stop: int
    size: int
    norm: Norm


def _heads(term: Any) -> _Heads:
    norm, is_transposed = NO_NORM, False
    while True:
        if is_a(term, "rms_norm") and norm is NO_NORM:
            term, norm = term.args[0], Norm(*term.args[1:])
        elif not is_transposed and (
            found := match("transpose(X, 1, 2)", term) or match("permute(X, 0, 2, 1, 3)", term)
        ):
            term, is_transposed = found["X"], True
        else:
            break
    if found := match("unbind(view(X, B, L, 3, HEADS, SIZE), DIM)[THIRD]", term, B=BATCH, L=LENGTH):
        product = found["X"]
        width = product.args[1].out_features // 3 if is_a(product, "linear") and found["DIM"] in (2, -3) else 0
        columns = range(found["THIRD"] % 3 * width, (found["THIRD"] % 3 + 1) * width)
    else:
        found = require("view(X, B, L, HEADS, SIZE)", term, "attention", B=BATCH)
        part = match("X[..., START:STOP]", found["X"]) or {"X": found["X"], "START": None, "STOP": None}
        product = part["X"]
        width = product.args[1].out_features if is_a(product, "linear") else 0
        columns = range(width)[part["START"] : part["STOP"]]
    heads, size = found["HEADS"], found["SIZE"]
    size = len(columns) // heads if size == -1 else size
    keeps_tokens = found["L"] is LENGTH or (found["L"] == -1 and heads * size == len(columns))
    if not (is_transposed and columns and keeps_tokens and isinstance(size, int)):
        raise Unreadable("its attention is not one that we fuse")
    return _Heads(product, columns.start, columns.stop, size, norm)


class Projections(NamedTuple):
    """What makes the queries, keys and values.

    Attributes:
        rotary: the `RotaryForm` and the terms for its two tables, or None.
    """

    qkv: Products
    heads: int
    kv_heads: int
    head_size: int
    q_norm: Norm
    k_norm: Norm
    rotary: Any


def read_projections(q: Any, k: Any, v: Any) -> tuple[Term, Projections]:
    """With their input."""
    rotary = None
    if found := match("(rope(Q, COS, SIN, FORM), rope(K, COS, SIN, FORM))", (q, k)):
        q, k, rotary = found["Q"], found["K"], (found["FORM"], found["COS"], found["SIN"])
        if not (is_a(found["COS"], "input") and is_a(found["SIN"], "input")):
            raise Unreadable("it changes its rotary tables")
    parts = queries, keys, values = _heads(q), _heads(k), _heads(v)
    layers = list(dict.fromkeys(part.product for part in parts))
    spans = [(part.product, part.start, part.stop) for part in parts]
    if len(layers) == 1:
        edges = 0, queries.stop, keys.stop, layers[0].args[1].out_features
        tiles = spans == [(layers[0], *edges[i : i + 2]) for i in range(3)]
    else:
        tiles = spans == [(layer, 0, layer.args[1].out_features) for layer in layers]
    x, size = layers[0].args[0], queries.size
    heads, kv_heads, value_heads = ((part.stop - part.start) // size for part in parts)
    is_regular = keys.size == values.size == size and kv_heads == value_heads and values.norm is NO_NORM
    if not (tiles and is_regular and all(layer.args[0] is x for layer in layers)):
        raise Unreadable("its attention is not one that we fuse")
    if size > LARGEST_HEAD:
        raise Unreadable(f"its heads have over {LARGEST_HEAD} features")
    qkv = products(*(layer.args[1] for layer in layers))
    return x, Projections(qkv, heads, kv_heads, size, queries.norm, keys.norm, rotary)


def read_output(term: Any) -> tuple[Term, Products]:
    """What the heads give, `[B, L, H, D]`, and the product that mixes them."""
    if not (is_a(term, "linear") and is_a(merged := term.args[0], "view")):
        raise Unreadable("its attention is not one that we fuse")
    return merged.args[0], products(term.args[1])


def other_addend(total: Any, known: Term) -> Any:
    return require("KNOWN + OTHER", total, "residual stream", KNOWN=known)["OTHER"]
