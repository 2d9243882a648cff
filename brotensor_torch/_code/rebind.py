"""Copies another library's function, with some of its globals replaced, and leaves the original alone.

A model's own code then goes on handling its caches and arguments, however those change from one release to the next.
"""

import inspect
import itertools
import sys
from collections.abc import Mapping
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from .source import function_in, names_in

_numbers = itertools.count()


def module_like(original: Mapping[str, Any], replacements: dict[str, Any]) -> ModuleType:
    """It is listed under a name of its own, because that is how torch.compile finds a function's globals."""
    module = ModuleType(f"{__name__}_{next(_numbers)}")
    vars(module).update({**original, **replacements, "__name__": module.__name__})
    sys.modules[module.__name__] = module
    return module


def _holds(cell: CellType, value: Any) -> bool:
    return cell != CellType() and cell.cell_contents is value


def _copy(function: Any, home: dict[str, Any], scope: dict[str, Any], codes: dict[CodeType, CodeType]) -> Any:
    """With `scope` in the place of the globals `home`, under all its decorators."""
    closure, inner = function.__closure__, getattr(function, "__wrapped__", None)
    if inner is not None:
        copied = _copy(inner, home, scope, codes)
        if function.__globals__["__name__"].startswith("kernels."):
            return copied  # this decorator prepares for functions that `function_in` has unwrapped
        closure = tuple(CellType(copied) if _holds(cell, inner) else cell for cell in closure)
    # torch.compile keeps its graphs on the code object, so that is copied too.
    code = codes.get(function.__code__, function.__code__).replace()
    names = scope if function.__globals__ is home else function.__globals__
    new = FunctionType(code, names, function.__name__, function.__defaults__, closure)
    new.__kwdefaults__, new.__annotations__ = function.__kwdefaults__, function.__annotations__
    vars(new).update(vars(function) | ({} if inner is None else {"__wrapped__": copied}))
    return new


def _can_copy(function: Any) -> bool:
    if not isinstance(function, FunctionType):
        return False
    inner = getattr(function, "__wrapped__", None)
    return inner is None or (any(_holds(cell, inner) for cell in function.__closure__ or ()) and _can_copy(inner))


def _callees(caller: Any, home: dict[str, Any]) -> dict[str, Any]:
    """The functions of its own module that it calls."""
    named = {name: function_in(home.get(name), name) for name in names_in(inspect.unwrap(caller))}
    return {name: f for name, f in named.items() if _can_copy(f) and inspect.unwrap(f).__globals__ is home}


def names_reached(function: Any) -> set[str]:
    """The globals that `rebind` can replace: those that it uses, itself or through the functions of its module."""
    if not _can_copy(function):
        return set()
    home, waiting, seen = inspect.unwrap(function).__globals__, [function], set[str]()
    while waiting:
        caller = waiting.pop()
        waiting += [callee for name, callee in _callees(caller, home).items() if name not in seen]
        seen |= names_in(inspect.unwrap(caller))
    return seen & home.keys()


def rebind(function: Any, replacements: dict[str, Any], codes: dict[CodeType, CodeType] | None = None) -> Any:
    """The copy, which calls copies of its module's other functions. `codes` has new code for some, by their old."""
    if not _can_copy(function):
        return function
    home = inspect.unwrap(function).__globals__
    scope, done = vars(module_like(home, replacements)), set(replacements)

    def follow(caller: Any) -> Any:
        for name, callee in _callees(caller, home).items():
            if name not in done:
                done.add(name)
                scope[name] = follow(callee)
        return _copy(caller, home, scope, codes or {})

    return follow(function)
