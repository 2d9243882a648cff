"""Writes docs/performance.md: the prose of tools/performance.md, with tables of the figures in benchmarks/results."""

import string
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks import sweep
from benchmarks.__main__ import HEADER, row
from benchmarks.machines import machines
from benchmarks.timing import Result

from .gpu_report import published

PAGE = Path(__file__).resolve().parent.parent / "docs/performance.md"
MODEL_OPS, DECODER_OPS = ("patch", "load_gguf"), ("generate", "decode")


def _folded(summary: str, table: str) -> str:
    return f"<details><summary>{summary}</summary>\n\n{table}\n\n</details>"


def _cases(chosen: Callable[[str], bool]) -> dict[str, str]:
    """A table for each machine that has any of the chosen ops."""
    found = {name: [Result(**r) for r in machine["cases"] if chosen(r["op"])] for name, machine in machines().items()}
    return {name: "\n".join([HEADER, *map(row, results)]) for name, results in found.items() if results}


def _shown(ops: tuple[str, ...]) -> str:
    return "\n\n".join(f"On `{name}`:\n\n{table}" for name, table in _cases(ops.__contains__).items())


def _ratios(swept: dict[str, Any]) -> dict[sweep.Column, float]:
    return {column: swept["ratios"][str(column)] for column in sweep.COLUMNS if str(column) in swept["ratios"]}


def _sweep_table(title: str, rows: dict[str, dict[sweep.Column, float]]) -> str:
    columns = [column for column in sweep.COLUMNS if any(column in ratios for ratios in rows.values())]
    lines = [f"| {title} | {' | '.join(map(str, columns))} |", "|---" * (1 + len(columns)) + "|"]
    return "\n".join(lines + [sweep.row(name, ratios, columns) for name, ratios in rows.items()])


def medians() -> dict[str, dict[sweep.Column, float]]:
    """For each machine that has swept most of the ops."""
    found = {}
    for name, machine in machines().items():
        if 2 * len(machine["sweep"]) > len(sweep.swept()):
            for fused, kind in ((True, "fused (†)"), (False, "other")):
                rows = [_ratios(swept) for swept in machine["sweep"] if swept["fused"] == fused]
                found[f"{len(rows)} {kind} ops on `{name}`"] = sweep.medians(rows)
    return found


def page() -> str:
    listed = ["| machine | processor | torch | threads |", "|---" * 4 + "|"]
    sweeps = []
    for name, machine in machines().items():
        listed.append(f"| `{name}` | {machine['processor']} | {machine['torch']} | {machine['threads']} |")
        if rows := {f"{r['op']} †" if r["fused"] else r["op"]: _ratios(r) for r in machine["sweep"]}:
            sweeps.append(_folded(f"{len(rows)} ops on {name}", _sweep_table("op", rows)))
    others = _cases(lambda op: op not in MODEL_OPS + DECODER_OPS)
    template = string.Template(Path(__file__).with_suffix(".md").read_text(encoding="utf-8"))
    return template.substitute(
        machines="\n".join(listed + published.benchmarks(published.reports())),
        models=_shown(MODEL_OPS),
        decoder=_shown(DECODER_OPS),
        medians=_sweep_table("median of", medians()),
        sweeps="\n\n".join(sweeps),
        cases="\n\n".join(_folded(f"On {name}", table) for name, table in others.items()),
    )


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
