"""Keeps the cache of native code out of other users' hands: whoever can write there runs code in our process."""

import contextlib
import os
import stat
from pathlib import Path

from .layout import cache_root


class UnsafeCache(RuntimeError):
    pass


def make_folder(folder: Path) -> None:
    """With its missing parents. Whatever the umask, only their owner can write to them."""
    for path in reversed([folder, *folder.parents]):
        if not path.is_dir():
            with contextlib.suppress(FileExistsError):  # another process made it
                path.mkdir(0o755)
    if not folder.is_dir():
        raise NotADirectoryError(f"{folder} is not a folder")


def seal(path: Path) -> None:
    """Takes the right to write from all but the owner."""
    path.chmod(stat.S_IMODE(path.stat().st_mode) & ~0o022)


def refuse_if_exposed(path: Path) -> None:
    """Raises if any user of the machine could have put this file there. It need not exist yet."""
    root = cache_root()
    for part in (path, *path.parents):
        if not part.is_relative_to(root):
            break
        if not os.path.exists(part):
            continue
        status = part.stat()
        # In a sticky folder, such as /tmp, anybody can add an entry, but not replace another's.
        is_sticky = part.is_dir() and status.st_mode & stat.S_ISVTX
        if status.st_mode & stat.S_IWOTH and not is_sticky:
            cure = f"Run `chmod -R o-w {root}` if you trust what it holds"
            raise UnsafeCache(f"every user can write to {part}. {cure}, or set BROTENSOR_CACHE to a folder of your own")
        if part.parent.stat().st_mode & stat.S_IWOTH and status.st_uid not in (0, os.geteuid()):
            raise UnsafeCache(f"another user made {part}. Set BROTENSOR_CACHE to a folder of your own")
