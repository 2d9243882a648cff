"""The same call gives the same bits, whatever the number or the order of threads."""

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch._testing.compare import Expected, describe, same_bits, typical
from brotensor_torch._testing.entry import Make
from tests.support.backends import CPU, EMULATED, KINDS, MOCK_METAL, REVERSED, route, threads
from tests.support.table import ENTRIES, PUBLIC, each, results_and_gradients


def assert_same_bits(first, second, sample):
    assert first and all(same_bits(a, b) for a, b in zip(first, second, strict=True)), describe(sample)


@each(ENTRIES)
def test_any_number_of_threads(entry):
    """Our kernels give the same bits. ATen's promise only to be within the tolerance."""
    samples = list(entry.samples(Make(torch.float32)))
    ours = [sample for sample in samples if not entry.always_by_aten(sample)]
    atens = [(Expected(entry, sample, torch.float32), sample) for sample in filter(entry.always_by_aten, samples)]
    found = {}
    for count in (1, 3):
        with route("own"), threads(count):
            found[count] = [results_and_gradients(entry, sample) for sample in ours]
            for expected, sample in atens:
                expected.check(sample, on_gpu=False)
    for alone, shared, sample in zip(found[1], found[3], ours, strict=True):
        assert len(alone) == len(shared) and all(map(same_bits, alone, shared)), describe(sample)
    assert atens or any(found[1])


@pytest.mark.parametrize("sequences", [1, 150], ids=["sums for each tile of keys", "a block for several tiles"])
def test_attentions_argument_fixes_the_order_in_which_blocks_add_to_the_gradient_of_q(sequences):
    q, k, v = (torch.randn(1, length, 1, 8).expand(sequences, -1, -1, -1).clone() for length in (3, 130, 130))

    def gradient(on, deterministic):
        with on.active():
            out = bt.flash_attention(q.requires_grad_(), k, v, deterministic=deterministic)
            return torch.autograd.grad(out.sum(), q)[0]

    assert not same_bits(gradient(EMULATED, False), gradient(REVERSED, False))
    in_order = gradient(EMULATED, True)
    assert same_bits(in_order, gradient(REVERSED, True))
    torch.testing.assert_close(in_order, gradient(CPU, False))


@pytest.fixture
def deterministic_mode():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("first", KINDS, ids=str)
@each(PUBLIC)
def test_deterministic_mode_gives_the_same_bits_in_either_order_of_gpu_threads(entry, first, deterministic_mode):
    for sample in typical(entry, Make(torch.float32, first.device)):
        found = []
        for on in (first, MOCK_METAL if first is EMULATED else first):
            with on.active(), route("own"):
                found.append(results_and_gradients(entry, sample))
        assert_same_bits(*found, sample)
