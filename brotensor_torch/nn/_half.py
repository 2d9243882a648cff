"""Layers that hold a matrix in half precision, in a model whose activations are float32.

float16 ends at 65504, which the activations of many models pass. Widening the matrices would double their size.
"""

import torch
from torch import Tensor

from .._runtime.library import ops


class HalfLinear(torch.nn.Linear):
    """`torch.nn.Linear` that reads its weight as it is stored. The result has the input's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.linear.default(input, self.weight, self.bias)


class HalfEmbedding(torch.nn.Embedding):
    """`torch.nn.Embedding` whose rows come out as float32, until the module is cast."""

    _like: Tensor

    def __init__(self, table: torch.nn.Parameter, padding_idx: int | None = None) -> None:
        super().__init__(table.shape[0], table.shape[1], padding_idx, _weight=table)
        self.weight = table
        # Follows .to() and .half().
        self.register_buffer("_like", table.new_empty(0, dtype=torch.float32), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self._like.dtype)


class ScaledHalfEmbedding(torch.nn.Embedding):
    """The same for Gemma's table, whose rows are multiplied by a number."""

    embed_scale: Tensor

    def __init__(self, table: torch.nn.Parameter, padding_idx: int | None, scale: Tensor) -> None:
        super().__init__(table.shape[0], table.shape[1], padding_idx, _weight=table)
        self.weight = table
        self.register_buffer("embed_scale", scale, persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.embed_scale.dtype) * self.embed_scale
