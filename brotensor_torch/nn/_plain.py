"""Whether a layer may be bypassed or replaced."""

from typing import Any

import torch


def has_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def is_defined_in(function: Any, module: str) -> bool:
    """Whether it is that module's own, and no wrapper that has copied its name."""
    return getattr(function, "__module__", None) == module and not hasattr(function, "__wrapped__")


def is_plain(layer: torch.nn.Module, kind: type[torch.nn.Module] = torch.nn.Linear) -> bool:
    """Whether calling it does what `kind` does and nothing else, on torch's kernels or, after `patch`, on ours."""
    own = type(layer)
    forward: Any = own.forward
    # Not by the class's __dict__, which Dynamo 2.12 cannot read once any dict has been changed.
    if forward is getattr(own, "_choosing_forward", None):
        forward = getattr(forward, "__wrapped__", None)
    if forward is not kind.forward or "forward" in layer.__dict__ or has_hooks(layer):
        return False
    return is_defined_in(forward, kind.__module__)  # a user may have replaced the forward of the whole class


# By the name of a class of torch's or transformers', its name in our ops.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "ReLU": "relu", "ReLUSquaredActivation": "relu2"}
_ACTIVATIONS |= {"GELUActivation": "gelu_exact", "GELUTanh": "gelu", "NewGELUActivation": "gelu"}
_ACTIVATIONS |= {"QuickGELUActivation": "quick_gelu"}
ACTIVATION_MODULES = "torch.nn.modules.activation", "transformers.activations"
_SILU = torch.nn.functional.silu


def activation_of_class(layer: Any) -> str | None:
    kind = type(layer)
    if kind.__module__ not in ACTIVATION_MODULES:
        return None
    if kind.__name__ == "GELU":
        return "gelu" if layer.approximate == "tanh" else "gelu_exact"
    return _ACTIVATIONS.get(kind.__name__)


def activation_of(activation: Any) -> str | None:
    """The name in our ops of a plain activation layer, or of `F.silu`."""
    if not isinstance(activation, torch.nn.Module):
        return "silu" if activation is _SILU else None
    name, kind = activation_of_class(activation), type(activation)
    return name if name and is_plain(activation, kind.__mro__[hasattr(kind, "_choosing_forward")]) else None
