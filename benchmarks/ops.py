"""Runs one benchmark of the op table."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from brotensor_torch._library import written_arguments
from brotensor_torch.testing._compare import results
from brotensor_torch.testing._entry import Benchmark, Entry, Make, Sample

from .roofline import least_seconds
from .timing import OURS, Result, interleave, summarise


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


def _with_backward(call: Callable[[], Any], leaves: list[Tensor], make: Make) -> Callable[[], Any]:
    def outputs() -> list[Tensor]:
        return [t for t in tree_leaves(call()) if t.requires_grad]

    upstream = [make(*t.shape) for t in outputs()]
    return lambda: torch.autograd.grad(outputs(), leaves, upstream)


def _require_agreement(what: str, ours: list[Tensor], theirs: list[Tensor], dtype: torch.dtype) -> None:
    tolerance = 1e-4 if dtype.itemsize > 2 else 4 * torch.finfo(dtype).eps
    for a, b in zip(ours, theirs, strict=True):
        if not (error := (a.float() - b.float()).abs().max() / b.float().abs().max()) <= tolerance:
            raise AssertionError(f"{what} disagrees with ours by {error:.2g} of the largest value")


def run(entry: Entry, case: Benchmark, device: torch.device, rounds: int) -> Result:
    torch.compiler.reset()
    make = Make(case.dtype, device)
    sample = case.sample(make)
    functions = {OURS: entry.op, "eager": case.eager, **case.peers}
    if case.compiled:
        functions["compiled"] = torch.compile(case.eager, fullgraph=True, dynamic=False)
    leaves = entry.leaves(sample) if case.backward else []

    with torch.set_grad_enabled(case.backward):
        calls = {name: bound(entry, function, sample) for name, function in functions.items()}
        if case.backward:
            calls = {name: _with_backward(call, leaves, Make(case.dtype, device)) for name, call in calls.items()}
        if written_arguments(entry.op):
            outputs = {
                name: results(entry, f, tree_map_only(Tensor, torch.clone, sample)) for name, f in functions.items()
            }
        else:
            outputs = {name: tree_leaves(call()) for name, call in calls.items()}
        for name, theirs in outputs.items():
            if not case.agree:
                _require_agreement(f"{entry.name} {case_name(case)}: {name}", outputs[OURS], theirs, case.dtype)
            elif not all(case.agree(sample, a, b) for a, b in zip(outputs[OURS], theirs, strict=True)):
                raise AssertionError(f"{entry.name} {case_name(case)}: {name} disagrees with ours")

        # Each argument and result moves once; a backward reads about as much again, and writes the gradients.
        moved = sum(t.nbytes for t in tree_leaves([sample, results(entry, entry.op, sample)]) if isinstance(t, Tensor))
        traffic = case.traffic or (2 * moved + sum(t.nbytes for t in leaves) if case.backward else moved)
        del outputs
        times = interleave(calls, device, rounds)
    return summarise(
        entry.name,
        case_name(case),
        case.model,
        case.dtype,
        times,
        least_seconds(traffic, case.flops, case.arithmetic or case.dtype, device),
    )
