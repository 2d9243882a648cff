"""The published figures, and the pages that are made from them."""

import re

import pytest
import torch

from benchmarks import machines, sweep
from tests.support.processes import ROOT
from tools import performance


def test_a_run_replaces_only_what_it_measured(tmp_path, monkeypatch):
    monkeypatch.setattr(machines, "FOLDER", tmp_path)
    machines.publish("mine", "sweep", [{"op": op, "fused": False, "ratios": {"a": 1.0, "b": 2.0}} for op in "xy"])
    machines.publish("mine", "sweep", [{"op": "x", "fused": False, "ratios": {"b": 3.14159}}])
    machines.publish("mine", "cases", [{"op": "x", "case": "c; peak of 1 MB"}, {"op": "x", "case": "d"}])
    machines.publish("mine", "cases", [{"op": "x", "case": "c; peak of 2 MB"}])
    mine = machines.machines()["mine"]
    assert [row["ratios"] for row in mine["sweep"]] == [{"a": 1.0, "b": 3.14}, {"a": 1.0, "b": 2.0}]
    assert [row["case"] for row in mine["cases"]] == ["c; peak of 2 MB", "d"]

    monkeypatch.setattr(torch, "get_num_threads", lambda: 99)
    with pytest.raises(SystemExit, match="choose another name"):
        machines.publish("mine", "cases", [{"op": "z"}])
    assert machines.machines()["mine"] == mine


def test_the_page_is_current():
    assert performance.PAGE.read_text(encoding="utf-8") == performance.page(), "run `make docs`"


def test_the_readmes_headline_is_the_pages():
    fused = next(ratios for title, ratios in performance.medians().items() if "fused" in title and "zen3" in title)
    large = sweep.Column("large", False, torch.float32)
    headline = re.findall(r"([\d.]+)× as fast", (ROOT / "README.md").read_text(encoding="utf-8"))
    assert headline == [f"{fused[column]:.2f}" for column in (large, large._replace(peer="compiled"))]
