"""The same call gives the same bits, whatever the number or the order of threads."""

from itertools import filterfalse

import pytest
import torch

from brotensor_torch._testing.compare import results, same_bits, typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import EMULATED, KINDS, MOCK_METAL, route, threads
from tests.support.table import ENTRIES, PUBLIC, each


@each(ENTRIES)
def test_same_bits_on_any_number_of_threads(entry):
    def everything():
        for sample in filterfalse(entry.always_by_vendor, entry.samples(make := Make(torch.float32))):
            leaves = entry.leaves(sample)
            outputs = results(entry, entry.op, sample)
            yield from outputs
            if leaves and outputs[0].is_floating_point():
                yield from torch.autograd.grad(outputs[0], leaves, make(*outputs[0].shape))

    with route("own"):
        with threads(1):
            alone = list(everything())
        with threads(3):
            assert all(same_bits(a, b) for a, b in zip(alone, everything(), strict=True))


@pytest.mark.parametrize("first", KINDS, ids=str)
@each(PUBLIC)
def test_deterministic_mode_gives_the_same_bits_in_either_order_of_gpu_threads(entry, first):
    def everything(on):
        with on.active(), route("own"):
            for sample in typical(entry, make := Make(torch.float32, on.device)):
                leaves, outputs = entry.leaves(sample), results(entry, entry.op, sample)
                yield from outputs
                if leaves and outputs[0].is_floating_point():
                    yield from torch.autograd.grad(outputs[0], leaves, make(*outputs[0].shape))

    torch.use_deterministic_algorithms(True)
    try:
        second = MOCK_METAL if first is EMULATED else first
        assert all(map(same_bits, list(everything(first)), list(everything(second))))
    finally:
        torch.use_deterministic_algorithms(False)
