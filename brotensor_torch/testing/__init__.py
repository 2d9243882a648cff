"""The op table. One entry per op drives its tests, its benchmarks, the `check` command and the support matrix."""

import functools
import importlib
import pkgutil

from ._entry import Entry


@functools.cache
def table() -> dict[str, Entry]:
    families = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return {
        entry.name: entry for family in families for entry in importlib.import_module(f"{__name__}.{family}").ENTRIES
    }
