"""Expressions, as the graph that a function computes, and patterns to match them with."""

import weakref
from collections.abc import Iterator
from typing import Any, ClassVar

Bindings = dict[str, Any]


class Term:
    """An operation on other terms, constants and tuples of those. Equal terms are the same object."""

    __slots__ = "__weakref__", "args", "op"
    op: str
    args: tuple[Any, ...]
    _made: ClassVar[weakref.WeakValueDictionary[Any, "Term"]] = weakref.WeakValueDictionary()

    def __new__(cls, op: str, *args: Any) -> "Term":
        key = op, args, tuple(map(type, args))  # since 1 == 1.0 == True
        if (term := cls._made.get(key)) is None:
            term = cls._made[key] = super().__new__(cls)
            term.op, term.args = op, args
        return term

    def __repr__(self) -> str:
        return f"{self.op}({', '.join(map(repr, self.args))})"


def is_a(value: Any, *ops: str) -> bool:
    return isinstance(value, Term) and value.op in ops


def terms_in(value: Any) -> list[Term]:
    """The term and all that it is made from, once each."""
    found: dict[Term, None] = {}
    waiting = [value]
    while waiting:
        if isinstance(each := waiting.pop(), tuple):
            waiting += each
        elif isinstance(each, Term) and each not in found:
            found[each] = None
            waiting += each.args
    return list(found)


def matches(pattern: Any, value: Any, bound: Bindings) -> Iterator[Bindings]:
    """Each way of giving the pattern's variables values. A sum or a product matches in either order."""
    if is_a(pattern, "variable"):
        name = pattern.args[0]
        if name == "_" or bound.get(name, value) == value:
            yield bound | {name: value}
    elif isinstance(pattern, Term):
        if is_a(value, pattern.op):
            yield from matches(pattern.args, value.args, bound)
            if pattern.op in ("add", "mul"):
                yield from matches(pattern.args, value.args[::-1], bound)
    elif isinstance(pattern, tuple) and pattern:
        if isinstance(value, tuple) and len(value) == len(pattern):
            for first in matches(pattern[0], value[0], bound):
                yield from matches(pattern[1:], value[1:], first)
    elif pattern == value:
        yield bound
