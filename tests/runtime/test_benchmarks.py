"""The benchmark harness and the sweep."""

import dataclasses
import json

import pytest
import torch

from benchmarks import __main__ as benchmarks
from benchmarks import ops as benchmark_ops
from benchmarks import sweep
from brotensor_torch._testing.table import table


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


def test_the_sweep_prints_a_row_for_each_op_and_the_medians(capsys):
    threads = str(torch.get_num_threads())
    sweep.main(["clamp_", "swiglu", "--size", "small", "--rounds", "1", "--threads", threads])
    rows = [line.split("|")[1:-1] for line in capsys.readouterr().out.splitlines() if line.startswith("| ")][1:]
    filled = {name.strip(): sum(bool(cell.strip()) for cell in cells) for name, *cells in rows}
    assert filled == {"swiglu †": 4, "clamp_": 2, "median of 1 fused (†) ops": 4, "median of 1 other ops": 2}
