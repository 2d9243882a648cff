"""Holds a call on DTensors against the same call in one process."""

import contextlib
import os
from collections import Counter

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.utils._pytree import tree_leaves, tree_map_only

from brotensor_torch._testing.tolerance import assert_close

# The slow launches set it.
THOROUGH = os.environ.get("THOROUGH") == "1"

R, P, S0, S1, S2, S3 = Replicate(), Partial(), Shard(0), Shard(1), Shard(2), Shard(3)


def spread(t, mesh, *placements):
    """The terms of a partial sum differ, and add up exactly."""
    local = distribute_tensor(t.detach(), mesh, [R if p == P else p for p in placements], src_data_rank=None).to_local()
    for dim in (dim for dim, p in enumerate(placements) if p == P):
        local = local * (mesh.get_local_rank(dim) == torch.arange(local.numel()).view(local.shape) % mesh.size(dim))
    shape = {"shape": t.shape, "stride": torch.empty(t.shape, device="meta").stride()}
    return DTensor.from_local(local.clone(memory_format=torch.contiguous_format), mesh, placements, **shape)


def whole(value):
    return tree_map_only(DTensor, DTensor.full_tensor, value)


@contextlib.contextmanager
def collectives():
    found = Counter()
    with CommDebugMode() as mode:
        yield found
    found.update(
        {op.__name__.partition("_into")[0].removesuffix("_tensor"): n for op, n in mode.get_comm_counts().items()}
    )


def assert_same(actual, expected, what=""):
    for i, (ours, theirs) in enumerate(zip(tree_leaves(whole(actual)), tree_leaves(expected), strict=True)):
        assert ours.dtype == theirs.dtype
        # The ranks add the same terms in another order, and the tests' operands are of about this size.
        assert_close(ours, theirs, f"{what}, tensor {i}", terms=lambda: 1)


def run(function, arguments, differentiable):
    """The results, and the gradients for an upstream gradient that is placed as DTensor would place it."""
    leaves = [arguments[name].requires_grad_() for name in differentiable]
    results = [t for t in tree_leaves(function(**arguments)) if t is not None]
    outputs = [t for t in results if t.requires_grad]
    upstream = [torch.arange(t.numel(), dtype=t.dtype).sin().view(t.shape) for t in outputs]
    if outputs and isinstance(outputs[0], DTensor):
        places = [[R if p == P else p for p in t.placements] for t in outputs]
        upstream = [spread(g, t.device_mesh, *p) for g, t, p in zip(upstream, outputs, places, strict=True)]
    return results, list(torch.autograd.grad(outputs, leaves, upstream)) if outputs else []
