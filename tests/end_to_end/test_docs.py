"""The manual's examples run, its links lead somewhere, and what is generated is current."""

import re

import pytest

from tests.support.processes import LOOPBACK, ROOT, python
from tools import charts, support_matrix

PAGES = {path: path.read_text(encoding="utf-8") for path in sorted([ROOT / "README.md", *ROOT.glob("docs/**/*.md")])}


def examples(page):
    if page.parent.name == "reference":
        return ""  # its blocks are signatures
    return "\n".join(re.findall(r"^```python\n(.*?)^```", PAGES[page], re.S | re.M))


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_in_order_in_a_new_process(page, tmp_path, empty_cache, request):
    code = examples(page)
    if "SmolLM2" in code:
        request.getfixturevalue("smollm2")
    if '"model.gguf"' in code:
        (tmp_path / "model.gguf").symlink_to(request.getfixturevalue("packed")[0])
    printed = python(f"import os; os.chdir({str(tmp_path)!r})\n{code}\nprint('done')", GLOO_SOCKET_IFNAME=LOOPBACK)
    shown = re.search(r"^```text\n(swapped.*?)^```", PAGES[page], re.S | re.M)
    assert printed[-1] == "done" and (not shown or printed[:-1] == shown[1].split())


def anchors(text):
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in re.findall(r"^#+ (.*)", text, re.M)}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    prose = re.sub(r"```.*?```|`[^`]*`", "", PAGES[page], flags=re.S)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = (page.parent / path).resolve() if path else page.resolve()
        assert target.exists() and (not anchor or anchor in anchors(target.read_text(encoding="utf-8"))), (path, anchor)


def test_the_readme_lists_every_page():
    listed = [*ROOT.glob("docs/*.md"), *ROOT.glob("docs/internals/*.md"), ROOT / "docs/reference/README.md"]
    assert all(f"({page.relative_to(ROOT)})" in PAGES[ROOT / "README.md"] for page in listed)


def test_the_charts_are_current():
    for path, (_, rows) in charts.charts().items():
        assert rows and charts.stamp(rows) in path.read_text(encoding="utf-8"), "run `make docs`"


def test_the_support_matrix_is_current():
    assert support_matrix.PAGE.read_text(encoding="utf-8") == support_matrix.page(), "run `make docs`"
