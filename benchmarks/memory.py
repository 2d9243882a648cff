"""The most memory that the tensors of one call hold at once, for an op and its peers."""

import argparse
from collections.abc import Callable
from itertools import accumulate

import torch

from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table

from .ops import bound


def peak_bytes(call: Callable[[], object], warm: bool = True) -> int:
    """Beyond the arguments, as torch's allocator sees it. A kernel's scratch memory is not counted."""
    if warm:
        call()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        call()
    changes = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
    return max(accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())), default=0)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("op", help="whose first benchmark is run")
    entry = table().get(name := parser.parse_args(argv).op)
    if entry is None or not entry.benchmarks:
        parser.error(f"op must be one with a benchmark, got {name}")
    case = entry.benchmarks[0]
    sample = case.sample(Make(case.dtype))
    functions = {"brotensor": entry.op, "eager": case.eager}
    if case.compiled:
        functions["compiled"] = torch.compile(case.eager, fullgraph=True, dynamic=False)
    for label, function in functions.items():
        print(f"{label}: {peak_bytes(bound(entry, function, sample)) / 1e6:.1f} MB")


if __name__ == "__main__":
    main()
