"""The kernel that records an op's gradient formula.

It does what `torch.library.register_autograd`'s does, which reads the op's schema anew for each argument of each
call: for attention that took far longer than a small kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload


def needs_torchs_kernel(op: OpOverload) -> bool:
    """A `custom_op` has it already, and only it unpacks lists of tensors."""
    kinds = (str(part.type) for part in (*op._schema.arguments, *op._schema.returns))
    has_lists = any("List" in kind and "Tensor" in kind for kind in kinds)
    return has_lists or torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def recording_kernel(op: OpOverload, setup: Callable[..., None], formula: Callable[..., Any]) -> Callable[..., Any]:
    """For the Autograd key, with the key set. `setup` and `formula` are as torch has them."""
    defaults = tuple(argument.default_value for argument in op._schema.arguments if not argument.kwarg_only)
    keyword_defaults = {
        argument.name: argument.default_value for argument in op._schema.arguments if argument.kwarg_only
    }

    def below(keys: torch._C.DispatchKeySet, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op.redispatch(keys & torch._C._after_autograd_keyset, *args, **keywords)

    def forward(ctx: Any, call: tuple[Any, dict[str, Any]], *args: Any) -> Any:
        keys, keywords = call
        output, inputs = below(keys, args, keywords), args + defaults[len(args) :]
        if keyword_defaults:
            setup(ctx=ctx, inputs=inputs, keyword_only_inputs=keyword_defaults | keywords, output=output)
        else:
            setup(ctx, inputs, output)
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

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **keywords: Any) -> Any:
        # The gate has seen to this, except on a device that it does not know.
        if torch.is_grad_enabled() and torch._C._any_requires_grad(*args):
            return function.apply((keys, keywords), *args)
        return below(keys, args, keywords)

    return kernel
