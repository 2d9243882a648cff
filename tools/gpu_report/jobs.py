"""What a worker does on the device. Each job is a function of the device and of a name."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch

from benchmarks import gpu
from benchmarks.__main__ import duration
from brotensor_torch._runtime.environment import environment
from brotensor_torch._runtime.library import has_kernels
from brotensor_torch._testing.compare import check_entry
from brotensor_torch._testing.entry import GPU_DTYPES, Make, Size
from brotensor_torch._testing.table import table

from . import decoder
from .report import Result

ROUNDS = 15


@dataclasses.dataclass(frozen=True)
class Device:
    name: str  # "cuda", "mps" or "emulator"

    @property
    def torch(self) -> torch.device:
        return torch.device("cpu" if self.name == "emulator" else self.name)

    @property
    def benchmark_size(self) -> Size:
        return "small" if self.name == "emulator" else "usual"

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """The emulator takes the routes of an H100. A card reports its faults when the block ends."""
        if self.name == "emulator":
            from tests.support.backends import AS_CUDA

            with AS_CUDA[0].active():
                yield
        else:
            yield
            torch.accelerator.synchronize()


def describe(device: Device, _: str) -> Result:
    """The machine, and the jobs of each stage with the families that they belong to."""
    if device.name != "emulator" and not has_kernels(device.name.upper()):
        return {"status": "failed", "summary": f"the library has no {device.name} kernels; `--stage build` says why"}
    with device.active():
        torch.ones(1, device=device.torch).sum().item()
    names = {
        "ops": {name: entry.family for name, entry in table().items()},
        "decoder": dict.fromkeys(decoder.CASES),
        "benchmarks": {name: entry.family for name, (entry, _) in gpu.BY_NAME.items()},
    }
    card = torch.cuda.get_device_name() if device.name == "cuda" else {"mps": "Apple GPU"}.get(device.name, "none")
    return {"status": "passed", "environment": {"GPU": card} | environment(), "names": names}


def check_op(device: Device, name: str) -> Result:
    with device.active():
        calls, failures = check_entry(table()[name], device.torch, on_gpu=True)
    return {"status": "failed", "log": "\n".join(failures)} if failures else {"status": "passed", "calls": calls}


def generate(device: Device, name: str) -> Result:
    return {"status": "passed", "summary": decoder.compare(name, device.torch, device.active)}


def prepare_benchmark(device: Device, name: str) -> Result:
    with device.active():
        gpu.prepare(name, device.torch, device.benchmark_size)
    return {"status": "passed"}


def run_benchmark(device: Device, name: str) -> Result:
    with device.active():
        found = gpu.run(name, device.torch, 2 if device.name == "emulator" else ROUNDS, device.benchmark_size)
    times = ", ".join(f"{contender} {duration(seconds)}" for contender, seconds in found.seconds.items())
    share = f", {found.roofline_share:.0%} of the roofline" if found.roofline_share else ""
    summary = f"{found.ratio:.2f}× {found.peer}{share} ({times})"
    return {"status": "passed", "summary": summary, "data": dataclasses.asdict(found)}


def launch_samples(device: Device, name: str) -> Result:
    """For a sanitizer to watch. The suite shows that these calls launch every kernel."""
    entry = table()[name]
    with device.active():
        for route in ("own", "automatic") if entry.has_aten_route else ("automatic",):
            torch.ops._brotensor.force_route(route)
            for dtype in GPU_DTYPES:
                for sample in entry.samples(Make(dtype, device.torch)):
                    entry.op(**sample)
    return {"status": "passed"}


_JOBS: dict[str, Callable[[Device, str], Result]] = {
    "describe": describe,
    "ops": check_op,
    "decoder": generate,
    "compile": prepare_benchmark,
    "benchmarks": run_benchmark,
    "sanitizer": launch_samples,
}


def do(job: dict[str, Any], device: str, send_results: Callable[[dict[str, Result]], None]) -> Result:
    os.environ["BROTENSOR_STRICT"] = "1"
    if job["kind"] == "suite":
        from . import suite

        return suite.run(send_results)
    return _JOBS[job["kind"]](Device(device), job["name"])
