"""For holding an op and its gradients against another implementation."""

import torch
from torch.testing import assert_close


def leaves(*shapes, device="cpu", dtype=torch.float32):
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


def with_gradients(out, inputs):
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(1)).to(out)
    return out, *torch.autograd.grad(out, inputs, upstream)


def assert_same_function(ours, theirs, inputs):
    """Each is a tensor, or several."""
    if not isinstance(ours, torch.Tensor):
        ours, theirs = (torch.cat([t.flatten() for t in results]) for results in (ours, theirs))
    assert_close(with_gradients(ours, inputs), with_gradients(theirs, inputs), rtol=1e-5, atol=2e-5)
