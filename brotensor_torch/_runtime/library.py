"""Loads the ops, gives all of them what they have in common, and lets each family add the rest."""

from collections.abc import Callable
from typing import Any

import torch
from torch._ops import OpOverload
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode

from .autograd import compiled_formula, needs_torchs_kernel, recording_kernel
from .dtensor import Formulas
from .fallback import fallback
from .loader import load
from .tracing import FUSIBLE, functionalise, watch
from .tracing import written_arguments as written_arguments

LOADED = load()

ops = torch.ops.brotensor
_library = torch.library.Library("brotensor", "FRAGMENT")
_formulas = Formulas("brotensor", "FRAGMENT")

# Of each op that a user has defined: its dtypes, and whether CUDA kernels could be compiled for it.
USER_OPS: dict[str, tuple[tuple[torch.dtype, ...], bool]] = {}

# The policy, "lower" or "promote", of each op that has one.
AUTOCAST: dict[str, str] = {}
_AUTOCAST_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def all_ops() -> list[OpOverload]:
    """Every overload of the pack's own ops, the private ones too."""
    names = sorted(name for name in torch._C._dispatch_get_all_op_names() if name.startswith("brotensor::"))
    parts = (name.removeprefix("brotensor::").partition(".") for name in names)
    return [getattr(getattr(ops, name), overload or "default") for name, _, overload in parts if name not in USER_OPS]


def has_kernels(key: str) -> bool:
    """Whether this build registered kernels of its own for a dispatch key."""
    return torch._C._dispatch_has_kernel_for_dispatch_key("brotensor::rms_norm", key)


def overloads(name: str) -> list[OpOverload]:
    packet = getattr(ops, name)
    return [getattr(packet, overload) for overload in packet.overloads()]


def gradient(op: OpOverload, setup: Callable[..., None], backward: Callable[..., Any]) -> None:
    """Registers an op's formula. The gate in front of it calls it only when a gradient is wanted."""
    if needs_torchs_kernel(op):
        torch.library.register_autograd(op, backward, setup_context=setup, lib=_formulas)
    else:
        _formulas.impl(op, recording_kernel(op, setup, backward), "Autograd", with_keyset=True)


def gradient_through(op: OpOverload, forward: Callable[..., Any]) -> None:
    """When a gradient is wanted, `forward` runs in the op's place, with all its arguments.

    It calls a private op that has the formula, and that also returns what the backward needs.
    """
    defaults = [argument.default_value for argument in op._schema.arguments]
    _formulas.impl(op, lambda *args: forward(*args, *defaults[len(args) :]), "Autograd")


def refuse_gradient(op: OpOverload, **tensors: torch.Tensor) -> None:
    """For a formula's setup: these arguments have no gradient, so asking for one must not give zeros."""
    for name, tensor in tensors.items():
        if tensor.requires_grad:
            raise NotImplementedError(
                f"{op._schema.name}: {name} requires a gradient, but this op has none for it; detach it"
            )


def autocast(op: OpOverload, *, lower: tuple[str, ...] = (), promote: tuple[str, ...] = ()) -> None:
    """Under autocast, casts the `lower` arguments to its dtype, or the `promote` ones to their widest.

    torch.library.register_autocast would fix the dtype in advance, and cast written arguments, losing the write.
    """
    assert not {*lower, *promote} & {*written_arguments(op)}
    AUTOCAST[op._opname] = "lower" if lower else "promote"
    places = [i for i, argument in enumerate(op._schema.arguments) if argument.name in lower + promote]

    def register(device: str, key: str) -> None:
        keys = torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))

        def kernel(*args: Any) -> Any:
            chosen = {
                i: t
                for i, t in enumerate(args)
                if i in places and t is not None and t.is_floating_point() and t.dtype != torch.float64
            }
            with torch._C._ExcludeDispatchKeyGuard(keys):
                if lower or len({t.dtype for t in chosen.values()}) > 1:
                    dtype = torch.get_autocast_dtype(device) if lower else torch.float32
                    args = tuple(t.to(dtype) if i in chosen else t for i, t in enumerate(args))
                return op(*args)

        _library.impl(op, kernel, key)

    for device, key in _AUTOCAST_KEYS.items():
        register(device, key)


def fusible(*names: str) -> None:
    """Under torch.compile, these ops give way to their references, which Inductor can fuse with their neighbours.

    It is for ops that make a single pass. Name their backward ops too, and write those references without autograd.
    """
    for name in names:
        FUSIBLE.update(overloads(name))


for _op in all_ops():
    _library.impl(_op, fallback(_op), "CompositeExplicitAutograd")
    torch.library.register_torch_dispatch(_op, FunctionalTensorMode, functionalise, lib=_library)
    torch.library.register_torch_dispatch(_op, FakeTensorMode, watch, lib=_library)
    if _kernel := compiled_formula(_op):
        _formulas.impl(_op, _kernel, "Autograd", with_keyset=True)
