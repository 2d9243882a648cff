"""Keeps a gated unit's result out of memory until the backward."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import can_hook_saved_tensors, version_of, view_base


def recomputing(layer: Callable[[Tensor], Any], unit: Callable[..., Tensor], gate: Tensor, up: Tensor) -> Any:
    """`layer(unit(gate, up))`. Where the layer would save its input, the backward makes that again from the two.

    The unit saves them anyway. Other hooks on saved tensors, as for checkpointing or offloading, are left in force.
    """
    hidden = unit(gate, up)
    if not hidden.requires_grad or torch.compiler.is_compiling() or not can_hook_saved_tensors():
        return layer(hidden)
    watched = [hidden]

    def pack(t: Tensor) -> Any:
        is_hidden = t is watched[0] or view_base(t) is watched[0]
        if is_hidden and t.dtype == gate.dtype and version_of(t) == 0:
            return _Again(unit, gate, up, t)
        return _Kept(t)

    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda packed: packed.unpack()):
            return layer(hidden)
    finally:
        watched.clear()  # the graph keeps the hooks


class _Kept:
    """Under hooks, autograd no longer checks that a saved tensor is unchanged."""

    def __init__(self, t: Tensor) -> None:
        self.t, self.version = t.detach(), version_of(t)

    def unpack(self) -> Tensor:
        if version_of(self.t) != self.version:
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation: "
                f"{self.t.dtype} {list(self.t.shape)} is at version {version_of(self.t)}; expected {self.version}"
            )
        return self.t


class _Again:
    def __init__(self, unit: Callable[..., Tensor], gate: Tensor, up: Tensor, view: Tensor) -> None:
        self.unit, self.operands = unit, (_Kept(gate), _Kept(up))
        self.layout = view.shape, view.stride(), view.storage_offset()

    def unpack(self) -> Tensor:
        return self.unit(*(each.unpack() for each in self.operands)).as_strided(*self.layout)
