"""Each op in plain PyTorch, under the op's own name: its specification, the tests' oracle, and the fallback.

A reference computes in float32, or in float64 if it is given that. Its caller checks arguments and rounds results.
"""

import functools
import importlib
import pkgutil
from collections.abc import Callable
from typing import Any

from .._build.layout import PACKAGE


@functools.cache
def reference_of(op: str) -> Callable[..., Any]:
    name = op.removeprefix("brotensor::").partition(".")[0]
    for family in pkgutil.iter_modules([str(PACKAGE / "_ops")]):
        if family.ispkg and (
            function := getattr(importlib.import_module(f"brotensor_torch._ops.{family.name}.reference"), name, None)
        ):
            return function
    raise LookupError(f"brotensor::{name} has no reference")
