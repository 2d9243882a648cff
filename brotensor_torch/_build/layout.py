"""Where the sources and the built libraries are."""

import os
import re
from pathlib import Path

import torch

PACKAGE = Path(__file__).resolve().parent.parent

# An installed package carries its sources; a checkout keeps them beside it.
CSRC = PACKAGE / "csrc" if (PACKAGE / "csrc").is_dir() else PACKAGE.parent / "csrc"

# A library works only with the torch release that built it, so its name says which that was.
LIBRARY = "torch_" + re.sub(r"\W", "_", torch.__version__)
EMULATOR = LIBRARY + "_emulator"


def library_path(name: str, package: Path = PACKAGE) -> Path:
    return package / "_lib" / f"{name}.so"


def cache_root() -> Path:
    """For what is compiled after installation."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "brotensor_torch"
    return Path(os.environ.get("BROTENSOR_CACHE") or default).resolve()
