"""Tensors for property tests of pointwise ops, and the comparison that tells the two zeros apart."""

import math

import torch
from hypothesis import strategies as st

from brotensor_torch._testing.layouts import LAYOUTS

FLOATS = [torch.float32, torch.float16, torch.bfloat16, torch.float64]
INTEGERS = [torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool]

# Every floating dtype holds these exactly, so where torch rounds an operand first makes no difference.
VALUES = [math.nan, math.inf, -math.inf, -0.0, 0.0, 1, -1, 0.5, -0.5, 1.5, 2.5, -2.5, 3, -7, 0.125, 40, -96]

shapes = st.lists(st.sampled_from([1, 2, 3, 1, 2, 3, 17, 33, 0]), max_size=4).filter(lambda s: math.prod(s) < 3000)


def dtypes(choices, on):
    return st.sampled_from([dtype for dtype in choices if not (on.on_gpu and dtype == torch.float64)])


@st.composite
def broadcasting_to(draw, shape):
    return [draw(st.sampled_from([size, size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


@st.composite
def tensors(draw, shapes, dtypes, device="cpu", writable=False):
    shape, dtype = draw(shapes), draw(dtypes)
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    pool = torch.tensor(VALUES if dtype.is_floating_point else [0, 1, -1, 2, 3, -7, 40, 100, -96]).to(dtype)
    t = pool[torch.randint(len(pool), shape, generator=generator)].clone().to(device)
    return draw(st.sampled_from([torch.clone, *(LAYOUTS[:-1] if writable else LAYOUTS)]))(t)


def assert_agree(ours, theirs, exact=False):
    """Also in the sign of each zero."""
    ours, theirs = ours.cpu(), theirs.cpu()
    torch.testing.assert_close(ours, theirs, equal_nan=True, **({"rtol": 0, "atol": 0} if exact else {}))
    zeros = (ours == 0) & (theirs == 0)
    assert not ours.is_floating_point() or torch.equal(ours[zeros].signbit(), theirs[zeros].signbit())


def saved_by(function):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t.detach(), lambda t: t):
        result = function()
    return result, [t.data_ptr() for t in saved]


def ulps(ours, exact):
    """The worst error of a float32 result, in units of the last place."""
    unit = torch.exp2(exact.abs().log2().floor().clamp(min=-126) - 23)
    return torch.where(ours == exact.float(), 0, (ours.double() - exact).abs() / unit).max().item()
