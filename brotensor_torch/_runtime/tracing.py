"""What happens to an op while torch.compile traces and functionalises a graph.

Inductor fuses nothing into or across an op that it cannot see through, so a single-pass op gives way to its reference.
A dispatch rule does that without importing the compiler, as registering a decomposition would. So does a call that an
AOTInductor package cannot hold.
"""

import math
import os
import sys
from typing import Any

import torch
from torch import Tensor

from .compile_cache import mark_compiler_caches, refresh_cache_key
from .fallback import promised_results
from .library import FRAGMENT, by_name, qualified_name, written_arguments
from .random_keys import keep_for_backward
from .records import record_of
from .reference import reference_of
from .torch_private import (
    FakeTensor,
    FakeTensorMode,
    FunctionalTensor,
    FunctionalTensorMode,
    OpOverload,
    disable_modes,
    guard_global,
    is_packaging,
    schema_of,
    tree_leaves,
    tree_map,
)

_decomposing = True


class set_decompositions:
    """Sets whether `torch.compile` and AOTInductor decompose the single-pass ops, so that they can fuse them.

    They do by default; with False, compiled graphs call the pack's kernels. As a context manager it holds within the
    block. A compiled function follows the setting at each call, and compiles once for each value.
    `BROTENSOR_DECOMPOSE=0` starts a process with False.
    """

    def __init__(self, enabled: bool) -> None:
        if not isinstance(enabled, bool):
            raise TypeError(f"brotensor::set_decompositions: enabled must be True or False, got {enabled!r}")
        global _decomposing
        self._before, _decomposing = _decomposing, enabled
        mark_compiler_caches("decompositions", enabled)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        set_decompositions(self._before)


def _as_promised(like: Tensor, result: Tensor) -> Tensor:
    """A copy with the dtype and layout that the rest of the graph was traced for. Inductor elides it."""
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    if like.dim() < 3 or statically_known_true(like.stride(-1) == 1):
        return result.to(like.dtype, copy=True, memory_format=torch.contiguous_format)
    return result.movedim(1, -1).to(like.dtype, copy=True, memory_format=torch.contiguous_format).movedim(-1, 1)


def _decompose(mode: Any, op: OpOverload, args: Any, kwargs: Any) -> Any:
    with disable_modes():
        promised = promised_results(op, args, kwargs)
    with mode, torch.no_grad():
        results = reference_of(op.name())(*args, **kwargs)
        return None if promised is None else tree_map(_as_promised, promised, results)


def _is_lost_in_a_package(argument: torch.Argument, given: dict[str, Any]) -> bool:
    """It cannot store a symbolic Scalar or a number that is not finite, and turns an empty list into None."""
    value = given[argument.name]
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return isinstance(argument.type, torch.NumberType)
    if isinstance(value, torch.dtype):
        return torch.__version__ < "2.13"  # whose packages read a dtype back as the next in the list
    if isinstance(value, float):
        return not math.isfinite(value)
    return isinstance(value, list | tuple) and not value


def _refuse_symbolic_offsets(op: OpOverload, given: dict[str, Any]) -> None:
    # Inductor sends an opaque op's write to a view whose offset is symbolic to offset 0.
    for name in written_arguments(op):
        for tensor in tree_leaves(given[name]):
            if isinstance(offset := tensor.storage_offset(), torch.SymInt):
                raise RuntimeError(
                    f"{qualified_name(op)}: {name} is written, so it must not be a view at a symbolic offset, "
                    f"got {offset}; give each layer a tensor of its own, or compile with dynamic=False"
                )


def watch(mode: Any, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    """The rule for FakeTensorMode, in which Dynamo runs each op that it traces, before any cache is consulted."""
    refresh_cache_key()
    guard_global(__name__, "_decomposing")
    return mode.__torch_dispatch__(op, types, args, kwargs)


def _functionalise(mode: Any, op: OpOverload, types: Any, args: Any, kwargs: Any) -> Any:
    """The rule for FunctionalTensorMode. An exported program keeps its ops, and a tensor subclass sees them first."""
    packaging = is_packaging()
    exporting = (mode.export or torch.compiler.is_exporting()) and not packaging
    given = by_name(op, args, kwargs)
    if given.get("rng") is not None and not exporting:
        keep_for_backward(op, given["rng"])
    is_lost = packaging and any(_is_lost_in_a_package(argument, given) for argument in schema_of(op).arguments)
    gives_way = is_lost or (_decomposing and record_of(op).fusible and not exporting)
    gives_way = gives_way or ("torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export())  # ONNX has none of ours
    if gives_way and set(types) <= {Tensor, FakeTensor, FunctionalTensor}:
        return _decompose(mode, op, args, kwargs)
    _refuse_symbolic_offsets(op, given)
    return mode.__torch_dispatch__(op, types, args, kwargs)


def register(op: OpOverload) -> None:
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, _functionalise, lib=FRAGMENT)
    torch.library.register_torch_dispatch(op, FakeTensorMode, watch, lib=FRAGMENT)


if (_wish := os.environ.get("BROTENSOR_DECOMPOSE") or "1") not in ("0", "1"):
    raise ValueError(f"BROTENSOR_DECOMPOSE must be 0 or 1, got {_wish!r}")
set_decompositions(_wish == "1")
