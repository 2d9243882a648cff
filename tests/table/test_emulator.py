"""The emulator catches faults that are planted for it, and the Metal launcher does what torch's classes need."""

import subprocess

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._build.layout import CSRC
from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import EMULATED, MOCK_METAL, REVERSED, Backend, Traffic, counting, guard_bands, internal
from tests.support.processes import python
from tests.support.table import ENTRIES, each

ORDERS = [EMULATED, REVERSED]

# As ProbeFaults numbers them.
FAULTS = [
    "none",
    "missing barrier",
    "unwritten shared",
    "divergent barrier",
    "two barriers",
    "divergent shuffle",
    "misaligned row",
    "divergent product",
    "undeclared product",
    "missing wait",
    "bank conflict",
    "scattered load",
    "past the end",
    "misaligned load",
]


def with_fault(name, order):
    out = torch.zeros(64)
    with order.active():
        internal.probe("ProbeFaults", 1, FAULTS.index(name), torch.arange(64.0), out)
    return out


@pytest.mark.parametrize("order", ORDERS, ids=str)
def test_without_a_fault_the_probe_is_right(order):
    assert torch.equal(with_fault("none", order), torch.arange(64.0).flip(0))


def test_each_order_exposes_the_other_half_of_a_missing_barrier():
    rising, falling = (with_fault("missing barrier", order).isnan() for order in ORDERS)
    assert rising.tolist() == [True] * 32 + [False] * 32 == (~falling).tolist()


def test_shared_memory_starts_as_poison():
    with_fault("none", EMULATED)
    assert with_fault("unwritten shared", EMULATED).isnan().nonzero().tolist() == [[63 - 5]]


@pytest.mark.parametrize("order", ORDERS, ids=str)
@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("divergent barrier", r"thread 0 waits at a barrier on line \d+, but thread 32 has returned"),
        ("two barriers", r"thread 0 waits at a barrier on line (\d+), but thread 32 waits at a barrier on line (?!\1)"),
        ("divergent shuffle", "thread (0|32) waits at a warp barrier .*, but thread (1|33) waits at a shuffle"),
        ("misaligned row", "an access to shared memory is misaligned"),
        ("divergent product", "thread (0|32) has returned, but thread (1|33) waits at a matrix instruction"),
        ("undeclared product", "a product's type is not its kFragments"),
        ("missing wait", "shared memory is touched before its copy's wait"),
        ("past the end", "an access is outside every buffer"),
        ("misaligned load", "an access is misaligned"),
    ],
)
def test_a_fault_is_reported(fault, report, order):
    with pytest.raises(RuntimeError, match=f"emulator: ProbeFaults, block 0: .*{report}"):
        with_fault(fault, order)
    assert not with_fault("none", order).isnan().any()


@pytest.mark.parametrize(
    ("threads", "shared", "params", "buffers", "limit"),
    [
        (256, 99 << 10, 4096, 28, None),
        (288, 4, 4, 1, "one to eight whole warps"),
        (48, 4, 4, 1, "one to eight whole warps"),
        (32, (99 << 10) + 1, 4, 1, "99 KB of shared memory"),
        (32, 4, 4097, 1, "4 KB of params"),
        (32, 4, 4, 29, "28 buffers"),
    ],
)
def test_a_kernel_beyond_the_limits_does_not_compile(threads, shared, params, buffers, limit):
    source = f"""
        #include "gpu/device.h"
        namespace bt::gpu {{
        struct K {{
          struct Params {{ char bytes[{params}]; }};
          struct Shared {{ char bytes[{shared}]; }};
          BT_CONST int kThreads = {threads};
          static void run(Place, Shared&, const Params&{", void*" * buffers}) {{}}
        }};
        BT_KERNEL(K)
        }}"""
    command = ["c++", "-std=c++20", "-fsyntax-only", "-DBT_EMULATOR", f"-I{CSRC}", "-xc++", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True)
    assert limit in done.stderr if limit else done.returncode == 0, done.stderr


def test_the_counts_show_a_bank_conflict_and_a_scattered_load():
    def counts(fault):
        with counting("accesses") as traffic:
            with_fault(fault, EMULATED)
        return traffic["ProbeFaults"]

    # Each warp copies 256 distinct bytes, and reads 32 more in two accesses of half a sector.
    assert counts("none") == Traffic(blocks=1, bytes=2 * (256 + 32), sectors=2 * (8 + 2), bank_conflicts=0)
    assert counts("scattered load") == Traffic(blocks=1, bytes=2 * (128 + 32), sectors=2 * (8 + 2), bank_conflicts=0)
    # In each of a warp's four matrices, four distinct rows share their banks.
    assert counts("bank conflict").bank_conflicts == 2 * 4 * 3


