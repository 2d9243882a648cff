"""Loads the C++ library, which defines the ops, and asks the dispatcher about them."""

import functools
from typing import Any

import torch

from .loader import load
from .torch_private import OpOverload, has_kernel, registered_op_names, schema_of

LOADED = load()

ops = torch.ops.brotensor
# Holds all that Python registers.
FRAGMENT = torch.library.Library("brotensor", "FRAGMENT")


def op_named(name: str) -> OpOverload:
    """Such as "rms_norm" or "add.Tensor"."""
    function, _, overload = name.partition(".")
    return getattr(getattr(ops, function), overload or "default")


def all_ops() -> list[OpOverload]:
    """Every overload that the dispatcher has in our namespace: the private ones too, and users'."""
    names = sorted(name for name in registered_op_names() if name.startswith("brotensor::"))
    return [op_named(name.removeprefix("brotensor::")) for name in names]


def has_kernels(key: str) -> bool:
    """Whether this build registered kernels of its own for a dispatch key."""
    return has_kernel("brotensor::rms_norm", key)


def qualified_name(op: OpOverload) -> str:
    """As errors give it: with the namespace, and without the overload."""
    return schema_of(op).name


@functools.cache
def defaults_of(op: OpOverload) -> dict[str, Any]:
    """Every argument in order, with None for those that have no default."""
    return {argument.name: argument.default_value for argument in schema_of(op).arguments}


def by_name(op: OpOverload, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """A call's arguments, with the trailing defaults that the dispatcher drops."""
    defaults = defaults_of(op)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


def tensor_arguments(op: OpOverload) -> tuple[str, ...]:
    """With the optional ones, and lists of tensors."""
    return tuple(argument.name for argument in schema_of(op).arguments if "Tensor" in str(argument.type))


def written_arguments(op: OpOverload) -> list[str]:
    return [a.name for a in schema_of(op).arguments if a.alias_info and a.alias_info.is_write]


def install_gate(op: OpOverload) -> None:
    """Puts the C++ autograd gate in front of an op that Python defined."""
    torch.ops._brotensor.install_gate(op.name())
