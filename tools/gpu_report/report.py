"""The results of a run, as JSON and as text. Both files are whole after every result."""

import json
import threading
from collections import Counter
from pathlib import Path
from typing import Any

# A result has a "status", and may have "seconds", a "summary", a "log" and "data".
Result = dict[str, Any]

PASSED, NOT_RUN = "passed", "not run"
FAILURES = ("failed", "crashed", "timed out")


def tally(results: dict[str, Result]) -> str:
    counts = Counter(result["status"] for result in results.values())
    return ", ".join(f"{count} {status}" for status, count in counts.most_common()) or "nothing to do"


def _indented(text: str) -> str:
    return "".join(f"\n      {line[:400]}" for line in text.strip().splitlines())


class Report:
    """A run over part of the work keeps what an earlier one in that folder found for the same `subject`."""

    def __init__(self, folder: Path, subject: dict[str, str], date: str) -> None:
        self.json, self.text, self._lock = folder / "report.json", folder / "report.txt", threading.Lock()
        folder.mkdir(parents=True, exist_ok=True)
        earlier = json.loads(self.json.read_bytes()) if self.json.exists() else {}
        if earlier.get("subject") != subject:
            earlier = {"subject": subject, "environment": {}, "seconds": {}, "stages": {}}
        self.data: dict[str, Any] = earlier | {"date": date}

    def update(self, key: str, values: dict[str, Any]) -> None:
        with self._lock:
            self.data[key].update(values)
            self._write()

    def record(self, stage: str, results: dict[str, Result]) -> None:
        with self._lock:
            self.data["stages"].setdefault(stage, {}).update(results)
            self._write()

    def forget(self, stage: str) -> None:
        """For a stage whose failures have names of their own, which a run that passes would not replace."""
        self.data["stages"].get(stage, {}).clear()

    def _as_text(self) -> str:
        about = {"date": self.data["date"], **self.data["subject"], **self.data["environment"]}
        lines = [f"{key:<16} {value}" for key, value in about.items()]
        for stage, results in self.data["stages"].items():
            seconds = self.data["seconds"].get(stage)
            lines += ["", f"== {stage}: {tally(results)}" + (f", in {seconds:.0f} s" if seconds is not None else "")]
            for name, result in results.items():
                if result["status"] != PASSED or result.get("summary"):
                    summary = f": {result['summary']}" if result.get("summary") else ""
                    lines.append(f"  {result['status']:<9} {name}{summary}{_indented(result.get('log', ''))}")
        return "\n".join(lines) + "\n"

    def _write(self) -> None:
        for path, text in ((self.json, json.dumps(self.data, indent=1) + "\n"), (self.text, self._as_text())):
            (partial := path.with_suffix(".partial")).write_text(text, encoding="utf-8")
            partial.replace(path)
