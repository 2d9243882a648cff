"""Hands the build to brotensor_torch._build, which an installed package also uses to rebuild itself."""

import importlib
import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent

# Importing brotensor_torch itself would need the library that is about to be built.
sys.path.append(str(ROOT / "brotensor_torch"))
arguments = importlib.import_module("_build.extension").setup_arguments(ROOT / "build")
sys.path.pop()


class BuildWithSources(build_py):
    """Ships csrc inside the package, without the emulator."""

    def run(self) -> None:
        super().run()
        if not self.editable_mode:
            package = Path(self.build_lib, "brotensor_torch")
            for stale in ("csrc", "_lib"):
                shutil.rmtree(package / stale, ignore_errors=True)
            shutil.copytree(ROOT / "csrc", package / "csrc", ignore=shutil.ignore_patterns("emulator"))


arguments["cmdclass"]["build_py"] = BuildWithSources
setup(**arguments)
