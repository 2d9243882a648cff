"""Many threads, forked processes and many calls."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.testing import assert_close

from brotensor_torch._testing.compare import same_bits
from tests.support.backends import route, threads
from tests.support.processes import python
from tests.support.workloads import busy, everything


def test_eight_python_threads_at_once():
    def work(_):
        return everything() + busy()

    with route("own"):
        alone = work(None)
        with ThreadPoolExecutor(8) as pool:
            for found in pool.map(work, range(8)):
                assert_close(found, alone, equal_nan=True)


@pytest.mark.parametrize("count", range(2, 9))
def test_up_to_eight_intra_op_threads(count):
    with route("own"):
        with threads(1):
            alone = busy()
        with threads(count):
            assert all(map(same_bits, busy(), alone))


def test_a_forked_data_loader_worker():
    """OpenMP's threads are not forked with the process that started them."""
    code = """
import torch
from tests.support.workloads import busy
torch.set_num_threads(2)
wanted = busy()
options = {"num_workers": 2, "multiprocessing_context": "fork", "timeout": 120}
for found in torch.utils.data.DataLoader(range(2), collate_fn=lambda _: busy(), **options):
    torch.testing.assert_close(found, wanted)
    print("same")
"""
    assert python(code) == ["same", "same"]


@pytest.mark.slow
def test_memory_is_flat_over_100000_calls():
    """A leak of one empty tensor a call would come to 15 MB."""
    code = """
from tests.support.processes import peak_bytes
from tests.support.table import ENTRIES
from tests.support.workloads import everything
for _ in range(20):
    everything()
before = peak_bytes()
for _ in range(100_000 // len(ENTRIES) + 1):
    everything()
print(peak_bytes() - before)
"""
    assert int(python(code)[0]) < 3e6
