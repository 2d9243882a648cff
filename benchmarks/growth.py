"""How an op's time and memory grow when its large case becomes ten times as large. It needs Linux and glibc.

The memory is the process's peak beyond the arguments, so it counts a kernel's scratch too. Where an op has a gradient,
the backward is included.
"""

import argparse
import ctypes
import os
import sys

import torch
from tqdm import tqdm

from brotensor_torch._testing.entry import Entry, Make, Size

from .ops import bound, with_backward
from .resident import forget_peak, resident_bytes
from .sweep import CPU, chosen_by
from .timing import OURS, seconds_per_call

# A quadratic step would give 100.
MOST_TIME, MOST_MEMORY = 20, 12
SIZES: tuple[Size, Size] = "large", "tenfold"
UNNOTICED_BYTES, CACHE_BYTES = 2 << 20, 128 << 20


def cost(entry: Entry, size: Size, ballast: torch.Tensor) -> tuple[float, int]:
    """Seconds and bytes. Writing the ballast empties the caches, which would hold only the smaller size."""
    case = entry.benchmarks[0]
    sample = case.sample(Make(torch.float32, size=size))
    call = bound(entry, entry.op, sample)
    if leaves := entry.leaves(sample):
        call = with_backward({OURS: call}, leaves, Make(torch.float32))[OURS]
    call()
    before, times = resident_bytes(), []
    forget_peak()
    for _ in range(2 if size == "tenfold" else 5):
        ballast.add_(1)
        times.append(seconds_per_call(call, 1, CPU))
    return min(times), max(resident_bytes("VmHWM") - before, UNNOTICED_BYTES)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.growth", description=__doc__)
    parser.add_argument("names", nargs="*", help="only these ops or families")
    chosen = chosen_by(parser, parser.parse_args(argv).names)
    os.environ["BROTENSOR_STRICT"] = "1"
    # M_MMAP_THRESHOLD: large blocks go back to the system when they are freed, at either size.
    ctypes.CDLL(None).mallopt(-3, 128 << 10)

    print("| op | time | memory |\n|---|---|---|")
    beyond, ballast = [], torch.ones(CACHE_BYTES // 4)
    for entry in (progress := tqdm(chosen, leave=False, disable=None)):
        (seconds, held), (more_seconds, more_held) = (cost(entry, size, ballast) for size in SIZES)
        progress.write(f"| {entry.name} | {more_seconds / seconds:.1f}× | {more_held / held:.1f}× |")
        if more_seconds > MOST_TIME * seconds or more_held > MOST_MEMORY * held:
            beyond.append(entry.name)
    if beyond:
        sys.exit(f"These grow faster than their job: {', '.join(beyond)}")


if __name__ == "__main__":
    main()
