"""What every op must refuse, by name and with nothing written."""

import re

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from brotensor_torch._runtime.library import written_arguments
from brotensor_torch._testing.compare import is_unchanged, results, same_bits
from brotensor_torch._testing.entry import Make
from tests.support.backends import EMULATED, INSTRUCTION_SETS
from tests.support.table import ENTRIES, copy_of, each


@each(ENTRIES)
def test_bad_input_is_named_and_nothing_is_written(entry, strict_backend):
    make = Make(torch.float32)
    first = next(iter(entry.samples(make)))
    op = re.escape(entry.function_name) if not entry.name.endswith("_forward") else r"\w+"
    for name, change in entry.bad(make):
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


@each([entry for entry in ENTRIES if written_arguments(entry.op)])
def test_a_negative_view_is_read_and_never_written(entry):
    sample, written = next(iter(entry.samples(Make(torch.float32)))), written_arguments(entry.op)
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


@each([entry for entry in ENTRIES if sum("Tensor" in str(a.type) for a in entry.op._schema.arguments) > 1])
def test_each_tensor_must_be_on_the_same_device(entry):
    sample = next(iter(entry.samples(Make(torch.float32))))
    for name in [name for name, value in sample.items() if isinstance(value, torch.Tensor)]:
        with pytest.raises(RuntimeError, match=r"^brotensor::\w+: \w+ must be on (cpu|meta) like"):
            entry.op(**sample | {name: sample[name].to("meta")})


@each([entry for entry in ENTRIES if entry.name != "build_causal_mask_row"])  # which has no floating operand
def test_float64_is_refused_where_it_has_no_kernel(entry):
    on = EMULATED if entry.float64 else INSTRUCTION_SETS[-1]
    with (
        on.active(),
        pytest.raises(RuntimeError, match=r"must be float32, float16 or bfloat16( on a GPU)?, got float64"),
    ):
        entry.op(**next(iter(entry.samples(Make(torch.float64)))))
