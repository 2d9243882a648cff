"""Copies a function, with some of its expressions replaced by calls of functions that do the same."""

import ast
import copy
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

from .source import compiled, tree_of

# Gives what takes an expression's place, or None.
Rule = Callable[[ast.expr], ast.expr | None]


def member(node: ast.AST) -> str | None:
    """The name in `self.name`."""
    match node:
        case ast.Attribute(ast.Name("self"), name):
            return name
    return None


def call(function: str, *args: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function, ast.Load()), list(args), [])


def _reads(node: ast.AST, name: str) -> list[ast.Name]:
    """`name += x` reads it too."""
    changed = [each.target for each in ast.walk(node) if isinstance(each, ast.AugAssign)]
    named = [each for each in ast.walk(node) if isinstance(each, ast.Name) and each.id == name]
    return [each for each in named if not isinstance(each.ctx, ast.Store) or each in changed]


class _Replace(ast.NodeTransformer):
    """From the outside in, so that the largest pattern wins."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self.count = rule, 0

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.expr) and (new := self.rule(node)) is not None:
            self.count += 1
            node = ast.copy_location(new, node)
        return self.generic_visit(node)


def _substituted(first: ast.stmt, second: Any, function: ast.FunctionDef) -> tuple[Any, ast.expr] | None:
    """`t = a; y = f(t)` as `y = f(a)`, and the `a` in that, if nothing else reads this `t`."""
    match first, second:
        case ast.Assign([ast.Name(name)], value), ast.Assign([ast.Name()]) | ast.Return(ast.expr()):
            pass
        case _:
            return None
    second, value = copy.deepcopy(second), copy.deepcopy(value)
    is_dead = isinstance(second, ast.Return) or second.targets[0].id == name
    later = [each for each in _reads(function, name) if each.lineno > second.end_lineno]
    has_loops = any(isinstance(each, ast.For | ast.While) for each in ast.walk(function))
    if len(reads := _reads(second, name)) != 1 or not (is_dead or not (later or has_loops)):
        return None
    # `a` must still be computed once, and before any call that came after it.
    position = reads[0].lineno, reads[0].col_offset
    for node in ast.walk(second):
        is_earlier = isinstance(node, ast.Call) and (node.end_lineno or 0, node.end_col_offset or 0) <= position
        if is_earlier or isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.comprehension):
            return None
    return _Replace(lambda node: value if node is reads[0] else None).visit(second), value


def _join_temporaries(body: list[ast.stmt], rule: Rule, function: ast.FunctionDef) -> None:
    """Wherever that completes a pattern."""
    for i in reversed(range(len(body) - 1)):
        if joined := _substituted(body[i], body[i + 1], function):
            statement, value = joined
            holders = [node for node in ast.walk(statement) if node is not value and value in ast.walk(node)]
            patterns = [new for node in holders if isinstance(node, ast.expr) and (new := rule(node)) is not None]
            if any(value not in ast.walk(new) for new in patterns):  # it was taken apart
                body[i : i + 2] = [statement]


def rewritten(function: FunctionType, trial: Rule, rule: Rule) -> CodeType | None:
    """Its new code, or None if the rule applies nowhere. It raises `Unreadable`.

    `trial` is the same rule. It is asked about expressions that may stay, and `rule` only about the final ones.
    """
    original = tree_of(function)
    tree = copy.deepcopy(original)
    for node in list(ast.walk(tree)):
        if isinstance(node, ast.FunctionDef | ast.If):
            for body in (node.body, getattr(node, "orelse", [])):
                _join_temporaries(body, trial, original)
    (replace := _Replace(rule)).visit(tree)
    return compiled(tree, function.__code__) if replace.count else None
