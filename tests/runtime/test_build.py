"""Building and loading the library."""

import platform
import re
import subprocess

import pytest
import torch

from brotensor_torch._build import cuda
from brotensor_torch._build.layout import LIBRARY
from brotensor_torch._runtime import loader as _loader
from tests.support.processes import ROOT


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Sets what a build sees: torch's CUDA version, the GPU's capability and nvcc's version."""

    def pretend(torch_cuda="13.0", gpu=(8, 0), nvcc="13.1", wish=None):
        monkeypatch.setattr(torch.version, "cuda", torch_cuda)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: gpu)
        monkeypatch.setenv("CUDA_HOME", str(tmp_path))
        monkeypatch.setenv("BROTENSOR_CUDA", wish or "")
        monkeypatch.delenv("TORCH_CUDA_ARCH_LIST", raising=False)
        if nvcc:
            (tmp_path / "bin").mkdir()
            (tmp_path / "bin/nvcc").write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {nvcc}, V0'\n")
            (tmp_path / "bin/nvcc").chmod(0o755)

    return pretend


@pytest.mark.parametrize("setting", [{}, {"gpu": None, "wish": "1"}])
def test_cuda_is_built_when_it_can_be(machine, setting, tmp_path):
    machine(**setting)
    assert cuda.choose_toolkit() == cuda.Toolkit(tmp_path.resolve(), "13.1")


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ({"torch_cuda": None, "wish": "1"}, "is not a CUDA build"),
        ({"gpu": None}, "no GPU is visible"),
        ({"nvcc": None}, "nvcc was not found"),
        ({"nvcc": "12.8"}, "nvcc is of CUDA 12.8, but torch was built with CUDA 13.0"),
        ({"gpu": (7, 0)}, "need sm_75 or later, and a GPU here is sm_70"),
        ({"wish": "0"}, "BROTENSOR_CUDA is 0"),
    ],
)
def test_otherwise_the_build_says_why_not(machine, setting, reason):
    machine(**setting)
    assert reason in cuda.choose_toolkit()


def test_with_no_library_and_no_compiler_the_import_says_what_to_run(tmp_path, monkeypatch):
    monkeypatch.setattr(_loader, "LIBRARY", "torch_9_9")
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        ImportError, match=r"no kernels built for torch .*'no-such-compiler' was not found.* Install one"
    ):
        _loader.load()


if platform.machine() == "x86_64":

    def test_no_wide_instruction_can_reach_a_narrower_processor():
        def symbols(group, kinds):
            objects = list((ROOT / "build" / LIBRARY / group).rglob("*.o"))
            listing = subprocess.run(
                ["nm", "-C", "--defined-only", *objects], capture_output=True, text=True, check=True
            )
            return set(re.findall(rf"^\w+ [{kinds}] (.*)$", listing.stdout, re.M))

        linked_first = symbols("host", "WT") | symbols("baseline", "WT")
        for isa in ("avx2", "avx512"):
            shared = {name for name in symbols(isa, "WT") if f"{isa}::" not in name.lower()}
            assert shared <= linked_first
            # A static initialiser would run on every processor.
            for unit in (ROOT / "build" / LIBRARY / isa).rglob("*.o"):
                code = subprocess.run(
                    ["objdump", "-d", "-j", ".text.startup", unit], capture_output=True, text=True
                ).stdout
                assert not re.search(r"\tv[a-z]+ ", code), unit
