"""Compiles one source text into a library in the cache. A hit needs no compiler, and imports no build tool."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from . import cache, cuda
from .flags import FLAGS, INSTRUCTION_SETS, KERNEL_FLAGS, MACOS, NVCC_FLAGS
from .layout import CSRC, EMULATOR, LIBRARY, cache_root, library_path, path_with_ninja


class CompileError(RuntimeError):
    """Holds what the compiler said."""


class NoCompiler(RuntimeError):
    pass


@functools.cache
def _headers_digest() -> bytes:
    headers = sorted(path for folder in ("common", "cpu", "gpu") for path in (CSRC / folder).rglob("*.h"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in headers)).digest()


@contextlib.contextmanager
def _environment(values: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextlib.contextmanager
def _linkable_torch(folder: Path) -> Iterator[None]:
    """`load` gives torch's library folder to the shell unquoted. One that needs quotes is reached by a link."""
    from torch.utils import cpp_extension

    real = cpp_extension.TORCH_LIB_PATH
    if shlex.quote(real) != real:
        (folder / "torch_lib").symlink_to(real)
        cpp_extension.TORCH_LIB_PATH = "torch_lib"
    try:
        yield
    finally:
        cpp_extension.TORCH_LIB_PATH = real


@dataclass(frozen=True)
class Unit:
    text: str
    flags: tuple[str, ...]
    links: tuple[str, ...] = ()
    architectures: str = ""  # of CUDA, if the unit is for nvcc

    @functools.cached_property
    def path(self) -> Path:
        digest = hashlib.sha256(_headers_digest() + repr((self, sys.platform, platform.machine())).encode())
        return cache_root() / f"{LIBRARY}_user_ops" / f"{digest.hexdigest()[:32]}.so"

    def build(self) -> None:
        """In a folder of its own, and then by renaming, so processes that race need no lock."""
        from torch.utils import cpp_extension

        if not shutil.which((compiler := cpp_extension.get_cxx_compiler()).split()[0]):
            raise NoCompiler(f"the C++ compiler {compiler!r} was not found; install one, or set CXX")
        environment, runtime = {"PATH": path_with_ninja()}, None
        if self.architectures:
            if (toolkit := cuda.find_toolkit()) is None:
                raise NoCompiler("nvcc was not found; install the CUDA toolkit, or set CUDA_HOME")
            cpp_extension.CUDA_HOME = str(toolkit.home)
            environment["TORCH_CUDA_ARCH_LIST"] = self.architectures
            runtime = next(toolkit.home.glob("lib/libcudart.so.*"), None)

        cache.make_folder(self.path.parent)
        with (
            tempfile.TemporaryDirectory(dir=self.path.parent) as folder,
            _environment(environment),
            _linkable_torch(Path(folder)),
        ):
            if runtime:  # `load` links it by a short name, which pip's toolkit lacks
                Path(folder, "libcudart.so").symlink_to(runtime)
            source = Path(folder, "op.cu" if self.architectures else "op.cpp")
            source.write_text(self.text, encoding="ascii")
            try:
                cpp_extension.load(
                    f"brotensor_{self.path.stem}",
                    [str(source)],
                    extra_cflags=[] if self.architectures else list(self.flags),
                    extra_cuda_cflags=list(self.flags),
                    extra_ldflags=["-L.", *map(shlex.quote, self.links)],
                    extra_include_paths=[str(CSRC)],
                    build_directory=folder,
                    is_python_module=False,
                )
            except (RuntimeError, OSError) as error:
                # An undefined symbol shows only when the library is loaded.
                cause = f": {error.__cause__}" if isinstance(error.__cause__, OSError) else ""
                raise CompileError(f"{error}{cause}") from None
            cache.seal(library := next(Path(folder).glob("brotensor_*.so")))
            library.replace(self.path)


def for_cpu(text: str, instruction_set: str) -> Unit:
    """Signed integers wrap, as torch's do."""
    isa = "avx512" if instruction_set.startswith("AVX-512") else "avx2" if instruction_set == "AVX2" else "baseline"
    return Unit(text, (*FLAGS, "-O3", *KERNEL_FLAGS, "-fwrapv", *INSTRUCTION_SETS[isa]))


def for_cuda(text: str) -> Unit:
    """Asking which GPU there is would start CUDA, which a process that forks later must not."""
    return Unit(text, tuple(NVCC_FLAGS), (), os.environ.get("TORCH_CUDA_ARCH_LIST") or cuda.DEFAULT_ARCHITECTURES)


def for_emulator(text: str) -> Unit:
    """On macOS the emulator is a bundle, which cannot be linked against: its symbols are found at load time."""
    links = () if MACOS else (str(library_path(EMULATOR)),)
    return Unit(text, (*FLAGS, "-O1", *KERNEL_FLAGS, "-fwrapv", "-DBT_EMULATOR"), links)
