"""Building and loading the library."""

import graphlib
import platform
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._build import cuda, extension, graph
from brotensor_torch._build.layout import COMPLETE, CSRC, LIBRARY, library_path
from brotensor_torch._runtime import library, loader
from tests.support.processes import ROOT


def includes():
    """For each C++ file, the headers of ours that it names."""
    files = [path for path in CSRC.rglob("*") if path.suffix in (".h", ".cpp")]
    return {
        path.relative_to(CSRC).as_posix(): re.findall(r'^#include "(.+)"', path.read_text(), re.M) for path in files
    }


# The fused products and the experts take packed weights inside their own kernels.
PACKED_PRODUCTS = {("linear", "ops/quant/quant.h"), ("linear", "ops/quant/products.h")}


def test_includes_point_down_the_layers():
    below = {"common": [], "cpu": ["common"], "gpu": ["common"], "host": ["common", "cpu", "gpu"]}
    below["ops"] = list(below)
    edges = [(file, header) for file, headers in includes().items() for header in headers]
    assert {file.split("/")[0] for file, _ in edges} == set(below)
    for file, header in edges:
        (layer, family, *_), (other_layer, other_family, *_) = file.split("/"), header.split("/")
        assert other_layer in [layer, *below[layer]], f"{file} includes {header}"
        if layer == other_layer == "ops" and family != other_family and (family, header) not in PACKED_PRODUCTS:
            assert header.endswith("_ops.h"), f"{file} includes more of {other_family} than its host functions"


def test_no_headers_include_each_other():
    graph = includes()
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(graph)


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
    monkeypatch.setattr(loader, "library_path", lambda name: tmp_path / "absent.so")
    monkeypatch.setenv("BROTENSOR_CACHE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(
        ImportError, match=r"no kernels built for torch .*'no-such-compiler' was not found.* Install one"
    ):
        loader.load()


def test_the_tests_have_the_library_that_they_asked_for():
    assert library_path(LIBRARY) == library.LOADED, "this is the demo's library, of one instruction set: run make build"


def test_cpu_launches_are_counted_for_each_thread():
    take, x = torch.ops._brotensor.take_cpu_launches, torch.ones(2, 8)
    take()
    bt.rms_norm(x, x[0])
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(take).result() == 0
    assert (take(), take()) == (1, 0)


if platform.machine() == "x86_64":
    BUILD = ROOT / "build" / COMPLETE

    def objects(only_set=None):
        """Of each group of the library, by its name."""
        groups = extension.library_groups(BUILD / "generated", False, False, only_set)
        return {group.name: graph.objects_of(group, BUILD) for group in groups}

    def symbols(files, kinds):
        listing = subprocess.run(["nm", "-C", *files], capture_output=True, text=True, check=True)
        return set(re.findall(rf"^[\w ]{{16}} [{kinds}] (.*)$", listing.stdout, re.M))

    def test_no_wide_instruction_can_reach_a_narrower_processor():
        built = objects()
        linked_first = symbols(built["host"] + built["baseline"], "WT")
        for isa in ("avx2", "avx512"):
            shared = {name for name in symbols(built[isa], "WT") if f"{isa}::" not in name.lower()}
            assert shared <= linked_first
            # A static initialiser would run on every processor.
            for unit in built[isa]:
                command = ["objdump", "-d", "-j", ".text.startup", unit]
                code = subprocess.run(command, capture_output=True, text=True).stdout
                assert not re.search(r"\tv[a-z]+ ", code), unit

    @pytest.mark.parametrize("isa", ["baseline", "avx2", "avx512"])
    def test_a_library_of_one_instruction_set_holds_every_kernel_and_all_that_they_call(isa):
        built = objects(isa)
        wanted = {name for name in symbols(built.pop("host"), "w") if "::baseline::" in name}
        kernels = [file for files in built.values() for file in files]
        defined = symbols(kernels, "WT")

        def in_any_set(names):
            return {re.sub(r"\b(baseline|avx2|avx512)::", "", name) for name in names}

        assert len(wanted) > 50 and in_any_set(wanted) <= in_any_set(defined)
        assert {name for name in symbols(kernels, "Uw") if re.search(r"::(baseline|avx2|avx512)::", name)} <= defined
