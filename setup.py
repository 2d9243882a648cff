"""Hands the build to brotensor_torch._build, which an installed package also uses to rebuild itself."""

import importlib
import os
import platform
import shutil
import sys
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent

# Importing brotensor_torch itself would need the library that is about to be built.
sys.path.insert(0, str(ROOT / "brotensor_torch"))
importlib.import_module("_build")
del sys.path[0]
native = os.environ.get("BROTENSOR_NATIVE") == "1"
arguments = importlib.import_module("_build.extension").setup_arguments(ROOT / "build", native)


class BuildWithSources(build_py):
    """Ships csrc inside the package, without the emulator, and nothing that an earlier build left."""

    def run(self) -> None:
        if self.editable_mode:
            return super().run()
        package = Path(self.build_lib, "brotensor_torch")
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        for source in (ROOT / "csrc").rglob("*"):
            path = source.relative_to(ROOT)
            if path.suffix in (".h", ".cpp") and "emulator" not in path.parts:
                (package / path).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(source, package / path)


class WheelForAnyPython(bdist_wheel):
    """The library calls torch and not Python, so it is tied to the platform alone."""

    def run(self) -> None:
        shutil.rmtree(self.bdist_dir, ignore_errors=True)
        super().run()

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2].replace("universal2", platform.machine())


arguments["cmdclass"] |= {"build_py": BuildWithSources, "bdist_wheel": WheelForAnyPython}
setup(**arguments)
