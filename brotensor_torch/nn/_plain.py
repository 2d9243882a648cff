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


def activation_name(layer: torch.nn.Module) -> str | None:
    """The name of its class, if it is one of torch's or transformers' activations, and plain."""
    kind = type(layer)
    is_known = kind.__module__ in ("torch.nn.modules.activation", "transformers.activations")
    return kind.__name__ if is_known and is_plain(layer, kind) else None
