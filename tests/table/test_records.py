"""What the records declare is what happens."""

import re

import pytest
import torch
from torch.autograd.profiler_legacy import profile

from brotensor_torch._runtime.library import all_ops
from brotensor_torch._runtime.records import ATEN, OURS, RECORDS, Kernels
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.backends import AS_CUDA, CPU, internal, route

# ATen's ops that compute nothing: they allocate, view, copy, fill, or choose a kernel.
PLUMBING = re.compile(
    r"aten::(\w*(empty|zeros|ones|view|reshape|expand|squeeze|flatten|resolve)\w*|as_strided|transpose|t|mT|permute|movedim|slice"
    r"|select|narrow|alias|detach|split_with_sizes|unbind|cat|to|copy_|clone|contiguous|zero_|fill_|item|_fused_sdp_choice)$"
)
# Our kernels that only convert an operand for ATen's convolutions, or scale an int8 one.
CONVERSION = re.compile(r"\b(Move|Multiply)\b")


def test_every_op_has_a_record():
    assert {record.op for record in RECORDS.values()} == set(all_ops())


def aten_computes(event):
    """Anywhere in a call of our op, which may call others of ours."""
    if event.name.startswith("aten::"):
        return not PLUMBING.match(event.name)
    return any(map(aten_computes, event.cpu_children))


def watched_calls(entry, backend, route_name):
    """For each sample: whether ATen computed, and which kernels of ours ran."""
    samples = [sample for dtype in (torch.float32, torch.bfloat16) for sample in entry.samples(Make(dtype))]
    take_launches = internal.take_launched if backend.on_gpu else lambda: ["any"] * internal.take_cpu_launches()
    launches = []
    with backend.active(), route(route_name), profile() as profiled:
        for sample in samples:
            take_launches()
            entry.op(**sample)
            launches.append(take_launches())
    calls = [e for e in profiled.function_events if e.name.startswith("brotensor::") and not e.cpu_parent]
    return list(zip(map(aten_computes, calls), launches, strict=True))


def serving(routes, ours_has_a_part):
    """On a route where nothing of ours runs, ATen's copies are the work."""
    found = Kernels(0)
    for calls in routes:
        if any(aten for aten, _ in calls) or not any(launches for _, launches in calls):
            found |= ATEN
        if ours_has_a_part or any(launches and not aten for aten, launches in calls):
            found |= OURS
    return found


@pytest.mark.parametrize("entry", [entry for entry in table().values() if not entry.composed], ids=lambda e: e.name)
def test_the_profiler_finds_the_kernels_that_are_declared(entry):
    routes = ("own", "vendor") if entry.has_aten_route else ("vendor",)
    on_gpu, on_cpu = ([watched_calls(entry, backend, name) for name in routes] for backend in (AS_CUDA[0], CPU))
    # Only the emulator names the kernels. One host function serves both, so where it shares a call, the CPU's does.
    shares = any(aten and not all(map(CONVERSION.search, launches)) for calls in on_gpu for aten, launches in calls)
    assert (serving(on_cpu, shares), serving(on_gpu, shares)) == (entry.record.cpu, entry.record.gpu)
