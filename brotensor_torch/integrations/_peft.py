"""Puts peft's LoRA layers on `lora_linear`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime.library import ops
from ..nn import PackedLinear
from ..nn._half import HalfLinear
from ..nn._packed import _PackedProduct
from ..nn._plain import has_hooks, is_plain
from ._calls import ORDINARY, parameter, suits_cpu
from ._swap import replaces

LORA_LINEAR = "peft.tuners.lora.layer.Linear"
_LORA_LINEAR = ops.lora_linear.default


class Product(NamedTuple):
    """A linear layer's operands, as our ops take them."""

    weight: Tensor
    bias: Tensor | None
    qtype: str = "float"
    scales: Tensor | None = None
    int8_activations: bool = False


def operands_of(layer: Any) -> Product | None:
    """Of a float or packed linear layer, whatever its hooks. None if a tensor of it is not an ordinary one."""
    if isinstance(layer, PackedLinear):
        found = Product(layer.packed, parameter(layer, "bias"), layer.qtype, layer.scales, layer.int8_activations)
    else:
        found = Product(parameter(layer, "weight"), parameter(layer, "bias"))
    return found if type(found.weight) in ORDINARY and (found.bias is None or type(found.bias) in ORDINARY) else None


def plain_product(layer: Module) -> Product | None:
    """The same, if calling the layer computes that product and nothing else."""
    kind = (
        _PackedProduct
        if isinstance(layer, PackedLinear)
        else HalfLinear
        if isinstance(layer, HalfLinear)
        else torch.nn.Linear
    )
    return operands_of(layer) if isinstance(layer, torch.nn.Linear) and is_plain(layer, kind) else None


def plain_adapter(layer: Any) -> tuple[Tensor, Tensor, float] | None:
    """The matrices and the scale of a LoRA layer whose result is now its base's plus one plain update."""
    names, children = layer.active_adapters, layer._modules
    if layer.disable_adapters or layer.merged or len(names) != 1 or names[0] in layer.lora_variant:
        return None
    down, up, dropout = (children[part]._modules.get(names[0]) for part in ("lora_A", "lora_B", "lora_dropout"))
    if (
        down is None
        or has_hooks(dropout)
        or not (type(dropout) is torch.nn.Identity or (type(dropout) is torch.nn.Dropout and not dropout.training))
    ):
        return None
    first, second = plain_product(down), plain_product(up)
    if first is None or second is None or first.qtype != "float" or second.qtype != "float":
        return None
    scale = layer.scaling[names[0]]
    return (
        (first.weight, second.weight, scale)
        if first.bias is None and second.bias is None and isinstance(scale, int | float)
        else None
    )


def _goes_with(x: Tensor, t: Tensor | None) -> bool:
    """Our ops take half types beside float32, and no other mix."""
    if t is None or not t.is_floating_point() or t.dtype == x.dtype:
        return True
    return torch.float32 in (t.dtype, x.dtype) and torch.float64 not in (t.dtype, x.dtype)


@replaces(
    LORA_LINEAR, reads="base_layer lora_A lora_B lora_dropout scaling lora_variant", ops="lora_linear", cpu_only=True
)
def _lora(self: Any, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if not (args or kwargs) and suits_cpu(x) and (adapter := plain_adapter(self)):
        base = plain_product(self._modules["base_layer"])
        if base and _goes_with(x, base.weight) and _goes_with(x, adapter[0]) and _goes_with(x, adapter[1]):
            return _LORA_LINEAR(
                x, base.weight, base.bias, *adapter, None, base.qtype, base.scales, base.int8_activations
            )
    return self._unpatched_forward(x, *args, **kwargs)
