"""Decides whether a build has CUDA kernels."""

import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch

DEFAULT_ARCHITECTURES = "7.5;8.0;9.0+PTX"


@dataclass(frozen=True)
class Toolkit:
    home: Path
    version: str


def find_toolkit() -> Toolkit | None:
    """The toolkit in CUDA_HOME, or else pip's beside torch, or else the one behind the nvcc on the path.

    That one may be a wrapper script.
    """
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    of_pip = f"{Path(torch.__file__).parent.parent}/nvidia/cu13/bin/nvcc"
    places = [f"{home}/bin/nvcc"] if home else [of_pip, "nvcc", "/usr/local/cuda/bin/nvcc"]
    if not (nvcc := next(filter(None, map(shutil.which, places)), None)):
        return None
    version = re.search(
        r"release (\d+\.\d+)", subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    )
    if not version:
        return None
    if not home:
        steps = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
        top = re.search(r"^#\$ TOP=(.+)$", steps, re.M)
        home = top[1] if top else str(Path(nvcc).parent.parent)
    return Toolkit(Path(home).resolve(), version[1])


def target_flags() -> list[str]:
    """nvcc's flags for the architectures and the host compiler, as torch would choose them."""
    from torch.utils import cpp_extension

    host_compiler = ["-ccbin", os.environ["CC"]] if os.environ.get("CC") else []
    return [*cpp_extension._get_cuda_arch_flags(), *host_compiler]


def choose_toolkit() -> Toolkit | str:
    """The toolkit to build with, or the reason for building without CUDA."""
    wish = os.environ.get("BROTENSOR_CUDA", "")
    if wish not in ("", "0", "1"):
        raise ValueError(f"BROTENSOR_CUDA must be 0 or 1, got {wish!r}")
    if wish == "0":
        return "BROTENSOR_CUDA is 0"
    if torch.version.cuda is None:
        return f"torch {torch.__version__} is not a CUDA build"
    if wish != "1" and not torch.cuda.is_available():
        return "no GPU is visible (BROTENSOR_CUDA=1 builds for one all the same)"
    toolkit = find_toolkit()
    if toolkit is None:
        return "nvcc was not found (install the CUDA toolkit, or set CUDA_HOME)"
    if toolkit.version.split(".")[0] != torch.version.cuda.split(".")[0]:
        return f"nvcc is of CUDA {toolkit.version}, but torch was built with CUDA {torch.version.cuda}"
    if not os.environ.get("TORCH_CUDA_ARCH_LIST") and torch.cuda.is_available():
        oldest = min(torch.cuda.get_device_capability(i) for i in range(torch.cuda.device_count()))
        if oldest < (7, 5):
            return f"the kernels need sm_75 or later, and a GPU here is sm_{oldest[0]}{oldest[1]}"
    return toolkit
