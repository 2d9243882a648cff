"""How a layer is put on our ops: its class becomes a subclass of the same name, with another `forward`.

That touches one layer and none of its state, and survives copying and pickling. Classes are listed by name, so that no
rule imports the library that it is for.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from torch.nn import Module

from ._rebind import names_in, rebind

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Swap:
    """
    Attributes:
        ops: what the layer then runs on, for the report.
        forward: makes the new forward from the class's own.
        mismatch: why the installed version of the class is not the one that the swap was written for, or None.
        obstacle: why one layer should stay as it is, or None.
        absorbs: the children whose work the new forward does.
        cpu_only: torch has a single kernel for this too, and ours is known to be faster only on a CPU.
    """

    ops: str
    forward: Callable[[Any], Any]
    mismatch: Callable[[Module], str | None] = lambda layer: None
    obstacle: Callable[[Any], str | None] = lambda layer: None
    absorbs: tuple[str, ...] = ()
    cpu_only: bool = False


SWAPS: dict[str, Swap] = {}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def replaces(*classes: str, reads: str = "", **swap: Any) -> Callable[[Function], Function]:
    """Declares a forward that we wrote. It may hand a call on to `self._unpatched_forward`.

    `reads` lists the layer's attributes that the original is known to use. A version that uses another is left alone.
    """

    def mismatch(layer: Module) -> str | None:
        own = {*vars(layer), *layer._modules, *layer._parameters, *layer._buffers}
        unknown = names_in(inspect.unwrap(type(layer).forward)) & own - {*reads.split()}
        return f"this version of it uses {min(unknown)}, which ours would ignore" if unknown else None

    def declare(forward: Function) -> Function:
        SWAPS.update(dict.fromkeys(classes, Swap(forward=lambda _: forward, mismatch=mismatch, **swap)))
        return forward

    return declare


def redirects(*classes: str, calls: dict[str, Any], around: Callable[[Any], Any] = lambda f: f, **swap: Any) -> None:
    """Declares a swap that keeps the class's own forward, and gives other meanings to some functions that it calls."""

    def mismatch(layer: Module) -> str | None:
        missing = calls.keys() - rebound(type(layer).forward)[1]
        return f"this version of it does not call {min(missing)}" if missing else None

    rebound = functools.cache(lambda forward: rebind(forward, calls))
    SWAPS.update(dict.fromkeys(classes, Swap(forward=lambda own: around(rebound(own)[0]), mismatch=mismatch, **swap)))


def _new_patched(kind: Any) -> Module:
    """Pickles of patched layers name this function."""
    from . import _rules  # noqa: F401

    return object.__new__(patched_class(kind))


@functools.cache
def patched_class(kind: type[Module]) -> type[Module]:
    def reduce(layer: Module, protocol: Any) -> Any:
        if not is_patched(type(layer)):
            return kind.__reduce_ex__(layer, protocol)
        return _new_patched, (kind,), layer.__getstate__()

    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members |= {"forward": SWAPS[name_of(kind)].forward(kind.forward), "_unpatched_forward": kind.forward}
    return type(kind.__name__, (kind,), members | {"__reduce_ex__": reduce})


def is_patched(kind: type) -> bool:
    return "_unpatched_forward" in vars(kind)
