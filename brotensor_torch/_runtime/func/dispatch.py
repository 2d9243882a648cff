"""Registers an op with the transforms."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from ..autocast import cast
from ..library import FRAGMENT, by_name, qualified_name, written_arguments
from ..records import RECORDS, Gradient, Record
from ..torch_private import (
    OpOverload,
    disable_autocast,
    in_any_autocast,
    in_forward_mode,
    is_functionalizing,
    tree_leaves,
    tree_map,
)
from .kernels import Rule, on_kernels
from .plain import by_its_parts, by_reference, promised_for, refuse_derivatives, refuse_tangents

# At this key no transform has unwrapped a tensor yet, so a kernel is like the caller's own code.
_BEFORE_TRANSFORMS = "FuncTorchDynamicLayerFrontMode"


@functools.cache
def rule_of(record: Record) -> Rule | None:
    name = f"{record.package}.transforms"
    return importlib.import_module(name).RULES.get(record.function_name) if importlib.util.find_spec(name) else None


def transformed(record: Record, *args: Any, **kwargs: Any) -> Any:
    """A call under a transform, or with tangents."""
    if in_any_autocast():
        device = next(t for t in tree_leaves(args) if isinstance(t, Tensor)).device.type
        if record.autocast and torch.is_autocast_enabled(device):
            args = cast(record.op, record.autocast, device, args)
    assert record.gradient
    arguments = by_name(record.op, args, kwargs)
    promised = promised_for(record.op, arguments)
    for name in arguments.keys() - record.gradient.of:
        refuse_derivatives(record.op, name, arguments[name])
    if type(record.gradient) is Gradient:
        return by_its_parts(record, arguments)
    if in_forward_mode() or is_functionalizing() or (rule := rule_of(record)) is None:
        return by_reference(record, arguments, promised)
    with disable_autocast():
        return rule(record, arguments)


def _transformed_user_op(name: str, a: Tensor, b: Tensor) -> Tensor:
    record = RECORDS[name]
    refuse_tangents(record.op, "a", a)
    refuse_tangents(record.op, "b", b)
    if a.dim() and b.dim():
        a, b = torch.broadcast_tensors(a, b)
    return on_kernels(record, {"a": a, "b": b}, rows=[name for name, t in (("a", a), ("b", b)) if t.dim()])


def register_user_op(name: str) -> None:
    """It has no reference, so it keeps its kernel, and has no forward mode."""
    FRAGMENT.impl(name, functools.partial(_transformed_user_op, name), _BEFORE_TRANSFORMS)


def loop_over_samples(op: OpOverload, info: Any, dims: Any, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
    """A rule for `torch.library.register_vmap`."""
    if info.batch_size == 0:
        raise RuntimeError(f"{qualified_name(op)}: vmap needs at least one sample for this op, got 0")

    def sample(i: int) -> Any:
        return op(
            *(t.select(dim, i) if isinstance(dim, int) else t for t, dim in zip(args, dims, strict=True)), **kwargs
        )

    results = tree_map(lambda *each: torch.stack(each), *map(sample, range(info.batch_size)))
    return results, tree_map(lambda _: 0, results)


def _refuse_to_write(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    raise NotImplementedError(
        f"{qualified_name(op)}: {written_arguments(op)[0]} is written in place, which vmap cannot map; "
        "loop over the samples"
    )


def register(record: Record) -> None:
    if record.gradient:
        FRAGMENT.impl(record.op, functools.partial(transformed, record), _BEFORE_TRANSFORMS)
    elif written_arguments(record.op):
        FRAGMENT.impl(record.op, functools.partial(_refuse_to_write, record.op), "FuncTorchBatched")
    else:
        torch.library.register_vmap(record.op, functools.partial(loop_over_samples, record.op), lib=FRAGMENT)
