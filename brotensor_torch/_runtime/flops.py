"""Tells `torch.utils.flop_counter.FlopCounterMode` what our ops count, once somebody imports it.

As for torch's own, that is two for each multiply-add of a matrix product, a convolution or attention, with no discount
for a mask. Pointwise ops and norms count nothing.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .fallback import empty_with_strides
from .imports import after_import
from .library import by_name
from .records import Backward, Call, Record, composition_of
from .reference import reference_of
from .torch_private import disable_modes, tree_map_only

_COUNTER = "torch.utils.flop_counter"


def _counted(function: Callable[..., Any], call: Call) -> int:
    """Runs it on tensors without values."""
    counter = sys.modules[_COUNTER].FlopCounterMode(display=False)
    with disable_modes(), torch.no_grad(), counter:
        function(*tree_map_only(Tensor, empty_with_strides, call.arguments()))
    return counter.get_total_flops() // 2


def as_its_reference(call: Call) -> int:
    """For a record's `multiply_adds`."""
    return _counted(reference_of(call.op.name()), call)


def _as_its_parts(call: Call) -> int:
    return _counted(composition_of(call.op), call)


def register(record: Record) -> None:
    is_opaque = record.composition and isinstance(record.gradient, Backward)
    multiply_adds = record.multiply_adds or (_as_its_parts if is_opaque else None)
    if not multiply_adds or record.name.endswith(".lse"):  # torch keeps one count for all of an op's overloads
        return
    op = record.op

    def flops(*args: Any, out_val: Any, **kwargs: Any) -> int:
        result = out_val if isinstance(out_val, Tensor) else out_val[0]
        return 2 * multiply_adds(Call(**by_name(op, args, kwargs), op=op, result=result))

    after_import(_COUNTER, lambda: sys.modules[_COUNTER].register_flop_formula(op.overloadpacket, get_raw=True)(flops))
