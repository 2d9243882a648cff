"""Declares ops: keeps each one's record, and registers with torch all that follows from it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from . import autocast, autograd, compositions, dtensor, flops, tracing
from .fallback import fallback
from .func import dispatch
from .library import FRAGMENT
from .records import RECORDS, Gradient, Kernels, Record

Function = TypeVar("Function", bound=Callable[..., Any])


def _register(record: Record) -> None:
    assert record.name not in RECORDS, f"{record.name} is declared twice"
    RECORDS[record.name] = record
    autograd.register(record)
    autocast.register(record)
    flops.register(record)
    dtensor.register(record.op)
    dispatch.register(record)


class Family:
    """Make one in each of a family's modules, from its `__name__`. The `facts` are fields of `Record`."""

    def __init__(self, module: str) -> None:
        self._package = module.rpartition(".")[0]

    def declare(self, *names: str, cpu: Kernels, gpu: Kernels, **facts: Any) -> None:
        """For ops that C++ defines."""
        for name in names:
            _register(record := Record(name, self._package, cpu, gpu, **facts))
            FRAGMENT.impl(record.op, fallback(record.op), "CompositeExplicitAutograd")
            tracing.register(record.op)

    def compose(self, schema: str, *, gradient: Gradient | None, **facts: Any) -> Callable[[Function], Function]:
        """Defines an op by the decorated function, as `compositions.py` describes."""

        def declare(function: Function) -> Function:
            name = FRAGMENT.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
            composition = compositions.register(name, function, opaque=type(gradient) is not Gradient)
            _register(Record(name, self._package, composition=composition, gradient=gradient, **facts))
            return function

        return declare
