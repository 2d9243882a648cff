"""The package's own command, the benchmark harness and the generated docs."""

import dataclasses
import json
import re

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import ops as benchmark_ops
from benchmarks import sweep
from brotensor_torch import __main__ as command
from brotensor_torch._testing import compare as _compare
from brotensor_torch._testing.table import table
from tools import support_matrix


def test_it_prints_the_build_and_the_back_ends(capsys):
    command.main([])
    assert re.search(
        r"torch +\d.*instruction set +\w.*CUDA +(not )?built.*MPS +(not )?built", capsys.readouterr().out, re.S
    )


def test_check_passes(capsys):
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


def test_a_benchmark_reports_its_peers(tmp_path, capsys):
    out, threads = tmp_path / "out.json", str(torch.get_num_threads())
    benchmarks.main(["decode", "256 keys", "--rounds", "2", "--threads", threads, "--json", str(out)])
    (result,) = json.loads(out.read_text())["results"]
    assert (
        set(result["seconds"]) == {"brotensor", "eager"}
        and result["spread"][0] <= result["ratio"] <= result["spread"][1]
    )
    assert "| flash_attention_decode |" in capsys.readouterr().out


def test_a_benchmark_refuses_a_peer_that_disagrees():
    entry = table()["swiglu"]
    case = dataclasses.replace(entry.benchmarks[0], eager=lambda x: x.chunk(2, -1)[0], compiled=False)
    with pytest.raises(AssertionError, match="eager disagrees"):
        benchmark_ops.run(entry, case, torch.device("cpu"), 2)


@pytest.mark.parametrize("entry", sweep.swept(), ids=lambda entry: entry.name)
def test_the_sweeps_peers_agree_at_the_small_size(entry):
    for call in (call for call in sweep.CALLS if call.size == "small"):
        found = sweep.prepare(entry, call, compiled=False)
        assert set(found) == {"brotensor", "eager"} or (call.backward and not found)


def test_the_sweep_tells_fused_ops_from_those_that_pytorch_has():
    fused = {name: sweep.is_fused(table()[name]) for name in ("swiglu", "gguf_embedding", "batch_norm", "adam_step")}
    assert fused == {"swiglu": True, "gguf_embedding": True, "batch_norm": False, "adam_step": False}


def test_the_sweep_prints_a_row_for_each_op_and_the_means(capsys):
    threads = str(torch.get_num_threads())
    sweep.main(["clamp_", "swiglu", "--size", "small", "--rounds", "1", "--threads", threads])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    filled = {name.strip(): sum(bool(cell.strip()) for cell in cells) for name, *cells in rows}
    assert filled == {"swiglu †": 4, "clamp_": 2, "median of 1 fused (†) ops": 4, "median of 1 other ops": 2}


def test_the_support_matrix_is_current():
    assert support_matrix.PAGE.read_text(encoding="utf-8") == support_matrix.page(), "run `make docs`"
