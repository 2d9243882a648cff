"""An encoder's layer as a few fused calls, and finding that in a layer's graph."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._code.evaluate import match
from .._code.source import Unreadable
from .._code.terms import Term, is_a
from .._runtime.library import ops
from ._layer_graph import HIDDEN, Part
from ._sublayers import Products, Projections, other_addend, read_mlp, read_output, read_projections, require

_LAYER_NORM, _RMS_NORM = ops.layer_norm.default, ops.rms_norm.default


class AnyNorm(NamedTuple):
    """
    Attributes:
        kind: "layer_norm", "rms_norm" or "none".
        arguments: those that follow x in that op.
    """

    kind: str
    arguments: list[Any]

    def __call__(self, x: Tensor) -> Tensor:
        if self.kind == "none":
            return x
        return (_LAYER_NORM if self.kind == "layer_norm" else _RMS_NORM)(x, *self.arguments)


class Sublayer(NamedTuple):
    """`after(x + scale * last(f(before(x))))`, but for the f."""

    before: AnyNorm
    last: Products
    scale: Any
    after: AnyNorm

    def finish(self, x: Tensor, inner: Tensor) -> Tensor:
        if self.scale is None:
            return self.after(self.last(inner, residual=x))
        return self.after(torch.addcmul(x, self.last(inner), self.scale))


class Mixing(NamedTuple):
    """How the heads attend: through transformers' interface, or else by a formula of the layer's own.

    Attributes:
        module: the `Part` that the interface is given, or None.
        name, eager: what the interface is asked for.
        options: the keywords that it is given.
        mask: the term for that argument, or None.
        bias: the term for what a formula adds to its scores beside the mask, or None.
    """

    module: Part | None
    name: str
    eager: Any
    options: dict[str, Any]
    mask: Term | None
    bias: Term | None = None


class EncoderLayer(NamedTuple):
    attention: Sublayer
    projections: Projections
    mixing: Mixing
    mlp: Sublayer
    up: Products
    returns_tuple: bool

    def keeps(self, dtype: torch.dtype) -> bool:
        """Whether activations stay in this dtype. A wider RMS norm might widen them."""
        norms = self.attention.before, self.attention.after, self.mlp.before, self.mlp.after
        return all(norm.kind != "rms_norm" or norm.arguments[0].dtype == dtype for norm in norms)


def _split_norm(term: Any) -> tuple[Any, AnyNorm]:
    if is_a(term, "layer_norm", "rms_norm"):
        return term.args[0], AnyNorm(term.op, list(term.args[1:]))
    return term, AnyNorm("none", [])


def _split_scale(term: Any) -> tuple[Any, Any]:
    found = match("X * tensor(SLOT, (_,))", term)
    return (found["X"], found["SLOT"]) if found else (term, None)


def _read_mixing(term: Any) -> tuple[tuple[Any, Any, Any], Mixing]:
    """With q, k and v."""
    if found := match("attention(NAME, EAGER, MODULE, Q, K, V, MASK, OPTIONS)", term):
        mixing = Mixing(found["MODULE"], found["NAME"], found["EAGER"], dict(found["OPTIONS"].args), found["MASK"])
        if mixing.options.get("dropout", 0) != 0:
            raise Unreadable("it is in training mode, with dropout")
    else:
        found = require("permute(softmax(SCORES, -1, None) @ V, 0, 2, 1, 3)", term, "attention")
        scores, addends = found["SCORES"], []
        while is_a(scores, "add"):
            scores, addend = scores.args
            addends.append(addend)
        found |= require("Q @ transpose(K, -1, -2) / ROOT", scores, "attention")
        if len(addends) > 2 or not isinstance(found["ROOT"], float):
            raise Unreadable("its attention is not one that we fuse")
        mixing = Mixing(None, "", None, {"scaling": 1 / found["ROOT"]}, *addends or [None])
    if any(
        isinstance(each, Term) and each.op != "input" for each in (mixing.mask, mixing.bias, *mixing.options.values())
    ):
        raise Unreadable("its attention is given a value that it computes")
    return (found["Q"], found["K"], found["V"]), mixing


def read_encoder_layer(graph: Any, method_calls: list[Term]) -> EncoderLayer:
    """For `_layer_graph.read`. A sublayer may have a norm before it, a scale, and a norm after its residual."""
    returns_tuple = isinstance(graph, tuple) and len(graph) == 1
    total, after_mlp = _split_norm(graph[0] if returns_tuple else graph)
    streams = [each for each in total.args if is_a(_split_norm(each)[0], "add")] if is_a(total, "add") else []
    if not streams or method_calls:
        raise Unreadable("its residual stream is not one that we fuse")
    mlp_term, mlp_scale = _split_scale(other_addend(total, streams[0]))
    mlp_input, up, down = read_mlp(mlp_term)
    first_total, after_attention = _split_norm(streams[0])
    attention_term, attention_scale = _split_scale(other_addend(first_total, HIDDEN))
    mixed, out = read_output(attention_term)
    operands, mixing = _read_mixing(mixed)
    attention_input, projections = read_projections(*operands)

    first, before_attention = _split_norm(attention_input)
    second, before_mlp = (mlp_input, AnyNorm("none", [])) if mlp_input is streams[0] else _split_norm(mlp_input)
    if first is not HIDDEN or second is not streams[0]:
        raise Unreadable("its norms are not ones that we fuse")
    attention = Sublayer(before_attention, out, attention_scale, after_attention)
    return EncoderLayer(
        attention, projections, mixing, Sublayer(before_mlp, down, mlp_scale, after_mlp), up, returns_tuple
    )
