"""Runs a build in another process, and shows its progress.

As a script: `run.py` builds a checkout in place, and `run.py FOLDER` builds an installed package's sources there.
"""

import re
import subprocess
import sys
from pathlib import Path


def run(*arguments: str, cwd: Path | None = None) -> None:
    """Runs Python with these arguments, showing one short line for each file that ninja compiles."""
    log: list[str] = []
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace") as build:
        assert build.stdout
        for line in build.stdout:
            if step := re.match(r"(\[\d+/\d+\]) .*? -o .*?/(host|baseline|avx\d+|emulat\w+)/.*?(\w+/\w+)\.o\b", line):
                print(f"  {step[2]} {step[1]} {step[3]}", file=sys.stderr, flush=True)
            elif line.startswith("brotensor_torch:"):
                print(line, end="", file=sys.stderr, flush=True)
            elif " -MMD " not in line:
                log.append(line)
    if build.returncode:
        raise RuntimeError("the build failed:\n" + "".join(log[:150]))


def build_into(folder: Path) -> None:
    """Leaves the library in `folder`/brotensor_torch/_lib."""
    # -I would drop the user's site-packages, so take only this folder off the path: its modules are not top-level.
    sys.path[0] = str(Path(__file__).resolve().parent.parent)
    import importlib

    import setuptools

    arguments = importlib.import_module("_build.extension").setup_arguments(folder / "objects")
    setuptools.setup(name="brotensor_torch", packages=[], script_args=["-q", "build_ext", "-b", str(folder)], **arguments)


if __name__ == "__main__":
    if len(sys.argv) > 1:
        build_into(Path(sys.argv[1]))
    else:
        try:
            run("setup.py", "-q", "build_ext", "--inplace", cwd=Path(__file__).resolve().parents[2])
        except RuntimeError as error:
            sys.exit(str(error))
