"""How a layer is put on our ops: its class becomes a subclass of the same name, with another `forward`.

That touches one layer and none of its state, and survives copying and pickling. Classes are listed by name, so that no
rule imports the library that it is for.
"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from types import FunctionType
from typing import Any, TypeVar

from torch.nn import Module

from . import _private
from ._calls import needs_torchs_ops
from ._changes import bindings_of, changed_function
from ._rebind import function_in, names_in, names_reached, rebind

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
        watches: gives other methods whose work the new forward does, as (class, name).
    """

    ops: str
    forward: Callable[[Any], Any]
    mismatch: Callable[[Module], str | None] = lambda layer: None
    obstacle: Callable[[Any], str | None] = lambda layer: None
    absorbs: tuple[str, ...] = ()
    cpu_only: bool = False
    watches: Callable[[], list[tuple[type, str]]] = list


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


def redirects(
    *classes: str, calls: dict[str, Callable[[Any], Any]], around: Callable[[Any], Any] = lambda f: f, **swap: Any
) -> None:
    """Declares a swap that keeps the class's own forward, and gives other meanings to some globals that it uses.

    `calls` has, by a global's name, a function from its value to what takes its place.
    """

    def mismatch(layer: Module) -> str | None:
        missing = calls.keys() - reached(type(layer).forward)
        return f"this version of it does not call {min(missing)}" if missing else None

    def forward(own: Any) -> Any:
        home = inspect.unwrap(own).__globals__
        originals = {name: function_in(home[name], name) for name in calls.keys() & home.keys()}
        return around(rebind(own, {name: calls[name](original) for name, original in originals.items()}))

    reached = functools.cache(names_reached)
    SWAPS.update(dict.fromkeys(classes, Swap(forward=forward, mismatch=mismatch, **swap)))


class _Patched(type):
    """A patched class equals its original, so that `type(layer) == nn.Linear` holds and tables keyed by class find it.

    Otherwise torch's quantisation, and many an initialiser and profiler, would pass over the layer in silence.
    """

    def __eq__(cls, other: object) -> bool:
        return cls is other or (is_patched(cls) and cls.__base__ is other)

    def __ne__(cls, other: object) -> bool:
        return not _Patched.__eq__(cls, other)

    def __hash__(cls) -> int:
        return type.__hash__(cls.__base__ if is_patched(cls) else cls)


def _methods(kind: type) -> list[tuple[type, str]]:
    return [(kind, "forward"), *SWAPS[name_of(kind)].watches()]


def changed_in_class(kind: type) -> str | None:
    """The name of a function that the swap would bypass, and that somebody has replaced."""
    return next(filter(None, (changed_function(*method) for method in _methods(kind))), None)


@functools.cache
def helper_methods(kind: Any) -> tuple[str, ...]:
    """Those that its forward calls. A user may give one layer another, as for seamless tiling."""
    return tuple(name for owner, name, _ in bindings_of(kind) if owner is kind and name != "forward")


def _choosing_forward(kind: Any, ours: Any, can_serve: Any) -> Any:
    def forward(self: Module, *args: Any, **kwargs: Any) -> Any:
        if can_serve(self):
            return ours(self, *args, **kwargs)
        return kind.forward(self, *args, **kwargs)

    # torch.jit.script compiles the source behind `__wrapped__` with this function's globals, so it is given the
    # original's. torch.compile keeps its graphs on the code object, so each class has a copy.
    scope = inspect.unwrap(kind.forward).__globals__
    return functools.wraps(kind.forward)(FunctionType(forward.__code__.replace(), scope, closure=forward.__closure__))


@functools.cache
def patched_class(kind: Any) -> Any:
    """For a class in which `changed_in_class` finds nothing."""
    watched = tuple(tuple(binding) for method in _methods(kind) for binding in bindings_of(*method))
    helpers = helper_methods(kind)

    def can_serve(layer: Module) -> bool:
        for owner, name, function in watched:
            if getattr(owner, name) is not function:
                return False
        for name in helpers:
            if name in layer.__dict__:
                return False
        return not needs_torchs_ops()

    def reduce(layer: Module, protocol: Any) -> Any:
        if not is_patched(type(layer)):
            return kind.__reduce_ex__(layer, protocol)
        return _new_patched, (kind,), layer.__getstate__()

    def prepare_scriptable(layer: Module) -> Module:
        if not can_serve(layer):  # so the source behind `__wrapped__` may be out of date
            layer.__class__ = kind
        return layer

    members = {name: getattr(kind, name) for name in ("__module__", "__qualname__", "__doc__")}
    members["forward"] = _choosing_forward(kind, SWAPS[name_of(kind)].forward(kind.forward), can_serve)
    members |= {"_unpatched_forward": kind.forward, "_choosing_forward": members["forward"], "_can_serve": can_serve}
    members |= {"__reduce_ex__": reduce, "__prepare_scriptable__": prepare_scriptable}
    return _Patched(kind.__name__, (kind,), members)


def _new_patched(kind: Any) -> Module:
    """Pickles of patched layers name this function."""
    return object.__new__(kind if changed_in_class(kind) else patched_class(kind))


def is_patched(kind: type) -> bool:
    return "_unpatched_forward" in vars(kind)


def has_own_forward(layer: Module) -> bool:
    """accelerate leaves the class's forward on a layer when it removes its hooks, which does not count."""
    own = layer.__dict__.get("forward")
    return own is not None and getattr(own, "__func__", None) is not type(layer).forward


def runs_swap(layer: Any) -> bool:
    """Whether a call of the layer would now reach the forward that `patch` gave it."""
    if not hasattr(layer, "_can_serve") or not layer._can_serve():
        return False
    kind = type(layer)
    is_offloaded = getattr(_private.forward_behind_hooks(layer), "__func__", None) is kind.forward
    is_ours = getattr(kind.forward, "__wrapped__", None) is kind._unpatched_forward
    return is_ours and (is_offloaded or not has_own_forward(layer))
