"""Writes docs/reference.md from the docstrings of all that the package, `nn` and `optim` export.

Signatures are read from the source, because what Python prints for them differs from release to release.
"""

import ast
import functools
import inspect
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import brotensor_torch as bt
from brotensor_torch._runtime.library import all_ops

from . import markdown

PAGE = Path(__file__).resolve().parent.parent / "docs/reference.md"
WIDTH = 100

INTRODUCTION = """\
# Reference

`make docs` generates this page from the docstrings. Every name is in `brotensor_torch`, and `F` is
`torch.nn.functional`. An op's entry has its Python function, and then the schema of each overload in
`torch.ops.brotensor`. The [rules for all ops](ops.md#rules-for-all-ops) cover dtypes, layouts and errors, and the
[support matrix](support.md) says which arguments get gradients."""

Function = ast.FunctionDef


@dataclass(frozen=True)
class Section:
    title: str
    introduction: str
    members: dict[str, Any]


def _is_ours(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").partition(".")[0] == bt.__name__


def exports() -> dict[str, Any]:
    """By the name that a user writes after `brotensor_torch.`."""
    found = {}
    for prefix, module in (("", bt), ("nn.", bt.nn), ("optim.", bt.optim)):
        for name in sorted(getattr(module, "__all__", dir(module)), key=str.lower):
            if not name.startswith("_") and _is_ours(thing := getattr(module, name)):
                found[prefix + name] = thing
    return found


def sections() -> list[Section]:
    """One for each module of `ops`, whose docstring starts with its title, and three for the rest."""
    families: dict[str, Section] = {}
    rest = {"nn": Section("Modules", "", {}), "": Section("Models, files and the pack itself", "", {})}
    rest["optim"] = Section("Optimisers", inspect.cleandoc(bt.optim.__doc__ or ""), {})
    for name, thing in exports().items():
        if "." not in name and thing.__module__.startswith(f"{bt.__name__}.ops."):
            text = sys.modules[thing.__module__].__doc__ or thing.__module__.rpartition(".")[2].capitalize()
            title, _, introduction = inspect.cleandoc(text).partition("\n\n")
            families.setdefault(title, Section(title.rstrip("."), introduction, {})).members[name] = thing
        else:
            rest[name.rpartition(".")[0]].members[name] = thing
    return [*sorted(families.values(), key=lambda family: family.title.lower()), rest["nn"], rest["optim"], rest[""]]


@functools.cache
def _parsed(module: ModuleType) -> tuple[str, ast.Module]:
    source = inspect.getsource(module)
    return source, ast.parse(source)


def _definition(thing: Any) -> tuple[ModuleType, Any]:
    module = sys.modules[thing.__module__]
    found = [node for node in _parsed(module)[1].body if getattr(node, "name", None) == thing.__name__]
    return module, found[-1]  # after any overloads


def _alias(module: ModuleType, name: str) -> str:
    """What one of the package's own names for a type stands for. Any other name stands for itself."""
    for node in _parsed(module)[1].body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            bounds = [k.value for k in getattr(node.value, "keywords", ()) if k.arg == "bound"]  # of a TypeVar
            return _type(module, bounds[0] if bounds else node.value)
        if isinstance(node, ast.ImportFrom) and node.level and name in (alias.name for alias in node.names):
            package = (module.__package__ or "").rsplit(".", node.level - 1)[0]
            return _alias(sys.modules[".".join(filter(None, (package, node.module)))], name)
    return name


def _text(module: ModuleType, node: ast.expr) -> str:
    return " ".join((ast.get_source_segment(_parsed(module)[0], node) or "").split())


def _type(module: ModuleType, node: ast.expr) -> str:
    text = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else _text(module, node)
    return re.sub(r'(?<![\w."])[A-Z_]\w*', lambda name: _alias(module, name[0]), text)


def _parameter(module: ModuleType, name: str, annotation: ast.expr | None, default: ast.expr | None) -> str:
    typed = f"{name}: {_type(module, annotation)}" if annotation else name
    return f"{typed} = {_text(module, default)}" if default else typed


def _parameters(module: ModuleType, function: Function) -> list[str]:
    given = function.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    listed = [_parameter(module, a.arg, a.annotation, d) for a, d in zip(positional, defaults, strict=True)]
    if given.posonlyargs:
        listed.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        listed.append(f"*{given.vararg.arg if given.vararg else ''}")
    keywords = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    listed += [_parameter(module, a.arg, a.annotation, d) for a, d in keywords]
    return listed + ([f"**{given.kwarg.arg}"] if given.kwarg else [])


def _call(name: str, parameters: list[str], result: str = "") -> str:
    """On one line if it fits, and else on as few as it takes."""
    if len(line := f"{name}({', '.join(parameters)}){result}") <= WIDTH:
        return line
    lines = ["   "]
    for parameter in parameters:
        if lines[-1].strip() and len(lines[-1]) + len(parameter) + 2 > WIDTH:
            lines.append("   ")
        lines[-1] += f" {parameter},"
    return "\n".join([f"{name}(", *lines, f"){result}"])


def _signature(name: str, module: ModuleType, function: Function, bound: bool = False) -> str:
    result = f" -> {_type(module, function.returns)}" if function.returns else ""
    decorators = {ast.unparse(decorator) for decorator in function.decorator_list}
    if "property" in decorators:
        return name + result.replace(" ->", ":", 1)
    return _call(name, _parameters(module, function)[bound and "staticmethod" not in decorators :], result)


def _methods(cls: type) -> dict[str, tuple[ModuleType, Function]]:
    """Those that the package defines, in the class or in its bases."""
    found = {}
    for module, node in map(_definition, filter(_is_ours, reversed(cls.__mro__))):
        found |= {member.name: (module, member) for member in node.body if isinstance(member, Function)}
    return found


def _constructor(name: str, cls: type) -> str:
    if initialiser := _methods(cls).get("__init__"):
        return _call(name, _parameters(*initialiser)[1:])
    module, node = _definition(cls)
    fields = [member for member in node.body if isinstance(member, ast.AnnAssign)]
    listed = [_parameter(module, ast.unparse(field.target), field.annotation, field.value) for field in fields]
    if listed:
        return _call(name, listed)
    return f"class {name}({', '.join(_text(module, base) for base in node.bases if _text(module, base)[0] != '_')})"


def schemas(name: str) -> list[str]:
    """With each float in its shortest form. torch prints 1e-6 as 9.9999999999999995e-07."""
    found = []
    for op in all_ops():
        if op._opname == name:
            text = re.sub(r"(?<==)-?\d+(\.\d*(e[-+]\d+)?|e[-+]\d+)", lambda x: repr(float(x[0])), str(op._schema))
            head, arguments, result = re.fullmatch(r"(.*?)\((.*)\)( -> .*)", text).groups()  # type: ignore[union-attr]
            found.append(_call(head, re.split(r", (?=[A-Za-z*])", arguments), result))
    return found


def anchor(heading: str) -> str:
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def _docstring(name: str, node: Any, names: set[str]) -> Iterator[str]:
    if not (docstring := ast.get_docstring(node)):
        raise ValueError(f"brotensor_torch.{name} is public, so it needs a docstring")
    # A word such as `scale` may be the name of an argument here, and of an op elsewhere.
    own = {name} | {argument.arg for argument in ast.walk(node) if isinstance(argument, ast.arg)}
    targets = {short: full for full in names - own for short in (full, full.rpartition(".")[2])}
    return markdown.blocks(docstring, lambda code: anchor(targets[code]) if code in targets else None)


def entry(name: str, thing: Any, names: set[str]) -> Iterator[str]:
    module, node = _definition(thing)
    yield f"### `{name}`"
    if not inspect.isclass(thing):
        yield markdown.fenced(_signature(name, module, node), "py")
        yield from _docstring(name, node, names)
        if overloads := schemas(name):
            yield markdown.fenced("\n".join(overloads), "text")
        return
    yield markdown.fenced(_constructor(name, thing), "py")
    yield from _docstring(name, node, names)
    for method, (module, function) in _methods(thing).items():
        documented = ast.get_docstring(function)
        if not method.startswith("_") and (documented or method == "forward"):
            yield markdown.fenced(_signature(f"{thing.__name__}.{method}", module, function, bound=True), "py")
            yield from _docstring(name, function, names) if documented else ()


def page() -> str:
    found, names = sections(), set(exports())
    index = ["| topic | names |", "|---|---|"]
    for section in found:
        links = ", ".join(f"[`{name}`](#{anchor(name)})" for name in section.members)
        index.append(f"| [{markdown.escape(section.title)}](#{anchor(section.title)}) | {links} |")
    parts = [INTRODUCTION, "\n".join(index)]
    for section in found:
        parts += [f"## {markdown.escape(section.title)}", *markdown.blocks(section.introduction)]
        for name, thing in section.members.items():
            parts += entry(name, thing, names)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
