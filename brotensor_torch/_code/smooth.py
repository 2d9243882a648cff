"""Recognises a formula however it is written.

Two formulas with no clamp, no comparison and no constant of their own, which agree on a random input, agree everywhere.
So the code is read to see that it is such a formula, and then run on a small input to see which.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime.torch_private import disable_autocast, disable_modes
from .terms import Term, is_a, terms_in

_ARITHMETIC = "add sub mul truediv neg pow square sqrt rsqrt mean sum matmul sigmoid silu tanh softmax rms_norm"
_MOVES = "getitem slice star view transpose unsqueeze expand flatten unflatten chunk split unbind cat stack"
_OTHERS = "input member attribute dict to floordiv repeat_interleave"
_SMOOTH = frozenset(f"{_ARITHMETIC} {_MOVES} {_OTHERS}".split())
# Dimensions, and the exponents of a norm.
_NUMBERS = frozenset([-3, -2, -1, -0.5, 0, 0.5, 1, 2, 3])


def _is_about_dtypes(test: Any) -> bool:
    reads = [term for term in terms_in(test) if term.op == "attribute"]
    return is_a(test, "eq", "ne", "contains") and bool(reads) and all(term.args[1] == "dtype" for term in reads)


def is_smooth(graph: Any, also: Collection[str] = (), allows_test: Callable[[Term], bool] = lambda test: False) -> bool:
    """`also` has more operations to allow. It may branch on a dtype, and on a test that `allows_test` passes."""
    tests = {term.args[0] for term in terms_in(graph) if term.op == "if"}
    tests = {test for test in tests if _is_about_dtypes(test) or allows_test(test)}
    for term in terms_in(graph):
        if term.op == "if" and term.args[0] in tests:
            continue
        if term not in tests and term.op not in _SMOOTH and term.op not in also:
            return False
        if any(type(each) in (int, float) and each not in _NUMBERS for each in term.args):
            return False
    return True


def members_in(graph: Any) -> list[str]:
    """The attributes of `SELF` that it reads."""
    return sorted(term.args[0] for term in terms_in(graph) if term.op == "member")


def stand_in(kind: Any, **attributes: Any) -> Any:
    """An instance that has only these."""
    instance = object.__new__(kind)
    vars(instance).update(attributes)
    return instance


@contextlib.contextmanager
def probing() -> Iterator[Callable[..., Tensor]]:
    """Gives a function like `torch.randn` that leaves the random state alone, and suspends the caller's modes."""
    with disable_modes(), disable_autocast(), torch.device("cpu"), torch.no_grad():
        generator = torch.Generator().manual_seed(0)
        yield lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32)


def attempt(function: Any, *args: Any, **kwargs: Any) -> Any:
    """The result, or None if the function does not take such arguments."""
    try:
        return function(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, LookupError, AttributeError):
        return None


def agree(found: Any, expected: Tensor, tolerance: float = 1e-5) -> bool:
    if not isinstance(found, Tensor) or found.shape != expected.shape:
        return False
    return torch.allclose(found.float(), expected.float(), tolerance, tolerance)
