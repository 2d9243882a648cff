"""Writes docs/support.md from the ops' records, and from the reports of the hardware that has run them."""

import json
from pathlib import Path

import torch

from brotensor_torch._runtime.records import ATEN, OURS, RECORDS, Record, UserRecord

from .gpu_report import published

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/support.md"

INTRODUCTION = """\
# Support matrix

`make docs` generates this page. Every op takes float32, float16 and bfloat16 on every back end.

The columns CPU and GPU say whose kernels compute the forward, which a test checks with the profiler. With "both", ours and ATen's
each take some of the calls, or a part of each. A composition is made of other ops. The next two columns say how far that has been tried on a GPU:

| word | meaning |
|---|---|
| run | The op's whole table has passed on such a GPU. |
| failed | It has not, in the latest report from one. |
| compiled, emulated | nvcc compiles our kernels without spills, and the table passes in the emulator. No GPU has run them. |
| checked, emulated | Our Metal source passes the clang checks, and each kernel passes through the real launcher on a mock. Apple's compiler has not seen it. |
| not run | The work is ATen's, and no GPU has run the op. |

[GPU kernels](internals/gpu.md#what-is-checked) says what those checks can and cannot show. The CPUs that have run the table are
[listed below](#hardware-that-has-run-the-table).

| op | CPU | GPU | CUDA | MPS | float64 on CPU | gradient | autocast |
|---|---|---|---|---|---|---|---|"""

KERNELS = {OURS: "ours", ATEN: "ATen's", OURS | ATEN: "both", None: "composition"}
WITHOUT_A_REPORT = {"cuda": "compiled, emulated", "mps": "checked, emulated"}


def _row(record: Record, reported: dict[tuple[str, str], str]) -> str:
    tried = [
        reported.get((device, record.name), "not run" if record.gpu == ATEN else otherwise)
        for device, otherwise in WITHOUT_A_REPORT.items()
    ]
    gradient = ", ".join(record.gradient.of) if record.gradient else "none"
    if record.gradient and record.gradient.twice:
        gradient += " (twice)"
    cells = [
        f"`{record.name}`",
        KERNELS[record.cpu],
        KERNELS[record.gpu],
        *tried,
        "yes" if torch.float64 in record.dtypes else "no",
        gradient,
        "casts" if record.autocast and record.autocast.arguments else "leaves alone",
    ]
    return f"| {' | '.join(cells)} |"


def page() -> str:
    reports = published.reports()
    reported = published.statuses(reports)
    public = [r for name, r in sorted(RECORDS.items()) if not name.startswith("_") and not isinstance(r, UserRecord)]
    runs = json.loads((ROOT / "docs/hardware.json").read_text(encoding="utf-8"))
    lines = [
        INTRODUCTION,
        *(_row(record, reported) for record in public),
        "\n## Hardware that has run the table\n\nFrom `docs/hardware.json`, and for GPUs `benchmarks/results`.\n",
        *(f"- {run['device']}: {run['hardware']}, with torch {run['torch']}." for run in runs),
        *published.outcomes(reports),
    ]
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
