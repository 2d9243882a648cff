"""Hands calls with DTensors to `distributed`, without importing it or torch's DTensor, which takes a second.

The ops are enrolled when something else imports DTensor. A call is met before autograd records it: in front of its
formula or its composition. One that wants no gradient is met where torch would look for a sharding strategy.
"""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch._ops import OpOverload

from .imports import after_import

_MODULE = "torch.distributed.tensor"

_library = torch.library.Library("brotensor", "FRAGMENT")
_dtensor: type | None = None


def holds_dtensor(args: tuple[Any, ...]) -> bool:
    return _dtensor is not None and _dtensor in map(type, args)


def call_sharded(op: OpOverload, args: Any, kwargs: Any) -> Any:
    from .sharding.call import call

    return call(op, args, kwargs)


def _below_autograd(cls: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        return call_sharded(op, args, kwargs)


def enrol(ops: Iterable[OpOverload]) -> None:
    """From now on, or from when DTensor is imported, these ops follow their rules, or refuse for lack of one."""
    waiting = list(ops)

    def register() -> None:
        global _dtensor
        _dtensor = sys.modules[_MODULE].DTensor
        for op in waiting:
            torch.library.register_torch_dispatch(op, _dtensor, _below_autograd, lib=_library)

    after_import(_MODULE, register)


class Formulas(torch.library.Library):
    """The library of the gradient formulas. None meets a DTensor: it runs on each rank's shards instead."""

    def impl(self, op_name: Any, fn: Callable[..., Any], *rest: Any, **options: Any) -> None:
        name, _, overload = (op_name if isinstance(op_name, str) else op_name.name()).split("::")[-1].partition(".")
        op = getattr(getattr(torch.ops.brotensor, name), overload or "default")
        first = 1 if options.get("with_keyset") else 0

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if holds_dtensor(args):
                return call_sharded(op, args[first:], kwargs)
            return fn(*args, **kwargs)

        super().impl(op_name, kernel, *rest, **options)
