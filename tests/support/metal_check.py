"""Holds a source string to what Metal's compiler accepts, with clang."""

import re
import subprocess
from pathlib import Path

CLANG = [
    "clang",
    "-fsyntax-only",
    "-D__METAL_VERSION__=310",
    f"-isystem{Path(__file__).parent / 'metal'}",
    "-Wall",
    "-Werror",
]
CLANG += ["-Wno-unknown-attributes", "-Wno-undefined-internal", "-Wno-unused-const-variable"]
ADDRESS_SPACES = ["-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc"]
CXX14 = ["-x", "c++", "-std=c++14", "-pedantic-errors", "-nostdinc", "-Wno-duplicate-decl-specifier"]
# What both dialects accept and Metal does not, as it shows in clang's syntax tree.
FORBIDDEN = {
    "no address space": r"(Decl|CStyleCastExpr|CXX\w+CastExpr) 0x[^'\n]*'[^'\n]*__generic [^'\n]*[*&].*",
    "a lambda": r"LambdaExpr",
    "a derived class": r"-(public|private|protected) '",
    "long long": r"'[^'\n]*long long",
    "a double": r"'double'",
    "a member function that is not static": r"CXXMethodDecl(?!.* static).*",
}


def written_nodes(dump):
    """The lines of a syntax tree, less the members that the compiler declared by itself."""
    skipping = None
    for line in dump.splitlines():
        depth = len(line) - len(line.lstrip("|`- "))
        if skipping is None or depth <= skipping:
            skipping = depth if " implicit " in line else None
            if skipping is None:
                yield line


def metal_faults(source):
    """What Metal's compiler would refuse in this source, as far as clang can tell."""

    def clang(*flags):
        return subprocess.run([*CLANG, *flags, "-"], input=source, capture_output=True, text=True)

    spaces, level = clang(*ADDRESS_SPACES, "-Xclang", "-ast-dump", "-Xclang", "-ast-dump-filter=bt"), clang(*CXX14)
    faults = re.findall(r"error: (.*)", spaces.stderr + level.stderr)
    assert faults or (spaces.returncode == level.returncode == 0 and "FunctionDecl" in spaces.stdout)
    nodes = "\n".join(written_nodes(spaces.stdout))
    faults += [f"{what}: {found[0]}" for what, pattern in FORBIDDEN.items() if (found := re.search(pattern, nodes))]
    return faults + ["text that is not ASCII"] * (not source.isascii())
