"""A function's syntax tree."""

import ast
import functools
import inspect
import textwrap
from types import CellType, CodeType, FunctionType
from typing import Any

# Their decorators rename arguments, checkpoint, document or offer other kernels. None changes what is computed.
_TRANSPARENT = "transformers.utils.", "transformers.integrations.", "transformers.modeling_layers", "kernels."


class Unreadable(Exception):
    """Says what keeps us from knowing what some code computes."""


def names_in(function: Any) -> set[str]:
    """The globals and attributes that its code mentions."""
    code = function if isinstance(function, CodeType) else getattr(function, "__code__", None)
    if code is None:
        return set()
    return set(code.co_names).union(*(names_in(inner) for inner in code.co_consts if isinstance(inner, CodeType)))


def function_in(value: Any, name: str) -> Any:
    """The `kernels` package turns a function into a torch module, whose forward closes over it."""
    cells = getattr(getattr(type(value), "forward", None), "__closure__", None) or ()
    held = (cell.cell_contents for cell in cells if cell != CellType())
    return next((inner for inner in held if isinstance(inner, FunctionType) and inner.__name__ == name), value)


def undecorated(function: Any) -> FunctionType:
    while isinstance(function, FunctionType) and hasattr(function, "__wrapped__"):
        if not function.__globals__.get("__name__", "").startswith(_TRANSPARENT):
            raise Unreadable(f"{function.__name__} has a decorator that we do not know")
        function = function.__wrapped__
    if not isinstance(function, FunctionType):
        raise Unreadable(f"it calls a {type(function).__name__}")
    return function


def compiled(tree: ast.FunctionDef, like: CodeType) -> CodeType:
    module = compile(ast.fix_missing_locations(ast.Module([tree], [])), like.co_filename, "exec", dont_inherit=True)
    return next(each for each in module.co_consts if isinstance(each, CodeType) and each.co_name == tree.name)


def _numbers_in(code: CodeType) -> list[Any]:
    return [value for value in code.co_consts if isinstance(value, int | float)]


@functools.cache
def _tree_of(code: CodeType, filename: str) -> ast.FunctionDef | None:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code))).body[0]
    except (OSError, SyntaxError):
        return None
    if not isinstance(tree, ast.FunctionDef) or code.co_freevars:
        return None
    ast.increment_lineno(tree, code.co_firstlineno - 1)
    tree.decorator_list = []
    again = compiled(tree, code)  # the file may have been edited since it was imported
    is_current = (again.co_names, again.co_varnames) == (code.co_names, code.co_varnames)
    return tree if is_current and _numbers_in(again) == _numbers_in(code) else None


def tree_of(function: FunctionType) -> ast.FunctionDef:
    """It is shared, so copy it before you change it."""
    if (tree := _tree_of(function.__code__, function.__code__.co_filename)) is None:
        raise Unreadable(f"the source of {function.__name__} is not at hand")
    return tree
