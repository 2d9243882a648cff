"""Every op's values and gradients equal its reference's, on every back end and from any strides.

The reference costs more than the kernels, so each test works it out once and takes the back ends in turn.
"""

import itertools
import os

import pytest
import torch

from brotensor_torch._testing.compare import Expected, results, same_bits, typical
from brotensor_torch._testing.entry import GPU_DTYPES, Make, map_tensors
from brotensor_torch._testing.layouts import LAYOUTS, broadcast
from tests.support.backends import (
    ALL,
    AS_CUDA,
    EMULATED,
    KINDS,
    MOCK_METAL,
    REVERSED,
    grouped,
    guard_bands,
    internal,
    route,
    running_on,
)
from tests.support.table import ENTRIES, copy_of

METAL_SHARED_BYTES = 32 << 10


def each_dtype_on(backends):
    cases = [
        pytest.param(entry, dtype, able, id=f"{entry.name}-{str(dtype).removeprefix('torch.')}-{group[0].device}")
        for entry in ENTRIES
        for dtype in entry.dtypes(on_gpu=False)
        for group in grouped(backends)
        if (able := [on for on in group if dtype in entry.dtypes(on.on_gpu)])
    ]
    return pytest.mark.parametrize(("entry", "dtype", "backends"), cases)


def record_of_launches(folder, entry, dtype):
    """A file that lists the GPU kernels which an entry's samples launched, in whichever process tested it."""
    return folder / f"launches of {entry.name} in {dtype}"


def check_on_each(backends, entry, dtype):
    """Returns the kernels that the emulator launched for the samples themselves, and not for their gradients."""
    launched = set()
    for number, sample in enumerate(entry.samples(Make(dtype, backends[0].device))):
        expected, is_new = Expected(entry, sample, dtype), number < entry.typical
        for on in backends:
            # Metal's mock runs the emulator's kernels again, with their threads in the other order.
            if on is MOCK_METAL and not is_new:
                continue
            with running_on(on), route("own"):
                expected.check_gradients(sample, on.on_gpu)
                with_gradients = {*internal.take_launched()} if on is EMULATED else set()
                expected.check_values(sample, on.on_gpu)
            if on is EMULATED:
                kernels = {*internal.take_launched()}
                is_new |= not kernels <= launched
                launched |= kernels
                # The mock has no room for some, and runs smaller ones in their place.
                if any(internal.block_of(name)[1] > METAL_SHARED_BYTES for name in kernels | with_gradients):
                    is_new = True
                    with running_on(REVERSED), route("own"):
                        expected.check(sample, on_gpu=True)
        for name in ("aten", "automatic") if entry.has_aten_route else ():
            for on in filter(KINDS.__contains__, backends):
                with running_on(on, f", by the {name} route"), route(name):
                    expected.check(sample, on.on_gpu)
    return launched


@each_dtype_on(ALL)
def test_values_and_gradients(entry, dtype, backends, shared_folder):
    with guard_bands():
        launched = check_on_each(backends, entry, dtype)
    if EMULATED in backends:
        (draft := shared_folder / f"draft of {os.getpid()}").write_text("\n".join(launched))
        draft.rename(record_of_launches(shared_folder, entry, dtype))


@each_dtype_on([on for on in ALL if on is not MOCK_METAL])
def test_any_strides(entry, dtype, backends):
    written = entry.written
    with guard_bands(), route("own"):
        for sample in typical(entry, Make(dtype, backends[0].device)):
            # Broadcasting is the one layout that changes the values, and what is written cannot have it.
            repeated = map_tensors(broadcast, sample) | {name: sample[name] for name in written if name in sample}
            laid = {layout.__name__: map_tensors(layout, sample) for layout in LAYOUTS if layout is not broadcast}
            for values, layouts in ((sample, laid), (repeated, {"broadcast": repeated})):
                expected = Expected(entry, values, dtype)
                for on in backends:
                    with running_on(on):
                        dense = results(entry, entry.op, copy_of(values))
                    for name, each in layouts.items():
                        with running_on(on, f", {name}"):
                            actual = expected.check(each, on.on_gpu)
                            is_same = not entry.same_bits_for_any_strides or all(map(same_bits, actual, dense))
                            assert is_same, f"{expected.what}: the bits are not those of a dense call"


def test_every_gpu_kernel_is_launched_by_some_sample(shared_folder):
    """It makes only the calls that the tests above have not yet recorded."""
    launched = set()
    internal.take_launched()
    with EMULATED.active(), route("own"):
        for entry, dtype in itertools.product(ENTRIES, GPU_DTYPES):
            if (record := record_of_launches(shared_folder, entry, dtype)).exists():
                launched.update(record.read_text().splitlines())
            else:
                for sample in entry.samples(Make(dtype)):
                    entry.op(**sample)
    with AS_CUDA[0].active():
        for entry in ENTRIES:
            for sample in entry.samples(Make(torch.bfloat16)) if entry.has_aten_route else ():
                entry.op(**sample)
    ours = {
        name
        for name in internal.kernel_names()
        if not name.startswith(("Probe", "CheckLayout")) and "<User" not in name
    }
    assert launched | {*internal.take_launched()} == ours
