"""Hands calls with DTensors to `sharding`, without importing it or torch's DTensor, which takes a second.

A call is met before autograd records it: in front of its backward or its composition. One that wants no gradient is met
where torch would look for a sharding strategy.
"""

import sys
from typing import Any

import torch

from .imports import after_import
from .library import FRAGMENT
from .torch_private import OpOverload

_MODULE = "torch.distributed.tensor"

_dtensor: type | None = None


def holds_dtensor(args: tuple[Any, ...]) -> bool:
    return _dtensor is not None and _dtensor in map(type, args)


def call_sharded(op: OpOverload, args: Any, kwargs: Any) -> Any:
    from .sharding.call import call

    return call(op, args, kwargs)


def _below_autograd(cls: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        return call_sharded(op, args, kwargs)


def register(op: OpOverload) -> None:
    """From now on, or from when DTensor is imported, the op follows its rule, or refuses for lack of one."""

    def enrol() -> None:
        global _dtensor
        _dtensor = sys.modules[_MODULE].DTensor
        torch.library.register_torch_dispatch(op, _dtensor, _below_autograd, lib=FRAGMENT)

    after_import(_MODULE, enrol)
