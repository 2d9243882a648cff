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


def units(headers: Iterable[Path], folder: Path, suffix: str) -> list[Path]:
    """One translation unit for each family's share of the headers."""
    families: dict[str, str] = {}
    for header in headers:
        line = f'#include "{header.relative_to(CSRC).as_posix()}"\n'
        families[header.parent.name] = families.get(header.parent.name, "") + line
    return [write_if_changed(folder / f"{family}{suffix}", text) for family, text in families.items()]


def host() -> list[Path]:
    return [path for path in find("*.cpp") if not path.stem.endswith("_cpu")]


def cpu(isa: str, generated: Path) -> list[Path]:
    files = find("*_cpu.cpp")
    if isa == "avx512":
        files = [path for path in files if not path.read_text(encoding="utf-8").startswith(NO_AVX512)]
    # The slowest come first, so that no core waits for them at the end.
    return units(find(*FUNCTORS), generated, "_functors.cpp") + files


def gpu_units(folder: Path, suffix: str, probes: bool = False) -> list[Path]:
    """A family's functors and its other kernels are two units, so that none takes much longer than the rest."""
    kernels = [header for header in gpu_headers(probes) if header.stem.endswith("_gpu")]
    return units(find(*FUNCTORS), folder, f"_functors{suffix}") + units(kernels, folder, f"_kernels{suffix}")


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
