"""The kernels that cast an op's arguments under autocast.

`torch.library.register_autocast` would fix the dtype in advance, and cast written arguments, which loses the write.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .library import FRAGMENT, defaults_of, written_arguments
from .records import Autocast, Record
from .torch_private import OpOverload, exclude_keys, key_set

_KEYS = {"cpu": "AutocastCPU", "cuda": "AutocastCUDA", "mps": "AutocastMPS", "xpu": "AutocastXPU"}


def cast(op: OpOverload, rule: Autocast, device: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
    places = _places(op, rule)
    chosen = {
        i: t
        for i, t in enumerate(args)
        if i in places and t is not None and t.is_floating_point() and t.dtype != torch.float64
    }
    if rule.policy == "promote" and len({t.dtype for t in chosen.values()}) <= 1:
        return args
    dtype = torch.get_autocast_dtype(device) if rule.policy == "lower" else torch.float32
    return tuple(t.to(dtype) if i in chosen else t for i, t in enumerate(args))


@functools.cache
def _places(op: OpOverload, rule: Autocast) -> list[int]:
    return [list(defaults_of(op)).index(name) for name in rule.arguments]


def _kernel(op: OpOverload, rule: Autocast, device: str) -> Callable[..., Any]:
    keys = key_set(_KEYS[device])

    def kernel(*args: Any) -> Any:
        with exclude_keys(keys):
            return op(*cast(op, rule, device, args))

    return kernel


def register(record: Record) -> None:
    if record.autocast and record.autocast.arguments:
        assert not {*record.autocast.arguments} & {*written_arguments(record.op)}, record.name
        for device, key in _KEYS.items():
            FRAGMENT.impl(record.op, _kernel(record.op, record.autocast, device), key)
