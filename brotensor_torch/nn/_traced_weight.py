"""The `weight` of a packed layer under `torch.compile` and `torch.export`.

A graph cannot turn a packed layer into a float one. So there the weight is an expanded copy, which the compiler drops
if it is not used, and which refuses a write, since that would not reach the layer.
"""

from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.fx import Graph

from .._runtime.imports import after_import
from .._runtime.torch_private import FakeTensor, disable_subclass_functions, freeze, graph_being_traced, version_of

_REFUSAL = "PackedWeight: it cannot be written inside torch.compile or torch.export; write to it before them"
_UNCHECKED: WeakKeyDictionary[Graph, list[tuple[Tensor, int]]] = WeakKeyDictionary()


class _CompiledWeight(Tensor):
    """Dynamo keeps this class across a graph break, which is what an assignment to `data` causes."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with disable_subclass_functions():
            if args and isinstance(args[0], cls):
                _guard(args[0])  # in a graph after the one that made it
            return func(*args, **(kwargs or {}))

    def __setattr__(self, name: str, value: Any) -> None:
        raise RuntimeError(_REFUSAL)


def _check_when_traced(graph: Graph, values: Tensor) -> None:
    """Export does not functionalise. It generates the graph's code when the trace ends, so writes are counted then."""
    if graph not in _UNCHECKED:
        _UNCHECKED[graph], hook = [], ExitStack()

        def check(code: list[str]) -> list[str]:
            hook.close()
            if any(version_of(t) != version for t, version in _UNCHECKED.pop(graph)):
                raise RuntimeError(_REFUSAL)
            return code

        hook.enter_context(graph.on_generate_code(lambda _: check))
    _UNCHECKED[graph].append((values, version_of(values)))


def _guard(values: Tensor) -> Tensor:
    """Dynamo does not look into this. It runs when the graph is traced again, by the compiler or by export."""
    if isinstance(values, FakeTensor) and (graph := graph_being_traced()) is not None:
        if values.is_inference():  # it would count no writes
            with torch.inference_mode(False):
                values = values.clone()
        _check_when_traced(graph, values)
    return freeze(values)


after_import("torch._dynamo", lambda: torch.compiler.allow_in_graph(_guard))


def read_only(values: Tensor) -> Tensor:
    values = _guard(values)
    return values.as_subclass(_CompiledWeight) if torch.compiler.is_dynamo_compiling() else values
