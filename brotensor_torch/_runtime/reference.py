"""Finds an op's reference: the function of its name in its family's `reference.py`.

That is the op in plain PyTorch, and serves as its specification, the tests' oracle, and the fallback. It computes in
float32, or in float64 if it is given that. Its caller checks arguments and rounds results.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from .records import RECORDS


@functools.cache
def reference_of(op: str) -> Callable[..., Any]:
    """Overloads share one, except `lse`, which has a second result."""
    name, _, overload = op.removeprefix("brotensor::").partition(".")
    package = next(record.package for record in RECORDS.values() if record.function_name == name)
    references = importlib.import_module(f"{package}.reference")
    return getattr(references, f"{name}_lse" if overload == "lse" else name)
