"""What users see of an op before it computes anything: its schema, and its refusals."""

import pytest
import torch

from brotensor_torch._testing.entry import Make
from brotensor_torch._testing.table import table

try:
    from expecttest import assert_expected_inline
except ImportError:  # `make gpu-report` installs nothing

    def assert_expected_inline(actual, expected):
        assert actual == expected


def contract(name):
    """For pinning with expecttest. After a deliberate change, run the tests with EXPECTTEST_ACCEPT=1."""
    entry, make = table()[name], Make(torch.float32)
    first, lines = next(iter(entry.samples(make))), [str(entry.op._schema)]
    for _, change in entry.bad(make):
        with pytest.raises(RuntimeError) as refusal:
            entry.op(**first | change)
        lines.append(str(refusal.value).removeprefix(f"brotensor::{entry.function_name}: "))
    return "\n".join(lines)
