"""Random calls of every op, the private ones too. `--calls` says how many each family gets."""

import collections
import math

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._testing.compare import typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import EMULATED, INSTRUCTION_SETS, guard_bands, route
from tests.support.calls import Call, check_call, draw_call, sizes_in, with_size
from tests.table.test_table import ENTRIES, PUBLIC, copy_of, each

FAMILY_SIZES = collections.Counter(entry.family for entry in ENTRIES)
# AVX2 where there is any, so that a seed gives the same bits on every such machine.
COMMON = INSTRUCTION_SETS[:2][-1]


@each(ENTRIES)
@pytest.mark.parametrize("spoil", [False, True], ids=["varied", "spoiled"])
@pytest.mark.parametrize("on", [COMMON, EMULATED], ids=str)
def test_a_call_equals_the_reference_or_is_refused_untouched(entry, spoil, on, request):
    count, on_gpu = request.config.getoption("calls"), on.on_gpu
    count = math.ceil(count / 4 / FAMILY_SIZES[entry.family]) if count else 4 if on_gpu else 12
    checked, faults = 0, []
    with on.active(), route("own"), guard_bands():
        for seed in range(20 * count):
            if checked == count:
                break
            try:  # a varied call counts only if it is still valid
                checked += check_call(entry, draw_call(entry, seed, on_gpu, spoil), on_gpu) or spoil
            except (AssertionError, RuntimeError) as fault:
                checked, faults = checked + 1, [*faults, f"seed {seed}: {fault}"]
    assert checked == count and not faults, "\n".join([f"{len(faults)} of {checked} calls failed", *faults[:20]])


@each(PUBLIC)
def test_each_size_may_be_zero_or_is_refused(entry):
    for sample in typical(entry, Make(torch.float32)):
        for size in sizes_in(sample):
            check_call(entry, Call(copy_of(with_size(sample, size, 0)), torch.float32), on_gpu=False)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bt.randn([2**62, 8]), "overflow"),
        (lambda: bt.irfft(torch.ones(3, 2), 2**50), "can't allocate memory"),
        (lambda: bt.relu(torch.ones(1).expand(2**50)), "can't allocate memory"),
    ],
)
def test_a_size_that_cannot_be_allocated_is_refused(call, message):
    with pytest.raises(RuntimeError, match=message):
        call()


@each(ENTRIES)
def test_none_is_refused_for_each_tensor_that_is_needed(entry):
    sample = draw_call(entry, 0, False, spoil=False).sample
    for name in [argument.name for argument in entry.op._schema.arguments if str(argument.type) == "Tensor"]:
        if sum(isinstance(value, torch.Tensor) for value in sample.values()) > 1:  # or no device is left to go by
            with pytest.raises(RuntimeError, match=r"^brotensor::\w+: \w+ must "):
                entry.op(**sample | {name: None})
