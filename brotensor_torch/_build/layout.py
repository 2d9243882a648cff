"""Where the sources, the built libraries and the build's tools are."""

import contextlib
import importlib
import os
import platform
import re
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent.parent

# An installed package carries its sources; a checkout keeps them beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# A library works only with the torch release that built it, so its name says which that was.
LIBRARY = "torch_" + re.sub(r"\W", "_", torch.__version__)
if SANITIZE := os.environ.get("BROTENSOR_SANITIZE") == "1":
    LIBRARY += "_sanitized"
# A run on a GPU needs only one of x86's three builds of the CPU kernels.
if ONLY_AVX2 := os.environ.get("BROTENSOR_ONLY_AVX2") == "1" and platform.machine() == "x86_64":
    LIBRARY += "_avx2"
EMULATOR = LIBRARY + "_emulator"


def library_path(name: str, package: Path = PACKAGE) -> Path:
    return package / "_lib" / f"{name}.so"


def cache_root() -> Path:
    """For what is compiled after installation."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "brotensor_torch"
    return Path(os.path.expanduser(os.environ.get("BROTENSOR_CACHE") or default)).resolve()


def path_with_ninja() -> str:
    """The ninja that was installed with this package is not on the path unless its environment is active."""
    folders = [os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError, AttributeError):  # a system's own ninja has no module
        folders.append(importlib.import_module("ninja").BIN_DIR)
    return os.pathsep.join(filter(None, folders))
