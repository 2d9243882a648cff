"""From a DTensor to this rank's part of it and back. Each way is the other's gradient, to any order."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from ..torch_private import arrived, disable_torch_dispatch, local_tensor, make_dtensor, version_of
from .plan import Placed, Placements


def local_part(t: DTensor, wanted: Placements) -> Tensor:
    """Outside autograd. A value becomes a partial sum by staying with the first rank, which rounds nothing."""
    is_zero = False
    if t.placements != wanted:
        new_sums = [p.is_partial() and p != now for p, now in zip(wanted, t.placements, strict=True)]
        is_zero = any(new and t.device_mesh.get_local_rank(dim) for dim, new in enumerate(new_sums))
        wanted = tuple(Replicate() if new else p for p, new in zip(wanted, new_sums, strict=True))
        t = t if t.placements == wanted else t.redistribute(placements=wanted)
    local = arrived(local_tensor(t))
    return torch.zeros_like(local) if is_zero else local


def _contiguous_stride(shape: torch.Size) -> tuple[int, ...]:
    stride = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        stride[dim - 1] = stride[dim] * torch.sym_max(shape[dim], 1)
    return tuple(stride)


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, t: DTensor, placed: Placed) -> Tensor:
        ctx.mesh, ctx.home, ctx.shape, ctx.placed = t.device_mesh, t.placements, t.shape, placed
        ctx.set_materialize_grads(False)
        local = local_part(t, placed.value)
        return local.data if type(local) is Tensor else local.view_as(local)  # `data` has a version of its own

    @staticmethod
    def backward(ctx: Any, local: Tensor | None) -> tuple[Tensor | None, None]:
        if local is None:
            return None, None
        value, gradient = ctx.placed
        grad = Join.apply(
            local.contiguous(), ctx.mesh, Placed(gradient, value), ctx.shape, _contiguous_stride(ctx.shape)
        )
        # A gradient is sharded as its tensor is. Elsewhere a partial sum stays one, to be reduced with others.
        home = tuple(
            (p if p.is_partial() else Replicate()) if was.is_replicate() or was.is_partial() else was
            for was, p in zip(ctx.home, gradient, strict=True)
        )
        return grad if home == gradient else grad.redistribute(placements=home), None


class Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, mesh: DeviceMesh, placed: Placed, shape: torch.Size, stride: Any) -> DTensor:
        ctx.placed = placed
        ctx.set_materialize_grads(False)
        return make_dtensor(local.detach(), mesh, placed.value, shape, stride)

    @staticmethod
    def backward(ctx: Any, grad: DTensor | None) -> tuple[Tensor | None, ...]:
        value, gradient = ctx.placed
        return None if grad is None else Split.apply(grad, Placed(gradient, value)), None, None, None, None


def _version_counter(t: Tensor) -> Tensor:
    """Shares t's version, and keeps none of its memory alive."""
    with disable_torch_dispatch():
        counter = t.detach()
    if type(t) is Tensor:
        counter.data = t.new_empty(0)
    return counter


def notice_writes(nodes: Iterable[Any], pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    """Has autograd raise, as it does without DTensors, if what these nodes saved is overwritten before they run.

    They save shards, but a write advances only the version of the DTensor, which is the first of each pair.
    """
    watched = [
        (_version_counter(t), version_of(t), _version_counter(local)) for t, local in pairs if not t.is_inference()
    ]

    def pass_on(grads: Any) -> None:
        for counter, version, local in watched:
            if version_of(counter) != version:
                torch.autograd.graph.increment_version(local)

    for node in nodes:
        node.register_prehook(pass_on)
