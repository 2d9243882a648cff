"""Loads the kernel library that matches the installed torch, building it first if there is none."""

import contextlib
import fcntl
import functools
import hashlib
import os
import platform
import shutil
import sys
import tempfile
from pathlib import Path

import torch

from .._build import cache, run
from .._build.layout import CSRC, LIBRARY, PACKAGE, cache_root, library_name, library_path, native_set


def _cache_folder() -> Path:
    """Named for all that decides whether a build fits, as unlike machines and environments may share a home."""
    digest = hashlib.sha256()
    for path in sorted([*CSRC.rglob("*.h"), *CSRC.rglob("*.cpp"), *(PACKAGE / "_build").glob("*.py")]):
        digest.update(path.name.encode() + path.read_bytes())
    wishes = [os.environ.get(name) or None for name in ("BROTENSOR_CUDA", "TORCH_CUDA_ARCH_LIST")]
    machine = [sys.platform, platform.machine(), platform.libc_ver()]
    digest.update(repr([wishes, machine, torch.version.git_version, torch.version.cuda]).encode())
    return cache_root() / f"{LIBRARY}_{digest.hexdigest()[:16]}"


def _build_once(folder: Path, library: Path, problem: str) -> None:
    """In a private folder, and then by renaming, so the library is whole or absent. The lock only saves work."""
    cache.make_folder(folder)
    with open(folder / "lock", "w", opener=functools.partial(os.open, mode=0o644)) as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print(f"{problem}. Waiting for another process's build, in {folder}", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        if library.exists():
            return
        for abandoned in folder.glob("building-*"):  # by a process that was killed
            shutil.rmtree(abandoned, ignore_errors=True)
        print(f"{problem}. Building them once, in {folder}", file=sys.stderr, flush=True)
        with tempfile.TemporaryDirectory(prefix="building-", dir=folder, ignore_cleanup_errors=True) as private:
            run.run_into(Path(private))
            library_path(LIBRARY, Path(private, "brotensor_torch")).replace(library)


def _from_cache() -> Path:
    folder = _cache_folder()
    library = folder / f"{LIBRARY}.so"
    problem = f"brotensor_torch has no kernels built for torch {torch.__version__}"
    try:
        cache.refuse_if_exposed(library)
    except cache.UnsafeCache as error:
        raise ImportError(f"{problem}, and cannot use its cache: {error}.") from None
    if not os.path.exists(library):
        compiler = os.environ.get("CXX", "").strip() or "c++"
        if not shutil.which(compiler.split()[0]):
            install = "xcode-select --install" if sys.platform == "darwin" else "apt-get install g++"
            raise ImportError(
                f"{problem}, and cannot build them without a C++ compiler ({compiler!r} was not found). "
                f"Install one, as with `{install}`, and import it again."
            )
        cure = "Set BROTENSOR_CACHE to a writable folder with room for the build, or make room in this one."
        try:
            _build_once(folder, library, problem)
        except OSError as error:
            raise ImportError(f"{problem}, and cannot build them in {folder}: {error}. {cure}") from error
        except run.BuildError as error:
            raise ImportError(f"{problem}, and {error}") from None
    try:
        torch.ops.load_library(str(library))
    except OSError as error:
        # Building again at each import would take minutes, and most likely end the same way.
        raise ImportError(
            f"brotensor_torch cannot load the kernels that it built for torch {torch.__version__}. Delete {folder} "
            "to build them again. If that does not help, the compiler does not match this environment's C++ "
            "runtime, or the folder's file system forbids running code: set CXX or BROTENSOR_CACHE."
        ) from error
    return library


def _load_prebuilt(name: str) -> Path | None:
    # One with the right name may still be for another build of that release, or a newer C++ runtime. The system
    # refuses it before any of its code has run.
    if (library := library_path(name)).exists():
        with contextlib.suppress(OSError):
            torch.ops.load_library(str(library))
            return library
    return None


def load() -> Path:
    """Registers the ops, and returns the library that holds them."""
    # `make demo` builds only the instruction set of its machine. Another machine looks for another name.
    return _load_prebuilt(LIBRARY) or _load_prebuilt(library_name(native_set())) or _from_cache()
