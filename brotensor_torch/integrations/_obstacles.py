"""Why `patch` leaves a layer, or a transformers model's attention or loss, as it is. None is no reason."""

import itertools
from typing import Any

import torch
from torch.nn import Module

from .._code.changes import changed_function
from .._runtime.library import has_kernels
from . import _by_name, _private
from ._attention import NAME
from ._attention_layers import UNTIMED, attention_layers, choice_obstacle, interface_obstacle
from ._calls import CPU_DTYPES, GPU_DTYPES, ORDINARY
from ._swap import Swap, has_own_forward, helper_methods, swaps_of
from ._transformers import has_transformers_loss

SKIPPED, NO_RULE = "it is in skip", "patch has no rule for its class"
ABSORBS_SKIPPED = "skip holds a module whose work it would take over"


def device_of(module: Module, default: str = "cpu") -> str:
    """The type of its device. A model on the meta device is taken to be bound for the CPU."""
    weight = next(itertools.chain(module.parameters(), module.buffers()), None)
    device = default if weight is None else weight.device.type
    return "cpu" if device == "meta" else device


def _device_obstacle(device: str) -> str | None:
    served = device == "cpu" or (device in ("cuda", "mps") and has_kernels(device.upper()))
    return None if served else f"this build has no kernels for {device}"


def _weight_obstacle(layer: Module, device: str) -> str | None:
    for name, weight in layer.named_parameters(recurse=False):
        if type(weight) not in ORDINARY:
            return f"its {name} is a {type(weight).__name__}"
        if weight.layout != torch.strided:
            return f"its {name} has the layout {weight.layout}"
        if weight.dtype not in (CPU_DTYPES if device == "cpu" else GPU_DTYPES):
            return f"we have no {device} kernel for {weight.dtype}"
    return None


def _code_obstacle(layer: Module) -> str | None:
    if has_own_forward(layer):
        is_offloaded = _private.forward_behind_hooks(layer) is not None
        return "accelerate's hooks give it a forward of its own" if is_offloaded else _own("forward")
    kind: Any = type(layer)
    return next((_own(name) for name in helper_methods(kind) if name in vars(layer)), None)


def _own(method: str) -> str:
    return f"it has a {method} of its own"


def layer_obstacle(layer: Module, device: str, spared: set[Module]) -> str | None:
    """Why it can take no swap at all."""
    if layer in spared:
        return SKIPPED
    kind = type(layer)
    if not swaps_of(kind):
        is_a_librarys = "forward" in vars(kind) and kind.__module__.startswith(
            ("torch.nn.", "transformers.", "diffusers.")
        )
        if is_a_librarys and (changed := changed_function(kind)):
            return f"the {changed} that its class runs was replaced"
        base = next(filter(swaps_of, kind.__mro__), None)
        return f"it is a subclass of {base.__name__}" if base else NO_RULE
    if obstacle := _device_obstacle(device) or _weight_obstacle(layer, device) or _code_obstacle(layer):
        return obstacle
    absorbed = (layer._modules.get(child) for swap in swaps_of(type(layer)) for child in swap.absorbs)
    return None if spared.isdisjoint(absorbed) else ABSORBS_SKIPPED


def swap_obstacle(swap: Swap, layer: Module, device: str) -> str | None:
    return UNTIMED if swap.cpu_only and device != "cpu" else swap.obstacle(layer)


def attention_obstacle(model: Any, device: str, obstacles: dict[Module, str | None]) -> str | None:
    """`obstacles` are those of the layers."""
    name = _private.attention_name(model.config)
    if name == NAME:
        return None
    if not _by_name.is_supported():
        return "this needs transformers 5"
    if obstacle := _device_obstacle(device) or choice_obstacle(name, device == "cpu"):
        return obstacle
    layers = attention_layers(model)
    causes = (
        SKIPPED if obstacles[layer] == SKIPPED else interface_obstacle(layer, name) or obstacles[layer]
        for layer in layers
    )
    left = [cause for cause in causes if cause]
    if len(left) == len(layers):
        return left[0]
    return f"in {len(left)} of {len(layers)} layers: {left[0]}" if left else None


def loss_obstacle(device: str) -> str | None:
    return _device_obstacle(device) or (None if has_transformers_loss() else "transformers' loss was replaced")
