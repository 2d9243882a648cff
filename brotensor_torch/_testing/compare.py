"""Holds an op against its reference in float64, by the worst element."""

import contextlib
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._runtime.fallback import empty_with_strides
from .._runtime.library import written_arguments
from .._runtime.reference import reference_of
from .._runtime.torch_private import tree_leaves, tree_map_only
from .entry import Entry, Make, Sample

# Of float32 arithmetic, as a share of the largest expected value, or of 1 if that is larger.
ARITHMETIC_ERROR = 3e-6


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Turns off the shortcuts that torch allows CUDA's libraries, which the ops otherwise follow.

    TF32, the default for convolutions and LSTMs, is 60 to 100 times our tolerance.
    """
    matmul = torch.backends.cuda.matmul
    flags = [(torch.backends.cudnn, "allow_tf32"), (matmul, "allow_tf32")]
    flags += [(matmul, f"allow_{dtype}_reduced_precision_reduction") for dtype in ("fp16", "bf16")]
    allowed = [(owner, name) for owner, name in flags if getattr(owner, name)]
    for owner, name in allowed:
        setattr(owner, name, False)
    try:
        yield
    finally:
        for owner, name in allowed:
            setattr(owner, name, True)


def describe(sample: Sample) -> str:
    def brief(value: Any) -> str:
        if isinstance(value, list):
            return f"[{', '.join(map(brief, value))}]"
        return (
            f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
            if isinstance(value, Tensor)
            else repr(value)
        )

    return ", ".join(f"{name}={brief(value)}" for name, value in sample.items())


def same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(t: Tensor) -> Tensor:
        return torch.empty(t.shape, dtype=t.dtype).copy_(t.detach()).reshape(-1).view(torch.uint8)

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def is_unchanged(value: Any, before: Any) -> bool:
    pairs = zip(tree_leaves(value), tree_leaves(before), strict=True)
    return all(same_bits(a, b) for a, b in pairs if isinstance(a, Tensor))


def assert_close(
    actual: Tensor, expected: Tensor, what: str, rounded_as: torch.dtype | None = None, times: float = 1
) -> None:
    """Allows one rounding to the result's dtype, and float32's error before it. NaN and infinities must match.

    With `rounded_as`, the operands of a sum were rounded to that dtype too, this many `times` in a row.
    """
    assert actual.shape == expected.shape, f"{what}: shape {list(actual.shape)}, not {list(expected.shape)}"
    found, expected = actual.detach().cpu(), expected.detach()
    if not actual.is_floating_point():
        assert torch.equal(found, expected), (
            f"{what}: {int((found != expected).sum())} of {found.numel()} values differ"
        )
        return
    if found.numel() == 0:
        return
    info, found, expected = torch.finfo(actual.dtype), found.double(), expected.double()
    share = 1e-12 if actual.dtype == torch.float64 else ARITHMETIC_ERROR
    if rounded_as is not None:
        share += times * torch.finfo(rounded_as).eps
    size = expected.nan_to_num(0, 0, 0).abs()
    allowed = info.eps / 2 * size + share * size.max().clamp(min=1)
    overflowed = found.isinf() & (found == expected.to(actual.dtype))
    agree = (found == expected) | overflowed | (found.isnan() & expected.isnan())
    excess = torch.where(agree, 0, (found - expected).abs() / allowed).nan_to_num(torch.inf).flatten()
    worst = int(excess.argmax())
    assert excess[worst] <= 1, (
        f"{what}: element {worst} is {found.flatten()[worst]:.9g}, not {expected.flatten()[worst]:.9g} "
        f"({excess[worst]:.3g} times the tolerance; {int((excess > 1).sum())} of {excess.numel()} are out)"
    )


def _exact(t: Tensor) -> Tensor:
    return t.detach().cpu().to(torch.float64 if t.is_floating_point() else t.dtype, copy=True)


def _roundings(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> int:
    return max(entry.roundings(sample), on_gpu and entry.rounds_on_gpu(sample)) if dtype.itemsize == 2 else 0


def results(entry: Entry, function: Callable[..., Any], sample: Sample) -> list[Tensor]:
    """What a call returns, and then what it writes."""
    returned = function(**sample)
    written = tree_leaves([sample.get(name) for name in written_arguments(entry.op)])
    fresh = [t for t in tree_leaves(returned) if not any(t is w for w in written)]
    return [t for t in fresh + written if t is not None]


def check_values(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> list[Tensor]:
    """Also that results are as the fake kernel says, and that inputs are left alone."""
    what = f"{entry.name}({describe(sample)})"
    written = written_arguments(entry.op)
    before = tree_map_only(Tensor, torch.clone, sample)
    # What a random op writes depends on the dtype.
    exact = {
        name: tree_map_only(
            Tensor, (lambda t: t.cpu().clone()) if name in written and not entry.float64 else _exact, value
        )
        for name, value in sample.items()
    }
    expected = results(entry, reference_of(entry.name), exact)
    promised = results(entry, entry.op, tree_map_only(Tensor, empty_with_strides, sample))
    actual = results(entry, entry.op, sample)

    times = _roundings(entry, sample, dtype, on_gpu)
    for i, (ours, theirs, fake) in enumerate(zip(actual, expected, promised, strict=True)):
        if not entry.judge(sample, ours, theirs):
            assert_close(ours, theirs, f"{what}, result {i}", dtype, times)
        assert (ours.shape, ours.dtype) == (fake.shape, fake.dtype), f"{what}: result {i} is not like the fake kernel's"
        laid = ours.stride() == fake.stride() if entry.channels_last else ours.is_contiguous()
        assert written or laid, f"{what}: result {i} has strides {ours.stride()}"
    for name, value in sample.items():
        assert name in written or is_unchanged(value, before[name]), f"{what}: {name} changed"
    return actual


def check_gradients(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> None:
    what = f"{entry.name}({describe(sample)})"
    ours, exact = (tree_map_only(Tensor, convert, sample) for convert in (Tensor.detach, _exact))
    leaves, exact_leaves = entry.leaves(ours), entry.leaves(exact)

    pairs = zip(results(entry, entry.op, ours), results(entry, reference_of(entry.name), exact), strict=True)
    found = [(a, b) for a, b in pairs if a.requires_grad or a.is_floating_point()]
    if not found:
        return  # a cast to integers
    outputs, exact_outputs = zip(*((a, b) for a, b in found if a.requires_grad), strict=True)
    make = Make(dtype, outputs[0].device)
    make(7)  # so that no upstream gradient repeats an input
    upstream = [make(*t.shape, dtype=t.dtype) for t in outputs]
    actual = torch.autograd.grad(outputs, leaves, upstream)
    # The last term keeps the sum in the graph where, as for an empty sequence, the reference's results are not.
    total = sum((y * _exact(grad)).sum() for y, grad in zip(exact_outputs, upstream, strict=True))
    total = total + exact_leaves[0].flatten()[:0].sum()
    expected = torch.autograd.grad(total, exact_leaves, materialize_grads=True)

    times = _roundings(entry, sample, dtype, on_gpu)
    in_backward = max(times, dtype.itemsize == 2 and entry.rounds_in_backward(sample))
    for i, (output, theirs) in enumerate(zip(outputs, exact_outputs, strict=True)):
        if not entry.judge(sample, output, theirs):
            assert_close(output, theirs, f"{what}, result {i} with a gradient", dtype, times)
    for (name, _), gradient, theirs in zip(entry.wanting_gradients(sample), actual, expected, strict=True):
        assert_close(gradient, theirs, f"{what}, gradient of {name}", dtype, in_backward)


@full_precision()
def check_sample(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> list[Tensor]:
    if entry.wanting_gradients(sample):
        check_gradients(entry, sample, dtype, on_gpu)
    return check_values(entry, sample, dtype, on_gpu)


def check_entry(entry: Entry, device: torch.device, on_gpu: bool) -> tuple[int, list[str]]:
    """How many samples were tried, and the first failure in each dtype."""
    calls, failures = 0, []
    for dtype in entry.dtypes(on_gpu):
        try:
            for sample in entry.samples(Make(dtype, device)):
                calls += 1
                check_sample(entry, sample, dtype, on_gpu)
        except (AssertionError, RuntimeError) as error:
            failures.append(f"{entry.name} in {dtype}: {error}")
    return calls, failures


def typical(entry: Entry, make: Make) -> Iterator[Sample]:
    return islice(entry.samples(make), entry.typical)
