"""Lets a transformers `DynamicCache` grow in place. It keeps its classes, and its tensors become views of our buffers.

Nothing that a view has shown is ever written again. So once a layer holds any tensor but our latest view, as after a
crop or a reordering of beams, its rows are copied to new buffers, as transformers copies them at every step.
"""

import operator
from typing import Any

from torch import Tensor

_KEYS_AND_VALUES = operator.attrgetter("keys", "values")


def window_of(layer: Any) -> int:
    """Of a cache's layer; 0 if it keeps everything."""
    return layer.sliding_window if layer.is_sliding else 0


class GrowingLayers:
    """Layers of a cache that have the same window and the same length.

    Attributes:
        buffers: each layer's keys and values, `[B, capacity, Hk, D]`.
        first: the first row that the layers still hold.
        end: the row after their last.
    """

    def __init__(self, layers: list[Any]) -> None:
        self.layers, self.window = layers, window_of(layers[0])
        self.buffers: list[tuple[Tensor, Tensor]] = []
        self.first = self.end = self.capacity = 0
        self._heads_first: list[tuple[Tensor, Tensor]] = []
        self._views: list[tuple[Tensor, Tensor]] = []

    def has_room(self) -> bool:
        """For one more token, in place."""
        if self.end >= self.capacity:
            return False
        for layer, (keys, values) in zip(self.layers, self._views, strict=False):
            if layer.keys is not keys or layer.values is not values:
                return False
        return bool(self._views)

    def can_move(self, like: Tensor, shapes: list[tuple[int, int]]) -> bool:
        """Whether the layers hold what these activations, with these heads and sizes, would have put there."""
        length = self.layers[0].keys.shape[-2] if self.layers[0].keys.dim() == 4 else -1
        if self.window and length >= self.window:
            return False
        return all(
            type(t) is Tensor
            and (t.shape, t.dtype, t.device) == ((len(like), heads, length, size), like.dtype, like.device)
            for layer, (heads, size) in zip(self.layers, shapes, strict=True)
            for t in _KEYS_AND_VALUES(layer)
        )

    def move(self, tokens: int) -> None:
        """To new buffers, with room for these tokens. A prompt gets no more, as it may never be continued."""
        self.buffers, self._heads_first, self._views = [], [], []
        self.first, self.end = 0, self.layers[0].keys.shape[2]
        self.capacity = self.end + (tokens if tokens > 1 else min(max(self.end // 2, 32), 1024))
        for layer in self.layers:
            keys, values = (self._copy(t, tokens) for t in _KEYS_AND_VALUES(layer))
            self.buffers.append((keys.transpose(1, 2), values.transpose(1, 2)))
            self._heads_first.append((keys, values))
            # This frees the old rows a layer at a time.
            layer.keys, layer.values = keys.narrow(2, 0, self.end), values.narrow(2, 0, self.end)

    def _copy(self, held: Tensor, tokens: int) -> Tensor:
        buffer = held.new_empty(*held.shape[:2], self.capacity, held.shape[3])
        buffer[:, :, : self.end] = held
        buffer[:, :, self.end + tokens :] = 0  # a saved cache holds its whole storage
        return buffer

    def advance(self, tokens: int) -> None:
        """Shows the layers the rows that were just written."""
        self.end += tokens
        if self.window:
            self.first = max(self.end - self.window + 1, 0)
            for layer in self.layers:
                layer.cumulative_length += tokens
        self._views = [self._views_of(*pair) for pair in self._heads_first]
        for layer, view in zip(self.layers, self._views, strict=True):
            layer.keys, layer.values = view

    def _views_of(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """`narrow` takes twice as long, which shows in a small model's step."""
        batch, heads, _, size = keys.shape
        view = (batch, heads, self.end - self.first, size), keys.stride(), self.first * size
        return keys.as_strided(*view), values.as_strided(*view)
