"""Where the sources, the built libraries and the build's tools are."""

import contextlib
import importlib
import os
import platform
import re
import shutil
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent.parent

# An installed package carries its sources; a checkout keeps them beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# A library works only with the torch release that built it, so its name says which that was.
COMPLETE = "torch_" + re.sub(r"\W", "_", torch.__version__)
if SANITIZE := os.environ.get("BROTENSOR_SANITIZE") == "1":
    COMPLETE += "_sanitized"

# x86 has three builds of the CPU kernels. A library that holds only one has that one's name too.
X86 = platform.machine() == "x86_64"
ONLY_AVX2 = X86 and os.environ.get("BROTENSOR_ONLY_AVX2") == "1"


def library_name(only_set: str | None) -> str:
    return f"{COMPLETE}_{only_set}" if only_set else COMPLETE


LIBRARY = library_name("avx2" if ONLY_AVX2 else None)
EMULATOR = LIBRARY + "_emulator"


def native_set() -> str | None:
    """The one instruction set that this process would run, where there is a choice of several."""
    if not X86:
        return None
    capability = "AVX2" if ONLY_AVX2 else torch.backends.cpu.get_cpu_capability()
    return capability.lower() if capability in ("AVX2", "AVX512") else "baseline"


def library_path(name: str, package: Path = PACKAGE) -> Path:
    return package / "_lib" / f"{name}.so"


def cache_root() -> Path:
    """For what is compiled after installation."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "brotensor_torch"
    return Path(os.path.expanduser(os.environ.get("BROTENSOR_CACHE") or default)).resolve()


def _ninja_folders() -> list[str]:
    """Where the ninja that was installed with this package is. A system's own ninja has no module."""
    with contextlib.suppress(ImportError, AttributeError):
        return [importlib.import_module("ninja").BIN_DIR]
    return []


def path_with_ninja() -> str:
    """For torch, which runs ninja by name. This package's is not on the path unless its environment is active."""
    return os.pathsep.join(filter(None, [os.environ.get("PATH", os.defpath), *_ninja_folders()]))


def ninja_program() -> str:
    """This package's, whatever the path has: one release of ninja rebuilds everything that another has built."""
    return shutil.which("ninja", path=os.pathsep.join(_ninja_folders())) or "ninja"
