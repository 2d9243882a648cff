"""Starts the checks of tests/ranks under torchrun, on loopback, and checks how the rules come to be there."""

import pytest

from tests.support.processes import LOOPBACK, ROOT, python, run


def torchrun(ranks, *arguments, **environment):
    meeting = "--nnodes=1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"
    environment |= {"GLOO_SOCKET_IFNAME": LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    done = run("-m", "torch.distributed.run", *meeting, f"--nproc-per-node={ranks}", *arguments, **environment)
    assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize(("ranks", "thorough"), [(2, 0), *(pytest.param(n, 1, marks=pytest.mark.slow) for n in (2, 4))])
def test_every_rank_passes_its_checks(ranks, thorough, empty_cache):
    """Only four ranks make a mesh with two real dimensions."""
    command = (
        "-m",
        "pytest",
        "-qx",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        *sorted(ROOT.glob("tests/ranks/check_*.py")),
    )
    assert torchrun(ranks, *command, THOROUGH=str(thorough), PYTEST_ADDOPTS="").count(" passed") == ranks


@pytest.mark.slow
def test_the_example_runs_as_its_docstring_says():
    assert torchrun(2, "examples/parallel.py", "--steps", "2").count("4 collectives in the forward") == 2


@pytest.mark.parametrize("dtensor_first", [False, True])
def test_the_rules_need_no_import_of_their_own(dtensor_first):
    code = f"""
import importlib.util, sys, torch
{"import torch.distributed.tensor" * dtensor_first}
import brotensor_torch as bt
importlib.util.find_spec("torch.distributed.tensor")  # which does not import it
print("torch.distributed.tensor" in sys.modules)
from torch.distributed.tensor import DTensor, Shard
print("brotensor_torch._runtime.sharding" in sys.modules)
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
x = DTensor.from_local(torch.ones(2, 4), torch.distributed.init_device_mesh("cpu", (1,)), [Shard(0)])
print(bt.rms_norm(x).placements[0], bt.rms_norm(x.requires_grad_()).placements[0])
"""
    assert python(code, GLOO_SOCKET_IFNAME=LOOPBACK) == [str(dtensor_first), "False", "S(0)", "S(0)"]
