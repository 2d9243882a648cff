"""Every GPU kernel through nvcc, and the exact source string that Metal would get through clang."""

import os
import re
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from torch.utils.cpp_extension import include_paths

from brotensor_torch._build import cuda, sources
from brotensor_torch._build.layout import CSRC
from tests.support.backends import internal
from tests.support.machine_code import compile_kernels, compile_unit, disassemble
from tests.support.metal_check import metal_faults

pytestmark = pytest.mark.compilers

KERNELS = internal.kernel_names()


def test_metal_accepts_every_kernel():
    """Kernels whose sources differ only in the entry point are checked together, as clang's time goes into the rest."""
    start = "namespace bt {\nnamespace gpu {\ntypedef "
    entry_points = {}
    for index, kernel in enumerate(KERNELS):
        headers, _, rest = internal.metal_source(kernel, True).rpartition(start)
        assert rest.startswith(f"{kernel} Launched;")
        entry_points.setdefault(headers, {})[kernel] = re.sub(r"\b(Launched|entry)\b", rf"\g<1>{index}", start + rest)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        found = pool.map(metal_faults, [headers + "".join(group.values()) for headers, group in entry_points.items()])
    for group, faults in zip(entry_points.values(), found, strict=True):
        assert faults == [], list(group)


def test_metal_accepts_a_kernel_for_a_torch_with_no_error_buffer():
    assert metal_faults(internal.metal_source("Embedding", False)) == []


@pytest.mark.parametrize(
    ("planted", "complaint"),
    [
        ("const void* stray = table; (void)stray;", "no address space"),
        ("(void)(const float*)table;", "address space"),
        ("int own = 0; int& alias = own; (void)alias;", "no address space"),
        ("(void)(threadgroup const float*)table;", "address space"),
        ("int kernel = 0; (void)kernel;", "expected"),
        ("float vertex = 0; (void)vertex;", "expected"),
        ("int quad = 0; (void)quad;", "expected"),
        ("if constexpr (true) {}", r"C\+\+17"),
        ("(void)[] {};", "a lambda"),
        ("long long wide = 0; (void)wide;", "long long"),
        ("(void)(0.5 * float(at.rank));", "double"),
        ("(void)std::abs(1);", "undeclared identifier 'std'"),
        ("(void)metal::erf(1.0f);", "no member named 'erf'"),
        ("struct Derived : Cell {};", "a derived class"),
        ("struct Own { void f() {} };", "member function"),
        ("// \N{MULTIPLICATION SIGN}", "not ASCII"),
    ],
)
def test_the_metal_check_catches(planted, complaint):
    line = "    const Cell cell = flat_cell(at, p.width);\n"
    source = internal.metal_source("Embedding", True).replace(line, f"{line}{planted}\n", 1)
    assert re.search(complaint, "\n".join(metal_faults(source)))


@pytest.mark.parametrize(
    ("defines", "expected"),
    [
        (
            ["-D__METAL_VERSION__=320", "-ffast-math"],
            r"#pragma METAL fp math_mode\(safe\)\n#pragma METAL fp contract\(on\)",
        ),
        (["-D__METAL_VERSION__=310"], r"#pragma clang fp contract\(on\)"),
        (["-D__METAL_VERSION__=310", "-ffast-math"], "error: .*unset PYTORCH_MPS_FAST_MATH"),
    ],
)
def test_metals_source_pins_its_maths_before_any_code_or_is_refused(defines, expected):
    command = [
        "clang",
        "-E",
        "-P",
        "-x",
        "c++",
        f"-isystem{Path(__file__).parents[1] / 'support/metal'}",
        *defines,
        "-",
    ]
    done = subprocess.run(command, input=internal.metal_source("Embedding", True), capture_output=True, text=True)
    assert re.search(expected, done.stderr) or re.match(expected, done.stdout.lstrip())


def test_nvcc_compiles_every_kernel_without_spills(tmp_path):
    architectures = os.environ.get("BROTENSOR_CHECK_SM", "80").split()
    jobs = [(unit, sm) for unit in sources.gpu_units(tmp_path, ".cu", probes=True) for sm in architectures]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        compiled = [kernel for kernels in pool.map(lambda job: compile_unit(*job), jobs) for kernel in kernels]
    assert len(compiled) == len(KERNELS) * len(architectures)
    # Beyond the few words that reporting a bad index takes, a stack frame is an array that fell out of registers.
    assert [kernel for kernel in compiled if kernel.stack_bytes > 32 or kernel.spilled_bytes] == []


def test_sm_75_has_float16_on_tensor_cores_and_bfloat16_by_shuffles(tmp_path):
    names = ["AttendTiled<f16, 64, 64, 32>", "AttendTiled<bf16, 64, 64, 32>"]
    compiled = compile_kernels("ops/attention/flash_tiled_gpu.h", names, tmp_path, 75)
    with_cores, without = ({instruction.opcode for instruction in disassemble(compiled[name])} for name in names)
    assert {"HMMA.1688.F32", "LDSM.16.M88.4"} <= with_cores
    assert "SHFL.IDX" in without and not any(opcode.startswith(("HMMA", "LDGSTS")) for opcode in without)


def test_no_kernel_has_too_many_instantiations():
    counts = Counter(name.partition("<")[0] for name in KERNELS if not name.startswith(("Pointwise", "Reduction")))
    assert max(counts.values()) <= 40


@pytest.mark.parametrize(
    ("file", "define"), [("host/cuda/backend.cpp", "BT_WITH_CUDA"), ("host/metal/backend.cpp", "BT_WITH_MPS")]
)
def test_a_launcher_compiles_against_the_real_headers(file, define):
    includes = [*include_paths(), cuda.find_toolkit().home / "include"]
    flags = [
        "-std=c++20",
        "-fsyntax-only",
        "-Wall",
        "-Wextra",
        "-Werror",
        f"-D{define}",
        "-DC10_CUDA_NO_CMAKE_CONFIGURE_FILE",
    ]
    done = subprocess.run(
        ["c++", *flags, f"-I{CSRC}", *(f"-isystem{i}" for i in includes), CSRC / file], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
