"""Builds the library for aarch64 with a cross compiler, and holds it, under qemu, against this machine's baseline.

It needs Debian's g++-aarch64-linux-gnu and qemu-user, and fetches Python and torch for Arm (4 GB) into build/arm.
"""

import argparse
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).resolve().parent.parent
WORK = ROOT / "build/arm"
SYSTEM, SITE, TREE = WORK / "root", WORK / "site", WORK / "tree"
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"


class Core(NamedTuple):
    name: str  # as qemu has it
    part: int  # Arm's number for it
    instruction_set: str


# Graviton 2's core has the dot-product extension, and the Raspberry Pi 4's has not. Only one family is affected.
WITH_DOT, WITHOUT_DOT = Core("neoverse-n1", 0xD0C, "NEON with DotProd"), Core("cortex-a72", 0xD08, "NEON")


def fetch_python() -> None:
    """From the package sources of this machine, whose own state is not touched."""
    apt = WORK / "apt"
    for folder in ("lists/partial", "archives/partial"):
        (apt / folder).mkdir(parents=True, exist_ok=True)
    (apt / "status").touch()
    settings = {"APT::Architecture": "arm64", "APT::Architectures": "arm64", "Debug::NoLocking": 1}
    settings |= {"Dir::State": apt, "Dir::State::status": apt / "status", "Dir::Cache": apt}
    command = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*command, "update"], check=True)
    subprocess.run(
        [*command, "install", "--download-only", "--no-install-recommends", "python3", "libstdc++6"], check=True
    )
    for package in apt.glob("archives/*.deb"):
        subprocess.run(["dpkg", "--extract", package, SYSTEM], check=True)


def fetch_torch() -> None:
    version = (SYSTEM / "usr/bin/python3").resolve().name.removeprefix("python")
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", *(f"_2_{n}" for n in range(17, 37)))]
    options = ["--quiet", "--only-binary=:all:", "--upgrade", f"--python-version={version}", f"--target={SITE}"]
    packages = [f"torch=={torch.__version__.partition('+')[0]}", "numpy", "tqdm"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, *platforms, *packages], check=True)


def describe(core: Core) -> None:
    """torch crashes on the host's description of its processor. qemu looks for a file in SYSTEM first."""
    fields = f"Features\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU part\t: {core.part:#x}\n"
    files = {
        "proc/cpuinfo": "".join(f"processor\t: {i}\n{fields}\n" for i in range(os.cpu_count() or 1)),
        "sys/devices/system/cpu/cpu0/regs/identification/midr_el1": f"{0x410F0000 | core.part << 4:#018x}\n",
    }
    for name, text in files.items():
        (SYSTEM / name).parent.mkdir(parents=True, exist_ok=True)
        (SYSTEM / name).write_text(text, encoding="ascii")


def on_arm(core: Core, *arguments: str | Path) -> None:
    """The programs that it starts, ninja and the compiler, are this machine's and run at full speed."""
    describe(core)
    environment = os.environ | {
        "PYTHONPATH": f"{TREE}:{SITE}",
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CXX": COMPILER,
        "BROTENSOR_CUDA": "0",
        "BROTENSOR_WERROR": "1",
        "OMP_WAIT_POLICY": "PASSIVE",
    }
    command = [QEMU, "-cpu", core.name, "-L", SYSTEM, SYSTEM / "usr/bin/python3", *arguments]
    if status := subprocess.run(command, cwd=TREE, env=environment).returncode:
        sys.exit(f"failed on {core.name}, with status {status}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.check_arm", description=__doc__)
    parser.add_argument("--family", action="append", default=[], help="compare only this family of ops")
    families = parser.parse_args().family
    if missing := [program for program in (COMPILER, QEMU, "apt-get") if not shutil.which(program)]:
        sys.exit(f"{' and '.join(missing)} not found. On Debian: apt-get install g++-aarch64-linux-gnu qemu-user")
    if not (stamp := WORK / f"fetched_{torch.__version__}").exists():
        fetch_python()
        fetch_torch()
        stamp.touch()

    # The two libraries may have one name, so Arm gets its own copy of the package.
    shutil.rmtree(TREE / "brotensor_torch", ignore_errors=True)
    shutil.copytree(ROOT / "brotensor_torch", TREE / "brotensor_torch", ignore=shutil.ignore_patterns("_lib"))
    if not (TREE / "csrc").exists():
        (TREE / "csrc").symlink_to(ROOT / "csrc")
    print("Building for Arm", flush=True)
    on_arm(WITH_DOT, TREE / "brotensor_torch/_build/run.py", TREE)

    script, calls = ROOT / "tools/replay.py", WORK / "calls"
    shutil.rmtree(calls, ignore_errors=True)
    subprocess.run([sys.executable, script, "record", calls, *families], check=True)
    on_arm(WITH_DOT, script, "replay", calls, "--expect", WITH_DOT.instruction_set)
    if not families or "quant" in families:
        on_arm(WITHOUT_DOT, script, "replay", calls, "quant", "--own", "--expect", WITHOUT_DOT.instruction_set)


if __name__ == "__main__":
    main()