@pytest.mark.parametrize("dtype", ["float", "f16", "bf16"])
@pytest.mark.parametrize(("emulation", "is_known"), [("direct", True), ("metal", True), ("unknown", False)])
def test_the_check_of_the_layout_knows_both_kinds_of_gpu(emulation, is_known, dtype):
    faults = torch.full([1], torch.nan)
    with Backend(emulation, emulation=emulation).active():
        internal.check_layout(f"CheckLayout<{dtype}>", faults)
    assert faults.item() == 0 if is_known else faults.item() > 200


def test_an_unknown_layout_gives_the_references_result_and_never_ours(monkeypatch):
    q = torch.randn(1, 20, 1, 8)
    expected = bt.flash_attention(q, q, q)
    with Backend("unknown", emulation="unknown").active():
        internal.take_launched()
        with pytest.raises(RuntimeError, match=r"forbids .* lays out its matrices in an unknown way"):
            bt.flash_attention(q, q, q)
        monkeypatch.delenv("BROTENSOR_STRICT")
        with pytest.warns(RuntimeWarning, match="lays out its matrices in an unknown way"):
            torch.testing.assert_close(bt.flash_attention(q, q, q), expected)
        assert internal.take_launched() == []


def test_the_product_by_shuffles_is_the_product():
    matrix, out = torch.randint(-9, 9, (16, 16)).float(), torch.zeros(16, 16)
    with EMULATED.active():
        internal.probe("ProbeShuffledProduct", 1, 0, matrix, out)
    assert torch.equal(out, matrix @ matrix)


def test_block_sums_and_float_atomics():
    values, sums = torch.randint(100, (5, 128)).float(), torch.zeros(6)
    with EMULATED.active():
        internal.probe("ProbeSum", 5, 5, values, sums)
    assert sums.tolist() == [*values.sum(1).tolist(), values.sum()]


def test_guard_bands_notice_a_write_past_a_tensor():
    with pytest.raises(AssertionError, match="outside a tensor"), guard_bands(), EMULATED.active():
        sums = torch.empty(2)
        assert sums.isnan().all()
        internal.probe("ProbeSum", 3, 0, torch.ones(3, 128), sums)


def test_the_metal_launcher_binds_buffers_in_order_at_their_offsets():
    x, weight = torch.randn(50, 300).half()[10:], torch.randn(303)[3:]
    with MOCK_METAL.active():
        bt.rms_norm(x, weight)
        calls = internal.take_metal_calls()
    absent = "tensor [40, 300] at byte 6000"  # any tensor stands in
    assert calls == [
        "encode RmsNorm",
        "0: bytes",
        "1: tensor [40, 300] at byte 6000",
        f"2: {absent}",
        "3: tensor [300] at byte 12",
        "4: tensor [40, 300] at byte 0",
        f"5: {absent}",
        f"6: {absent}",
        "7: bytes",
        "8: errors",
        "dispatch 768 threads in groups of 256",
    ]


def test_a_kernel_that_metal_refuses_falls_back_to_the_reference():
    # In a process of its own: the launcher compiles each kernel once.
    code = """if True:
        import os, warnings, pytest, torch, brotensor_torch as bt
        from tests.support.backends import MOCK_METAL, internal
        x = torch.randn(3, 8, requires_grad=True)
        expected = torch.autograd.grad(bt.swiglu(x).sum(), x)
        internal.refuse_metal("typedef Pointwise<SwigluBackward>")
        with MOCK_METAL.active():
            with pytest.raises(RuntimeError, match="BROTENSOR_STRICT=1 forbids .* Metal could not build"):
                bt.swiglu(x).sum().backward()
            del os.environ["BROTENSOR_STRICT"]
            with pytest.warns(RuntimeWarning, match="Metal could not build Pointwise<SwigluBackward>: the mock"):
                torch.testing.assert_close(torch.autograd.grad(bt.swiglu(x).sum(), x), expected)
        print("rescued")
    """
    assert python(code) == ["rescued"]


# These read how many rows are not ignored, so as to skip the others.
SKIPPING_ROWS = "linear_softmax_xent", "_linear_xent_forward", "_linear_xent_backward"


@each([entry for entry in ENTRIES if entry.name not in SKIPPING_ROWS])
def test_no_op_reads_a_value_back_to_the_host(entry):
    samples = list(typical(entry, Make(torch.float32)))
    with EMULATED.active(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        for sample in samples:
            entry.op(**sample)
    called = {event.name for event in profile.events()}
    assert f"brotensor::{entry.function_name}" in called
    assert not called & {"aten::item", "aten::_local_scalar_dense", "aten::nonzero", "aten::equal", "aten::_to_copy"}
