"""Hands calls with DTensors to `distributed`, without importing it or torch's DTensor, which takes a second.

The ops are enrolled when something else imports DTensor. A call is met before autograd records it: in front of its
formula or its composition. One that wants no gradient is met where torch would look for a sharding strategy.
"""

import sys
from collections.abc import Callable, Iterable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch._ops import OpOverload

_MODULE = "torch.distributed.tensor"

_library = torch.library.Library("brotensor", "FRAGMENT")
_waiting: list[OpOverload] = []
_dtensor: type | None = None


def holds_dtensor(args: tuple[Any, ...]) -> bool:
    return _dtensor is not None and _dtensor in map(type, args)


def call_sharded(op: OpOverload, args: Any, kwargs: Any) -> Any:
    from .distributed._call import call

    return call(op, args, kwargs)


def _below_autograd(cls: type, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    with torch.no_grad():
        return call_sharded(op, args, kwargs)


def enrol(ops: Iterable[OpOverload]) -> None:
    """From now on, or from when DTensor is imported, these ops follow their rules, or refuse for lack of one."""
    global _dtensor
    _waiting.extend(ops)
    _dtensor = getattr(sys.modules.get(_MODULE), "DTensor", None)
    if _dtensor is None and _watcher not in sys.meta_path:
        sys.meta_path.insert(0, _watcher)
    while _dtensor and _waiting:
        torch.library.register_torch_dispatch(_waiting.pop(), _dtensor, _below_autograd, lib=_library)


class _Watcher:
    """An import finder that lets the others find DTensor's module, and enrols the ops once it has run."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _MODULE:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (f.find_spec(name, path, target) for f in later if hasattr(f, "find_spec"))), None)
        if spec and spec.loader:
            run = spec.loader.exec_module

            def exec_module(module: ModuleType) -> None:
                run(module)
                enrol(())

            spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec


# It stays on the list: removing it would make an import in another thread skip a finder.
_watcher = _Watcher()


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
