"""Loads the kernel library that matches the installed torch, building it first if there is none."""

import fcntl
import hashlib
import os
import shutil
import sys
from pathlib import Path

import torch

from ._build import run
from ._build.layout import CSRC, LIBRARY, PACKAGE, cache_root, library_path


def _cache_folder() -> Path:
    digest = hashlib.sha256()
    for path in sorted([*CSRC.rglob("*.*"), *(PACKAGE / "_build").glob("*.py")]):
        digest.update(path.name.encode() + path.read_bytes())
    digest.update(repr([os.environ.get(name) for name in ("BROTENSOR_CUDA", "TORCH_CUDA_ARCH_LIST")]).encode())
    return cache_root() / f"{LIBRARY}_{digest.hexdigest()[:16]}"


def _rebuild() -> Path:
    folder = _cache_folder()
    library = library_path(LIBRARY, folder / "brotensor_torch")
    if library.exists():
        return library

    problem = f"brotensor_torch has no kernels built for torch {torch.__version__}"
    compiler = os.environ.get("CXX") or "c++"
    if not shutil.which(compiler.split()[0]):
        install = "xcode-select --install" if sys.platform == "darwin" else "apt-get install g++"
        raise ImportError(
            f"{problem}, and cannot build them without a C++ compiler ({compiler!r} was not found). "
            f"Install one, as with `{install}`, and import it again."
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        # The kernel drops this lock if its holder dies, and ninja then carries on where that build stopped.
        with open(folder / "lock", "w") as lock:
            print(f"{problem}. Building them once, in {folder}", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                run.run(run.__file__, str(folder), cwd=folder)
                shutil.rmtree(folder / "objects")
    except OSError as error:
        raise ImportError(
            f"{problem}, and cannot build them: {error}. Set BROTENSOR_CACHE to a writable folder."
        ) from error
    except RuntimeError as error:
        raise ImportError(f"{problem}, and {error}") from None
    return library


def load() -> Path:
    """Registers the ops, and returns the library that holds them."""
    library = library_path(LIBRARY)
    if not library.exists():
        library = _rebuild()
    torch.ops.load_library(str(library))
    return library
