"""Installs the working tree as users do, each time in a new environment, and then upgrades torch under it.

It needs git, a C++ compiler and pip's index. It compiles the whole library twice, and one instruction set of it
five times.
"""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# What earlier builds leave in a checkout, and no package may hold.
LITTER = ("brotensor_torch/_lib/torch_2_0_0.so", "csrc/host/check.cpp.bak")

PROBE = """
import json, torch, brotensor_torch as bt

x = torch.tensor([[3.0, 4.0]], requires_grad=True)
ours, theirs = bt.rms_norm(x, torch.ones(2), eps=0.0), torch.nn.functional.rms_norm(x, [2], eps=0.0)
torch.testing.assert_close(ours, theirs)
torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (ours, theirs)))
print(json.dumps({"library": str(bt._runtime.library.LOADED), "torch": torch.__version__}))
"""

USER_OP = """
import torch, brotensor_torch as bt

magnitude = bt.register_binary_op(bt.BinaryOpConfig("magnitude", "sqrt(a * a + b * b)"))
assert magnitude(torch.tensor(3.0), 4).item() == 5
"""


class Failure(Exception):
    pass


def require(condition: object, complaint: str) -> None:
    if not condition:
        raise Failure(complaint)


@contextlib.contextmanager
def step(name: str) -> Iterator[None]:
    print(f"{name} ... ", end="", flush=True)
    began = time.monotonic()
    yield
    print(f"ok, {time.monotonic() - began:.0f} s", flush=True)


def run(*command: str | Path, cwd: Path, variables: dict[str, str] | None = None) -> str:
    done = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, errors="replace")
    require(done.returncode == 0, f"{' '.join(map(str, command))}\n{done.stdout[-4000:]}{done.stderr[-8000:]}")
    return done.stdout


class Environment:
    """A new virtual environment with a cache of its own. It is never activated, and its path has spaces."""

    def __init__(self, folder: Path, torch: str, dependencies: "Environment | None" = None) -> None:
        run(sys.executable, "-m", "venv", folder, cwd=folder.parent)
        self.folder, self.python, self.cache = folder, folder / "bin/python", folder / "the cache"
        self.site = next(folder.glob("lib/python*/site-packages"))
        self.pin(torch)
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        self.variables |= {"BROTENSOR_CACHE": str(self.cache), "BROTENSOR_STRICT": "1", "PIP_COMPILE": "0"}
        if dependencies:
            # By hard links, as pip would take a minute and up to 5 GB for each torch.
            shutil.rmtree(self.site)
            ours = shutil.ignore_patterns("brotensor_torch*")
            shutil.copytree(dependencies.site, self.site, copy_function=os.link, ignore=ours)
            shutil.copy(dependencies.folder / "bin/ninja", folder / "bin")

    def pin(self, torch: str) -> None:
        self.torch = torch
        (self.folder / "pin.txt").write_text(f"torch=={torch}\n")

    def run(self, *arguments: str | Path, cwd: Path | None = None) -> str:
        return run(self.python, *arguments, cwd=cwd or self.folder, variables=self.variables)

    def pip(self, *arguments: str | Path, isolated: bool = True) -> None:
        # Older pips apply the first to build environments, and newer ones the second.
        names = ["PIP_CONSTRAINT", "PIP_BUILD_CONSTRAINT"] if isolated else ["PIP_CONSTRAINT"]
        pins = {name: f"{os.environ.get(name, '')} {(self.folder / 'pin.txt').as_uri()}".strip() for name in names}
        flags = [] if isolated else ["--no-build-isolation"]
        run(self.python, "-m", "pip", *arguments, *flags, cwd=self.folder, variables=self.variables | pins)

    def start_import(self, **changes: str) -> "subprocess.Popen[str]":
        pipe, variables = subprocess.PIPE, self.variables | changes
        command = [str(self.python), "-c", PROBE]
        return subprocess.Popen(command, cwd=self.folder, env=variables, stdout=pipe, stderr=pipe, text=True)

    def finish_import(self, process: "subprocess.Popen[str]", library_in: Path) -> str:
        """What it told the user."""
        output, told = process.communicate()
        require(process.returncode == 0 and "undefined symbol" not in told, f"the import failed:\n{told}")
        found = json.loads(output)
        require(Path(found["library"]).is_relative_to(library_in), f"expected a library in {library_in}, got {found}")
        require(found["torch"].partition("+")[0] == self.torch, f"expected torch {self.torch}, got {found}")
        return told

    def check_package(self, clone: Path) -> None:
        package = self.site / "brotensor_torch"
        installed = {name for name in files_in(package) if "__pycache__" not in name}
        libraries = {name for name in installed if name.startswith("_lib/")}
        tracked = [name for name in tracked_files(clone) if name.startswith(("brotensor_torch/", "csrc/"))]
        expected = {name.removeprefix("brotensor_torch/") for name in tracked if "/emulator/" not in name}
        require(len(libraries) == 1, f"expected one library, got {sorted(libraries)}")
        require(not (odd := (installed - libraries) ^ expected), f"missing or stray: {sorted(odd)}")
        told = self.finish_import(self.start_import(), package)
        require(not told, f"the import was not silent:\n{told}")

    def check_everything(self) -> None:
        self.run("-m", "brotensor_torch", "check", "--device", "cpu")
        self.run("-c", USER_OP)
        self.run("-m", "pip", "check")


