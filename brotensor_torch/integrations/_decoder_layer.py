"""A decoder's layer as six fused calls, and finding that in a layer's graph."""

from typing import Any, NamedTuple

from torch import Tensor

from .._code.evaluate import match
from .._code.source import Unreadable
from .._code.terms import Term, is_a
from .._runtime.library import ops
from ..nn._experts import Gate
from ._eager_attention import eager_form
from ._layer_graph import HIDDEN, Part
from ._sublayers import (
    NO_NORM,
    Norm,
    Products,
    Projections,
    other_addend,
    products,
    read_mlp,
    read_output,
    read_projections,
    require,
)

_ROPE_APPEND, _ATTEND = ops.qkv_rope_append.default, ops.flash_attention_decode.default
# Our attention takes no notice of these, as the masks say the same.
_IDLE_OPTIONS = {"sliding_window", "position_ids", "use_cache", "cache_position", "shared_masks", "output_attentions"}
_IDLE_OPTIONS |= {"output_hidden_states", "output_router_logits"}


class Positions(NamedTuple):
    """Where a step's tokens stand, and which keys they see."""

    cos: Tensor
    sin: Tensor
    start: Tensor
    end: Tensor
    key_mask: Tensor | None
    window: int


def _added(residual: Tensor, y: Tensor, norm: Norm) -> Tensor:
    return ops.add.Tensor(residual, y if norm.weight is None else ops.rms_norm.default(y, *norm))


def _product_added(layer: Products, x: Tensor, norm: Norm, residual: Tensor) -> Tensor:
    """Gemma norms the product before it adds it."""
    return layer(x, residual=residual) if norm.weight is None else _added(residual, layer(x), norm)


class DenseMlp(NamedTuple):
    up: Products
    down: Products

    def __call__(self, x: Tensor, before: Norm, after: Norm) -> Tensor:
        return _product_added(self.down, self.up(x, before), after, x)


class SparseMlp(NamedTuple):
    """
    Attributes:
        normalised: the chosen experts' weights add up to 1.
        experts: the `Part` for that module, and then the arguments of `moe_experts` that it gives.
    """

    router: Products
    choices: int
    normalised: bool
    gate: Gate
    experts: Any

    def __call__(self, x: Tensor, before: Norm, after: Norm) -> Tensor:
        rows = (x if before.weight is None else ops.rms_norm.default(x, *before)).flatten(0, 1)
        logits = self.router(rows)
        best, chosen = ops.top_k_rows.default(logits if self.normalised else ops.softmax.default(logits), self.choices)
        routing = ops.softmax.default(best) if self.normalised else best
        return _added(x, ops.moe_experts.default(rows, chosen, routing, *self.experts).view(x.shape), after)


class FusedLayer(NamedTuple):
    """
    Attributes:
        attention: the `Part` for that module.
        mask, cache: the terms for those arguments.
    """

    before_attention: Norm
    projections: Projections
    scale: float | None
    softcap: float
    sinks: Any
    out: Products
    after_attention: Norm
    before_mlp: Norm
    mlp: DenseMlp | SparseMlp
    after_mlp: Norm
    cache_index: int
    attention: Part
    mask: Term
    cache: Term

    def __call__(self, x: Tensor, at: Positions, keys: Tensor, values: Tensor) -> Tensor:
        qkv, _, _, size, q_norm, k_norm, (form, _, _) = self.projections
        heads = qkv(x, self.before_attention).unflatten(2, (-1, size))
        q = _ROPE_APPEND(heads, at.cos, at.sin, keys, values, at.start, q_norm.weight, *k_norm, form.interleaved)
        mixed = _ATTEND(q, keys, values, at.end, at.key_mask, at.window, self.scale, self.softcap, 0, None, self.sinks)
        x = _product_added(self.out, mixed.flatten(2), self.after_attention, x)
        return self.mlp(x, self.before_mlp, self.after_mlp)


def _split_norm(term: Any) -> tuple[Any, Norm]:
    return (term.args[0], Norm(*term.args[1:])) if is_a(term, "rms_norm") else (term, NO_NORM)


def _without(term: Any, *ops: str) -> Any:
    while is_a(term, *ops):
        term = term.args[0]
    return term


def _rows_of(term: Any) -> Any:
    while found := match("view(X, -1, _)", term):
        term = found["X"]
    return term


