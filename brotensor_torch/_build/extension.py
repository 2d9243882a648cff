"""The setuptools extensions, and the command that compiles each group of sources with its own flags."""

import os
import platform
import re
import shlex
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch.utils import cpp_extension

from . import cuda, sources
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
from .graph import Group, compile_groups, objects_of, warnings_of
from .layout import COMPLETE, CSRC, EMULATOR, ONLY_AVX2, SANITIZE, library_name, library_path, native_set

HOST_HEADERS = ("ATen/core/Tensor.h", "torch/library.h")
KERNEL_HEADERS = ("ATen/cpu/vec/vec.h",)


def _kernel_group(isa: str, files: list[Path]) -> Group:
    flags = ["-O3", f"-DBT_ISA={isa}", *KERNEL_FLAGS, *INSTRUCTION_SETS[isa]]
    return Group(isa, files, flags, KERNEL_HEADERS)


def library_groups(generated: Path, with_cuda: bool, with_mps: bool, only_set: str | None = None) -> list[Group]:
    """In the order of linking. No flag depends on `only_set`, so all of a torch's libraries share their objects."""
    host, defines = sources.host(generated), []
    if with_mps:
        host += sources.metal(generated)
        defines.append("-DBT_WITH_MPS")
    if with_cuda:
        host += sources.find("*.cpp", back_end="cuda")
        defines.append("-DBT_WITH_CUDA")
    groups = [Group("host", host, OPENMP + defines, HOST_HEADERS)]
    if only_set == "avx512":
        groups.append(_kernel_group("avx2", sources.avx2_for_avx512()))
    groups += [
        _kernel_group(isa, sources.cpu(isa, generated)) for isa in ([only_set] if only_set else INSTRUCTION_SETS)
    ]
    if with_cuda:
        groups.append(Group("cuda", sources.gpu_units(generated, ".cu"), []))
    return groups


def emulator_groups(generated: Path) -> list[Group]:
    return [
        Group("emulator", sources.emulator(generated), ["-O1"], includes=[CSRC / "host/emulator/mock"]),
        Group("emulated", sources.gpu_units(generated, ".cpp", probes=True), ["-DBT_EMULATOR", *KERNEL_FLAGS]),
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
    if with_cuda:  # by its full name, the only one that it has in pip's toolkit
        extension.libraries[extension.libraries.index("cudart")] = (
            f":libcudart.so.{str(torch.version.cuda).split('.')[0]}"
        )
    extension.extra_link_args += ["-Wl,-undefined,dynamic_lookup"] if MACOS else ["-fopenmp"]
    if SANITIZE:
        extension.extra_link_args += SANITIZERS
        for group in groups:
            if group.name != "cuda":
                group.flags += _sanitizing(group)
    return extension


def _publish(partial: Path, path: Path) -> None:
    """Whenever the build is killed or the power fails, `path` is whole or absent. Half a library crashes its loader."""
    with partial.open("rb") as file:
        os.fsync(file.fileno())
    partial.replace(path)


def setup_arguments(build: Path, native: bool = False) -> dict[str, Any]:
    """What `setuptools.setup` needs to build the library, with objects kept under `build`.

    `native` asks for only this machine's instruction set. BROTENSOR_EMULATOR=1 adds the emulator's library to an
    in-place build, and BROTENSOR_WERROR=1 makes warnings errors.
    """
    build = build.resolve() / COMPLETE
    # The loader prefers the complete library, so where there is one, it is the one to bring up to date.
    only_set = native_set() if ONLY_AVX2 or (native and not library_path(COMPLETE).exists()) else None

    class Build(cpp_extension.BuildExtension):
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, no_python_abi_suffix=True, use_ninja=False, **kwargs)

        def finalize_options(self) -> None:
            if self.inplace and os.environ.get("BROTENSOR_EMULATOR") == "1" and len(self.distribution.ext_modules) == 1:
                self.distribution.ext_modules.append(_extension(EMULATOR, emulator_groups(build / "emulator"), False))
            super().finalize_options()
            if self.inplace:
                library_path(COMPLETE).parent.mkdir(exist_ok=True)

        def build_extensions(self) -> None:
            for path in (build, CSRC):
                if awkward := re.search(r"[$:|\n]", str(path)):
                    sys.exit(f"ninja's files cannot hold a path with {awkward[0]!r} in it, got {str(path)!r}")
            # Groups whose files are slow come first, so that no core waits for one at the end.
            groups = [group for extension in self.extensions for group in extension.groups]
            groups.sort(key=lambda group: group.name in INSTRUCTION_SETS)
            compile_groups([self._completed(group) for group in groups], build)
            # -Werror would be another flag, and so would rebuild everything.
            if os.environ.get("BROTENSOR_WERROR") == "1" and (warnings := warnings_of(groups, build)):
                sys.exit(f"{warnings}BROTENSOR_WERROR is 1, so these warnings are errors")
            super().build_extensions()

        def _completed(self, group: Group) -> Group:
            """With its compiler, and the flags that every group has."""
            flags = [f"-I{folder}" for folder in (*group.includes, CSRC)]
            if group.name == "cuda":
                compiler = [os.path.join(str(cpp_extension.CUDA_HOME), "bin/nvcc")]
                flags += [*cpp_extension.COMMON_NVCC_FLAGS, *NVCC_FLAGS, "-Xcompiler=-fPIC", *cuda.target_flags()]
            else:
                compiler = shlex.split(cpp_extension.get_cxx_compiler())
                headers = [f"-isystem{folder}" for folder in library.include_dirs if folder != "/usr/include"]
                flags += [*self.compiler.compiler_so[1:], *FLAGS, *headers, *group.flags]
            return replace(group, flags=flags, compiler=compiler)

        def build_extension(self, extension: Any) -> None:
            """Links what `build_extensions` has compiled."""
            objects = [str(path) for group in extension.groups for path in objects_of(group, build)]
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
    if MACOS:
        # A universal Python would ask for both architectures, and torch has one.
        os.environ.setdefault("ARCHFLAGS", f"-arch {platform.machine()}")
    with_cuda, with_mps = not isinstance(toolkit, str), MACOS and torch.backends.mps.is_built()
    groups = library_groups(build / "generated", with_cuda, with_mps, only_set)
    library = _extension(library_name(only_set), groups, with_cuda)
    return {"ext_modules": [library], "cmdclass": {"build_ext": Build}}
