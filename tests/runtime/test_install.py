"""Packaging and rebuilding, on a copy of the package whose sources compile at once. `make check-install` uses the real ones."""

import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest
from torch.utils import cpp_extension

from brotensor_torch._build import jit
from brotensor_torch._build.layout import LIBRARY
from tests.support.processes import ROOT

# In place of ccache, and of the compiler that links. Files in $CONTROL make it misbehave.
WRAPPER = """#!/bin/sh
for word; do
  [ "$last" = -o ] && output=$word
  last=$word
done
case $output in
  *.o) echo "${output##*/}" >> "$CONTROL/compiled"
    [ -e "$CONTROL/full" ] && echo "fatal error: cannot write: No space left on device" && exit 1
    case $output in */first_cpu.o) [ -e "$CONTROL/stall" ] && touch "$CONTROL/stalled"
      while [ -e "$CONTROL/stall" ]; do sleep 0.05; done
    esac;;
  *.so*) [ -e "$CONTROL/cut" ] && echo half > "$output" && kill -9 $PPID && exit 1
esac
exec "$@"
"""


class Miniature:
    def __init__(self, folder):
        self.root, self.cache, self.control = folder / "a checkout", folder / "a cache", folder / "control"
        package = self.root / "brotensor_torch"
        shutil.copytree(ROOT / "brotensor_torch/_build", package / "_build")
        for name in ("brotensor_torch/_loader.py", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
            shutil.copy(ROOT / name, self.root / name)
        self.write("brotensor_torch/__init__.py", "from ._loader import load\nLOADED = load()\n")
        self.write(
            "csrc/core/host.cpp", 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'
        )
        self.write("csrc/ops/one/first_cpu.cpp", "namespace BT_ISA { int first() { return 1; } }")
        self.write("csrc/host/emulator/library.cpp", "#error only tests build this")
        for name in ("host/metal/backend.cpp", "common/expression.h"):
            self.write(f"csrc/{name}", "")
        self.control.mkdir()
        for name, text in [("ccache", WRAPPER), ("link-c++", f'#!/bin/sh\nexec "{self.control}/ccache" c++ "$@"\n')]:
            (self.control / name).write_text(text)
            (self.control / name).chmod(0o755)
        self.variables = os.environ | {
            "BROTENSOR_CACHE": str(self.cache),
            "BROTENSOR_CUDA": "0",
            "CONTROL": str(self.control),
            "PATH": f"{self.control}{os.pathsep}{os.environ['PATH']}",
        }

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)

    def python(self, *arguments, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "cwd": self.root} | options
        return subprocess.Popen([sys.executable, *map(str, arguments)], env=self.variables, **options)

    def start_import(self, **options):
        code = "import ctypes, brotensor_torch as bt; print(ctypes.CDLL(str(bt.LOADED)).answer(), bt.LOADED)"
        return self.python("-c", code, **options)

    def imports(self, process=None):
        """What a successful import told the user."""
        output, told = (process or self.start_import()).communicate()
        assert output.startswith(f"42 {self.cache}"), told
        return told

    def refuses(self):
        told = self.start_import().communicate()[1]
        assert "\nImportError: " in told, told
        return told.partition("\nImportError: ")[2]

    def compiled(self):
        return (self.control / "compiled").read_text().split()


@pytest.fixture
def miniature(tmp_path):
    yield (made := Miniature(tmp_path.resolve()))
    (made.control / "stall").unlink(missing_ok=True)


def test_imports_wait_for_the_compilers_of_a_killed_build_and_then_one_carries_on(miniature):
    (miniature.control / "stall").touch()
    victim = miniature.start_import(start_new_session=True)
    while not (miniature.control / "stalled").exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)  # ninja too, but it gives each compiler a group of its own
    victim.communicate()
    started = miniature.compiled().count("first_cpu.o")  # once for each instruction set, at most

    processes = [miniature.start_import() for _ in range(4)]
    for process in processes:
        assert "Waiting for another process's build" in process.stderr.readline()
    assert miniature.compiled().count("first_cpu.o") == started
    (miniature.control / "stall").unlink()
    assert sum("Building them once" in miniature.imports(process) for process in processes) == 1
    assert miniature.compiled().count("host.o") == 1
    assert not list(miniature.cache.rglob("*.o"))

    miniature.variables["CXX"] = "no-such-compiler"
    assert miniature.imports() == ""


