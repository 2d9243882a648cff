"""Holds an op against its reference in float64, by the worst element."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from .._runtime.fallback import empty_with_strides
from .._runtime.reference import reference_of
from .entry import Entry, Make, Sample, map_tensors, tensors_in
from .tolerance import assert_close, sizes_of_terms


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


_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(a: Tensor, b: Tensor) -> bool:
    def bits(t: Tensor) -> Tensor:
        return t.detach().resolve_neg().cpu().view(_INTEGERS[t.element_size()])

    return a.shape == b.shape and a.dtype == b.dtype and torch.equal(bits(a), bits(b))


def is_unchanged(value: Any, before: Any) -> bool:
    return all(same_bits(a, b) for a, b in zip(tensors_in(value), tensors_in(before), strict=True))


def _exact(t: Tensor) -> Tensor:
    return t.detach().cpu().to(torch.float64 if t.is_floating_point() else t.dtype, copy=True)


def _roundings(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> int:
    return max(entry.roundings(sample), on_gpu and entry.rounds_on_gpu(sample)) if dtype.itemsize == 2 else 0


def results(entry: Entry, function: Callable[..., Any], sample: Sample) -> list[Tensor]:
    """What a call returns, and then what it writes."""
    returned = tensors_in(function(**sample))
    written = tensors_in([sample.get(name) for name in entry.written])
    return [t for t in returned if not any(t is w for w in written)] + written


class Expected:
    """What the reference gives for one sample. It is worked out once, for any number of back ends and layouts.

    Args:
        largest_term: the most that the terms of a gradient's sums count for in its tolerance. The table's samples meet
            the tolerance with the default, as results do in any call.

    Attributes:
        values: the results, and then the gradients of the arguments that can have one, for `upstream`.
        upstream: a gradient for each differentiable result, by its place.
    """

    def __init__(self, entry: Entry, sample: Sample, dtype: torch.dtype, largest_term: float = 1.0) -> None:
        self.entry, self.dtype, self.sample = entry, dtype, map_tensors(torch.clone, sample)
        self.what = f"{entry.name}({describe(sample)})"
        self.wanting = [name for name, _ in entry.wanting_gradients(sample)]
        self.upstream: dict[int, Tensor] = {}
        if self.wanting:
            make = Make(dtype, tensors_in(sample)[0].device)
            make(7)  # so that no upstream gradient repeats an input
            entry.leaves(fake := map_tensors(empty_with_strides, sample))
            promised = results(entry, entry.op, fake)
            self.upstream = {i: make(*t.shape, dtype=t.dtype) for i, t in enumerate(promised) if t.requires_grad}
            assert self.upstream or not any(t.is_floating_point() for t in promised), f"{self.what}: no gradient"
        self.values = self._compute()
        self._result_count = len(self.values) - (len(self.wanting) if self.upstream else 0)
        self._largest_term = largest_term
        self._accepted: dict[int, tuple[Tensor, float]] = {}

    def _compute(self) -> list[Tensor]:
        exact = map_tensors(_exact, self.sample)
        if not self.entry.float64:  # what a random op writes depends on the dtype
            exact |= {name: map_tensors(lambda t: t.cpu().clone(), self.sample[name]) for name in self.entry.written}
        leaves = self.entry.leaves(exact)
        found = results(self.entry, reference_of(self.entry.name), exact)
        if self.upstream:
            # The first term keeps the sum in the graph where, as for an empty sequence, the results are not.
            total = leaves[0].flatten()[:0].sum()
            total = sum(((found[i] * _exact(grad)).sum() for i, grad in self.upstream.items()), total)
            found += torch.autograd.grad(total, leaves, materialize_grads=True)
        return [t.detach() for t in found]

    @functools.cached_property
    def terms(self) -> list[Tensor]:
        """For each of `values`, the size of the terms of its sums. Few comparisons need it."""
        least, sizes = self.entry.intermediate_size(self.sample), sizes_of_terms(self._compute)
        results = [t.clamp(least, max(least, 1.0)) for t in sizes[: self._result_count]]
        return results + [t.clamp(max=self._largest_term) for t in sizes[self._result_count :]]

    def assert_close(self, index: int, actual: Tensor, title: str, times: float) -> None:
        """Of one of `values`. Back ends often agree to the bit, and what has been accepted is not judged again."""
        accepted, accepted_times = self._accepted.get(index, (None, 0))
        if accepted is None or accepted_times > times or not same_bits(actual, accepted):
            what = f"{self.what}, {title}"
            assert_close(actual, self.values[index], what, self.dtype, times, lambda: self.terms[index])
            self._accepted[index] = actual.detach().clone(), times

    def _check_result(self, sample: Sample, index: int, actual: Tensor, title: str, on_gpu: bool) -> None:
        if not self.entry.judge(sample, actual, self.values[index]):
            self.assert_close(index, actual, title, _roundings(self.entry, sample, self.dtype, on_gpu))

    def check_values(self, sample: Sample, on_gpu: bool) -> list[Tensor]:
        """Also that results are as the fake kernel says, and that inputs are left alone.

        `sample` holds the values that this was made from, in any layout. What the op writes is put back.
        """
        entry, what = self.entry, self.what
        promised = results(entry, entry.op, map_tensors(empty_with_strides, sample))
        try:
            actual = results(entry, entry.op, sample)
            if entry.written:
                actual = [t.clone() for t in actual]
            assert len(actual) == self._result_count, f"{what}: {len(actual)} results, not {self._result_count}"
            for i, (ours, fake) in enumerate(zip(actual, promised, strict=True)):
                self._check_result(sample, i, ours, f"result {i}", on_gpu)
                is_like = (ours.shape, ours.dtype) == (fake.shape, fake.dtype)
                assert is_like, f"{what}: result {i} is not like the fake kernel's"
                laid = ours.stride() == fake.stride() if entry.channels_last else ours.is_contiguous()
                assert entry.written or laid, f"{what}: result {i} has strides {ours.stride()}"
            for name, value in sample.items():
                assert name in entry.written or is_unchanged(value, self.sample[name]), f"{what}: {name} changed"
            return actual
        finally:
            for name in entry.written:
                for t, before in zip(tensors_in(sample.get(name)), tensors_in(self.sample.get(name)), strict=True):
                    t.copy_(before)

    def check_gradients(self, sample: Sample, on_gpu: bool) -> None:
        if not self.upstream:
            return  # no argument can have a gradient, or the results are integers
        entry, sample = self.entry, map_tensors(Tensor.detach, sample)
        leaves = entry.leaves(sample)
        outputs = results(entry, entry.op, sample)
        gradients = torch.autograd.grad([outputs[i] for i in self.upstream], leaves, [*self.upstream.values()])

        for i in self.upstream:
            self._check_result(sample, i, outputs[i], f"result {i} with a gradient", on_gpu)
        times: float = _roundings(entry, sample, self.dtype, on_gpu)
        times = max(times, self.dtype.itemsize == 2 and entry.rounds_in_backward(sample))
        for i, (name, gradient) in enumerate(zip(self.wanting, gradients, strict=True), len(outputs)):
            self.assert_close(i, gradient, f"gradient of {name}", times)

    def check(self, sample: Sample, on_gpu: bool) -> list[Tensor]:
        self.check_gradients(sample, on_gpu)
        return self.check_values(sample, on_gpu)


@full_precision()
def check_sample(entry: Entry, sample: Sample, dtype: torch.dtype, on_gpu: bool) -> list[Tensor]:
    return Expected(entry, sample, dtype).check(sample, on_gpu)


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
