"""Layers of experts whose weights stay packed."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._runtime.library import ops
from ._experts import GATE, POST_NORM, gate_of, operands_of, stack_names, stack_of
from ._matrix import Matrix
from ._packed import _Packed, drop_placeholder


class PackedStack(_Packed):
    """Takes the place of a parameter that stacks `count` matrices. Its rows are theirs, one expert after another."""

    def __init__(self, matrix: Matrix, count: int) -> None:
        super().__init__()
        self.count = count
        self._hold(matrix)

    def _set_sizes(self, rows: int, columns: int) -> None:
        pass

    def _check_can_unpack(self) -> None:
        raise RuntimeError(
            "PackedStack: the weight of packed experts cannot be written; assign a parameter in its place"
        )

    def extra_repr(self) -> str:
        return f"{self.count} × {len(self.packed) // self.count}, {self._columns}, {self.qtype!r}"


class PackedExperts(Module):
    """The first base of a class of experts, once one of its stacks is packed."""

    _float_class: type[Module]
    _is_hf_initialized = True  # or transformers would draw random values for the stacks
    is_transposed: bool

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if (gate := gate_of(self)) is not None:
            return ops.moe_experts.default(hidden_states, top_k_index, top_k_weights, *operands_of(self, gate))
        # A gate or a norm of the model's own runs between our products.
        rows = hidden_states[:, None].expand(-1, top_k_index.shape[1], -1)
        up, down = (stack_of(self, name) for name in stack_names(self))
        products = ops._grouped_linear.default(rows, top_k_index, *up).flatten(0, 1)
        inner = (getattr(self, GATE) if self.has_gate else self.act_fn)(products).unflatten(0, top_k_index.shape)
        results = ops._grouped_linear.default(inner, top_k_index, *down)
        if getattr(self, "has_post_expert_norm", False):
            chosen = top_k_index.flatten().clamp(max=len(down.weight) - 1)
            results = getattr(self, POST_NORM)(results.flatten(0, 1), chosen).view_as(results)
        return (results * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Assigning floats to the last packed stack makes this the layer that it was."""
        super().register_parameter(name, param)
        if not any(isinstance(child, PackedStack) for child in self.children()):
            vars(self).pop("int8_activations", None)
            self.__class__ = self._float_class  # type: ignore[assignment]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        for name in stack_names(self):
            drop_placeholder(state, f"{prefix}{name}.")
            stack, stored = self._modules.get(name), state.get(prefix + name)
            if isinstance(stack, PackedStack) and getattr(stored, "shape", None) == float_shape(self, stack):
                unpack_stack_(self, name)
        Module._load_from_state_dict(self, state, prefix, *others)


def float_shape(layer: Any, stack: PackedStack) -> tuple[int, int, int]:
    rows, columns = len(stack.packed) // stack.count, stack._columns
    return (stack.count, columns, rows) if layer.is_transposed else (stack.count, rows, columns)


def stack_as_rows(layer: Any, weight: Tensor) -> Tensor:
    return (weight.mT if layer.is_transposed else weight).flatten(0, 1)


@functools.cache
def _packed_class(kind: Any) -> Any:
    def reduce(layer: Module, protocol: Any) -> Any:
        return _new_packed_experts, (kind,), layer.__getstate__()

    members = {"_float_class": kind, "__reduce_ex__": reduce, "__module__": __name__}
    return type(f"Packed{kind.__name__}", (PackedExperts, kind), members)


def _new_packed_experts(kind: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_packed_class(kind))


def pack_stack_(layer: Any, name: str, matrix: Matrix, int8_activations: bool) -> None:
    """Puts this matrix in the place of one of a layer's parameters."""
    if not isinstance(layer, PackedExperts):
        is_patched = "_unpatched_forward" in vars(type(layer))
        layer.__class__ = _packed_class(type(layer).__mro__[is_patched])
    layer._modules[name] = PackedStack(matrix, len(layer._parameters.pop(name))).train(layer.training)
    layer.int8_activations = int8_activations


def unpack_stack_(layer: Any, name: str) -> Parameter:
    stack = layer._modules[name]
    values = stack._matrix().expand().unflatten(0, (stack.count, -1))
    with torch.inference_mode(False):
        weight = Parameter((values.mT if layer.is_transposed else values).contiguous(), requires_grad=False)
    setattr(layer, name, weight)
    return weight


def unpack_all_(model: Module) -> list[Parameter]:
    """Makes every packed layer float, and returns the new weights."""
    weights = []
    for layer in list(model.modules()):
        if isinstance(layer, PackedExperts):
            stacks = [name for name, child in layer.named_children() if isinstance(child, PackedStack)]
            weights += [unpack_stack_(layer, name) for name in stacks]
        elif isinstance(layer, _Packed) and not isinstance(layer, PackedStack):
            layer.weight.data = layer.weight.dequantize()
            weights.append(layer.weight)
    return weights
