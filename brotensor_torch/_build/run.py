"""Runs a build in another process, and shows its progress.

As a script: `run.py` builds a checkout in place, and `run.py FOLDER` builds an installed package's sources there.
"""

import errno
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Any, TextIO


class BuildError(RuntimeError):
    def __init__(self, status: int, log: list[str]) -> None:
        self.killed = status < 0
        self.disk_was_full = any(os.strerror(code) in line for code in (errno.ENOSPC, errno.EDQUOT) for line in log)
        how = f"was stopped by signal {-status}" if self.killed else "failed"
        starved = any(re.search(r"Killed signal terminated program|unable to execute command: Killed", x) for x in log)
        hint = ", probably for lack of memory (MAX_JOBS=1 compiles one file at a time)" * starved
        super().__init__(f"the build {how}{hint}:\n{''.join(log[:150])}")


def run(*arguments: str, **options: Any) -> None:
    """Runs Python with these arguments, showing one short line for each file that ninja compiles."""
    log: list[str] = []
    options |= {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with subprocess.Popen([sys.executable, *arguments], **options) as build:
        assert build.stdout
        for line in build.stdout:
            if re.match(r"\[\d+/\d+\] ", line):
                print(f"  {line}", end="", file=sys.stderr, flush=True)
            elif line.startswith("brotensor_torch:"):
                print(line, end="", file=sys.stderr, flush=True)
            elif " -MMD " not in line:
                log.append(line)
    if build.returncode:
        raise BuildError(build.returncode, log)


def run_into(folder: Path, lock: TextIO) -> None:
    """Builds against the torch that this process sees, however it came by its path. The build holds `lock` open."""
    path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    run(__file__, str(folder), cwd=folder, stdin=lock, pass_fds=[lock.fileno()], env=os.environ | {"PYTHONPATH": path})


def build_into(folder: Path) -> None:
    """Leaves the library in `folder`/brotensor_torch/_lib."""
    os.umask(os.umask(0o022) | 0o022)  # nobody else may write to code that will be loaded
    # Importing brotensor_torch itself would need the library that is about to be built.
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    importlib.import_module("_build")
    # Neither the package's modules nor this folder's are top-level.
    sys.path[:] = [entry for entry in sys.path[1:] if Path(entry) != Path(__file__).resolve().parent]

    import setuptools

    arguments = importlib.import_module("_build.extension").setup_arguments(folder / "objects")
    setuptools.setup(
        name="brotensor_torch", packages=[], script_args=["-q", "build_ext", "-b", str(folder)], **arguments
    )


if __name__ == "__main__":
    if len(sys.argv) > 1:
        build_into(Path(sys.argv[1]))
    else:
        try:
            run("setup.py", "-q", "build_ext", "--inplace", cwd=Path(__file__).resolve().parents[2])
        except BuildError as error:
            sys.exit(str(error))
