"""Measures each op beside its peers. A ratio above 1 is in our favour."""

import argparse
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from tqdm import tqdm

from brotensor_torch._runtime.environment import environment
from brotensor_torch._testing.table import table

from . import attention, chain, finetuning, gpu, machines, mixers, models, ops, packed, patched
from .timing import OURS, Result

HEADER = (
    "| op | case | shape of | dtype | ours | fastest peer | speed-up (deciles) | of roofline |\n" + "|---" * 8 + "|"
)


def cases(device: torch.device) -> dict[str, Callable[[torch.device, int], Result]]:
    found: dict[str, Callable[[torch.device, int], Result]] = {}
    for entry in table().values():
        for case in entry.benchmarks:
            dtype = str(case.dtype).removeprefix("torch.")
            found[f"{entry.family} {entry.name} {ops.case_name(case)} {dtype}"] = functools.partial(
                ops.run, entry, case
            )
    return {
        **found,
        **attention.CASES,
        chain.NAME: chain.run,
        **models.CASES,
        **patched.CASES,
        **mixers.CASES,
        **finetuning.CASES,
        **(gpu.RUNS if device.type != "cpu" else packed.CASES),
    }


def duration(seconds: float) -> str:
    if seconds >= 0.9995:
        return f"{seconds:.3g} s"
    return f"{seconds * 1e3:.3g} ms" if seconds >= 0.9995e-3 else f"{seconds * 1e6:.3g} µs"


def row(r: Result) -> str:
    ratio = f"{r.ratio:.2f}× ({r.spread[0]:.2f}–{r.spread[1]:.2f})"
    cells = [
        r.op,
        r.case,
        r.model,
        r.dtype,
        duration(r.seconds[OURS]),
        f"{r.peer}, {duration(r.seconds[r.peer])}",
        ratio,
    ]
    return f"| {' | '.join(cells)} | {f'{r.roofline_share:.0%}' if r.roofline_share else 'n/a'} |"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose name holds all of these")
    parser.add_argument("--family", help="run only this family's cases")
    parser.add_argument("--list", action="store_true", help="print the cases' names instead")
    parser.add_argument("--device", default="cpu", type=torch.device, help="(default: %(default)s)")
    parser.add_argument("--threads", type=int, default=2, help="(default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=15, help="(default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    machines.add_option(parser)
    args = parser.parse_args(argv)
    chosen = {
        name: run
        for name, run in cases(args.device).items()
        if all(word in name for word in args.words) and args.family in (None, name.split()[0])
    }
    if not chosen:
        parser.error("no case matches; --list shows them all")
    if args.rounds < 2 or args.threads < 1:
        parser.error(f"--rounds must be at least 2 and --threads at least 1, got {args.rounds} and {args.threads}")
    if args.json and (args.list or args.json.is_dir() or not args.json.parent.is_dir()):
        parser.error(f"--json must be a file in a folder that exists, and needs a run, got {args.json}")
    if args.machine and (args.list or args.device.type != "cpu"):
        parser.error("--machine needs a run on the CPU; a GPU's figures come from `make gpu-report`")
    if args.list:
        print(*chosen, sep="\n")
        return

    os.environ["BROTENSOR_STRICT"] = "1"
    torch.set_num_threads(args.threads)
    about = environment()
    print(*(f"{key}: {value}" for key, value in about.items()), "", HEADER, sep="\n")
    measured, failed = [], []
    for name, run in (progress := tqdm(chosen.items(), leave=False, disable=None)):
        progress.set_description(name[:50])
        try:
            measured.append(run(args.device, args.rounds))
        except (AssertionError, OSError) as error:
            failed.append(f"{name}: {error}")
            continue
        progress.write(row(measured[-1]))
        machines.publish(args.machine, "cases", [dataclasses.asdict(measured[-1])])
        if args.json:
            report = {"environment": about, "device": str(args.device), "results": [*map(dataclasses.asdict, measured)]}
            args.json.write_text(json.dumps(report, indent=1), encoding="utf-8")
    if failed:
        sys.exit("\n".join(["", "Not measured:", *failed]))


if __name__ == "__main__":
    main()
