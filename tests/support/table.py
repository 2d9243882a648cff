"""The op table, as tests take it."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from brotensor_torch._testing.table import table

ENTRIES = list(table().values())
PUBLIC = [entry for entry in ENTRIES if not entry.name.startswith("_")]
FAMILIES = sorted({entry.family for entry in ENTRIES})


def each(entries):
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


def copy_of(sample):
    return tree_map_only(torch.Tensor, lambda t: t.clone(memory_format=torch.contiguous_format), sample)
