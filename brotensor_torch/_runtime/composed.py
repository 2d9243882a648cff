"""Declares ops that are Python compositions of other ops.

A composition is one function, which checks its arguments with `Check` and calls ops. It serves every device, and run on
fake tensors it is the fake kernel. It gets all its arguments, and returns contiguous tensors that alias none of them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.autograd import forward_ad

from .dtensor import call_sharded, holds_dtensor
from .library import _library, gradient, ops, refuse_gradient

Function = TypeVar("Function", bound=Callable[..., Any])

# Each composition, by its op's qualified name.
COMPOSITIONS: dict[str, Callable[..., Any]] = {}
_definitions: list[Any] = []  # torch holds a custom op only weakly


def install_gate(op: OpOverload) -> None:
    """Puts the C++ autograd gate in front of an op that `torch.library.custom_op` declared."""
    torch.ops._brotensor.install_gate(op.name())


def _enlist(schema: str, function: Callable[..., Any]) -> tuple[str, Callable[..., Any]]:
    """The op's name, and the function with the trailing defaults that the dispatcher drops."""
    parsed = torch._C.parse_schema(schema)
    defaults = [argument.default_value for argument in parsed.arguments]

    def call(*args: Any) -> Any:
        if holds_dtensor(args):
            return call_sharded(getattr(ops, parsed.name).default, args, {})
        return function(*args, *defaults[len(args) :])

    COMPOSITIONS[f"brotensor::{parsed.name}"] = call
    return parsed.name, call


def decomposed(schema: str) -> Callable[[Function], Function]:
    """An op that autograd and the compiler see through. It keeps what its parts keep."""

    def declare(function: Function) -> Function:
        name, call = _enlist(schema, function)

        def kernel(*args: Any) -> Any:
            if forward_ad._current_level >= 0:
                for argument, t in zip(getattr(ops, name).default._schema.arguments, args, strict=False):
                    if isinstance(t, Tensor) and forward_ad.unpack_dual(t).tangent is not None:
                        raise NotImplementedError(
                            f"brotensor::{name}: {argument.name} has a tangent, "
                            "but forward-mode differentiation is not supported"
                        )
            return call(*args)

        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        _library.impl(name, kernel, "CompositeImplicitAutograd")
        return function

    return declare


def opaque(schema: str) -> Callable[[Function], Function]:
    """An op that stays one node. Give it a formula with `gradient`, or with `recompute`."""

    def declare(function: Function) -> Function:
        name, call = _enlist(schema, function)
        definition = torch.library.custom_op(f"brotensor::{name}", call, mutates_args=(), schema=schema[len(name) :])
        definition.register_fake(call)
        _definitions.append(definition)
        install_gate(getattr(ops, name).default)
        return function

    return declare


def recompute(op: OpOverload, without: tuple[str, ...] = ()) -> None:
    """Gives an opaque op the formula that saves only its inputs, and differentiates a second run of the composition.

    The arguments named in `without` have no gradient.
    """
    names = [argument.name for argument in op._schema.arguments]

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        tensors = {name: t for name, t in zip(names, inputs, strict=True) if isinstance(t, Tensor)}
        refuse_gradient(op, **{name: t for name, t in tensors.items() if name in without})
        ctx.others = [None if name in tensors else value for name, value in zip(names, inputs, strict=True)]
        ctx.save_for_backward(*map(tensors.get, names))

    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        wanted, nested = [i for i, needed in enumerate(ctx.needs_input_grad) if needed], torch.is_grad_enabled()
        with torch.enable_grad(), torch._C._DisableAutocast():
            # A view for each argument keeps the gradients apart where one derives from another, or is another.
            args = [
                other if t is None else t.view_as(t) for t, other in zip(ctx.saved_tensors, ctx.others, strict=True)
            ]
            outputs = COMPOSITIONS[op.name()](*args)
            pairs = zip(outputs if isinstance(outputs, tuple) else (outputs,), grads, strict=True)
            outputs, upstream = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
            found = torch.autograd.grad(outputs, [args[i] for i in wanted], upstream, create_graph=nested)
        return tuple(map(dict(zip(wanted, found, strict=True)).get, range(len(ctx.needs_input_grad))))

    gradient(op, save, backward)
