"""Describes the build and the machine."""

import platform
from pathlib import Path

import torch

from . import VERSION
from .library import LOADED, has_kernels
from .records import RECORDS, UserRecord


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    return names[0].partition(": ")[2] if names else platform.processor() or platform.machine()


def _back_end(key: str, devices: list[str]) -> str:
    if has_kernels(key):
        return "built; " + (", ".join(devices) or "no device is visible")
    return "not built" + (f"; {', '.join(devices)} will run the slower references" if devices else "")


def environment() -> dict[str, str]:
    cards = [
        "{} (sm_{}{})".format(torch.cuda.get_device_name(i), *torch.cuda.get_device_capability(i))
        for i in range(torch.cuda.device_count())
    ]
    ours = {record.function_name for record in RECORDS.values() if not isinstance(record, UserRecord)}
    public = [name for name in ours if not name.startswith("_")]
    return {
        "brotensor_torch": f"{VERSION}, {len(public)} ops",
        "library": str(LOADED),
        "torch": torch.__version__,
        "python": f"{platform.python_version()} on {platform.platform()}",
        "CPU": f"{_processor()}, {torch.get_num_threads()} threads",
        "instruction set": torch.ops._brotensor.instruction_set(),
        "CUDA": _back_end("CUDA", cards),
        "MPS": _back_end("MPS", ["Apple GPU"] if torch.backends.mps.is_available() else []),
    }