def files_in(folder: Path) -> set[str]:
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def tracked_files(checkout: Path, *flags: str) -> list[str]:
    names = run("git", "ls-files", "-z", "--cached", *flags, cwd=checkout).split("\0")
    return [name for name in names if (checkout / name).is_file()]


def make_clone(clone: Path) -> None:
    """A repository of the working tree as it is now, committed or not."""
    for name in tracked_files(ROOT, "--others", "--exclude-standard"):
        (clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=check", "-c", "user.email=check@example.invalid", "-c", "commit.gpgsign=false"]
    for command in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message=The working tree"]):
        run(*git, *command, cwd=clone)
    for name in LITTER:
        (clone / name).parent.mkdir(exist_ok=True)
        (clone / name).write_text("left by an earlier build")


def make_wheel(environment: Environment, clone: Path, isolated: bool) -> Path:
    for built in clone.glob("build/lib.*/brotensor_torch"):
        (built / "deleted_since.py").touch()
    environment.pip("wheel", "--no-deps", "--wheel-dir", "dist", clone, isolated=isolated)
    (wheel,) = environment.folder.glob("dist/*.whl")
    require("-py3-none-" in wheel.name and "-any." not in wheel.name, f"wrong tags: {wheel.name}")
    with zipfile.ZipFile(wheel) as archive:
        tops = {name.partition("/")[0].partition("-")[0] for name in archive.namelist()}
    require(tops == {"brotensor_torch"}, f"the wheel installs {sorted(tops)}")
    return wheel


def make_sdist(environment: Environment, clone: Path) -> Path:
    code = "import sys, setuptools.build_meta as backend; backend.build_sdist(sys.argv[1])"
    environment.run("-c", code, environment.folder / "dist", cwd=clone)
    (sdist,) = environment.folder.glob("dist/*.tar.gz")
    with tarfile.open(sdist) as archive:
        held = {member.name.partition("/")[2] for member in archive if member.isfile()}
    held = {name for name in held - {"PKG-INFO", "setup.cfg"} if ".egg-info/" not in name}
    expected = {name for name in tracked_files(clone) if not name.startswith((".git", ".ci/"))}
    require(held == expected, f"missing from the sdist, or stray: {sorted(held ^ expected)}")
    return sdist


def check_routes(work: Path, clone: Path, torch: str) -> Environment:
    """Returns the first environment, which holds nothing but the wheel and what it declares."""
    with step("a wheel, with build isolation"):
        first = Environment(work / "a bare environment", torch)
        first.pip("install", make_wheel(first, clone, isolated=True))
        first.check_package(clone)
    with step("every op, and a user's, with only the declared dependencies"):
        first.check_everything()
    for route, isolated in [("a wheel", False), *((r, i) for r in ("an sdist", "git") for i in (False, True))]:
        with step(f"{route}, {'with' if isolated else 'without'} build isolation"):
            environment = Environment(work / "a new environment", torch, dependencies=first)
            environment.variables["BROTENSOR_ONLY_AVX2"] = "1"  # the route is what is checked here
            if route == "a wheel":
                source: str | Path = make_wheel(environment, clone, isolated)
            else:
                source = make_sdist(environment, clone) if route == "an sdist" else f"git+{clone.as_uri()}"
            environment.pip("install", source, isolated=isolated)
            environment.check_package(clone)
            shutil.rmtree(environment.folder)
    return first


def check_upgrade(environment: Environment, torch: str) -> None:
    with step(f"going from torch {environment.torch} to {torch}"):
        environment.pin(torch)
        environment.pip("install", f"torch=={torch}")
    with step("an import that is killed as it builds"), environment.start_import() as victim:
        assert victim.stderr
        told = ""
        while "[5/" not in told and (line := victim.stderr.readline()):
            told += line
        victim.kill()
        require("[5/" in told, f"the import showed no progress:\n{told}")
    with step("four imports at once"):
        processes = [environment.start_import() for _ in range(4)]
        try:
            messages = [environment.finish_import(process, environment.cache) for process in processes]
        finally:
            for process in processes:
                process.kill()
        builders = sum("Building them once" in told for told in messages)
        require(builders == 1, f"{builders} of them built:\n" + "\n".join(messages))
        require(not list(environment.cache.rglob("*.o")), "the build left its objects")
    with step("a later import, with no compiler"):
        told = environment.finish_import(environment.start_import(CXX="no-such-compiler"), environment.cache)
        require(not told, f"the import was not silent:\n{told}")
    with step("every op, and a user's, after the upgrade"):
        environment.check_everything()


def main() -> None:
    parser = argparse.ArgumentParser(prog="make check-install ARGS=...", description=__doc__)
    parser.add_argument("--torch", default="2.13.0", help="the release to install under (default: %(default)s)")
    parser.add_argument("--then", default="2.14.1", help="the release to go to (default: %(default)s)")
    args = parser.parse_args()
    if args.torch == args.then:
        parser.error(f"--then must differ from --torch, got {args.then} for both")

    began, work = time.monotonic(), Path(tempfile.mkdtemp(prefix="brotensor-install-")).resolve()
    try:
        make_clone(clone := work / "a clone")
        check_upgrade(check_routes(work, clone, args.torch), args.then)
    except Failure as failure:
        sys.exit(f"FAILED\n{failure}\nThe environments are kept in {work}")
    except BaseException:
        shutil.rmtree(work, ignore_errors=True)
        raise
    shutil.rmtree(work)
    print(f"All passed, in {(time.monotonic() - began) / 60:.0f} minutes.")


if __name__ == "__main__":
    main()
