"""The kernel that records an op's gradient formula.

It does what `torch.library.register_autograd`'s does, which reads the op's schema anew for each argument of each
call: for attention that took far longer than a small kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_BELOW = torch._C._after_autograd_keyset
_COMPILED_FORMULA = "AutogradPrivateUse3"  # as in host/gate.h


def compiled_formula(op: OpOverload) -> Callable[..., Any] | None:
    """The kernel that records an op's formula, if that is in C++. It takes the key set first."""
    if not torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPILED_FORMULA):
        return None
    return torch.library.get_kernel(op, _COMPILED_FORMULA).call_boxed


def needs_torchs_kernel(op: OpOverload) -> bool:
    """A `custom_op` has it already."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def recording_kernel(op: OpOverload, setup: Callable[..., None], formula: Callable[..., Any]) -> Callable[..., Any]:
    """For the Autograd key, with the key set. `setup` and `formula` are as torch has them.

    The op must have no list of tensors, and no keyword-only argument.
    """
    schema, redispatch = op._schema, op._handle.redispatch_boxed
    assert not any(str(part.type) == "List[Tensor]" or part.kwarg_only for part in (*schema.arguments, *schema.returns))
    defaults = tuple(argument.default_value for argument in schema.arguments)

    def below(keys: torch._C.DispatchKeySet, args: tuple[Any, ...]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return redispatch(keys & _BELOW, *args)

    def forward(ctx: Any, keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        output = below(keys, args)
        setup(ctx, args + defaults[len(args) :], output)
        return output

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = needs[1:]
        try:
            found = formula(ctx, *grads)
        finally:
            ctx.needs_input_grad = needs
        return (None, *found) if isinstance(found, tuple) else (None, found)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"brotensor_{op._opname}_", (torch.autograd.Function,), members)

    def kernel(keys: torch._C.DispatchKeySet, *args: Any) -> Any:
        # The gate has seen to this, except on a device that it does not know.
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below(keys, args)
        return function.apply(keys, *args)

    return kernel
