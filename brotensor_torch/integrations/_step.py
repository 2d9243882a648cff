"""One inference step of all a decoder's layers, on one cache."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._code.changes import watched
from .._code.terms import Term
from .._runtime.torch_private import GLOBAL_FORWARD_HOOKS
from ..nn._experts import operands_of
from ._decoder_layer import FusedLayer, Positions, SparseMlp, read_decoder_layer
from ._growing_cache import GrowingLayers, window_of
from ._guards import Guards
from ._layer_graph import read, resolve
from ._lazy_mask import LazyMask, is_intact
from ._replay import Replay
from ._sublayers import Norm

# What a model passes to one of its layers, by keyword.
LayerArguments = dict[str, Any]


class Unfusable(Exception):
    """Says why a model's step runs layer by layer."""


def cache_in(arguments: LayerArguments) -> Any:
    cache = arguments.get("cache")
    return arguments.get("past_key_values") if cache is None else cache


def fused_layer(
    module: Module, arguments: LayerArguments, config: Any, guards: Guards
) -> tuple[FusedLayer, list[Tensor]]:
    """With the tensors that it reads. It is read as if it had a mask, which a step has made its own anyway."""
    given: dict[Any, Any] = {0: ..., **arguments, "attention_mask": ...}
    reading, modules, tensors = read(module, given, read_decoder_layer, is_bypassed=True)
    if reading.result is None:
        raise Unfusable(reading.cause)
    reading.guard(modules, guards)
    layer: FusedLayer = reading.filled(tensors)
    attention = vars(modules[layer.attention.number])
    if "is_causal" not in attention or not guards.item(attention, "is_causal") or attention.get("config") is not config:
        raise Unfusable("its attention is not causal, or has a configuration of its own")
    if layer.mask is not Term("input", "attention_mask") or resolve(layer.cache, given) is not cache_in(arguments):
        raise Unfusable("its attention has a mask or a cache of its own")
    if isinstance(layer.mlp, SparseMlp):
        experts = modules[layer.mlp.experts.number]
        guards.address(*experts.parameters(), *experts.buffers())  # the operands may be views of these
        layer = layer._replace(mlp=layer.mlp._replace(experts=operands_of(experts, layer.mlp.gate)))
    return layer, [t for t in tensors if t is not None]


class _Group:
    """The layers of one type, such as the sliding ones. They share a mask, rotary tables and a length of cache."""

    def __init__(self, places: list[int], layers: list[FusedLayer], cache: Any) -> None:
        self.places = places
        self.cache = GrowingLayers([cache.layers[layers[i].cache_index] for i in places])
        self.shapes = [(layers[i].projections.kv_heads, layers[i].projections.head_size) for i in places]
        self.rotary, self.head_size = layers[places[0]].projections.rotary, self.shapes[0][1]
        if any(
            (layers[i].projections.rotary, layers[i].projections.head_size) != (self.rotary, self.head_size)
            for i in places
        ):
            raise Unfusable("layers of one type rotate their heads in different ways")

    def positions(self, x: Tensor, calls: list[LayerArguments], has_own_masks: bool) -> Positions:
        (form, *terms), first = self.rotary, calls[self.places[0]]
        for name in {"attention_mask", *(term.args[0] for term in terms)}:
            if any(calls[i][name] is not first[name] for i in self.places):
                raise Unfusable("layers of one type were given different masks or tables")
        cos, sin = (resolve(term, first) for term in terms)
        cache, tokens = self.cache, x.shape[1]
        fits = cos.dim() == 3 and len(cos) in (1, len(x)) and cos.shape[1] == tokens
        if not fits or (tables := form.tables(cos, sin, self.head_size)) is None:
            raise Unfusable("its rotary tables do not have one angle for each pair")
        shape = len(x), 1, tokens, cache.end - cache.first + tokens
        kept, window = _visible_keys(first["attention_mask"], shape, has_own_masks)
        if kept is not None:
            kept = F.pad(kept, (cache.first, cache.capacity - cache.end - tokens))
        start, end = torch.tensor((cache.end, cache.end + tokens), device="cpu").unbind()
        return Positions(tables[0], tables[1], start, end, kept, cache.window if tokens == 1 else window)


def _visible_keys(mask: Any, shape: tuple[int, int, int, int], has_own_masks: bool) -> tuple[Tensor | None, int]:
    """A causal mask, as a key mask and a window."""
    _, _, queries, keys = shape
    if mask is None and (queries == 1 or (queries == keys and not has_own_masks)):
        return None, 0
    if isinstance(mask, Tensor) and mask.shape == shape:
        if isinstance(mask, LazyMask):
            if is_intact(mask) and mask.offsets is None and mask.right == mask.spare == 0:
                return mask.kept if mask.has_padding else None, mask.left + 1
        elif queries == 1 and mask.dtype == torch.bool:
            return mask[:, 0, 0], 0
        elif queries == 1 and not has_own_masks:
            return mask[:, 0, 0] == 0, 0
    raise Unfusable("its mask is not padding and a window")


