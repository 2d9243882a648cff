"""What the records declare is what happens."""

import re
from typing import NamedTuple

import pytest
import torch
from torch.autograd.profiler_legacy import profile
from torch.utils._pytree import tree_leaves

from brotensor_torch._runtime.library import all_ops
from brotensor_torch._runtime.records import ATEN, OURS, RECORDS, Kernels
from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table
from tests.support.backends import AS_CUDA, CPU, internal, route

# ATen's ops that touch no values: they allocate, view, or choose a kernel.
PLUMBING = re.compile(
    r"aten::(\w*(empty|view|reshape|expand|squeeze|flatten|resolve)\w*|as_strided|transpose|t|mT|permute|movedim|slice"
    r"|select|narrow|alias|detach|split_with_sizes|unbind|item|_fused_sdp_choice)$"
)
COPY = re.compile(r"aten::(\w*(zeros|ones)\w*|cat|to|copy_|clone|contiguous|zero_|fill_)$")
# Our kernels that only convert an operand for ATen's convolutions, or scale an int8 one.
CONVERSION = re.compile(r"\b(Move|Multiply)\b")


def test_every_op_has_a_record():
    assert {record.op for record in RECORDS.values()} == set(all_ops())


class Watched(NamedTuple):
    aten_computes: bool
    aten_copies: bool
    launches: list[str]  # our kernels
    returns_values: bool

    @property
    def is_ours(self):
        """Host code of ours may copy, with no kernel."""
        return not self.aten_computes and (self.launches or (self.returns_values and not self.aten_copies))


def atens_ops(event):
    """Anywhere in a call of our op, which may call others of ours."""
    if event.name.startswith("aten::"):
        return [] if PLUMBING.match(event.name) else [event.name]
    return [name for child in event.cpu_children for name in atens_ops(child)]


def watched_calls(entry, backend, route_name):
    samples = [sample for dtype in (torch.float32, torch.bfloat16) for sample in entry.samples(Make(dtype))]
    take_launches = internal.take_launched if backend.on_gpu else lambda: ["any"] * internal.take_cpu_launches()
    seen = []
    with backend.active(), route(route_name), profile() as profiled:
        for sample in samples:
            take_launches()
            returned = tree_leaves(entry.op(**sample))
            seen.append((take_launches(), any(t is not None and t.numel() for t in returned)))
    calls = [atens_ops(e) for e in profiled.function_events if e.name.startswith("brotensor::") and not e.cpu_parent]
    return [Watched(not all(map(COPY.match, ops)), bool(ops), *rest) for ops, rest in zip(calls, seen, strict=True)]


def serving(routes, ours_has_a_part):
    """On a route where no kernel of ours runs, ATen's copies are the work."""
    found = Kernels(0)
    for calls in routes:
        launches_nothing = not any(call.launches for call in calls)
        if any(call.aten_computes or (call.aten_copies and launches_nothing) for call in calls):
            found |= ATEN
        if ours_has_a_part or any(call.is_ours for call in calls):
            found |= OURS
    return found


@pytest.mark.parametrize("entry", [entry for entry in table().values() if not entry.composed], ids=lambda e: e.name)
def test_the_profiler_finds_the_kernels_that_are_declared(entry):
    routes = ("own", "aten") if entry.has_aten_route else ("aten",)
    on_gpu, on_cpu = ([watched_calls(entry, backend, name) for name in routes] for backend in (AS_CUDA[0], CPU))
    # Only the emulator names the kernels. One host function serves both, so where it shares a call, the CPU's does.
    shares = any(c.aten_computes and not all(map(CONVERSION.search, c.launches)) for calls in on_gpu for c in calls)
    assert (serving(on_cpu, shares), serving(on_gpu, shares)) == (entry.record.cpu, entry.record.gpu)
