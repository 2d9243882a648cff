"""Notices that somebody has replaced a function which a layer's forward runs, so that their version is kept."""

import functools
import inspect
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch.nn import Module

from .source import function_in, names_in

_CACHED = type(functools.cache(len))


class Binding(NamedTuple):
    """An attribute of a class or a Python module, and the function that it held."""

    owner: Any
    name: str
    function: Any

    def is_original(self, library: str) -> bool:
        """Whether the library, such as "transformers", defined the function and its decorators for this place."""
        is_method = isinstance(self.owner, type)
        function = function_in(self.function, self.name)
        if isinstance(function, Module):  # an activation that a library keeps as a global
            return type(function).__module__.partition(".")[0] in (library, "torch")
        # transformers decorates with the `kernels` package. A method under one of torch's decorators is a user's doing.
        packages = {library, "kernels"} if is_method else {library, "kernels", "torch"}
        while True:
            if isinstance(function, FunctionType):
                if function.__globals__.get("__name__", "").partition(".")[0] not in packages:
                    return False
            elif not isinstance(function, BuiltinFunctionType | _CACHED):
                return False
            if not hasattr(function, "__wrapped__"):
                break
            function = function.__wrapped__
        if isinstance(function, BuiltinFunctionType) and function.__name__ == f"_{self.name}":
            return True
        if is_method:
            return function.__qualname__ == f"{self.owner.__qualname__}.{self.name}"
        # Each of transformers' models has a file to itself, so a function from another's was put here by a user.
        home = function.__module__ or ""
        is_borrowed = home.startswith("transformers.models.") and home != self.owner.__name__
        return function.__name__ == self.name and not is_borrowed


def bindings_of(kind: type, method: str = "forward") -> list[Binding]:
    """The method, and what it calls among its class's methods, its module's functions and `F`'s, at any depth."""
    home, found = sys.modules.get(kind.__module__, sys), dict[tuple[Any, str], Binding]()

    def visit(owner: Any, name: str) -> None:
        if (owner, name) in found:
            return
        value = getattr(owner, name)
        found[owner, name] = Binding(owner, name, value)
        function = inspect.unwrap(function_in(value, name))
        if getattr(function, "__globals__", None) is not vars(home):
            return
        names = names_in(function)
        functional = [F] if "F" in names and vars(home).get("F") is F else []
        for inner in sorted(names):
            for place in (kind, home, *functional):
                if callable(callee := vars(place).get(inner)) and not isinstance(callee, type):
                    visit(place, inner)

    visit(kind, method)
    return list(found.values())


_KNOWN: dict[tuple[type, str], tuple[list[Binding], str | None]] = {}


def watched(kind: type, method: str = "forward") -> tuple[list[Binding], str | None]:
    """`bindings_of` and `changed_function`. They are found again only once a binding has changed."""
    known = _KNOWN.get((kind, method))
    if known is None or any(getattr(owner, name) is not function for owner, name, function in known[0]):
        bindings, library = bindings_of(kind, method), kind.__module__.partition(".")[0]
        changed = next((binding.name for binding in bindings if not binding.is_original(library)), None)
        known = _KNOWN[kind, method] = bindings, changed
    return known


def changed_function(kind: type, method: str = "forward") -> str | None:
    """The name of a function that the method runs and that is not its library's."""
    return watched(kind, method)[1]
