"""Runs one benchmark of the op table."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from brotensor_torch._runtime.library import written_arguments
from brotensor_torch._testing.compare import full_precision, results
from brotensor_torch._testing.entry import Benchmark, Entry, Make, Sample

from .roofline import least_seconds
from .timing import OURS, Result, interleave, summarise

Calls = dict[str, Callable[[], Any]]


def case_name(case: Benchmark) -> str:
    return case.name + ", with backward" * case.backward


def bound(entry: Entry, function: Callable[..., Any], sample: Sample) -> Callable[[], Any]:
    """Passes what it can by position, as a model would."""
    order = [argument.name for argument in entry.op._schema.arguments if not argument.kwarg_only]
    count = next((i for i, name in enumerate(order) if name not in sample), len(order))
    return functools.partial(
        function,
        *(sample[name] for name in order[:count]),
        **{k: v for k, v in sample.items() if k not in order[:count]},
    )


def with_backward(calls: Calls, leaves: list[Tensor], make: Make) -> Calls:
    """Gradients arrive for the results that have one in every contender."""
    chosen = [
        all(t.requires_grad for t in same)
        for same in zip(*(tree_leaves(call()) for call in calls.values()), strict=True)
    ]

    def outputs(call: Callable[[], Any]) -> list[Tensor]:
        returned = call()
        return [returned] if isinstance(returned, Tensor) else list(itertools.compress(returned, chosen))

    def backward(call: Callable[[], Any]) -> Any:
        return torch.autograd.grad(outputs(call), leaves, upstream)

    make(7)  # so that no upstream gradient repeats an input
    upstream = [make(*t.shape, dtype=t.dtype) for t in outputs(calls[OURS])]
    return {name: functools.partial(backward, call) for name, call in calls.items()}


def _require_agreement(what: str, ours: list[Tensor], theirs: list[Tensor], case: Benchmark) -> None:
    units = case.drift if case.backward else 4
    tolerance = 1e-4 if case.dtype.itemsize > 2 else units * torch.finfo(case.dtype).eps
    for a, b in zip(ours, theirs, strict=True):
        if not (error := (a.float() - b.float()).abs().max() / b.float().abs().max()) <= tolerance:
            raise AssertionError(f"{what} disagrees with ours by {error:.2g} of the largest value")


def contenders(
    entry: Entry, case: Benchmark, sample: Sample, peers: Mapping[str, Callable[..., Any]], make: Make
) -> Calls:
    """Our call and those of the peers, which have been seen to agree with it."""
    functions = {OURS: entry.op, **peers}
    calls: Calls = {name: bound(entry, function, sample) for name, function in functions.items()}
    if case.backward:
        leaves = entry.leaves({name: value for name, value in sample.items() if name not in case.constant})
        calls = with_backward(calls, leaves, make)
    with full_precision():
        if written_arguments(entry.op):
            copies = {name: tree_map_only(Tensor, torch.clone, sample) for name in functions}
            outputs = {name: results(entry, f, copies[name]) for name, f in functions.items()}
        else:
            outputs = {name: tree_leaves(call()) for name, call in calls.items()}
    for name in peers:
        if not case.agree:
            _require_agreement(f"{entry.name} {case_name(case)}: {name}", outputs[OURS], outputs[name], case)
        elif not all(case.agree(sample, a, b) for a, b in zip(outputs[OURS], outputs[name], strict=True)):
            raise AssertionError(f"{entry.name} {case_name(case)}: {name} disagrees with ours")
    return calls


def prepare(entry: Entry, case: Benchmark, make: Make) -> tuple[Calls, float]:
    """The contenders, compiled and compared, and the bytes that a call must move."""
    torch.compiler.reset()
    sample = case.sample(make)
    peers = {"eager": case.eager, **case.peers}
    if case.compiled:
        peers["compiled"] = torch.compile(case.eager, fullgraph=True, dynamic=False)
    calls = contenders(entry, case, sample, peers, make)
    # Each argument and result moves once; a backward reads about as much again, and writes the gradients.
    moved = sum(t.nbytes for t in tree_leaves([sample, results(entry, entry.op, sample)]) if isinstance(t, Tensor))
    gradients = sum(t.nbytes for _, t in entry.wanting_gradients(sample))
    return calls, case.traffic or (2 * moved + gradients if case.backward else moved)


def run(entry: Entry, case: Benchmark, device: torch.device, rounds: int) -> Result:
    with torch.set_grad_enabled(case.backward):
        calls, traffic = prepare(entry, case, Make(case.dtype, device))
        times = interleave(calls, device, rounds)
    least = least_seconds(traffic, case.flops, case.arithmetic or case.dtype, device)
    return summarise(entry.name, case_name(case), case.model, case.dtype, times, least)
