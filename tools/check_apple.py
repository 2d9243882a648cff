"""Has clang check every C++ file for Apple silicon, against the headers of torch's macOS wheel. It needs no Mac.

The `ziglang` package brings clang, libc++ and macOS's C headers. Nothing is linked or run.
"""

import os
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch
import ziglang

from brotensor_torch._build import extension, sources
from brotensor_torch._build.flags import FLAGS, KERNEL_FLAGS
from brotensor_torch._build.graph import Group
from brotensor_torch._build.layout import CSRC

VERSION = torch.__version__.partition("+")[0]
WORK = Path(__file__).resolve().parent.parent / "build/apple" / VERSION
ZIG = Path(ziglang.__file__).parent

# What zig's own driver would set for its libc++, which has no configuration file.
LIBCXX = {
    "ABI_VERSION": 1,
    "ABI_NAMESPACE": "__1",
    "HAS_THREADS": 1,
    "HAS_MONOTONIC_CLOCK": 1,
    "HAS_TERMINAL": 1,
    "HAS_MUSL_LIBC": 0,
    "HAS_FILESYSTEM": 1,
    "HAS_RANDOM_DEVICE": 1,
    "HAS_LOCALIZATION": 1,
    "HAS_UNICODE": 1,
    "HAS_WIDE_CHARACTERS": 1,
    "HAS_VENDOR_AVAILABILITY_ANNOTATIONS": 0,
    "HARDENING_MODE": "_LIBCPP_HARDENING_MODE_NONE",
    "ASSERTION_SEMANTIC_DEFAULT": "_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
    "PSTL_BACKEND_SERIAL": "",
}


def torch_headers() -> Path:
    if not (WORK / "torch").exists():
        WORK.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=WORK) as folder:
            options = [
                "--quiet",
                "--no-deps",
                "--only-binary=:all:",
                "--platform=macosx_14_0_arm64",
                f"--dest={folder}",
            ]
            subprocess.run([sys.executable, "-m", "pip", "download", *options, f"torch=={VERSION}"], check=True)
            with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
                wheel.extractall(folder, [name for name in wheel.namelist() if name.startswith("torch/include/")])
            Path(folder, "torch").rename(WORK / "torch")
    return WORK / "torch/include"


def clang(*arguments: str | Path) -> str:
    """Its complaints."""
    system = [ZIG / "lib" / name for name in ("libcxx/include", "libcxxabi/include", "include")]
    system += [*ZIG.glob("lib/libc/include/any-darwin-any"), torch_headers()]
    command = [ZIG / "zig", "clang", "-target", "arm64-apple-macos14", "-nostdinc", *FLAGS, "-Werror"]
    command += [*(f"-isystem{folder}" for folder in system), *(f"-D_LIBCPP_{k}={v}" for k, v in LIBCXX.items())]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True, cwd=WORK)  # it leaves a null.o
    return done.stderr or (f"clang ended with status {done.returncode}\n" if done.returncode else "")


def groups() -> list[Group]:
    """As a build on a Mac has them."""
    generated = WORK / "generated"
    host = extension.library_groups(generated, with_cuda=False, with_mps=True)[0]
    kernels = ["-DBT_ISA=baseline", "-DCPU_CAPABILITY=DEFAULT", *KERNEL_FLAGS]
    return [
        replace(host, flags=["-Xpreprocessor", *host.flags]),
        Group("baseline", sources.cpu("baseline", generated), kernels, extension.KERNEL_HEADERS),
        *extension.emulator_groups(WORK / "emulator"),
    ]


def flags_of(group: Group) -> list[str | Path]:
    """Precompiles its common headers."""
    flags: list[str | Path] = [*group.flags, *(f"-I{folder}" for folder in (*group.includes, CSRC))]
    if group.common:
        header = sources.write_if_changed(WORK / f"{group.name}.h", "".join(f"#include <{h}>\n" for h in group.common))
        precompiled = header.with_suffix(".pch")
        if complaints := clang(*flags, "-fpch-instantiate-templates", "-x", "c++-header", header, "-o", precompiled):
            sys.exit(complaints)
        flags += ["-include-pch", precompiled]
    return flags


def main() -> None:
    torch_headers()
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        pairs = zip(found := groups(), pool.map(flags_of, found), strict=True)
        commands = [[*flags, "-fsyntax-only", file] for group, flags in pairs for file in group.files]
        complaints = "".join(pool.map(lambda command: clang(*command), commands))
    if complaints:
        sys.exit(complaints)
    print(f"clang accepts all {len(commands)} files for arm64 macOS, with torch {VERSION}")


if __name__ == "__main__":
    main()
