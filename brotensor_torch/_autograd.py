"""The kernel that records an op's gradient formula.

It does what `torch.library.register_autograd`'s does, which reads the op's schema anew for each argument of each
call: for attention that took far longer than a small kernel.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload

_BELOW = torch._C._after_autograd_keyset


def needs_torchs_kernel(op: OpOverload) -> bool:
    """A `custom_op` has it already."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Autograd")


def recording_kernel(op: OpOverload, setup: Callable[..., None], formula: Callable[..., Any]) -> Callable[..., Any]:
    """For the Autograd key, with the key set. `setup` and `formula` are as torch has them.

    A list of tensors must be the op's only argument, or its only result.
    """
    schema, redispatch = op._schema, op._handle.redispatch_boxed
    defaults = tuple(argument.default_value for argument in schema.arguments if not argument.kwarg_only)
    keyword_defaults = {argument.name: argument.default_value for argument in schema.arguments if argument.kwarg_only}
    takes_list, returns_list = (
        any(str(part.type) == "List[Tensor]" for part in parts) for parts in (schema.arguments, schema.returns)
    )
    assert not (takes_list and len(schema.arguments) > 1) and not (returns_list and len(schema.returns) > 1)

    def below(keys: torch._C.DispatchKeySet, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return redispatch(keys & _BELOW, *args, **keywords)

    def forward(ctx: Any, call: tuple[Any, dict[str, Any]], *args: Any) -> Any:
        keys, keywords = call
        args = (list(args),) if takes_list else args
        output, inputs = below(keys, args, keywords), args + defaults[len(args) :]
        if keyword_defaults:
            setup(ctx=ctx, inputs=inputs, keyword_only_inputs=keyword_defaults | keywords, output=output)
        else:
            setup(ctx, inputs, output)
        return tuple(output) if returns_list else output

    def backward(ctx: Any, *grads: Any) -> tuple[Any, ...]:
        needs = ctx.needs_input_grad
        ctx.needs_input_grad = (list(needs[1:]),) if takes_list else needs[1:]
        try:
            found = formula(ctx, list(grads)) if returns_list else formula(ctx, *grads)
        finally:
            ctx.needs_input_grad = needs
        if takes_list:
            return None, *found[0]
        return (None, *found) if isinstance(found, tuple) else (None, found)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"brotensor_{op._opname}_", (torch.autograd.Function,), members)
    # Both of torch's Python wrappers only choose between styles of Function, or serve torch.func.
    function._backward_cls.apply, record = backward, super(torch.autograd.Function, function).apply

    def kernel(keys: torch._C.DispatchKeySet, *args: Any, **keywords: Any) -> Any:
        # The gate has seen to this, except on a device that it does not know.
        if not (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)):
            return below(keys, args, keywords)
        apply = function.apply if torch._C._are_functorch_transforms_active() else record
        output = apply((keys, keywords), *(args[0] if takes_list else args))
        return list(output) if returns_list else output

    return kernel
