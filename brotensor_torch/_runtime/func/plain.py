"""Runs an op as plain PyTorch, for the transforms and for forward mode to follow."""

from typing import Any

import torch
from torch import Tensor

from ..fallback import promised_results
from ..library import qualified_name
from ..records import Record, UserRecord, composition_of
from ..reference import reference_of
from ..torch_private import (
    OpOverload,
    disable_autocast,
    disable_modes,
    in_forward_mode,
    is_transformed,
    layers_of,
    outside_transforms,
    tree_leaves,
    tree_map,
)


class _WithoutTangent(torch.autograd.Function):
    """A tangent may belong to any of the transforms, and each of them calls `jvp` if it has one."""

    generate_vmap_rule = True

    @staticmethod
    def forward(t: Tensor, op: str, name: str) -> Tensor:
        return t.view_as(t)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        _, ctx.op, ctx.name = inputs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return grad, None, None

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            f"{ctx.op}: {ctx.name} has a tangent, but this op has no derivative for it; detach it"
        )


def may_vary(t: Tensor | None) -> bool:
    """Whether some transform, or autograd, may be following it."""
    return t is not None and (t.requires_grad or in_forward_mode() or is_transformed(t))


def refuse_tangents(op: OpOverload, name: str, value: Any) -> None:
    for t in tree_leaves(value) if in_forward_mode() else ():
        if isinstance(t, Tensor) and t.is_floating_point():
            _WithoutTangent.apply(t, qualified_name(op), name)


def refuse_derivatives(op: OpOverload, name: str, value: Any) -> None:
    """This argument has none, so asking for one must not give zeros."""
    if not isinstance(value, Tensor | list):
        return
    refuse_tangents(op, name, value)
    layers = (layer for t in tree_leaves(value) if isinstance(t, Tensor) for layer in layers_of(t))
    if torch.is_grad_enabled() and any(layer.requires_grad for layer in layers):
        raise NotImplementedError(
            f"{qualified_name(op)}: {name} requires a gradient, but this op has none for it; detach it"
        )


def promised_for(op: OpOverload, arguments: dict[str, Any]) -> Any:
    """What the results must be like. It checks the arguments, as one sample has them."""
    with outside_transforms(), disable_modes():
        return promised_results(op, (), arguments)


def by_its_parts(record: Record, arguments: dict[str, Any]) -> Any:
    """The rule for a composition that writes to none of its own tensors."""
    return composition_of(record.op)(*arguments.values())


def _made_like(like: Tensor, t: Tensor) -> Tensor:
    return (t.contiguous() if like.is_contiguous() else t).to(like.dtype)


def by_reference(record: Record, arguments: dict[str, Any], promised: Any) -> Any:
    if isinstance(record, UserRecord):
        raise NotImplementedError(
            f"brotensor::{record.name}: under torch.func, an op of your own has first gradients only"
        )
    with disable_autocast():
        results = reference_of(record.name)(**arguments)
    return tree_map(_made_like, promised, results if type(promised) is not list else list(results))
