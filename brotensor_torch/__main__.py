"""Prints the build and its back ends, or checks every op against its reference on this machine."""

import argparse
import os
import sys

import torch

from ._runtime.environment import environment
from ._runtime.library import has_kernels
from ._testing.compare import check_entry
from ._testing.table import table


def check(device: torch.device) -> bool:
    entries, calls = table().values(), 0
    failures: list[str] = []
    for number, entry in enumerate(entries, 1):
        print(f"[{number}/{len(entries)}] {entry.name} on {device} ... ", end="", flush=True)
        tried, failed = check_entry(entry, device, on_gpu=device.type != "cpu")
        calls += tried
        failures += failed
        print("FAILED" if failed else "ok")
    print(*failures, f"{device}: {calls} calls of {len(entries)} ops, {len(failures)} failed", sep="\n")
    return not failures


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m brotensor_torch", description=__doc__)
    checker = parser.add_subparsers(dest="command").add_parser("check", help="compare every op with its reference")
    checker.add_argument("--device", help="such as cpu, cuda:1 or mps (default: the CPU, and the GPU if there is one)")
    args = parser.parse_args(argv)
    for key, value in environment().items():
        print(f"{key:<16} {value}")
    if args.command != "check":
        return

    if not __debug__:
        checker.error("the checks are assertions: run Python without -O")
    gpus = [
        name
        for name, there in (("cuda", torch.cuda.is_available()), ("mps", torch.backends.mps.is_available()))
        if there
    ]
    devices = []
    for name in [args.device] if args.device is not None else ["cpu", *gpus]:
        try:
            devices.append(torch.zeros(1, device=name).device)
        except (RuntimeError, AssertionError, ImportError) as error:
            checker.error(f"--device {name} cannot be used: {str(error).splitlines()[0]}")
        if devices[-1].type not in ("cpu", "cuda", "mps") or not has_kernels(devices[-1].type.upper()):
            checker.error(f"this build has no kernels to check on {name}")
    os.environ["BROTENSOR_STRICT"] = "1"
    print()
    passed = [check(device) for device in devices]
    sys.exit(0 if all(passed) else 1)


if __name__ == "__main__":
    main()
