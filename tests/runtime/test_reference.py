"""The generated op reference, and the Markdown that it makes of a docstring."""

import html
import re

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

import brotensor_torch as bt
from brotensor_torch._runtime.library import all_ops
from tools import markdown, op_reference

render = MarkdownIt("commonmark").enable(["table", "strikethrough"]).render


@pytest.fixture(scope="module")
def page():
    return op_reference.page()


def test_the_reference_is_current(page):
    assert op_reference.PAGE.read_text(encoding="utf-8") == page, "run `make docs`"


def test_it_holds_the_schema_of_every_public_op(page):
    text = re.sub(r",\n\)", ")", page).replace("\n    ", " ")
    shown = [torch._C.parse_schema(line) for line in re.findall(r"^brotensor::.*", text, re.M)]
    assert sorted(map(str, shown)) == sorted(str(op._schema) for op in all_ops() if not op._opname.startswith("_"))


def test_a_new_export_appears_by_itself(monkeypatch):
    monkeypatch.setattr(bt, "brand_new", bt.read_gguf, raising=False)
    assert (
        "```py\nbrand_new(path: str | os.PathLike[str], *, mmap: bool = True) -> GGUFFile\n```" in op_reference.page()
    )


def test_every_link_has_one_heading(page):
    anchors = [op_reference.anchor(heading) for heading in re.findall(r"^#+ (.*)", page, re.M)]
    assert len(set(anchors)) == len(anchors)
    assert set(re.findall(r"\]\(#(.*?)\)", page)) == set(anchors[1:])


@given(st.lists(st.sampled_from([*"*_[]()<>|&~$#!\\-+=.:; ab1", "**", "<b>", "&amp;", "[a](b)", "1. "]), min_size=1))
def test_text_stays_text(pieces):
    if text := " ".join("".join(pieces).split()):
        assert render(markdown.inline(text)) == f"<p>{html.escape(text, quote=False)}</p>\n"


def test_the_parts_of_a_docstring():
    docstring = """Is `a * b[0]`, a lone ` or\nx*y*z.\n\n    y = f(x)\n\nArgs:\n    x_: <one>\n        of `add`!\n\nReturns:\n    [B]."""
    blocks = markdown.blocks(docstring, lambda code: "add" if code == "add" else None)
    assert "".join(render("\n\n".join(blocks)).splitlines()) == (
        '<p>Is <code>a * b[0]</code>, a lone ` or x*y*z.</p><pre><code class="language-py">y = f(x)</code></pre>'
        '<p><strong>Args:</strong></p><ul><li><code>x_</code>: &lt;one&gt; of <a href="#add"><code>add</code></a>!</li></ul>'
        "<p><strong>Returns:</strong> [B].</p>"
    )
