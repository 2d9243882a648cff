"""`python -m brotensor_torch`."""

import re

import pytest

from brotensor_torch import __main__ as command
from brotensor_torch._testing import compare as _compare
from brotensor_torch._testing.table import table


def test_it_prints_the_build_and_the_back_ends(capsys):
    command.main([])
    assert re.search(
        r"torch +\d.*instruction set +\w.*CUDA +(not )?built.*MPS +(not )?built", capsys.readouterr().out, re.S
    )


def test_check_passes(capsys, monkeypatch):
    """On one op of each family. The table's own tests make the same comparisons for all."""
    chosen = {entry.family: entry for entry in table().values()}.values()
    monkeypatch.setattr(command, "table", lambda: {entry.name: entry for entry in chosen})
    with pytest.raises(SystemExit, match=r"^0$"):
        command.main(["check", "--device", "cpu"])
    assert capsys.readouterr().out.endswith(" 0 failed\n")


def test_check_names_a_mismatch_and_fails(capsys, monkeypatch):
    right = _compare.reference_of
    monkeypatch.setattr(command, "table", lambda: {"swiglu": table()["swiglu"]})
    monkeypatch.setattr(_compare, "reference_of", lambda name: lambda **sample: right(name)(**sample) * 1.0001)
    with pytest.raises(SystemExit, match=r"^1$"):
        command.main(["check", "--device", "cpu"])
    assert re.search(
        r"swiglu in torch.float32: swiglu\(x=float32\[2, 3, 19\].* element \d+ is", capsys.readouterr().out
    )


@pytest.mark.parametrize("device", ["tpu", "meta", "cuda:99"])
def test_check_refuses_a_device_that_it_cannot_check(capsys, device):
    with pytest.raises(SystemExit, match=r"^2$"):
        command.main(["check", "--device", device])
    assert device in capsys.readouterr().err
