"""Every rank of a torchrun launch runs these files in step. tests/runtime/test_distributed.py starts them."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh


@pytest.fixture(scope="session")
def line():
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=120))
    yield init_device_mesh("cpu", (dist.get_world_size(),))
    dist.destroy_process_group()


@pytest.fixture(scope="session")
def grid(line):
    return init_device_mesh("cpu", (line.size() // 2, 2), mesh_dim_names=("data", "tensor"))


@pytest.fixture(autouse=True)
def _same_numbers_on_every_rank():
    torch.manual_seed(0)
