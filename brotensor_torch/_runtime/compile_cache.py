"""Completes the key of torch.compile's disk caches.

torch keys them on a graph before its ops are differentiated or decomposed, so the key knows nothing of our gradients,
references and fake kernels. Nor does it hold the instruction set that the cached C++ was generated for.
"""

import functools
import hashlib
import os
import re

import torch

from .._build.layout import CSRC, PACKAGE

# What runs after Dynamo has made its graph. A build from a clone changes these without changing the version.
_PYTHON_SOURCES = "_runtime/**/*.py", "_ops/**/*.py"
_CPP_SOURCES = "host/*", "ops/*/*.cpp", "ops/*/*.h"

_marks: dict[str, str] = {}


@functools.cache
def _sources_digest() -> str:
    paths = [path for pattern in _PYTHON_SOURCES for path in PACKAGE.glob(pattern)]
    paths += [path for pattern in _CPP_SOURCES for path in CSRC.glob(pattern)]
    digest = hashlib.sha256()
    for path in sorted(paths):
        if path.is_file() and not path.stem.endswith(("_cpu", "_gpu", "_cases")):  # those are not traced
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def refresh_cache_key() -> None:
    """Puts our part into the tag, beside the user's own.

    It is called for each op that Dynamo traces, since a user may assign the tag, and each thread may have its own.
    """
    # Inductor reads the variable for itself, even after torch has chosen its kernels.
    instruction_set = torch.backends.cpu.get_cpu_capability(), os.environ.get("ATEN_CPU_CAPABILITY", "")
    marks = [f"{name} {value}" for name, value in sorted(_marks.items())]
    ours = "; ".join([_sources_digest(), " ".join(instruction_set).strip(), *marks])
    config = torch.compiler.config
    config.cache_key_tag = re.sub(r"\[brotensor .*?\]", "", config.cache_key_tag) + f"[brotensor {ours}]"


def mark_compiler_caches(name: str, value: object) -> None:
    """For whatever else changes a compiled graph. The mark replaces an earlier one of its name."""
    _marks[name] = str(value)
    refresh_cache_key()
