"""The table is whole: each op has an entry, and each public one a function."""

import functools

import torch

import brotensor_torch
from brotensor_torch._runtime.library import all_ops
from brotensor_torch._testing.compare import results, same_bits, typical
from brotensor_torch._testing.entry import Make
from tests.support.table import ENTRIES, PUBLIC, copy_of, each

OUR_OPS = set(all_ops())  # before any test has registered a user's


def test_every_registered_op_has_an_entry():
    assert {entry.op for entry in ENTRIES} == OUR_OPS


@each(PUBLIC)
def test_public_op_has_a_documented_function_and_a_benchmark(entry):
    function = getattr(brotensor_torch, entry.function_name)
    assert function.__doc__
    if entry.name.endswith(".lse"):  # whose kernels are those of the default overload
        function = functools.partial(function, return_lse=True)
    else:
        assert entry.benchmarks
    for sample in typical(entry, Make(torch.float32)):
        ours, theirs = (results(entry, f, copy_of(sample)) for f in (function, entry.op))
        assert all(same_bits(a, b) for a, b in zip(ours, theirs, strict=True))
