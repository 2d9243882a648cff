"""The hot kernels' machine code for sm_90, in bfloat16, is within budget. docs/internals/gpu.md gives the reasons."""

import re
import shutil
from dataclasses import dataclass

import pytest

from brotensor_torch._build.layout import CSRC
from tests.support.backends import internal
from tests.support.machine_code import compile_kernels, disassemble, hot_path, loads_in_flight, resident_blocks

pytestmark = pytest.mark.compilers

LOAD, STORE, NARROW_LOAD = r"LDG\.E\.128", r"STG\.E\.128", r"LDG\.E\.[US](8|16)"


@dataclass(frozen=True)
class Budget:
    """A warp issues at most `limit` instructions for each of the `units` of a path that does this `work`."""

    kernel: str
    limit: float
    units: float
    work: dict[str, int]
    blocks: int  # that a multiprocessor holds
    loop: str | None = None
    in_flight: int = 0
    narrow_loads: bool = False


def per_mma(kernel, limit, mmas, blocks, copies, work=(), **more):
    """For one turn of the loop. `mmas` counts those that the result needs, of 16 x 8 x 16 each."""
    return Budget(
        kernel, limit, mmas, {"HMMA": mmas, "LDSM": 1, "LDGSTS": copies, **dict(work)}, blocks, "HMMA", **more
    )


def per_kb(kernel, reads, writes, blocks, weights=0, barriers=0, in_flight=4, work=(), **more):
    """For 16-byte reads and writes of each lane, which are half a KB for the warp. The weights' do not count."""
    work = {LOAD: reads + weights, STORE: writes, "BAR": barriers, **dict(work)}
    return Budget(kernel, 200, (reads + writes) / 2, work, blocks, in_flight=in_flight, **more)


BUDGETS = {
    "ops/attention/flash_tiled_gpu.h": [
        per_mma("AttendTiled<bf16, 128, 128, 32>", 6, 128, blocks=2, copies=8),
        per_mma("AttendTiled<bf16, 64, 128, 64>", 6, 128, blocks=2, copies=8),
        # For each KB of the cache.
        Budget("AttendTiled<bf16, 128, 16, 32>", 200, 16, {"HMMA": 64, "LDGSTS": 32}, blocks=8, loop="HMMA"),
    ],
    "ops/attention/flash_backward_gpu.h": [
        per_mma("AttendBackward<bf16, 128, 128, 32>", 8, 160, blocks=1, copies=4, work={"RED": 8})
    ],
    "ops/linear/linear_gpu.h": [per_mma("LinearTiled<bf16, 128>", 5, 64, blocks=2, copies=8)],
    # Q4_K. A block has only the alignment of two bytes.
    "ops/quant/linear_gpu.h": [
        per_mma("PackedTiled<bf16, 128, false>", 8, 64, 2, copies=4, work={"LDG": 24, "STS": 4}, narrow_loads=True)
    ],
    # For each weight of a lane.
    "ops/quant/few_rows_gpu.h": [
        Budget("PackedOnFragments<bf16, kQ4_K>", 3, 128, {"HMMA": 32, "LDG": 20}, blocks=2, loop="HMMA")
    ],
    "ops/quant/staged_gpu.h": [
        Budget("PackedStaged<bf16, kQ4_0>", 4, 64, {"HMMA": 16, "LDGSTS": 2, "LDG": 8}, blocks=4, loop="HMMA")
    ],
    "ops/recurrent/delta_chunked_gpu.h": [per_mma("DeltaChunked", 7, 228, blocks=2, copies=15, work={STORE: 1})],
    "ops/norm/rms_norm_gpu.h": [
        per_kb("DenseRmsNorm<bf16>", 4, 4, blocks=4, weights=4, barriers=2, work={"F2FP": 16}),
        per_kb(
            "DenseRmsNormBackward<bf16>",
            8,
            4,
            blocks=2,
            weights=8,
            barriers=2,
            in_flight=8,
            work={"F2FP": 16},
            loop="BAR",
        ),
    ],
    "ops/norm/layer_norm_reduction.h": [
        per_kb("DenseReduction<LayerNorm, bf16>", 4, 4, blocks=3, weights=8, barriers=6),
        per_kb("DenseReduction<LayerNormBackward, bf16>", 8, 4, blocks=2, weights=8, barriers=10, in_flight=8),
    ],
    "ops/loss/xent_reduction.h": [
        per_kb("DenseReduction<Softmax<false>, bf16>", 4, 4, blocks=3, barriers=4),
        per_kb("DenseReduction<SoftmaxBackward, bf16>", 8, 4, blocks=2, barriers=2, in_flight=8),
        per_kb("DenseReduction<XentBackward<kOnlyClasses>, bf16>", 4, 4, blocks=3),
    ],
    "ops/loss/xent_gpu.h": [per_kb("XentOfClasses<bf16>", 4, 0, blocks=4, work={"MUFU.EX2": 33})],
    "ops/pointwise/activation_pointwise.h": [
        per_kb("DensePointwise<Gated<kSilu>, bf16>", 4, 2, blocks=4),
        per_kb("DensePointwise<SwigluBackward, bf16>", 6, 4, blocks=4, in_flight=6),
    ],
    "ops/rope/rope_gpu.h": [per_kb("Rope", 8, 8, blocks=2, weights=2, in_flight=8, work={"F2FP.BF16": 32})],
    "ops/optim/steps_gpu.h": [
        per_kb("OptimizerStep", 4, 3, blocks=3, work={"MUFU.RSQ": 8, "F2FP.BF16": 12}, loop=STORE)
    ],
}


