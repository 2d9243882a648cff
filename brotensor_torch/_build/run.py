"""Runs a build in another process, and shows its progress.

As a script: `run.py` builds a checkout in place, and `run.py FOLDER` builds an installed package's sources there.
"""

import importlib
import os
import subprocess
import sys
from collections import deque
from pathlib import Path


class BuildError(RuntimeError):
    pass


def run_into(folder: Path) -> None:
    """Builds against the torch that this process sees, however it came by its path."""
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(entry) for entry in sys.path)}
    command, last_lines = [sys.executable, __file__, str(folder)], deque[str](maxlen=40)
    # The output goes through sys.stderr, which in a notebook is not this process's own.
    with subprocess.Popen(
        command,
        cwd=folder,
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    ) as build:
        for line in build.stdout or ():
            print(line, end="", file=sys.stderr, flush=True)
            last_lines.append(line)
    if status := build.returncode:
        how = f"was stopped by signal {-status}" if status < 0 else "failed"
        raise BuildError(f"the build {how}. Its output ends with:\n{''.join(last_lines)}")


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
        os.chdir(Path(__file__).resolve().parents[2])
        os.execv(sys.executable, [sys.executable, "setup.py", "-q", "build_ext", "--inplace"])
