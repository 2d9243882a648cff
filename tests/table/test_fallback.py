"""On a device with no kernels, every op runs its reference."""

import pytest
import torch

from brotensor_torch._testing.compare import assert_close, results, typical
from brotensor_torch._testing.entry import GPU_DTYPES, Make
from tests.support.table import ENTRIES, copy_of, each


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
@each([entry for entry in ENTRIES if not entry.composed])  # a composition's parts fall back
def test_the_fallback_runs_and_differentiates_the_reference(entry, monkeypatch):
    monkeypatch.delenv("BROTENSOR_STRICT")

    def fallback(**sample):
        return entry.op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, **sample)

    for dtype in GPU_DTYPES:
        for sample in typical(entry, Make(dtype)):
            with torch.inference_mode():
                pairs = zip(
                    results(entry, fallback, copy_of(sample)), results(entry, entry.op, copy_of(sample)), strict=True
                )
            for theirs, ours in pairs:
                assert theirs.dtype == ours.dtype
                if not entry.judge(sample, ours, theirs):
                    assert_close(theirs, ours, entry.name, dtype)