def test_a_full_disk_is_named_and_half_a_link_is_not_kept(miniature):
    miniature.variables["CXX"] = "link-c++"
    (miniature.control / "full").touch()
    assert "the disk is full. Set BROTENSOR_CACHE" in miniature.refuses()
    (miniature.control / "full").rename(miniature.control / "cut")
    assert "the build was stopped by signal 9" in miniature.refuses()
    (miniature.control / "cut").unlink()
    miniature.imports()


def test_a_library_for_another_build_of_the_same_release_is_passed_over(miniature):
    miniature.write("other.cpp", "extern int of_another_torch; int use() { return of_another_torch; }")
    (library := miniature.root / f"brotensor_torch/_lib/{LIBRARY}.so").parent.mkdir()
    lenient = ["-Wl,-undefined,dynamic_lookup"] * (sys.platform == "darwin")
    subprocess.run(["c++", "-shared", "-fPIC", *lenient, miniature.root / "other.cpp", "-o", library], check=True)
    assert "symbol" not in miniature.imports()

    (cached,) = miniature.cache.rglob("*.so")
    cached.write_text("damaged")
    assert f"Delete {cached.parents[2]} to build them again" in miniature.refuses()


@pytest.mark.parametrize(
    ("cache", "complaint"),
    [("README.md/cache", "Set BROTENSOR_CACHE to a writable folder"), ("12:30", "cannot hold a path with ':' in it")],
)
def test_a_cache_that_cannot_be_used_is_explained(miniature, cache, complaint):
    miniature.variables["BROTENSOR_CACHE"] = str(miniature.root / cache)
    assert complaint in (told := miniature.refuses()) and str(miniature.root / cache) in told


@pytest.mark.slow
def test_only_its_owner_can_write_to_a_rebuild_and_an_open_one_is_refused(miniature):
    miniature.imports(miniature.start_import(umask=0))
    assert not [path for path in (miniature.cache, *miniature.cache.rglob("*")) if path.stat().st_mode & 0o022]
    (library,) = miniature.cache.rglob("*.so")
    library.chmod(0o777)
    assert f"every user can write to {library}" in miniature.refuses()


@pytest.mark.slow
def test_precompiled_headers_work_in_a_path_with_spaces(miniature):
    miniature.variables["TORCH_NO_COMPILER_WRAPPER"] = "1"
    assert "] host host/common\n" in miniature.imports()


def test_packages_hold_the_sources_and_nothing_stale(miniature):
    def build(kind):
        code = f"import setuptools.build_meta as backend; backend.build_{kind}('dist')"
        process = miniature.python("-c", code, stderr=subprocess.STDOUT)
        assert (log := process.communicate()[0]) and process.returncode == 0, log

    miniature.variables["BROTENSOR_EMULATOR"] = "1"
    for name in ("brotensor_torch/_lib/stale.so", "csrc/core/stale.cpp.bak", "brotensor_torch/stale.py"):
        miniature.write(name, "")
    build("wheel")
    (miniature.root / "brotensor_torch/stale.py").unlink()
    (interrupted,) = miniature.root.glob("build/bdist.*")
    miniature.write(interrupted / "wheel/brotensor_torch/stale_too.py", "")
    build("wheel")
    build("sdist")

    (wheel,), (sdist,) = (miniature.root.glob(f"dist/*{suffix}") for suffix in (".whl", ".tar.gz"))
    with zipfile.ZipFile(wheel) as zipped, tarfile.open(sdist) as tarred:
        in_wheel, in_sdist = zipped.namelist(), [name.partition("/")[2] for name in tarred.getnames()]
    assert "-py3-none-" in wheel.name and not wheel.name.endswith("-any.whl")
    assert {f"brotensor_torch/_lib/{LIBRARY}.so", "brotensor_torch/csrc/core/host.cpp"} < set(in_wheel)
    assert {"csrc/host/emulator/library.cpp", "brotensor_torch/_build/run.py"} < set(in_sdist)
    assert not [name for name in in_wheel + in_sdist if "stale" in name]
    assert not [name for name in in_wheel if "emulator" in name]


def test_a_users_op_links_when_the_path_of_torch_has_spaces(tmp_path, monkeypatch):
    (link := tmp_path / "an environment").symlink_to(cpp_extension.TORCH_LIB_PATH)
    monkeypatch.setattr(cpp_extension, "TORCH_LIB_PATH", str(link))
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path / "cache"))
    (unit := jit.for_cpu("int answer() { return 42; }", "baseline")).build()
    assert unit.path.exists() and str(link) == cpp_extension.TORCH_LIB_PATH