def _read_sparse_mlp(term: Term) -> tuple[Term, SparseMlp]:
    rows, chosen, routing, part, gate = term.args
    found = require("topk(SCORES, K, -1)[1]", chosen, "router")
    best, scores, routing = Term("getitem", chosen.args[0], 0), _without(found["SCORES"], "to"), _without(routing, "to")
    if probabilities := match("softmax(LOGITS, -1, _)", scores):
        logits, normalised = _without(probabilities["LOGITS"], "to"), routing is not best
        if normalised:
            require("BEST / sum(BEST, -1, True)", routing, "router", BEST=best)
    else:
        logits, normalised = scores, True
        if require("softmax(BEST, DIM, _)", routing, "router", BEST=best)["DIM"] not in (1, -1):
            raise Unreadable("its router is not one that we fuse")
    if not is_a(logits, "linear") or not is_a(logits.args[0], "view") or _rows_of(logits.args[0]) is not _rows_of(rows):
        raise Unreadable("its router is not one that we fuse")
    return _rows_of(rows), SparseMlp(products(logits.args[1]), found["K"], normalised, gate, part)


def _read_any_mlp(term: Any) -> tuple[Term, DenseMlp | SparseMlp]:
    if is_a(term, "view") and is_a(term.args[0], "experts"):
        return _read_sparse_mlp(term.args[0])
    x, up, down = read_mlp(term)
    return x, DenseMlp(up, down)


def _read_options(name: str, eager: Any, given: Term) -> tuple[float | None, float, Any]:
    """The scale, the soft cap and the sinks."""
    options = {key: value for key, value in given.args if value is not None and key not in _IDLE_OPTIONS}
    if name == "eager":
        form = eager_form(eager)
        if form is None or (form.has_sinks and "s_aux" not in options) or "scaling" not in options:
            raise Unreadable("its eager attention is not one that we know")
        options = {key: value for key, value in options.items() if key not in form.ignored}
    if options.pop("dropout", 0) != 0:
        raise Unreadable("it is in training mode, with dropout")
    scale, softcap, sinks = options.pop("scaling", None), options.pop("softcap", 0.0), options.pop("s_aux", None)
    if options or isinstance(scale, Term) or isinstance(softcap, Term) or not (sinks is None or is_a(sinks, "tensor")):
        raise Unreadable(f"its attention is given {min(options, default='a value that it computes')}")
    return scale, softcap, sinks and sinks.args[0]


def read_decoder_layer(graph: Any, method_calls: list[Term]) -> FusedLayer:
    """For `_layer_graph.read`. Each sublayer may have an RMS norm before it, and one after it."""
    streams = [each for each in graph.args if is_a(each, "add") and HIDDEN in each.args] if is_a(graph, "add") else []
    if not streams:
        raise Unreadable("its residual stream is not one that we fuse")
    mlp_term, after_mlp = _split_norm(other_addend(graph, streams[0]))
    attention_term, after_attention = _split_norm(other_addend(streams[0], HIDDEN))
    mlp_input, mlp = _read_any_mlp(mlp_term)
    mixed, out = read_output(attention_term)

    found = require("attention(NAME, EAGER, MODULE, Q, UPDATE[0], UPDATE[1], MASK, OPTIONS)", mixed, "attention")
    update = found["UPDATE"]
    if method_calls != [update] or update.op != "update" or not isinstance(update.args[3], int):
        raise Unreadable("it does more with its cache than add its keys and values")
    cache, k, v, cache_index = update.args[:4]
    attention_input, projections = read_projections(found["Q"], k, v)
    if projections.rotary is None or projections.q_norm[1:] != projections.k_norm[1:]:
        raise Unreadable("it has no rotary embedding, or its q and k have different norms")
    (first, before_attention), (second, before_mlp) = _split_norm(attention_input), _split_norm(mlp_input)
    if first is not HIDDEN or second is not streams[0] or not (found["MASK"] is None or is_a(found["MASK"], "input")):
        raise Unreadable("its norms or its mask are not ones that we fuse")
    options = _read_options(found["NAME"], found["EAGER"], found["OPTIONS"])
    return FusedLayer(
        *(before_attention, projections, *options, out, after_attention),
        *(before_mlp, mlp, after_mlp),
        *(cache_index, found["MODULE"], found["MASK"], cache),
    )
