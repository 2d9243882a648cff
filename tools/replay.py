"""Records what the baseline kernels give for the op table's samples, and repeats those calls on another processor."""

import argparse
import functools
import itertools
import os
import sys
from pathlib import Path

import torch
from torch import Tensor

from brotensor_torch._testing.compare import Expected, describe, results
from brotensor_torch._testing.entry import Entry, Make, Sample, map_tensors
from brotensor_torch._testing.table import table
from brotensor_torch._testing.tolerance import assert_close

internal = torch.ops._brotensor


def record(entry: Entry) -> list[tuple[torch.dtype, Sample, list[Tensor]]]:
    internal.limit_instruction_set(0)
    internal.force_route("own")
    calls = []
    for dtype in entry.dtypes(on_gpu=False):
        # Float16 shares all its code with bfloat16 but the conversions.
        for sample in itertools.islice(entry.samples(Make(dtype)), entry.typical if dtype == torch.float16 else None):
            calls.append((dtype, sample, results(entry, entry.op, map_tensors(torch.clone, sample))))
    return calls


def replay(entry: Entry, dtype: torch.dtype, sample: Sample, expected: list[Tensor], route: str) -> None:
    internal.force_route(route)
    what = f"{entry.name}({describe(sample)}) by the {route} route"
    found = results(entry, entry.op, map_tensors(torch.clone, sample))

    def terms(index: int) -> Tensor:
        return Expected(entry, sample, dtype).terms[index]

    for i, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        # The baseline has rounded too.
        times = 1 + 2 * entry.roundings(sample) * (dtype.itemsize == 2)
        rounded_as = dtype if entry.roundings(sample) or not ours.is_floating_point() else ours.dtype
        # Both sides quantise activations alike, so only the blocks that a search picks need an op's own judge.
        if not (torch.equal(ours, theirs) or (ours.dtype == torch.uint8 and entry.judge(sample, ours, theirs))):
            assert_close(ours, theirs, what, rounded_as, times, functools.partial(terms, i))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("record", "replay"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("families", nargs="*")
    parser.add_argument("--expect", metavar="NAME", help="fail unless this instruction set is in use")
    parser.add_argument("--own", action="store_true", help="leave out ATen's routes")
    args = parser.parse_args()
    if unknown := set(args.families) - {entry.family for entry in table().values()}:
        parser.error(f"no family is named {', '.join(sorted(unknown))}")
    if args.expect not in (None, internal.instruction_set()):
        sys.exit(f"the instruction set is {internal.instruction_set()}, not {args.expect}")

    os.environ["BROTENSOR_STRICT"] = "1"
    args.folder.mkdir(parents=True, exist_ok=True)
    count, failures = 0, []
    for entry in table().values():
        path = args.folder / f"{entry.name}.pt"
        if entry.composed or (args.families and entry.family not in args.families):
            continue
        if args.action == "record":
            torch.save(record(entry), path)
        elif path.exists():
            for call in torch.load(path):
                for route in ("automatic", "own")[args.own or not entry.has_aten_route :]:
                    count += 1
                    try:
                        replay(entry, *call, route)
                    except AssertionError as error:
                        failures.append(error)
                        print(error, flush=True)
    if args.action == "replay":
        print(f"{internal.instruction_set()}: {count - len(failures)} of {count} calls agree with the baseline")
        sys.exit(bool(failures or not count))


if __name__ == "__main__":
    main()
