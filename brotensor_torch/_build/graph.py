"""Compiles groups of sources, each with its own flags, as one ninja graph, so that no core waits for a group to end."""

import hashlib
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .layout import ninja_program
from .sources import write_if_changed

# What the compiler says about a file is kept, so that a later build can still fail on its warnings.
_RULES = """\
rule compile
  command = $compiler -MMD -MF $out.d $flags -c $in -o $out 2> $out.log; status=$$?; cat $out.log; exit $$status
  description = $label
  depfile = $out.d
  deps = gcc
"""


@dataclass
class Group:
    """Sources that share a compiler and its flags, and a folder for their objects."""

    name: str
    files: list[Path]
    flags: list[str]
    common: tuple[str, ...] = ()  # torch's headers that nearly all of them read, which take most of a file's time
    includes: list[Path] = field(default_factory=list)
    compiler: list[str] = field(default_factory=list)


def _escaped(text: str | Path) -> str:
    return str(text).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _edge(group: Group, source: Path, output: Path, flags: list[str], after: str = "") -> str:
    return (
        f"build {_escaped(output)} | {_escaped(output)}.log: compile {_escaped(source)} | {after}\n"
        f"  compiler = {_escaped(shlex.join(group.compiler))}\n"
        f"  flags = {_escaped(shlex.join(flags))}\n"
        f"  label = {group.name} {source.parent.name}/{source.stem}\n"
    )


def objects_of(group: Group, folder: Path) -> list[Path]:
    return [folder / group.name / source.parent.name / f"{source.stem}.o" for source in group.files]


def _edges(group: Group, folder: Path) -> str:
    edges, flags, after = [], group.flags, ""
    if group.common:
        # ninja notices other flags, but not another release of the compiler.
        version = subprocess.run([*group.compiler, "--version"], capture_output=True, check=True).stdout
        includes = "".join(f"#include <{name}>\n" for name in group.common)
        header = write_if_changed(
            folder / group.name / "common.h", f"// {hashlib.sha256(version).hexdigest()}\n{includes}"
        )
        precompiled = header.with_suffix(".h.gch")
        edges.append(_edge(group, header, precompiled, [*flags, "-x", "c++-header"]))
        flags, after = [*flags, "-include", str(header)], _escaped(precompiled)
    pairs = zip(group.files, objects_of(group, folder), strict=True)
    return "".join(edges + [_edge(group, source, output, flags, after) for source, output in pairs])


def compile_groups(groups: list[Group], folder: Path) -> None:
    """ninja starts files in the order given, so put the groups of few slow ones first."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_bytes(os.fsencode(_RULES + "".join(_edges(group, folder) for group in groups)))
    jobs = ["-j", count] if (count := os.environ.get("MAX_JOBS")) else []
    environment = os.environ | {"NINJA_STATUS": "[%f/%t] "}
    if status := subprocess.run([ninja_program(), *jobs], cwd=folder, env=environment).returncode:
        sys.exit(f"ninja ended with status {status}")


def warnings_of(groups: list[Group], folder: Path) -> str:
    """All that the compilers said about these groups, whichever build compiled each file."""
    logs = [Path(f"{path}.log") for group in groups for path in objects_of(group, folder)]
    return "".join(log.read_text(errors="replace") for log in logs)
