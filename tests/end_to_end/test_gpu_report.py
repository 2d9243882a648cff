"""`make gpu-report`, with the emulator as its device."""

import json
import os
import subprocess
import sys
import time

import pytest
import torch

from benchmarks import gpu
from brotensor_torch._runtime.records import RECORDS
from brotensor_torch._testing import compare as _compare
from brotensor_torch._testing.table import table
from tests.support.backends import AS_CUDA, EMULATED, internal
from tests.support.processes import ROOT, run
from tools import performance, support_matrix
from tools.gpu_report import decoder, published
from tools.gpu_report.pool import Pool
from tools.gpu_report.report import Report

# In a worker, one op crashes and another hangs beside a process that it has started.
FAULTS = """
import os, subprocess, sys, time

if "tools.gpu_report.worker" in sys.orig_argv:
    from brotensor_torch._testing import compare as _compare

    def check_entry(entry, *rest, real=_compare.check_entry, **options):
        if entry.name == "rms_norm":
            os.abort()
        if entry.name == "add_rms_norm":
            child = subprocess.Popen(["sleep", "1000"])
            with open(os.environ["STARTED"], "w") as file:
                print(os.getpid(), child.pid, file=file)
            time.sleep(1000)
        return real(entry, *rest, **options)

    _compare.check_entry = check_entry
"""


@pytest.fixture
def with_faults(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(FAULTS)
    variables = os.environ | {"PYTHONPATH": f"{tmp_path}{os.pathsep}{ROOT}", "STARTED": str(tmp_path / "started")}

    def start(minutes):
        options = ["--device=emulator", "--stage=ops", "--family=norm", "--workers=1", f"--minutes={minutes}"]
        command = [sys.executable, "-m", "tools.gpu_report", *options, f"--out={tmp_path}"]
        return subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.DEVNULL)

    return start


def wait_until(condition):
    for _ in range(1200):
        if condition():
            return
        time.sleep(0.1)
    pytest.fail("it did not happen in two minutes")


def have_ended(listing):
    states = subprocess.run(["ps", "-o", "stat=", "-p", ",".join(listing.read_text().split())], capture_output=True)
    return all(state.startswith(b"Z") for state in states.stdout.split())


def statuses(folder):
    return {name: r["status"] for name, r in json.loads((folder / "report.json").read_bytes())["stages"]["ops"].items()}


@pytest.mark.slow
def test_a_crash_and_a_hang_cost_one_op_each(with_faults, tmp_path):
    assert with_faults(minutes=4).wait() == 1
    expected = {name: "passed" for name, entry in table().items() if entry.family == "norm"}
    assert statuses(tmp_path) == expected | {"rms_norm": "crashed", "add_rms_norm": "timed out"}
    text = (tmp_path / "report.txt").read_text()
    assert "rms_norm: the process ended with signal SIGABRT" in text and "in check_entry" in text
    assert have_ended(tmp_path / "started")


def test_a_killed_run_leaves_its_results_so_far_and_no_process(with_faults, tmp_path):
    started = tmp_path / "started"
    with with_faults(minutes=60) as process:
        wait_until(lambda: process.poll() is not None or (started.exists() and started.read_text()))
        process.kill()
    assert statuses(tmp_path).items() >= {("rms_norm", "crashed"), ("add_rms_norm", "not run")}
    wait_until(lambda: have_ended(started))


def test_the_pool_goes_on_after_each_kind_of_failure():
    worker = """if True:
        import json, os, sys, time
        for line in sys.stdin:
            exec(json.loads(line)["name"])
            print('@gpu-report {"status": "passed"}', flush=True)
    """
    names = ["print('last words', flush=True); os._exit(3)", "time.sleep(1000)", "pass"]
    pool, found = Pool([sys.executable, "-c", worker], dict(os.environ), lambda _: None), {}
    try:
        pool.run("ops", names, found.update, workers=1, deadline=time.monotonic() + 600, job_seconds=2)
        pool.run("ops", ["too late"], found.update, workers=1, deadline=time.monotonic(), job_seconds=2)
    finally:
        pool.close()
    assert [result["status"] for result in found.values()] == ["crashed", "timed out", "passed", "not run"]
    assert found[names[0]]["log"] == "last words\n"


def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    done = run("-m", "tools.gpu_report", "--device=cuda", f"--out={tmp_path / 'out'}", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "torch sees no cuda GPU" in done.stderr and not (tmp_path / "out").exists()


def test_part_of_a_run_adds_to_the_report_of_the_same_sources(tmp_path):
    for sources, op in (("old", "gelu"), ("new", "relu"), ("new", "silu")):
        Report(tmp_path, {"sources": sources}, "2026-01-01").record("ops", {op: {"status": "passed"}})
    assert statuses(tmp_path) == {"relu": "passed", "silu": "passed"}


def test_a_report_feeds_the_support_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr(published, "FOLDER", tmp_path)
    monkeypatch.setattr(support_matrix, "RECORDS", {name: RECORDS[name] for name in ("gelu", "relu", "silu")})
    report = Report(tmp_path, {"device": "cuda"}, "2026-01-02 03:04:05")
    report.update("environment", {"GPU": "Some card", "torch": "2.11.0"})
    report.record("ops", {"gelu": {"status": "passed"}, "relu": {"status": "crashed"}, "silu": {"status": "not run"}})
    seconds = {"brotensor": 1e-3, "eager": 3e-3}
    measured = {"op": "gelu", "case": "c", "model": "m", "seconds": seconds, "ratio": 3, "roofline_share": 0.5}
    report.record("benchmarks", {"gelu c": {"status": "passed", "data": measured}})

    page = support_matrix.page()
    cuda = {
        line.split("`")[1]: line.split(" | ")[3]
        for line in page.splitlines()
        if "checked, emulated |" in line[5:] and "`" in line
    }
    assert cuda == {"gelu": "run", "relu": "failed", "silu": "compiled, emulated"}
    assert (
        "### Some card, torch 2.11.0, 2026-01-02" in page
        and "| `gelu` | c | m | 1 ms | eager 3 ms | 3.00× | 50% |" in performance.page()
    )

    Report(tmp_path, {"device": "emulator"}, "").update("environment", {})
    with pytest.raises(ValueError, match="must be the report of a GPU, got one of the emulator"):
        published.reports()


def test_smollm2_generates_the_cpus_tokens_on_the_gpu_kernels(smollm2, monkeypatch):
    monkeypatch.setattr(decoder, "NEW_TOKENS", 3)
    internal.take_launched()
    assert decoder.compare("the examples' decoder", torch.device("cpu"), EMULATED.active).startswith("SmolLM2-135M")
    kernels = {name.partition("<")[0] for name in internal.take_launched()}
    assert kernels >= {"Embedding", "DenseRmsNorm", "LinearFewRows", "Append", "AttendTiled", "SampleInParts"}


@pytest.mark.parametrize("name", gpu.BY_NAME)
def test_a_gpu_benchmarks_peers_agree_at_the_small_size(name, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    with AS_CUDA[0].active():
        gpu.prepare(name, torch.device("cpu"), "small")


def test_comparisons_turn_tf32_off_and_then_back_on(monkeypatch):
    entry, seen = table()["gelu"], []
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    monkeypatch.setattr(_compare.Expected, "check_values", lambda *_: seen.append(torch.backends.cudnn.allow_tf32))
    _compare.check_sample(entry, {"x": torch.ones(2)}, torch.float32, on_gpu=False)
    assert seen == [False] and torch.backends.cudnn.allow_tf32
