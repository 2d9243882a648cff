"""Reads the reports that have been copied to benchmarks/results, for the support matrix and the performance page."""

import json
from pathlib import Path
from typing import Any

from benchmarks.__main__ import duration
from benchmarks.timing import OURS

from .report import NOT_RUN, PASSED, tally

FOLDER = Path(__file__).resolve().parents[2] / "benchmarks/results"


def reports() -> list[dict[str, Any]]:
    """The oldest first."""
    found = {path: json.loads(path.read_bytes()) for path in FOLDER.glob("*.json")}
    found = {path: report for path, report in found.items() if "stages" in report}  # the others are CPUs' figures
    for path, report in found.items():
        if (device := report["subject"]["device"]) not in ("cuda", "mps"):
            raise ValueError(f"{path} must be the report of a GPU, got one of the {device}")
    return sorted(found.values(), key=lambda report: report["date"])


def statuses(found: list[dict[str, Any]]) -> dict[tuple[str, str], str]:
    """For each kind of device and each op that has been tried on one, the latest outcome."""
    return {
        (report["subject"]["device"], op): "run" if result["status"] == PASSED else "failed"
        for report in found
        for op, result in report["stages"].get("ops", {}).items()
        if result["status"] != NOT_RUN
    }


def _row(measured: dict[str, Any]) -> str:
    seconds = dict(measured["seconds"])
    ours = duration(seconds.pop(OURS))
    peers = ", ".join(f"{name} {duration(time)}" for name, time in seconds.items())
    cells = [f"`{measured['op']}`", measured["case"], measured["model"], ours, peers, f"{measured['ratio']:.2f}×"]
    return f"| {' | '.join(cells)} | {measured['roofline_share']:.0%} |"


def _heading(report: dict[str, Any]) -> list[str]:
    about = report["environment"]
    return ["", f"### {about['GPU']}, torch {about['torch']}, {report['date'][:10]}", ""]


def outcomes(found: list[dict[str, Any]]) -> list[str]:
    """Lines of Markdown: how each report's stages went."""
    lines = []
    for report in found:
        lines += [*_heading(report), *(f"- {stage}: {tally(results)}" for stage, results in report["stages"].items())]
    return lines


def benchmarks(found: list[dict[str, Any]]) -> list[str]:
    """Lines of Markdown: each report's figures."""
    lines = []
    for report in found:
        if measured := [r["data"] for r in report["stages"].get("benchmarks", {}).values() if "data" in r]:
            lines += [*_heading(report), "In bfloat16, by [this method](internals/gpu.md#benchmarks).", ""]
            lines += ["| op | case | shape of | ours | peers | over the fastest | of roofline |", "|---" * 7 + "|"]
            lines += map(_row, measured)
    return lines
