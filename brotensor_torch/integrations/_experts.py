"""Puts transformers' experts on `moe_experts`: by `patch`, and by `experts_implementation="brotensor"`."""

import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from .._runtime.imports import after_import
from .._runtime.library import ops
from ..nn._experts import GATE, gate_of, is_experts, operands_of, stack_names
from . import _private
from ._attention import NAME
from ._calls import GPU_DTYPES, needs_torchs_ops, suits_us
from ._swap import Swap, recogniser

_MOE = "transformers.integrations.moe"
_MOE_EXPERTS = ops.moe_experts.default
# Those that compute in PyTorch. Any other was chosen for its own kernels.
_PLAIN = None, "eager", "auto", "grouped_mm", "batched_mm", NAME
# With more on a GPU, torch's grouped product is not known to be slower. With fewer, it is bound by its launches.
_MOST_GPU_TOKENS = 16


def _on_our_op(layer: Any, x: Tensor, experts: Tensor, routing: Tensor) -> Tensor | None:
    if x.dim() != 2 or x.dtype not in GPU_DTYPES or (gate := gate_of(layer)) is None:
        return None
    weights = [getattr(layer, name) for name in stack_names(layer)]
    if not all(suits_us(x, weight) and weight.dtype in GPU_DTYPES for weight in weights):
        return None
    return _MOE_EXPERTS(x, experts, routing, *operands_of(layer, gate))


def experts_by_name(layer: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """What our op cannot serve goes to transformers' own functions."""
    found = None if needs_torchs_ops() else _on_our_op(layer, hidden_states, top_k_index, top_k_weights)
    if found is not None:
        return found
    functions = sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS
    return functions["grouped_mm" if hidden_states.dtype in GPU_DTYPES else "batched_mm"](
        layer, hidden_states, top_k_index, top_k_weights
    )


def _forward(self: Any, *args: Any, **kwargs: Any) -> Tensor:
    if len(args) == 3 and not kwargs and _private.experts_name(self.config) in _PLAIN:
        is_ours = args[0].is_cpu or (not torch.compiler.is_compiling() and len(args[0]) <= _MOST_GPU_TOKENS)
        is_ours |= self.down_proj.dtype != args[0].dtype  # as from a GGUF file
        if is_ours and (found := _on_our_op(self, *args)) is not None:
            return found
    return self._unpatched_forward(*args, **kwargs)


def experts_obstacle(layer: Any) -> str | None:
    if not is_experts(layer) or gate_of(layer) is None:
        return "moe_experts does not have its gate"
    name = _private.experts_name(layer.config)
    return None if name in _PLAIN else f"it was set to {name}"


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    if kind.forward.__globals__["__name__"] == _MOE and hasattr(kind, GATE):
        yield Swap("moe_experts", forward=lambda _: _forward, obstacle=experts_obstacle, is_whole=True)


def _register() -> None:
    sys.modules[_MOE].ALL_EXPERTS_FUNCTIONS.register(NAME, experts_by_name)


after_import(_MOE, _register)
