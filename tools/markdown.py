"""Turns a docstring into Markdown. Backticks mark code, as they do there; every other character stays text."""

import re
import textwrap
from collections.abc import Callable, Iterator

CODE = re.compile(r"(?<!`)(`+)(?!`)(.+?)(?<!`)\1(?!`)")
SECTION = re.compile(r"(Args|Attributes|Returns|Yields|Raises|Examples?|Notes?):")
LISTS = ("Args", "Attributes", "Raises")

Link = Callable[[str], str | None]


def escape(text: str) -> str:
    """An underscore inside a word starts no emphasis, so names stay easy to search for."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def inline(text: str, link: Link = lambda code: None) -> str:
    """One line. `link` gives the anchor that a piece of code names, if any."""
    text, parts, done = " ".join(text.split()), [], 0
    for code in CODE.finditer(text):
        anchor, before = link(code[2]), escape(text[done : code.start()])
        parts += [re.sub(r"!$", r"\\!", before), f"[{code[0]}](#{anchor})" if anchor else code[0]]
        done = code.end()
    line = "".join(parts) + escape(text[done:])
    return re.sub(r"^(\d+(?=[.)])|(?=[-+=]))", r"\1\\", line)  # or it could start a list


def fenced(text: str, language: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text}\n{fence}"


def _is_indented(line: str) -> bool:
    return line.startswith(" ") or not line


def _take(lines: list[str], wanted: Callable[[str], object]) -> list[str]:
    count = next((i for i, line in enumerate(lines) if not wanted(line)), len(lines))
    taken, lines[:count] = lines[:count], []
    return taken


def _dedented(lines: list[str]) -> str:
    return textwrap.dedent("\n".join(lines)).strip("\n")


def _entries(body: str, link: Link) -> Iterator[str]:
    for entry in re.split(r"\n+(?=\S)", body):
        named = re.fullmatch(r"([\w*]+): (.*)", " ".join(entry.split()))
        yield f"- `{named[1]}`: {inline(named[2], link)}" if named else f"- {inline(entry, link)}"


def blocks(docstring: str, link: Link = lambda code: None) -> Iterator[str]:
    """Paragraphs, Google's sections, lists with dashes, and code that is indented, fenced or a doctest."""
    lines = docstring.splitlines()
    while lines:
        if not lines[0]:
            del lines[0]
        elif section := SECTION.fullmatch(lines[0]):
            del lines[0]
            title, body = f"**{section[1]}:**", _dedented(_take(lines, _is_indented))
            if section[1] in LISTS:
                yield from (title, "\n".join(_entries(body, link)))
            elif section[1].startswith("Example"):
                yield from (title, fenced(body, "py"))
            else:
                yield f"{title} {inline(body, link)}"
        elif lines[0].startswith("```"):
            del lines[0]
            yield fenced("\n".join(_take(lines, lambda line: line != "```")), "py")
            del lines[:1]
        elif lines[0].startswith(">>> "):
            yield fenced("\n".join(_take(lines, bool)), "pycon")
        elif lines[0].startswith(" "):
            yield fenced(_dedented(_take(lines, _is_indented)), "py")
        elif lines[0].startswith("- "):
            items = re.split(r"(?m)^- ", "\n".join(_take(lines, bool)))[1:]
            yield "\n".join(f"- {inline(item, link)}" for item in items)
        else:
            yield inline(" ".join(_take(lines, lambda line: line and not SECTION.fullmatch(line))), link)
