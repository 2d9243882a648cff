"""Ops that are Python compositions of other ops.

A composition is one function, which checks its arguments with `Check` and calls ops. It serves every device, and run on
fake tensors it is the fake kernel. It gets all its arguments, and returns contiguous tensors that alias none of them.

With a plain `Gradient`, autograd and the compiler see through it, and it keeps what its parts keep. With a `Backward`
it is opaque: it stays one node, and saves only what that names.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .autograd import Saved, differentiate
from .dtensor import call_sharded, holds_dtensor
from .library import FRAGMENT, defaults_of, install_gate, op_named
from .records import Backward, composition_of


def register(name: str, function: Callable[..., Any], opaque: bool) -> Callable[..., Any]:
    """Returns the function that the kernel calls."""
    op = op_named(name)
    defaults = list(defaults_of(op).values())

    def call(*args: Any) -> Any:
        if holds_dtensor(args):
            return call_sharded(op, args, {})
        return function(*args, *defaults[len(args) :])

    if opaque:
        FRAGMENT.impl(op, call, "CompositeExplicitAutograd")
        torch.library.register_fake(op, call, lib=FRAGMENT)
        install_gate(op)
    else:
        FRAGMENT.impl(op, call, "CompositeImplicitAutograd")
    return call


def _run_again(saved: Saved, *grads: Tensor | None) -> dict[str, Tensor | None]:
    return differentiate(composition_of(saved.op), saved, grads)


def recompute(*of: str) -> Backward:
    """Saves only the inputs, and differentiates a second run of the composition."""
    return Backward(of, _run_again, saves="inputs", twice=True)
