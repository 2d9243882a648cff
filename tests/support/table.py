"""The op table, as tests take it."""

import pytest
import torch

from brotensor_torch._testing.compare import results
from brotensor_torch._testing.entry import Make, map_tensors
from brotensor_torch._testing.table import table

ENTRIES = list(table().values())
PUBLIC = [entry for entry in ENTRIES if not entry.name.startswith("_")]
FAMILIES = sorted({entry.family for entry in ENTRIES})


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def copy_of(sample):
    return map_tensors(lambda t: t.clone(memory_format=torch.contiguous_format), sample)


def first_sample(entry):
    return next(iter(entry.samples(Make(torch.float32))))


def results_and_gradients(entry, sample):
    """Of a copy of the sample, for seeded gradients of all its differentiable results."""
    sample = map_tensors(torch.clone, sample)
    leaves, outputs = entry.leaves(sample), results(entry, entry.op, sample)
    if differentiable := [t for t in outputs if t.requires_grad]:
        make = Make(torch.float32, outputs[0].device)
        outputs += torch.autograd.grad(differentiable, leaves, [make(*t.shape, dtype=t.dtype) for t in differentiable])
    return [t.detach() for t in outputs]
