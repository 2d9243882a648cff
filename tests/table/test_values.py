"""Every op's values and gradients equal its reference's, on every back end and from any strides."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from brotensor_torch._runtime.library import written_arguments
from brotensor_torch._testing.compare import check_sample, describe, results, same_bits, typical
from brotensor_torch._testing.entry import GPU_DTYPES, Make
from brotensor_torch._testing.layouts import LAYOUTS, broadcast
from tests.support.backends import ALL, AS_CUDA, EMULATED, HARDWARE, INSTRUCTION_SETS, guard_bands, internal, route
from tests.support.table import ENTRIES, copy_of, each


def each_on(backends):
    cases = [
        pytest.param(entry, on, dtype, id=f"{entry.name}-{on}-{str(dtype).removeprefix('torch.')}")
        for entry in ENTRIES
        for on in backends
        for dtype in entry.dtypes(on.on_gpu)
    ]
    return pytest.mark.parametrize(("entry", "on", "dtype"), cases)


@each_on(ALL)
def test_values_and_gradients(entry, on, dtype):
    with on.active(), guard_bands(), route("own"):
        for sample in entry.samples(Make(dtype, on.device)):
            check_sample(entry, sample, dtype, on.on_gpu)


@pytest.mark.parametrize("name", ["vendor", "automatic"])
@each([entry for entry in ENTRIES if entry.has_vendor_route])
def test_other_routes(entry, name, backend):
    with guard_bands(), route(name):
        for dtype in entry.dtypes(backend.on_gpu):
            for sample in entry.samples(Make(dtype, backend.device)):
                check_sample(entry, sample, dtype, backend.on_gpu)


@each_on([*INSTRUCTION_SETS, EMULATED, *HARDWARE])
def test_any_strides(entry, on, dtype):
    written = written_arguments(entry.op)
    with on.active(), guard_bands(), route("own"):
        for layout in LAYOUTS:
            for sample in typical(entry, Make(dtype, on.device)):
                laid = {
                    name: value
                    if layout is broadcast and name in written
                    else tree_map_only(torch.Tensor, layout, value)
                    for name, value in sample.items()
                }
                expected = results(entry, entry.op, copy_of(laid))
                actual = check_sample(entry, laid, dtype, on.on_gpu)
                if entry.same_bits_for_any_strides:
                    assert all(map(same_bits, actual, expected)), f"{layout.__name__}: {describe(sample)}"


def test_every_gpu_kernel_is_launched_by_some_sample():
    internal.take_launched()
    with EMULATED.active(), route("own"):
        for entry in ENTRIES:
            for dtype in GPU_DTYPES:
                for sample in entry.samples(Make(dtype)):
                    entry.op(**sample)
    with AS_CUDA[0].active():
        for entry in ENTRIES:
            for sample in entry.samples(Make(torch.bfloat16)) if entry.has_vendor_route else ():
                entry.op(**sample)
    ours = {name for name in internal.kernel_names() if not name.startswith("Probe") and "<User" not in name}
    assert set(internal.take_launched()) == ours
