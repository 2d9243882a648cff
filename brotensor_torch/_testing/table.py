"""The op table. One entry per op drives its tests, its benchmarks, the `check` command and the support matrix."""

import functools
import importlib

from .._build.layout import PACKAGE
from .entry import Entry


@functools.cache
def table() -> dict[str, Entry]:
    """From each `<kernel>_cases.py` of each family."""
    files = sorted(PACKAGE.glob("_ops/*/*_cases.py"))
    modules = [f"brotensor_torch._ops.{path.parent.name}.{path.stem}" for path in files]
    return {entry.name: entry for module in modules for entry in importlib.import_module(module).ENTRIES}
