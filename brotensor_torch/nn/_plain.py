"""Whether a layer may be bypassed or replaced."""

import torch


def has_hooks(layer: torch.nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks)


def is_plain(layer: torch.nn.Module, kind: type[torch.nn.Module] = torch.nn.Linear) -> bool:
    """Whether calling it does what `kind` does and nothing else, on torch's kernels or, after `patch`, on ours."""
    own = type(layer)
    forward = own._unpatched_forward if "_unpatched_forward" in own.__dict__ else own.forward  # type: ignore[attr-defined]
    return forward is kind.forward and "forward" not in layer.__dict__ and not has_hooks(layer)
