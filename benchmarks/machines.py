"""The published figures: one file for each machine, in benchmarks/results. docs/performance.md is made from them."""

import argparse
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import torch

from brotensor_torch._runtime.environment import environment

FOLDER = Path(__file__).parent / "results"

# `processor`, `torch`, `threads`, and the rows of `cases` and of `sweep`.
Machine = dict[str, Any]


def add_option(parser: argparse.ArgumentParser) -> None:
    def name(text: str) -> str:
        if not text or Path(text).name != text:
            raise argparse.ArgumentTypeError(f"it must be a file's name, without a folder, got {text!r}")
        return text

    parser.add_argument("--machine", type=name, metavar="NAME", help="publish in benchmarks/results/NAME.json")


def machines() -> dict[str, Machine]:
    """The CPUs'. A GPU's file is a report of `make gpu-report`."""
    files = {path.stem: json.loads(path.read_bytes()) for path in sorted(FOLDER.glob("*.json"))}
    return {name: machine for name, machine in files.items() if "processor" in machine}


def write(name: str, machine: Machine) -> None:
    """With each row on a line, so that a diff shows which figures changed."""

    def text(value: Any) -> str:
        if isinstance(value, list) and value:
            return "[\n  " + ",\n  ".join(json.dumps(row, ensure_ascii=False) for row in value) + "\n ]"
        return json.dumps(value, ensure_ascii=False)

    fields = ",\n".join(f' "{key}": {text(value)}' for key, value in machine.items())
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(f"{{\n{fields}\n}}\n", encoding="utf-8")


def publish(name: str | None, kind: Literal["cases", "sweep"], rows: Iterable[dict[str, Any]]) -> None:
    """Each row takes the place of the machine's earlier one for that case. A sweep's replaces only its own columns."""
    if name is None:
        return
    about = environment()
    setting = {"torch": torch.__version__.partition("+")[0], "threads": torch.get_num_threads()}
    processor = f"{about['CPU'].rpartition(', ')[0]} ({about['instruction set']})"
    path = FOLDER / f"{name}.json"
    machine = (
        json.loads(path.read_bytes()) if path.exists() else {"processor": processor, "cases": [], "sweep": []} | setting
    )
    if (earlier := {key: machine.get(key) for key in setting}) != setting:
        raise SystemExit(f"--machine {name} has figures with {earlier}, got {setting}; choose another name")

    def case_of(row: dict[str, Any]) -> tuple[Any, ...]:
        # What follows a semicolon is measured too.
        return row["op"], row.get("case", "").partition("; ")[0], row.get("model"), row.get("dtype")

    by_case = {case_of(row): row for row in machine[kind]}
    for row in json.loads(json.dumps(list(rows)), parse_float=lambda text: float(f"{float(text):.3g}")):
        if kind == "sweep":
            row["ratios"] = by_case.get(case_of(row), {}).get("ratios", {}) | row["ratios"]
        by_case[case_of(row)] = row
    write(name, machine | {kind: list(by_case.values())})
