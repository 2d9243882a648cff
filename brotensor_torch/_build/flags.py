"""The compilers' flags, for the library and for users' ops."""

import platform
import sys

MACOS = sys.platform == "darwin"

FLAGS = ["-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-fvisibility-inlines-hidden"]
FLAGS += ["-Wall", "-Wextra", "-Wno-psabi"]
OPENMP = ["-Xpreprocessor", "-fopenmp"] if MACOS else ["-fopenmp"]

# Kernels read stored bits through several types, and say where they fuse a multiply-add.
KERNEL_FLAGS = ["-fno-strict-aliasing", "-fno-math-errno", "-fno-trapping-math", "-ffp-contract=off", "-fno-wrapv"]

# The baseline comes first: of an inline function that several sets emit, the linker keeps the first.
INSTRUCTION_SETS = {"baseline": ["-DCPU_CAPABILITY=DEFAULT"]}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["baseline"].append("-DBT_PORTABLE")
    AVX2 = ["-mavx2", "-mfma", "-mf16c", "-mtune=haswell"]
    AVX512 = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl", "-mfma", "-mf16c"]
    # GCC 12 warns about its own AVX-512 headers. The other two builds check the same code.
    AVX512 += ["-Wno-uninitialized", "-Wno-maybe-uninitialized", "-Wno-unknown-warning-option"]
    INSTRUCTION_SETS["avx2"] = ["-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2", *AVX2]
    INSTRUCTION_SETS["avx512"] = ["-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512", *AVX512]

# The vptr check would need torch's own classes to be built with it.
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize=vptr", "-fno-sanitize-recover=all"]
SANITIZE_FLAGS = [*SANITIZERS, "-O1", "-g1", "-fno-wrapv", "-DBT_SANITIZE"]
# Tracking scopes keeps each temporary vector in memory, and a file of functors then takes minutes to compile.
SANITIZE_KERNEL_FLAGS = ["-fno-sanitize-address-use-after-scope"]
# Portable vectors go lane by lane, so they also do without the checks of pointers that AddressSanitizer mostly repeats.
SANITIZE_PORTABLE_FLAGS = [
    "--param=asan-instrumentation-with-call-threshold=0",
    "-fno-sanitize=null,alignment,pointer-overflow,object-size",
]

NVCC_FLAGS = ["-std=c++20", "-O3", "-Xcompiler=-fvisibility=hidden"]
