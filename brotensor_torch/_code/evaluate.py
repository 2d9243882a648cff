"""Symbolic evaluation: runs a function's source on terms, and gives the term that it returns.

What is known, such as a constant or a tuple, is computed as Python would. A torch function and the tensor method of the
same name give the same term, and other Python functions are inlined. Anything that could have an effect beside the
result, such as a loop, an assignment to an attribute or an op in place, raises `Unreadable`. So unlike a trace, the
term holds for every input.
"""

import ast
import builtins
import functools
import inspect
import operator
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

from .source import Unreadable, function_in, tree_of, undecorated
from .terms import Bindings, Term, is_a, matches, terms_in

Scope = dict[str, Any]

_OPERATORS: dict[type, str] = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Pow: "pow"}
_OPERATORS |= {ast.FloorDiv: "floordiv", ast.Mod: "mod", ast.MatMult: "matmul", ast.USub: "neg", ast.Not: "not_"}
_OPERATORS |= {ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"}
_OPERATORS |= {ast.Is: "is_", ast.IsNot: "is_not", ast.In: "contains", ast.BitOr: "or_"}
_SYNONYMS = {"reshape": "view", "concat": "cat", "clip": "clamp", "div": "truediv", "type_as": "to", "type": "to"}
# The parameters after the first, in order, so that a term does not depend on which were given by keyword.
_PARAMETERS = {"softmax": "dim dtype", "sum": "dim keepdim", "topk": "k dim", "chunk": "chunks dim", "to": "dtype"}
_PARAMETERS |= {"clamp": "min max", "dropout": "p training", "linear": "weight bias", "unbind": "dim"}
_PARAMETERS |= {"split": "split_size dim", "unflatten": "dim sizes"}
_PURE_BUILTINS = frozenset(getattr(builtins, name) for name in ("len", "int", "float", "bool", "tuple", "min", "max"))
_MOST_BRANCHES, _DEEPEST_CALL = 32, 12


class Method(NamedTuple):
    function: Any
    owner: Any


def _is_known(value: Any) -> bool:
    return not terms_in(value)


def _frozen(value: Any) -> Any:
    """In a form that a term can hold."""
    if isinstance(value, dict):
        return Term("dict", *sorted((key, _frozen(each)) for key, each in value.items()))
    if isinstance(value, slice):
        return Term("slice", value.start, value.stop, value.step)
    return tuple(map(_frozen, value)) if type(value) in (list, tuple) else value


class Evaluator:
    """Subclasses say what the attributes and calls of their own terms mean."""

    def __init__(self) -> None:
        self._branches = self._depth = 0

    def evaluate(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return self.call(function, args, kwargs)
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
            raise Unreadable(f"its code would raise {error!r}") from None

    # What values do

    def apply(self, op: str, *args: Any) -> Any:
        return Term(op, *map(_frozen, args))

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Term):
            return Term("attribute", owner, name)
        return function_in(getattr(owner, name), name)

    def has_attribute(self, owner: Any, name: str) -> Any:
        return Term("hasattr", owner, name) if isinstance(owner, Term) else hasattr(owner, name)

    def is_none(self, value: Term) -> Any:
        return False if value.op == "input" else Term("is_", value, None)

    def global_value(self, name: str, scope: Scope) -> Any:
        if isinstance(scope.get(name, ...), int | float | str | None):
            raise Unreadable(f"it reads the global {name}, which may change")
        return function_in(scope[name], name) if name in scope else getattr(builtins, name)

    def operate(self, op: str, *operands: Any) -> Any:
        if op in ("is_", "is_not") and operands[1] is None:
            found = self.is_none(operands[0]) if isinstance(operands[0], Term) else operands[0] is None
            return found if op == "is_" else self.operate("not_", found)
        joins = op in ("add", "or_") and all(isinstance(each, tuple | dict) for each in operands)
        return getattr(operator, op)(*operands) if joins or _is_known(operands) else self.apply(op, *operands)

    def item(self, value: Any, index: Any) -> Any:
        if isinstance(value, Term) or not _is_known(_frozen(index).args if isinstance(index, slice) else index):
            return self.apply("getitem", Term("table") if isinstance(value, dict) else value, index)
        return value[index]

    def call(self, callee: Any, args: Sequence[Any], kwargs: Scope) -> Any:
        if isinstance(callee, Method):
            return self.call(callee.function, (callee.owner, *args), kwargs)
        if is_a(callee, "attribute"):
            return self.tensor_op(callee.args[1], (callee.args[0], *args), kwargs)
        if isinstance(callee, Term):
            return self.apply("call", callee, *args, *([kwargs] if kwargs else []))
        if callee is hasattr:
            return self.has_attribute(*args)
        if callee is getattr:
            found = len(args) == 2 or self.has_attribute(*args[:2])
            return args[2] if found is False else self._either(found, self.attribute(*args[:2]), args[-1])
        if isinstance(getattr(callee, "__self__", None), dict) and callee.__name__ == "get":
            return callee(*args)
        home = callee.__globals__["__name__"] if isinstance(callee, FunctionType) else getattr(callee, "__module__", "")
        if callee in _PURE_BUILTINS or home == "math":
            is_of_tuple = callee in (len, tuple) and isinstance(args[0], tuple)
            return callee(*args) if is_of_tuple or _is_known(tuple(args)) else self.apply(callee.__name__, *args)
        if (home or "").partition(".")[0] == "torch" and not isinstance(callee, type):
            return self.tensor_op(callee.__name__, args, kwargs)
        return self.inline(undecorated(callee), args, kwargs)

    def tensor_op(self, name: str, args: Sequence[Any], kwargs: Scope) -> Any:
        if name.endswith("_") or kwargs.get("inplace") or "out" in kwargs:
            raise Unreadable(f"it calls {name} in place")
        name, operands, kwargs = _SYNONYMS.get(name, name), list(args), dict(kwargs)
        if name == "contiguous":
            return operands[0]
        if name == "float":
            return self.apply("to", operands[0], torch.float32)
        if name == "size":
            shape = self.attribute(operands[0], "shape")
            return self.item(shape, operands[1]) if len(operands) > 1 else shape
        if name == "view" and len(operands) == 2 and isinstance(operands[1], tuple):
            operands[1:] = operands[1]
        operands += [kwargs.pop(each, None) for each in _PARAMETERS.get(name, "").split()[len(operands) - 1 :]]
        return self.apply(name, *operands, *([kwargs] if kwargs else []))

    def inline(self, function: FunctionType, args: Sequence[Any], kwargs: Scope) -> Any:
        if self._depth == _DEEPEST_CALL:
            raise Unreadable("its calls go too deep")
        arguments = _signature(function).bind(*args, **kwargs)
        arguments.apply_defaults()
        self._depth += 1
        result = self._run(tree_of(function).body, dict(arguments.arguments), function.__globals__)
        self._depth -= 1
        return result

    def _either(self, test: Any, if_true: Any, if_false: Any) -> Any:
        if not isinstance(test, Term):
            return if_true if test else if_false
        return if_true if _frozen(if_true) == _frozen(if_false) else self.apply("if", test, if_true, if_false)

    # Statements

    def _run(self, body: list[ast.stmt], local: Scope, scope: Scope) -> Any:
        for i, statement in enumerate(body):
            match statement:
                case ast.Return(value):
                    return value and self.expression(value, local, scope)
                case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value):
                    self._assign(target, self.expression(value, local, scope), local)
                case ast.AugAssign(ast.Name(name), op, value):
                    self._check_is_temporary(name, local)
                    local[name] = self.expression(ast.BinOp(ast.Name(name), op, value), local, scope)
                case ast.If(test, if_true, if_false):
                    rest, decided = body[i + 1 :], self.expression(test, local, scope)
                    if not isinstance(decided, Term):
                        return self._run((if_true if decided else if_false) + rest, local, scope)
                    self._branches += 1
                    if self._branches > _MOST_BRANCHES:
                        raise Unreadable("it has too many branches")
                    results = [self._run(branch + rest, dict(local), scope) for branch in (if_true, if_false)]
                    return self._either(decided, *results)
                case ast.Raise():
                    return Term("raise")
                case ast.Expr(ast.Constant()) | ast.Pass():
                    pass
                case _:
                    raise Unreadable(f"it runs `{ast.unparse(statement).splitlines()[0]:.60}`")
        return None

    def _check_is_temporary(self, name: str, local: Scope) -> None:
        """`+=` writes a tensor in place, which nothing else may then hold."""
        if isinstance(value := local[name], Term):
            is_new = value.op in ("add", "sub", "mul", "truediv", "matmul")
            is_new |= value.op == "getitem" and is_a(value.args[0], "topk")
            if not is_new or any(value in terms_in(_frozen(each)) for other, each in local.items() if other != name):
                raise Unreadable(f"it changes {name} in place")

    def _assign(self, target: ast.expr, value: Any, local: Scope) -> None:
        if isinstance(target, ast.Name):
            local[target.id] = value
            return
        if not isinstance(target, ast.Tuple):
            raise Unreadable(f"it assigns to {ast.unparse(target)}")
        count = len(target.elts)
        star = next((i for i, each in enumerate(target.elts) if isinstance(each, ast.Starred)), count)
        for i, each in enumerate(target.elts):
            if isinstance(each, ast.Starred):
                self._assign(each.value, self.item(value, slice(i, i + 1 - count or None)), local)
            else:
                self._assign(each, self.item(value, i if i < star else i - count), local)

    # Expressions

    def expression(self, node: ast.expr, local: Scope, scope: Scope) -> Any:
        def value(inner: ast.expr | None) -> Any:
            return inner and self.expression(inner, local, scope)

        def values(nodes: list[ast.expr]) -> tuple[Any, ...]:
            found: list[Any] = []
            for each in nodes:
                if not isinstance(each, ast.Starred):
                    found.append(value(each))
                else:
                    found += [Term("star", many)] if isinstance(many := value(each.value), Term) else many
            return tuple(found)

        match node:
            case ast.Constant(constant):
                return constant
            case ast.Name(name):
                return local[name] if name in local else self.global_value(name, scope)
            case ast.Attribute(owner, name):
                return self.attribute(value(owner), name)
            case ast.Tuple(items) | ast.List(items):
                return values(items)
            case ast.Slice(start, stop, step):
                return slice(value(start), value(stop), value(step))
            case ast.Subscript(owner, index):
                return self.item(value(owner), value(index))
            case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
                return self.operate(_OPERATORS[type(op)], value(operand))
            case ast.Compare(left, [ast.In()], [right]):
                return self.operate("contains", value(right), value(left))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]) if type(op) in _OPERATORS:
                return self.operate(_OPERATORS[type(op)], value(left), value(right))
            case ast.BoolOp(op, [first, *others]):
                rest = ast.BoolOp(op, others) if len(others) > 1 else others[0]
                both = (rest, first) if isinstance(op, ast.And) else (first, rest)
                return value(ast.IfExp(first, *both))
            case ast.IfExp(test, if_true, if_false):
                if isinstance(decided := value(test), Term):
                    return self._either(decided, value(if_true), value(if_false))
                return value(if_true if decided else if_false)
            case ast.Call(callee, args, keywords):
                kwargs: Scope = {}
                for keyword in keywords:
                    kwargs |= {keyword.arg: value(keyword.value)} if keyword.arg else value(keyword.value)
                return self.call(value(callee), values(args), kwargs)
        raise Unreadable(f"it computes `{ast.unparse(node):.60}`")


