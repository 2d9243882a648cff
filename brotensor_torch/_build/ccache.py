"""Lets a compiler cache recognise a file wherever pip has unpacked it, and whichever environment holds torch."""

import os
import shutil
from pathlib import Path


def launcher() -> list[str]:
    """What goes in front of the compiler, if anything. The switch is torch's."""
    if os.environ.get("TORCH_NO_COMPILER_WRAPPER"):
        return []
    return [name for name in ("ccache", "sccache") if shutil.which(name)][:1]


def link(alias: Path, target: Path) -> Path:
    """Paths are part of the cache's key, but ccache makes those below CCACHE_BASEDIR relative.

    So the build names that folder as the base, and reaches everything else through links in it.
    """
    if not alias.is_symlink() or alias.readlink() != target:
        alias.parent.mkdir(parents=True, exist_ok=True)
        alias.unlink(missing_ok=True)
        alias.symlink_to(target)
    return alias