def _signature(x: Tensor, arguments: LayerArguments) -> tuple[Any, ...]:
    """What a step was made for."""
    flags = [
        value if value is None or type(value) is bool else ...
        for name, value in arguments.items()
        if name != "attention_mask"
    ]
    return x.dtype, x.device, len(x), torch.is_inference_mode_enabled(), *arguments, *flags


class Step:
    """It serves while `is_current`. A call that it cannot serve raises `Unfusable`, and caches nothing."""

    def __init__(self, modules: list[Module], calls: list[LayerArguments], config: Any, x: Tensor) -> None:
        self._modules, self._guards, cache = modules, Guards(), cache_in(calls[0])
        self._call = _signature(x, calls[0])
        fused = [fused_layer(*each, config, self._guards) for each in zip(modules, calls, strict=True)]
        self._layers, self._weights = [layer for layer, _ in fused], [t for _, tensors in fused for t in tensors]
        norms = [norm for layer in self._layers for norm in (*layer, *layer.projections) if isinstance(norm, Norm)]
        vectors = [norm.weight for norm in norms] + [layer.sinks for layer in self._layers]
        if any(t.device != x.device for t in self._weights) or any(
            t is not None and t.dtype != x.dtype for t in vectors
        ):
            raise Unfusable("its weights have another device or dtype than its activations")
        self._guards.size(*GLOBAL_FORWARD_HOOKS)
        if any(GLOBAL_FORWARD_HOOKS):
            raise Unfusable("there are hooks on all modules")
        self._prepare_cache(cache, x)

        types = getattr(config, "layer_types", None) or ()
        places: dict[Any, list[int]] = {}
        for i, layer in enumerate(self._layers):
            places.setdefault((*types[i : i + 1], window_of(cache.layers[layer.cache_index])), []).append(i)
        self._groups = [_Group(each, self._layers, cache) for each in places.values()]
        self._replays: dict[Any, Replay] = {}

    def _prepare_cache(self, cache: Any, x: Tensor) -> None:
        caches, indices = sys.modules["transformers.cache_utils"], [layer.cache_index for layer in self._layers]
        if len({*indices}) < len(indices) or "update" in vars(cache):
            raise Unfusable("its layers share a cache, or that has an update of its own")
        known = caches.DynamicLayer, caches.DynamicSlidingWindowLayer
        if any(type(held) not in known or "update" in vars(held) for held in cache.layers):
            raise Unfusable("the cache's layers are not plain dynamic ones")
        for kind in (caches.Cache, *known):
            bindings, changed = watched(kind, "update")
            if changed:
                raise Unfusable(f"the {changed} that {kind.__name__} runs was replaced")
            for owner, name, _ in bindings:
                self._guards.attribute(owner, name)
        if self._guards.attribute(caches.DynamicCache, "update") is not caches.Cache.update:
            raise Unfusable("the cache's update was replaced")

        for layer in self._layers:
            if cache.get_seq_length(layer.cache_index) == 0:  # the cache may not have made this layer yet
                nothing = x.new_empty(len(x), layer.projections.kv_heads, 0, layer.projections.head_size)
                cache.update(nothing, nothing, layer.cache_index)
            held = self._guards.item(cache.layers, layer.cache_index)
            self._guards.size(vars(held))
            if "record_past" in vars(held) and self._guards.item(vars(held), "record_past"):
                raise Unfusable("the cache keeps what has left its window")
        self._cache_layers = cache.layers

    def is_current(self, modules: list[Module], arguments: LayerArguments, x: Tensor) -> bool:
        return (
            self._call == _signature(x, arguments)
            and modules == self._modules
            and cache_in(arguments).layers is self._cache_layers
            and self._guards.hold()
        )

    def __call__(self, x: Tensor, calls: list[LayerArguments], has_own_masks: bool) -> Tensor:
        tokens = x.shape[1]
        for group in self._groups:
            if tokens > 1 or not group.cache.has_room():
                if not group.cache.can_move(x, group.shapes):
                    raise Unfusable("the cache does not hold what these layers would have put there")
                self._replays.clear()
                group.cache.move(tokens)
        positions = [group.positions(x, calls, has_own_masks) for group in self._groups]

        if tokens > 1:
            x = self._run(x, positions)
        else:
            inputs = [x, *(t for each in positions for t in each if isinstance(t, Tensor))]
            key = tuple((each.cos.shape, each.cos.dtype, each.key_mask is None) for each in positions)
            if key not in self._replays:
                self._replays[key] = Replay(self._weights)
            x = self._replays[key](lambda: self._run(inputs[0], positions), inputs)
        for group in self._groups:
            group.cache.advance(tokens)
        return x

    def _run(self, x: Tensor, positions: list[Positions]) -> Tensor:
        operands = {
            i: (at, *buffers)
            for group, at in zip(self._groups, positions, strict=True)
            for i, buffers in zip(group.places, group.cache.buffers, strict=True)
        }
        for i, layer in enumerate(self._layers):
            x = layer(x, *operands[i])
        return x