_signature = functools.cache(inspect.signature)
SELF = Term("self")


class ClassEvaluator(Evaluator):
    """For a method of `kind`, called on `SELF`, which stands for any instance. Its attributes are `member` terms."""

    def __init__(self, kind: type) -> None:
        super().__init__()
        self.kind = kind

    def attribute(self, owner: Any, name: str) -> Any:
        if owner is not SELF:
            return super().attribute(owner, name)
        found = inspect.getattr_static(self.kind, name, None)
        if isinstance(found, staticmethod):
            return found.__func__
        return Method(found, SELF) if isinstance(found, FunctionType) else Term("member", name)


class _PatternEvaluator(Evaluator):
    def global_value(self, name: str, scope: Scope) -> Any:
        return Term("variable", name) if name == name.upper() else ModuleType(name)

    def call(self, callee: Any, args: Sequence[Any], kwargs: Scope) -> Any:
        if isinstance(callee, ModuleType):
            return self.tensor_op(callee.__name__, args, kwargs)
        return super().call(callee, args, kwargs)


@functools.cache
def _pattern(text: str) -> Any:
    return _PatternEvaluator().expression(ast.parse(text, mode="eval").body, {}, {})


def match(text: str, value: Any, **bound: Any) -> Bindings | None:
    """The first match of a pattern, which is a Python expression: `NAME` is a variable, `_` is anything, and
    `name(...)` is a term."""
    return next(matches(_pattern(text), value, bound), None)
