"""Random calls of every op, the private ones too. `--calls` says how many each gets."""

import math

import pytest
import torch

from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import EMULATED, INSTRUCTION_SETS, guard_bands, route
from tests.support.calls import Call, Outcome, check_call, draw_call, sizes_in, with_size
from tests.support.table import ENTRIES, PUBLIC, copy_of, each

# AVX2 where there is any, so that a seed gives the same bits on every such machine.
COMMON = INSTRUCTION_SETS[:2][-1]


@each(ENTRIES)
@pytest.mark.parametrize("spoil", [False, True], ids=["varied", "spoiled"])
@pytest.mark.parametrize("on", [COMMON, EMULATED], ids=str)
def test_a_call_equals_the_reference_or_is_refused_untouched(entry, spoil, on, request):
    count, on_gpu = request.config.getoption("calls"), on.on_gpu
    count = math.ceil(count / 4) if count else 4 if on_gpu else 12
    # A varied call counts only if it is still valid.
    counted = {Outcome.COMPARED, Outcome.REFUSED} if spoil else {Outcome.COMPARED}
    checked, faults = 0, []
    with on.active(), route("own"), guard_bands():
        for seed in range(20 * count):
            if checked == count:
                break
            try:
                checked += check_call(entry, draw_call(entry, seed, on_gpu, spoil), on_gpu) in counted
            except (AssertionError, RuntimeError) as fault:
                checked, faults = checked + 1, [*faults, f"seed {seed}: {fault}"]
    assert checked == count and not faults, "\n".join([f"{len(faults)} of {checked} calls failed", *faults[:20]])


@each(PUBLIC)
def test_each_size_may_be_zero_or_is_refused(entry):
    for sample in typical(entry, Make(torch.float32)):
        for size in sizes_in(sample):
            call = Call(copy_of(with_size(sample, size, 0)), torch.float32)
            assert check_call(entry, call, on_gpu=False) != Outcome.UNCHECKED, call
