"""The generated reference manual."""

import re

import pytest

import brotensor_torch as bt
from tools import op_reference


@pytest.fixture(scope="module")
def pages():
    return op_reference.pages()


def test_the_reference_is_current(pages):
    assert {path: path.read_text(encoding="utf-8") for path in op_reference.FOLDER.iterdir()} == pages, (
        "run `make docs`"
    )


def test_every_export_has_one_heading(pages):
    headings = re.findall(r"^### `(\w+)`", "\n".join(pages.values()), re.M)
    exported = [thing.__name__ for module in (bt, bt.nn, bt.optim) for thing in op_reference.exports(module)]
    assert sorted(headings) == sorted(exported) and {"rms_norm", "patch", "PackedLinear", "AdamW"} < set(headings)
