"""Writes docs/reference: a page for each family of ops, and three for the rest. griffe renders the docstrings."""

import inspect
import re
import shutil
from pathlib import Path
from types import ModuleType
from typing import Any

import griffe
import griffe2md

import brotensor_torch as bt

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "docs/reference"

INTRODUCTION = """\
# Reference

`make docs` generates these pages from the docstrings. Every name is in `brotensor_torch`, and `F` is
`torch.nn.functional`. Each op is also in `torch.ops.brotensor`, with the schema that `op_info` gives. The
[rules for all ops](../ops.md#rules-for-all-ops) cover dtypes, layouts and errors, and the
[support matrix](../support.md) says which arguments get gradients.

| page | names |
|---|---|
"""

OTHER_PAGES = {"nn": "Modules", "optimisers": "Optimisers", "models": "Models, files and the pack itself"}
STYLE: Any = {
    "heading_level": 3,
    "line_length": 100,
    "show_signature_annotations": True,
    "show_root_full_path": False,
    "show_root_members_full_path": False,
    "show_object_full_path": False,
    "show_if_no_docstring": False,
    "show_bases": False,
    "inherited_members": False,
    "summary": False,
}


def exports(module: ModuleType) -> list[Any]:
    """Its public functions and classes, by name."""
    names = sorted((name for name in getattr(module, "__all__", dir(module)) if name[0] != "_"), key=str.lower)
    things = (getattr(module, name) for name in names)
    return [thing for thing in things if getattr(thing, "__module__", "").startswith(bt.__name__)]


def _path(thing: Any) -> str:
    """Where it is defined. A function's `__module__` is the package."""
    module = thing.__globals__["__name__"] if inspect.isfunction(thing) else thing.__module__
    return f"{module}.{thing.__name__}"


def _contents() -> dict[str, dict[str, list[str]]]:
    """The paths on each page, by the module whose docstring heads them, if any does."""
    pages: dict[str, dict[str, list[str]]] = {}
    for module, page in ((bt, "models"), (bt.nn, "nn"), (bt.optim, "optimisers")):
        for thing in exports(module):
            home = (path := _path(thing)).rpartition(".")[0]
            if module is bt and home.startswith("brotensor_torch._ops."):
                pages.setdefault(home.split(".")[2], {}).setdefault(home, []).append(path)
            else:
                pages.setdefault(page, {}).setdefault(home if module is bt.optim else "", []).append(path)
    return dict(sorted(pages.items(), key=lambda item: (item[0] in OTHER_PAGES, item[0])))


def _entry(thing: Any) -> str:
    """Without the types that griffe2md repeats from the signature, or its links to headings that we lack."""
    text = griffe2md.render_object_docs(thing, STYLE, format_md=True).strip()
    text = re.sub(r" \(<code>.*?</code>\)|<code>.*?</code> – ", "", text)
    return re.sub(r"\[(\*\*.*?\*\*)\]\(#.*?\)", r"\1", text)


def pages() -> dict[Path, str]:
    package = griffe.load(bt.__name__, search_paths=[ROOT], docstring_parser="google", allow_inspection=False)

    def documented(path: str) -> Any:
        found = package[path.partition(".")[2]]
        if not found.docstring:
            raise ValueError(f"{path} is public, so it needs a docstring")
        return found

    texts, index = {}, INTRODUCTION
    for name, sections in _contents().items():
        title = OTHER_PAGES.get(name) or documented(f"brotensor_torch._ops.{name}").docstring.value.rstrip(".")
        parts, links = [f"# {title}"], []
        for module, paths in sorted(sections.items()):
            summary, _, introduction = documented(module).docstring.value.partition("\n\n") if module else ("", "", "")
            parts += [f"## {summary.rstrip('.')}" if len(sections) > 1 else "", introduction]
            parts += [_entry(documented(path)) for path in paths]
            links += [f"[`{member}`]({name}.md#{member.lower()})" for member in (p.rpartition(".")[2] for p in paths)]
        texts[FOLDER / f"{name}.md"] = "\n\n".join(filter(None, parts)) + "\n"
        index += f"| [{title}]({name}.md) | {', '.join(links)} |\n"
    return texts | {FOLDER / "README.md": index}


if __name__ == "__main__":
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")
