"""What every op must refuse, by name and with nothing written."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import brotensor_torch as bt
from brotensor_torch._testing.compare import is_unchanged, results, same_bits
from brotensor_torch._testing.entry import Make, map_tensors, tensors_in
from tests.support.backends import EMULATED, INSTRUCTION_SETS
from tests.support.table import ENTRIES, copy_of, each, first_sample


@each(ENTRIES)
def test_bad_input_is_named_and_nothing_is_written(entry, strict_backend):
    make = Make(torch.float32)
    first = next(iter(entry.samples(make)))
    op = re.escape(entry.function_name) if not entry.name.endswith("_forward") else r"\w+"
    changes = list(entry.bad(make))
    assert changes
    for name, change in changes:
        sample = first | change
        before = copy_of(sample)
        if strict_backend.on_gpu and entry.name in ("_embedding_backward", "scatter_rows_", "scatter_rows_add_"):
            op = r"\w+"  # a kernel reports in the name of the public op, out of place
        with pytest.raises(RuntimeError, match=rf"^brotensor::{op}: {name} \w"):
            entry.op(**sample)
        assert is_unchanged(sample, before)


def negative_view(t):
    """The same values, stored as their negatives."""
    return torch._neg_view(-t) if t.is_floating_point() else t


@each([entry for entry in ENTRIES if entry.written])
def test_a_negative_view_is_read_and_never_written(entry):
    sample, written = first_sample(entry), entry.written
    views = tree_map_only(torch.Tensor, negative_view, copy_of(sample))
    found = results(entry, entry.op, views | {name: copy_of(sample[name]) for name in written if name in sample})
    assert all(map(same_bits, found, results(entry, entry.op, copy_of(sample))))
    for name in written:
        if any(t.is_neg() for t in tree_leaves(views.get(name, []))):
            with pytest.raises(
                RuntimeError, match=f"^brotensor::{entry.function_name}: {name} is written, so .* negative"
            ):
                entry.op(**sample | {name: views[name]})
            assert is_unchanged(views[name], sample[name])
            conjugate = tree_map_only(torch.Tensor, lambda t: t.cfloat().conj(), sample[name])
            with pytest.raises(RuntimeError, match=f"^brotensor::{entry.function_name}: .*complex64"):
                entry.op(**sample | {name: conjugate})


@each([entry for entry in ENTRIES if entry.name != "build_causal_mask_row"])  # which has no floating operand
def test_float64_is_refused_where_it_has_no_kernel(entry):
    on = EMULATED if entry.float64 else INSTRUCTION_SETS[-1]
    with (
        on.active(),
        pytest.raises(RuntimeError, match=r"must be float32, float16 or bfloat16( on a GPU)?, got float64"),
    ):
        entry.op(**next(iter(entry.samples(Make(torch.float64)))))


# With a single tensor, nothing would be left to say which device is meant.
WITH_SEVERAL_TENSORS = [entry for entry in ENTRIES if len(tensors_in(first_sample(entry))) > 1]


@each(WITH_SEVERAL_TENSORS)
def test_each_tensor_must_be_on_the_same_device(entry):
    sample = first_sample(entry)
    for moved in tensors_in(sample):
        with pytest.raises(RuntimeError, match=r"^brotensor::\w+: \w+ must be on (cpu|meta) like"):
            entry.op(**map_tensors(lambda t, moved=moved: t.to("meta") if t is moved else t, sample))


@pytest.mark.parametrize(
    ("entry", "name"),
    [
        pytest.param(entry, argument.name, id=f"{entry.name}-{argument.name}")
        for entry in WITH_SEVERAL_TENSORS
        for argument in entry.op._schema.arguments
        if str(argument.type) == "Tensor"
    ],
)
def test_none_is_refused_for_a_tensor_that_is_needed(entry, name):
    with pytest.raises(RuntimeError, match=r"^brotensor::\w+: \w+ must "):
        entry.op(**first_sample(entry) | {name: None})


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
