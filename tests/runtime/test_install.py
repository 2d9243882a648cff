"""Packaging and rebuilding, on a copy of the package whose sources compile at once. `make check-install` uses the real ones."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
import zipfile

import pytest
import torch
from torch.utils import cpp_extension

from brotensor_torch._build import jit
from brotensor_torch._build.extension import HOST_HEADERS, KERNEL_HEADERS
from brotensor_torch._build.flags import INSTRUCTION_SETS
from brotensor_torch._build.layout import X86
from tests.support.processes import ROOT

# In place of the compiler. It notes each object, and misbehaves as $FAULT says.
WRAPPER = """#!/bin/sh
for word; do
  [ "$last" = -o ] && output=$word
  last=$word
done
case $output in *.o) echo "$output" >> "$CONTROL/compiled";; esac
case $FAULT:$output in
  full:*.o) echo "fatal error: cannot write: No space left on device" >&2; exit 1;;
  stall:*/first_cpu.o) touch "$CONTROL/stalled"; while [ -e "$CONTROL/stalled" ]; do sleep 0.05; done;;
  cut:*.so*) echo half > "$output"; kill -9 $PPID; exit 1;;
esac
exec c++ "-I$CONTROL/include" "$@"
"""

# The miniature is built with none of the settings that change a library's name.
LIBRARY = "torch_" + re.sub(r"\W", "_", torch.__version__)

HOST = 'extern "C" __attribute__((visibility("default"))) int answer() { return 42; }'


class Miniature:
    def __init__(self, folder):
        self.root, self.cache, self.control = folder / "a checkout", folder / "a cache", folder / "control"
        shutil.copytree(ROOT / "brotensor_torch/_build", self.root / "brotensor_torch/_build")
        for name in ("brotensor_torch/_runtime/loader.py", "setup.py", "pyproject.toml", "MANIFEST.in", "README.md"):
            self.write(name, (ROOT / name).read_text())
        self.write("brotensor_torch/__init__.py", "from ._runtime.loader import load\nLOADED = load()\n")
        self.write("csrc/host/answer.cpp", HOST)
        self.write("csrc/ops/one/first_cpu.cpp", "namespace BT_ISA { int first() { return 1; } }")
        self.write("csrc/host/emulator/library.cpp", "#error only tests build this")
        for name in ("brotensor_torch/_runtime/__init__.py", "csrc/host/metal/backend.cpp", "csrc/common/expression.h"):
            self.write(name, "")
        # Empty files hide the headers of torch's that are precompiled, which would take a minute.
        for name in (*HOST_HEADERS, *KERNEL_HEADERS):
            self.write(self.control / "include" / name, "")
        self.write(self.control / "wrapped-c++", WRAPPER).chmod(0o755)
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("BROTENSOR_")} | {
            "BROTENSOR_CACHE": str(self.cache),
            "BROTENSOR_CUDA": "0",
            "CONTROL": str(self.control),
            "CXX": str(self.control / "wrapped-c++"),
        }

    def write(self, name, text):
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(text)
        return self.root / name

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

    def build_in_place(self, **variables):
        """As make does. Returns its exit status, its output, and the group of each file that it compiled."""
        self.variables |= variables
        log = self.write(self.control / "compiled", "")
        process = self.python("brotensor_torch/_build/run.py", stderr=subprocess.STDOUT)
        output = process.communicate()[0]
        return process.returncode, output, sorted(line.split("/")[-3] for line in log.read_text().splitlines())

    def loaded(self):
        output, told = self.start_import().communicate()
        assert output.startswith("42 "), told
        return output.strip().rpartition("/")[2]


@pytest.fixture
def miniature(tmp_path):
    yield (made := Miniature(tmp_path.resolve()))
    (made.control / "stalled").unlink(missing_ok=True)


def test_after_a_killed_build_one_of_several_imports_builds_and_shows_progress(miniature):
    miniature.variables["FAULT"] = "stall"
    victim = miniature.start_import(start_new_session=True)
    while not (miniature.control / "stalled").exists():
        assert victim.poll() is None, victim.stderr.read()
        time.sleep(0.05)
    os.killpg(victim.pid, signal.SIGKILL)  # ninja too, but its compilers each have a group of their own, and live on
    victim.communicate()
    assert not list(miniature.cache.rglob("*.so"))

    del miniature.variables["FAULT"]
    processes = [miniature.start_import() for _ in range(3)]
    (told,) = [told for process in processes if "Building them once" in (told := miniature.imports(process))]
    assert re.search(r"^\[(\d+)/\1\] \w+ \w+/\w+$", told, re.M), told
    assert sorted(path.name for path in miniature.cache.glob("*/*")) == ["lock", f"{LIBRARY}.so"]

    (miniature.control / "stalled").unlink()
    miniature.variables["CXX"] = "no-such-compiler"
    assert miniature.imports() == ""


@pytest.mark.parametrize(
    ("fault", "complaint"), [("full", "No space left on device"), ("cut", "the build was stopped by signal 9")]
)
def test_a_failed_build_gives_its_cause_and_keeps_nothing(miniature, fault, complaint):
    miniature.variables["FAULT"] = fault
    assert complaint in miniature.refuses()
    assert [path.name for path in miniature.cache.glob("*/*")] == ["lock"]


def test_a_checkout_is_rebuilt_only_with_cause_and_werror_sees_an_earlier_warning(miniature):
    assert miniature.build_in_place()[::2] == (0, sorted(["host", *INSTRUCTION_SETS]))
    miniature.write(miniature.control / "bin/ninja", "#!/bin/sh\necho another ninja; exit 1\n").chmod(0o755)
    path = f"{miniature.control / 'bin'}{os.pathsep}{os.environ['PATH']}"
    assert miniature.build_in_place(PATH=path, BROTENSOR_WERROR="1")[::2] == (0, [])

    miniature.write("csrc/host/answer.cpp", f"{HOST}\nint careless() {{ int unused; return 0; }}\n")
    assert miniature.build_in_place(BROTENSOR_WERROR="0")[::2] == (0, ["host"])
    status, output, compiled = miniature.build_in_place(BROTENSOR_WERROR="1")
    assert status and "unused variable" in output and not compiled


@pytest.mark.skipif(not X86, reason="other processors have one instruction set")
def test_the_demos_library_serves_only_its_own_instruction_set_and_its_objects_are_reused(miniature):
    demo = miniature.build_in_place(BROTENSOR_NATIVE="1", ATEN_CPU_CAPABILITY="default")
    assert demo[::2] == (0, ["baseline", "host"])
    assert miniature.loaded() == f"{LIBRARY}_baseline.so"
    if torch.backends.cpu.get_cpu_capability() != "DEFAULT":
        miniature.variables |= {"ATEN_CPU_CAPABILITY": "avx2", "CXX": "no-such-compiler"}
        assert "no kernels built" in miniature.refuses()

    whole = miniature.build_in_place(BROTENSOR_NATIVE="0", CXX=str(miniature.control / "wrapped-c++"))
    assert whole[::2] == (0, ["avx2", "avx512"])
    miniature.variables["ATEN_CPU_CAPABILITY"] = "default"
    assert miniature.loaded() == f"{LIBRARY}.so"


def test_a_library_for_another_build_of_the_same_release_is_passed_over(miniature):
    miniature.write("other.cpp", "extern int of_another_torch; int use() { return of_another_torch; }")
    (library := miniature.root / f"brotensor_torch/_lib/{LIBRARY}.so").parent.mkdir()
    lenient = ["-Wl,-undefined,dynamic_lookup"] * (sys.platform == "darwin")
    subprocess.run(["c++", "-shared", "-fPIC", *lenient, miniature.root / "other.cpp", "-o", library], check=True)
    assert "symbol" not in miniature.imports()

    (cached,) = miniature.cache.rglob("*.so")
    cached.write_text("damaged")
    assert f"Delete {cached.parent} to build them again" in miniature.refuses()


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


def test_packages_hold_the_sources_and_nothing_stale(miniature):
    def build(kind):
        code = f"import setuptools.build_meta as backend; backend.build_{kind}('dist')"
        process = miniature.python("-c", code, stderr=subprocess.STDOUT)
        assert (log := process.communicate()[0]) and process.returncode == 0, log

    miniature.variables["BROTENSOR_EMULATOR"] = "1"
    for name in ("brotensor_torch/_lib/stale.so", "csrc/host/stale.cpp.bak", "brotensor_torch/stale.py"):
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
    assert {f"brotensor_torch/_lib/{LIBRARY}.so", "brotensor_torch/csrc/host/answer.cpp"} < set(in_wheel)
    assert {"csrc/host/emulator/library.cpp", "brotensor_torch/_build/run.py"} < set(in_sdist)
    assert not [name for name in in_wheel + in_sdist if "stale" in name]
    assert not [name for name in in_wheel if "emulator" in name]


def test_a_users_op_links_when_the_path_of_torch_has_spaces(tmp_path, monkeypatch):
    (link := tmp_path / "an environment").symlink_to(cpp_extension.TORCH_LIB_PATH)
    monkeypatch.setattr(cpp_extension, "TORCH_LIB_PATH", str(link))
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path / "cache"))
    (unit := jit.for_cpu("int answer() { return 42; }", "baseline")).build()
    assert unit.path.exists() and str(link) == cpp_extension.TORCH_LIB_PATH
