"""The least time that this machine allows for some traffic and arithmetic."""

import ctypes
import functools
import os
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from .timing import seconds_per_call


@functools.cache
def _probes() -> ctypes.CDLL:
    include = Path(torch.__file__).parent / "include"
    openmp = (
        ["-Xpreprocessor", "-fopenmp", f"-I{include}", "-Wl,-undefined,dynamic_lookup"]
        if sys.platform == "darwin"
        else ["-fopenmp"]
    )
    target = "-march=haswell" if torch.backends.cpu.get_cpu_capability() == "AVX2" else "-march=native"
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".cpp"), f"{folder}/roofline.so"
        flags = ["-std=c++17", "-O2", target, "-ffp-contract=fast", "-shared", "-fPIC", *openmp]
        subprocess.run([*shlex.split(os.environ.get("CXX", "c++")), *flags, str(source), "-o", built], check=True)
        library = ctypes.CDLL(built)
    library.stream.argtypes = [ctypes.c_void_p, ctypes.c_int64, ctypes.c_int]
    library.multiply.argtypes = [ctypes.c_int64, ctypes.c_int, ctypes.c_int]
    library.multiply.restype = ctypes.c_double
    return library


def _best(function: Callable[[], object], device: torch.device) -> float:
    calls = max(1, round(0.005 / seconds_per_call(function, 2, device)))
    return min(seconds_per_call(function, calls, device) for _ in range(9))


def bandwidth(size: float, device: torch.device) -> float:
    """Bytes per second over a buffer of this size, so from whichever cache holds that much."""
    data = torch.rand(max(int(size), 1 << 18) // 4, device=device)
    if device.type != "cpu":
        source, target = data[: len(data) // 2 * 2].chunk(2)
        return data.nbytes / _best(lambda: target.copy_(source), device)
    return data.nbytes / _best(lambda: _probes().stream(data.data_ptr(), data.nbytes, torch.get_num_threads()), device)


def _measure_flops(dtype: torch.dtype, device: torch.device) -> float:
    """Of register arithmetic on a CPU, and of ATen's large GEMM on a GPU."""
    if device.type != "cpu":
        a = torch.randn(4096, 4096, dtype=dtype if dtype.is_floating_point else torch.float16, device=device)
        return 2 * 4096**3 / _best(lambda: a @ a, device)
    multiply = functools.partial(
        _probes().multiply, 200_000, torch.get_num_threads(), {torch.bfloat16: 2, torch.int8: 4}.get(dtype, 1)
    )
    return multiply() / _best(multiply, device)


_peaks: dict[tuple[torch.dtype, torch.device], float] = {}


def peak_flops(dtype: torch.dtype, device: torch.device) -> float:
    """The best seen so far: on a shared machine, one measurement can be half of it."""
    _peaks[dtype, device] = max(_peaks.get((dtype, device), 0), *(_measure_flops(dtype, device) for _ in range(5)))
    return _peaks[dtype, device]


def least_seconds(traffic: float, flops: float, dtype: torch.dtype, device: torch.device) -> float:
    return max(traffic / bandwidth(traffic, device), flops / peak_flops(dtype, device) if flops else 0)
