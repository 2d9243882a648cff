"""The setuptools extensions, and the command that compiles each group of sources with its own flags."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from . import ccache, cuda, sources
from .flags import (
    FLAGS,
    INSTRUCTION_SETS,
    KERNEL_FLAGS,
    MACOS,
    NVCC_FLAGS,
    OPENMP,
    SANITIZE_FLAGS,
    SANITIZE_KERNEL_FLAGS,
    SANITIZE_PORTABLE_FLAGS,
    SANITIZERS,
)
from .layout import CSRC, EMULATOR, LIBRARY, SANITIZE, library_path, path_with_ninja

HOST_HEADERS = ("ATen/core/Tensor.h", "torch/library.h")


@dataclass
class Group:
    """Sources that share their flags, and a folder for their objects."""

    name: str
    files: list[Path]
    flags: list[str]
    common: tuple[str, ...] = ()  # torch's headers that nearly all of them read
    includes: list[Path] = field(default_factory=list)


def precompile(command: list[str], headers: tuple[str, ...], folder: Path) -> list[str]:
    """The flags that spare each file from parsing `headers`, which is most of its time.

    A compiler cache cannot hold what is built that way, so where there is one, it is used instead.
    """
    if not headers or ccache.present():
        return []
    version = subprocess.run([command[0], "--version"], capture_output=True, check=True).stdout
    stamp = hashlib.sha256(version + repr(command).encode()).hexdigest()
    header = sources.write_if_changed(
        folder / "common.h", f"// {stamp}\n" + "".join(f"#include <{name}>\n" for name in headers)
    )
    compiled, partial = folder / "common.h.gch", folder / "common.partial"
    if not compiled.exists() or compiled.stat().st_mtime < header.stat().st_mtime:
        subprocess.run([*command, "-x", "c++-header", str(header), "-o", str(partial)], check=True)
        partial.replace(compiled)
    return ["-include", str(header)]


def library_groups(generated: Path, with_cuda: bool) -> list[Group]:
    with_mps = MACOS and torch.backends.mps.is_built()
    defines = ["-DBT_WITH_CUDA"] * with_cuda + ["-DBT_WITH_MPS"] * with_mps
    host = sources.host()
    if with_mps:
        host += sources.metal(generated)
    if with_cuda:
        host += sources.find("*.cpp", back_end="cuda") + sources.units(sources.gpu_headers(), generated, ".cu")
    groups = [Group("host", host, OPENMP + defines, HOST_HEADERS)]
    for isa, flags in INSTRUCTION_SETS.items():
        groups.append(
            Group(
                isa,
                sources.cpu(isa, generated),
                ["-O3", f"-DBT_ISA={isa}", *KERNEL_FLAGS, *flags],
                ("ATen/cpu/vec/vec.h",),
            )
        )
    return groups


def emulator_groups(generated: Path) -> list[Group]:
    host = [
        *sources.find("*.cpp", back_end="emulator"),
        CSRC / "gpu/entries.cpp",
        *sources.metal(generated, probes=True),
    ]
    kernels = sources.units(sources.gpu_headers(probes=True), generated, "_gpu.cpp")
    return [
        Group("emulator", host, ["-O1"], HOST_HEADERS, [CSRC / "gpu/emulator/mock"]),
        Group("emulated", kernels, ["-DBT_EMULATOR", *KERNEL_FLAGS]),
    ]


def _sanitizing(group: Group) -> list[str]:
    if group.name == "avx512" and torch.backends.cpu.get_cpu_capability() != "AVX512":
        return ["-O1"]  # instrumenting what this processor cannot run would only take time
    kernels = group.name not in ("host", "emulator")
    portable = group.name == "baseline" and len(INSTRUCTION_SETS) > 1
    return SANITIZE_FLAGS + SANITIZE_KERNEL_FLAGS * kernels + SANITIZE_PORTABLE_FLAGS * portable


def _extension(name: str, groups: list[Group], with_cuda: bool) -> Any:
    make = cpp_extension.CUDAExtension if with_cuda else cpp_extension.CppExtension
    # The sources are given at build time: setuptools wants paths below setup.py, and the generated ones are not.
    extension = make(f"brotensor_torch._lib.{name}", [], language="c++")
    extension.groups = groups
    extension.libraries = [library for library in extension.libraries if library != "torch_python"]
    extension.extra_link_args += ["-Wl,-undefined,dynamic_lookup"] if MACOS else ["-fopenmp"]
    if SANITIZE:
        extension.extra_link_args += SANITIZERS
        for group in groups:
            group.flags += _sanitizing(group)
    return extension


def _publish(partial: Path, path: Path) -> None:
    """Whenever the build is killed or the power fails, `path` is whole or absent. Half a library crashes its loader."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def setup_arguments(build: Path) -> dict[str, Any]:
    """What `setuptools.setup` needs to build the library, with objects kept under `build`.

    BROTENSOR_EMULATOR=1 adds the emulator's library to an in-place build; BROTENSOR_WERROR=1 makes warnings errors.
    """
    build = build.resolve() / LIBRARY

    class Build(cpp_extension.BuildExtension):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, no_python_abi_suffix=True, **kwargs)

        def finalize_options(self) -> None:
            if self.inplace and os.environ.get("BROTENSOR_EMULATOR") == "1" and len(self.distribution.ext_modules) == 1:
                self.distribution.ext_modules.append(_extension(EMULATOR, emulator_groups(build / "emulator"), False))
            super().finalize_options()
            if self.inplace:
                library_path(LIBRARY).parent.mkdir(exist_ok=True)

        def build_extension(self, extension: Any) -> None:
            for path in (build, CSRC):
                if awkward := re.search(r"[$:|\n]", str(path)):
                    sys.exit(f"torch's build files cannot hold a path with {awkward[0]!r} in it, got {str(path)!r}")
            strict = os.environ.get("BROTENSOR_WERROR") == "1"
            csrc, headers = CSRC, [Path(folder) for folder in extension.include_dirs if folder != "/usr/include"]
            if ccache.present():
                os.environ["CCACHE_BASEDIR"] = str(build)
                self.compiler.include_dirs = []  # Python's, which no source reads
                csrc = ccache.link(build / "csrc", CSRC)
                headers = [ccache.link(build / f"include{i}", folder) for i, folder in enumerate(headers)]
            system = [f"-isystem{folder}" for folder in headers]

            def located(paths: list[Path]) -> list[str]:
                return [str(csrc / path.relative_to(CSRC) if path.is_relative_to(CSRC) else path) for path in paths]

            objects = []
            for group in extension.groups:
                flags = FLAGS + system + group.flags + ["-Werror"] * strict
                command = [*shlex.split(cpp_extension.get_cxx_compiler()), *self.compiler.compiler_so[1:], *flags]
                flags += precompile(command, group.common, build / group.name)
                objects += self.compiler.compile(
                    located(group.files),
                    output_dir=str(build / group.name),
                    include_dirs=located([*group.includes, CSRC]),
                    extra_postargs={"cxx": flags, "nvcc": NVCC_FLAGS + ["-Werror=all-warnings"] * strict},
                )
            self._link(extension, objects)

        def _link(self, extension: Any, objects: list[str]) -> None:
            target = Path(self.get_ext_fullpath(extension.name))
            linked, partial, listing = (build / f"{target.name}{end}" for end in ("", ".partial", ".objects"))
            sources.write_if_changed(listing, ascii(objects))
            if not linked.exists() or linked.stat().st_mtime < max(
                os.path.getmtime(path) for path in [*objects, str(listing)]
            ):
                partial.unlink(missing_ok=True)  # or setuptools might find it up to date
                self.compiler.link_shared_object(
                    objects,
                    str(partial),
                    libraries=extension.libraries,
                    library_dirs=extension.library_dirs,
                    extra_postargs=extension.extra_link_args,
                    target_lang="c++",
                )
                _publish(partial, linked)
            target.parent.mkdir(parents=True, exist_ok=True)
            _publish(Path(shutil.copy2(linked, target.with_suffix(".partial"))), target)

    toolkit = cuda.choose_toolkit()
    if isinstance(toolkit, str):
        print(f"brotensor_torch: building without CUDA kernels: {toolkit}", file=sys.stderr)
    else:
        cpp_extension.CUDA_HOME = str(toolkit.home)
        if not os.environ.get("TORCH_CUDA_ARCH_LIST") and not torch.cuda.is_available():
            os.environ["TORCH_CUDA_ARCH_LIST"] = cuda.DEFAULT_ARCHITECTURES
    os.environ["PATH"] = path_with_ninja()
    if MACOS:
        # A universal Python would ask for both architectures, and torch has one.
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    with_cuda = not isinstance(toolkit, str)
    library = _extension(LIBRARY, library_groups(build / "generated", with_cuda), with_cuda)
    return {"ext_modules": [library], "cmdclass": {"build_ext": Build}}
