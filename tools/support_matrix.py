"""Writes docs/support.md from the dispatcher, the op table, what each op launches in the emulator, and GPUs' reports."""

import json
import re
from pathlib import Path

import torch

from brotensor_torch._testing.entry import Entry, Make
from brotensor_torch._testing.table import table

from .gpu_report import published

ROOT = Path(__file__).resolve().parent.parent
PAGE = ROOT / "docs/support.md"

INTRODUCTION = """\
# Support matrix

`make docs` generates this page. Every op takes float32, float16 and bfloat16 on every back end.

| word | meaning |
|---|---|
| run | The op's whole table has passed on that hardware. |
| failed | It has not, in the latest report from such a GPU. |
| compiled, emulated | nvcc compiles its kernels without spills, and the table passes in the emulator. No GPU has run them. |
| checked, emulated | Its Metal source passes the clang checks, and the table passes through the real launcher on a mock. Apple's compiler has not seen it. |
| ATen's | The op hands its work to torch's kernels for that device. No GPU has run that. |

[GPU kernels](gpu.md#what-is-checked) says what those checks can and cannot show.
"""


def emulated_kernels(entry: Entry) -> list[str]:
    from tests.support.backends import EMULATED, internal, route

    internal.take_launched()
    with EMULATED.active(), route("own"):
        for sample in entry.samples(Make(torch.float32)):
            leaves = entry.leaves(sample)
            outputs = entry.op(**sample)
            first = outputs[0] if isinstance(outputs, tuple | list) else outputs
            if leaves and first.is_floating_point():
                first.sum().backward()
    return sorted({re.sub(r"^(Pointwise\w*|Reduction)<|[<,>].*", "", name) for name in internal.take_launched()})


def page() -> str:
    reports = published.reports()
    on_gpus = published.statuses(reports)
    runs = json.loads((ROOT / "docs/hardware.json").read_text(encoding="utf-8"))
    lines = [
        INTRODUCTION,
        "| op | CPU | float64 on CPU | CUDA | MPS | gradient | autocast | GPU kernels |",
        "|---" * 8 + "|",
    ]
    for entry in sorted(table().values(), key=lambda entry: entry.name):
        if entry.name.startswith("_"):
            continue

        def has(key: str, entry: Entry = entry) -> bool:
            return torch._C._dispatch_has_kernel_for_dispatch_key(entry.op.name(), key)

        kernels = emulated_kernels(entry)
        gradient = ", ".join(entry.differentiable) + " (twice)" * entry.twice_differentiable
        cells = [
            f"`{entry.name}`",
            "run" if has("CPU") or entry.composed else "none",
            "yes" if entry.float64 else "no",
            on_gpus.get(("cuda", entry.name), "compiled, emulated" if kernels else "ATen's"),
            on_gpus.get(("mps", entry.name), "checked, emulated" if kernels else "ATen's"),
            gradient if has("Autograd") or entry.composed else "none",
            "casts" if has("AutocastCPU") else "leaves alone",
            ", ".join(kernels),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    lines += [
        "",
        "## Hardware that has run the table",
        "",
        "From `docs/hardware.json`, and for GPUs `benchmarks/results`.",
        "",
    ]
    lines += [f"- {run['device']}: {run['hardware']}, with torch {run['torch']}." for run in runs]
    return "\n".join([*lines, *published.sections(reports)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