def misses(header, budgets, folder, include=CSRC):
    compiled = compile_kernels(header, [budget.kernel for budget in budgets], folder, 90, include)
    for budget in budgets:
        kernel = compiled[budget.kernel]
        blocks = resident_blocks(kernel, *internal.block_of(budget.kernel))
        if blocks < budget.blocks or kernel.spilled_bytes:
            yield f"{budget.kernel}: {blocks} blocks of {kernel.registers} registers, and {kernel.spilled_bytes} bytes spilled"
        if not (path := hot_path(disassemble(kernel), budget.work, budget.loop)):
            yield f"{budget.kernel}: no path has {budget.work}"
            continue
        print(
            f"{budget.kernel}: {len(path) / budget.units:.1f} of {budget.limit}, {kernel.registers} registers, {blocks} blocks"
        )
        if len(path) > budget.limit * budget.units:
            yield f"{budget.kernel}: {len(path) / budget.units:.1f} instructions, over {budget.limit}"
        if loads_in_flight(path) < budget.in_flight:
            yield f"{budget.kernel}: {loads_in_flight(path)} loads in flight"
        if not budget.narrow_loads and any(re.match(NARROW_LOAD, opcode) for opcode in path):
            yield f"{budget.kernel}: a narrow load"


@pytest.mark.parametrize("header", BUDGETS)
def test_the_hot_kernels_are_within_budget(header, tmp_path):
    assert list(misses(header, BUDGETS[header], tmp_path)) == []


XENT, LINEAR = "ops/loss/xent_gpu.h", "ops/linear/linear_gpu.h"


@pytest.mark.parametrize(
    ("header", "file", "right", "wrong", "complaint"),
    [
        (XENT, XENT, "z += quick_exp(", "z += math::exp(", "instructions, over 200"),
        (
            XENT,
            XENT,
            "raw[n] = load_dense(from + n * row.jump);",
            "raw[n] = load_dense(from + n * row.jump), barrier();",
            "1 loads in flight",
        ),
        (
            XENT,
            XENT,
            "add<kHeldPacks>(own, packs);",
            "add<kHeldPacks>(own, packs), own.z += widen(from[-1]);",
            "a narrow load",
        ),
        (LINEAR, "gpu/gemm.h", "= 512 / kThreads", "= 1024 / kThreads", r"[1-9]\d* bytes spilled"),
        (LINEAR, "gpu/gemm.h", "= 512 / kThreads", "= 1", "1 blocks of"),
        (
            LINEAR,
            "gpu/cuda/fragment.h",
            "has_load_matrices() { return true;",
            "has_load_matrices() { return false;",
            "no path",
        ),
    ],
    ids=["instructions", "in flight", "narrow load", "spill", "blocks", "no ldmatrix"],
)
def test_a_planted_fault_misses_its_budget(header, file, right, wrong, complaint, tmp_path):
    sources = shutil.copytree(CSRC, tmp_path / "csrc")
    (sources / file).write_text((CSRC / file).read_text().replace(right, wrong))
    assert re.search(complaint, "\n".join(misses(header, BUDGETS[header], tmp_path, sources)))
