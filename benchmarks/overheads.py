"""`python -m benchmarks.overheads`: what importing the pack costs, and how fast the emulator is."""

import statistics
import subprocess
import sys

import torch

from .timing import seconds_per_call

IMPORT = "import time, torch; t = time.perf_counter(); import brotensor_torch; print(time.perf_counter() - t)"


def main() -> None:
    imports = [float(subprocess.check_output([sys.executable, "-c", IMPORT])) for _ in range(5)]
    print(f"import brotensor_torch, after import torch: {statistics.median(imports) * 1e3:.0f} ms")

    from tests.support.backends import EMULATED, internal

    values, sums = torch.randn(1000, 128), torch.empty(1000)
    with EMULATED.active():
        seconds = seconds_per_call(lambda: internal.probe("ProbeSum", 1000, 0, values, sums), 10, values.device)
    print(f"an emulated block of 128 threads with one reduction: {seconds * 1e3:.0f} µs")


if __name__ == "__main__":
    main()
