"""One inference step of all a decoder's layers, on one cache."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._runtime.torch_private import GLOBAL_FORWARD_HOOKS
from ._decoder_layer import FusedLayer, LayerReader, Positions, Unfusable
from ._growing_cache import GrowingLayers, window_of
from ._guards import Guards
from ._lazy_mask import LazyMask, is_intact
from ._replay import Replay

# What a model passes to one of its layers, by keyword.
LayerArguments = dict[str, Any]


class _Group:
    """The layers of one type, such as the sliding ones. They share a mask, rotary tables and a length of cache."""

    def __init__(self, places: list[int], layers: list[FusedLayer], cache: Any) -> None:
        self.places = places
        self.cache = GrowingLayers([cache.layers[layers[i].cache_index] for i in places])
        self.shapes = [(layers[i].kv_heads, layers[i].head_size) for i in places]

    def shared(self, calls: list[LayerArguments]) -> tuple[Any, Any]:
        mask, tables = calls[self.places[0]]["attention_mask"], calls[self.places[0]]["position_embeddings"]
        for i in self.places:
            if calls[i]["attention_mask"] is not mask or calls[i]["position_embeddings"] is not tables:
                raise Unfusable("layers of one type were given different masks or tables")
        return mask, tables

    def positions(self, x: Tensor, calls: list[LayerArguments], has_own_masks: bool) -> Positions:
        mask, (cos, sin) = self.shared(calls)
        cache, tokens = self.cache, x.shape[1]
        kept, window = _visible_keys(mask, (len(x), 1, tokens, cache.end - cache.first + tokens), has_own_masks)
        if kept is not None:
            kept = F.pad(kept, (cache.first, cache.capacity - cache.end - tokens))
        pairs = cos.shape[-1] // 2  # transformers has each table twice over
        start, end = torch.tensor((cache.end, cache.end + tokens), device="cpu").unbind()
        return Positions(cos[..., :pairs], sin[..., :pairs], start, end, kept, cache.window if tokens == 1 else window)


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


class Step:
    """It serves while `is_current`. A call that it cannot serve raises `Unfusable`, and caches nothing."""

    def __init__(self, modules: list[Module], config: Any, cache: Any, x: Tensor) -> None:
        self._modules, self._guards = modules, Guards()
        self._activations = x.dtype, x.device, len(x), torch.is_inference_mode_enabled()
        reader = LayerReader(config, self._guards)
        self._layers = [reader.layer(module) for module in modules]
        self._weights = reader.tensors
        if any(t.device != x.device for t in reader.tensors) or any(t.dtype != x.dtype for t in reader.norm_weights):
            raise Unfusable("its weights have another device or dtype than its activations")
        self._guards.size(*GLOBAL_FORWARD_HOOKS)
        if any(GLOBAL_FORWARD_HOOKS):
            raise Unfusable("there are hooks on all modules")
        self._prepare_cache(cache, reader, x)

        types = getattr(config, "layer_types", None) or ()
        places: dict[Any, list[int]] = {}
        for i, layer in enumerate(self._layers):
            places.setdefault((*types[i : i + 1], window_of(cache.layers[layer.cache_index])), []).append(i)
        self._groups = [_Group(each, self._layers, cache) for each in places.values()]
        self._replays: dict[Any, Replay] = {}

    def _prepare_cache(self, cache: Any, reader: LayerReader, x: Tensor) -> None:
        caches, indices = sys.modules["transformers.cache_utils"], [layer.cache_index for layer in self._layers]
        if len({*indices}) < len(indices) or "update" in vars(cache):
            raise Unfusable("its layers share a cache, or that has an update of its own")
        known = caches.DynamicLayer, caches.DynamicSlidingWindowLayer
        if any(type(held) not in known or "update" in vars(held) for held in cache.layers):
            raise Unfusable("the cache's layers are not plain dynamic ones")
        for kind in (caches.Cache, *known):
            reader.watch_class(kind, "update")
        if self._guards.attribute(caches.DynamicCache, "update") is not caches.Cache.update:
            raise Unfusable("the cache's update was replaced")

        for layer in self._layers:
            if cache.get_seq_length(layer.cache_index) == 0:  # the cache may not have made this layer yet
                nothing = x.new_empty(len(x), layer.kv_heads, 0, layer.head_size)
                cache.update(nothing, nothing, layer.cache_index)
            held = self._guards.item(cache.layers, layer.cache_index)
            self._guards.size(vars(held))
            if "record_past" in vars(held) and self._guards.item(vars(held), "record_past"):
                raise Unfusable("the cache keeps what has left its window")
        self._cache_layers = cache.layers

    def is_current(self, modules: list[Module], cache: Any, x: Tensor) -> bool:
        return (
            self._activations == (x.dtype, x.device, len(x), torch.is_inference_mode_enabled())
            and modules == self._modules
            and cache.layers is self._cache_layers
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
