"""On a device with no kernels, every op runs its reference."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from brotensor_torch._testing.compare import Expected, typical
from brotensor_torch._testing.entry import GPU_DTYPES, Make, tensors_in
from tests.support.table import ENTRIES, each


class WithoutKernels(TorchDispatchMode):
    """Sends each of our ops where the dispatcher would on such a device. It lies below autograd, as that kernel does."""

    def __init__(self):
        super().__init__()
        self.calls = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func.namespace != "brotensor" or any(t.is_meta for t in tensors_in([args, kwargs])):
            return func(*args, **kwargs)
        self.calls += 1
        return func._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)


@pytest.mark.filterwarnings("ignore:.*runs as plain PyTorch")
@pytest.mark.parametrize("dtype", GPU_DTYPES, ids=str)
@each([entry for entry in ENTRIES if not entry.composed])  # a composition's parts fall back
def test_the_fallback_gives_the_values_and_the_gradients(entry, dtype, monkeypatch):
    monkeypatch.delenv("BROTENSOR_STRICT")
    for sample in typical(entry, Make(dtype)):
        expected = Expected(entry, sample, dtype)
        with WithoutKernels() as mode:
            expected.check(sample, on_gpu=False)
            with torch.inference_mode():
                expected.check_values(sample, on_gpu=False)
        assert mode.calls >= 2 + bool(expected.upstream)
