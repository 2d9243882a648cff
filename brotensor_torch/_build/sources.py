"""Finds the sources by their names, and generates the few that only list or embed others."""

import re
from collections.abc import Iterable
from pathlib import Path

from .layout import CSRC

# Folders of csrc/gpu and csrc/host that belong to one back end.
BACK_ENDS = ("cuda", "metal", "emulator")

# Headers that every back end compiles.
FUNCTORS = ("*_pointwise.h", "*_reduction.h")

# A CPU kernel file that starts with this line is not built for AVX-512.
NO_AVX512 = "// Memory-bound: no AVX-512 build."

# What those files call.
ALSO_AVX2 = tuple(f"cpu/{name}_cpu.cpp" for name in ("block", "gemm", "products"))

# Starts a unit whose code is all inlined into its engine's loops. csrc/common/portable.h says why.
FLATTENED = "#define BT_FLATTENED\n"


def _back_end_of(path: Path) -> str | None:
    return next((part for part in path.relative_to(CSRC).parts if part in BACK_ENDS), None)


def find(*patterns: str, back_end: str | None = None) -> list[Path]:
    """The matching files that all back ends share, or those of one."""
    found = {path for pattern in patterns for path in CSRC.rglob(pattern)}
    return sorted(path for path in found if _back_end_of(path) == back_end)


def write_if_changed(path: Path, text: str) -> Path:
    if not path.exists() or path.read_text(encoding="ascii") != text:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="ascii")
    return path


def _unit(path: Path, files: Iterable[Path], preamble: str = "") -> Path:
    includes = "".join(f'#include "{file.relative_to(CSRC).as_posix()}"\n' for file in files)
    return write_if_changed(path, preamble + includes)


def _units(files: Iterable[Path], folder: Path, suffix: str, preamble: str = "") -> list[Path]:
    """One translation unit for each family's share of the files, and one for those outside csrc/ops."""
    families: dict[str, list[Path]] = {}
    for file in files:
        families.setdefault(file.parent.name if file.is_relative_to(CSRC / "ops") else "shared", []).append(file)
    return [_unit(folder / f"{family}{suffix}", members, preamble) for family, members in families.items()]


def host(generated: Path) -> list[Path]:
    """A family's files are compiled together, since most of a file's time goes into instantiating torch's templates."""
    return _units([path for path in find("*.cpp") if not path.stem.endswith("_cpu")], generated, "_host.cpp")


def _is_memory_bound(path: Path) -> bool:
    return path.read_text(encoding="utf-8").startswith(NO_AVX512)


def cpu(isa: str, generated: Path) -> list[Path]:
    files = [path for path in find("*_cpu.cpp") if not (isa == "avx512" and _is_memory_bound(path))]
    # The slowest come first, so that no core waits for them at the end.
    return _units(find(*FUNCTORS), generated, "_functors.cpp", FLATTENED) + files


def avx2_for_avx512() -> list[Path]:
    """The files whose AVX2 builds an AVX-512 processor runs."""
    return [
        path for path in find("*_cpu.cpp") if _is_memory_bound(path) or path.relative_to(CSRC).as_posix() in ALSO_AVX2
    ]


def gpu_units(generated: Path, suffix: str, probes: bool = False) -> list[Path]:
    """A family's functors and its other kernels are two units, so that none takes much longer than the rest."""
    kernels = [header for header in gpu_headers(probes) if header.stem.endswith("_gpu")]
    return [
        *_units(kernels, generated, f"_kernels{suffix}", FLATTENED),
        *_units(find(*FUNCTORS), generated, f"_functors{suffix}", FLATTENED),
    ]


def emulator(generated: Path) -> list[Path]:
    """Its host code, with the Metal launcher. The files that read torch's headers are one unit."""
    files = [*find("*.cpp", back_end="emulator"), CSRC / "gpu/entries.cpp", *metal(generated, probes=True)]
    with_torch = [path for path in files if path.is_relative_to(CSRC / "host")]
    return [_unit(generated / "emulator_host.cpp", with_torch), *(path for path in files if path not in with_torch)]


def gpu_headers(probes: bool = False) -> list[Path]:
    return find("*_gpu.h", *FUNCTORS) + (find("*_gpu.h", back_end="emulator") if probes else [])


def metal(generated: Path, probes: bool = False) -> list[Path]:
    """The Metal launcher, and the text of every header that a kernel's source string can hold."""
    texts: dict[str, str] = {}
    pending = [path.relative_to(CSRC).as_posix() for path in gpu_headers(probes)] + ["common/expression.h"]
    foreign = re.compile(r"cpu/(?!kernel\.h)|gpu/(cuda/|emulator/|kernel\.h)")
    while pending:
        name = pending.pop()
        if name not in texts:
            texts[name] = (CSRC / name).read_text(encoding="ascii")
            pending += [i for i in re.findall(r'^#include "(.+)"', texts[name], re.M) if not foreign.match(i)]
    cases = "".join(f'  if (path == "{name}") return R"header({texts[name]})header";\n' for name in sorted(texts))
    table = (
        "#include <string_view>\n\nnamespace bt::gpu {\n"
        f"std::string_view embedded_header(std::string_view path) {{\n{cases}  return {{}};\n}}\n}}\n"
    )
    return [*find("*.cpp", back_end="metal"), write_if_changed(generated / "embedded_headers.cpp", table)]
