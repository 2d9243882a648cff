"""How a layer is put on our ops: its class becomes a subclass of the same name, with another `forward`.

That touches one layer and none of its state, and survives copying and pickling. Most classes are recognised by their
code. A few are listed by name, so that no rule imports the library that it is for.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from types import CodeType, FunctionType
from typing import Any, TypeVar

from torch.nn import Module

from .._code.changes import bindings_of, changed_function
from .._code.rebind import names_reached, rebind
from .._code.source import function_in, names_in
from . import _private
from ._calls import needs_torchs_ops

Function = TypeVar("Function", bound=Callable[..., Any])


@dataclass(frozen=True)
class Swap:
    """One change to a class, which may have several. Each runs the original code for a call that it cannot serve.

    Attributes:
        ops: what the layer then runs on, for the report.
        calls: by the name of a global that the class's methods use, a function from its value to what takes its place.
        codes: new code for some of its methods, by their old.
        forward: makes the new forward from the class's own, in which those are replaced.
        obstacle: why it would gain nothing in one layer, or None.
        absorbs: the children whose work it does.
        cpu_only: torch has a single kernel for this too, and ours is known to be faster only on a CPU.
        facts: attributes for the new class.
        is_whole: its forward does all of the work, so the class takes no other swap.
        is_guess: many classes look as if they might take it, so its obstacle is not worth a line in the report.
    """

    ops: str
    calls: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    codes: dict[CodeType, CodeType] = field(default_factory=dict)
    forward: Callable[[Any], Any] = lambda own: own
    obstacle: Callable[[Any], str | None] = lambda layer: None
    absorbs: tuple[str, ...] = ()
    cpu_only: bool = False
    facts: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = False
    is_guess: bool = False


SWAPS: dict[str, Swap] = {}
_NOT_READ = "torch.", "brotensor_torch."
_RECOGNISERS: list[Callable[[Any], Iterable[Swap]]] = []


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def recogniser(function: Function) -> Function:
    """Declares a function that reads a class's code, and yields the swaps that suit it."""
    _RECOGNISERS.append(function)
    return function


def replaces(
    *classes: str, reads: str = "", obstacle: Callable[[Any], str | None] = lambda layer: None, **swap: Any
) -> Callable[[Function], Function]:
    """Declares a forward that we wrote. It may hand a call on to `self._unpatched_forward`.

    `reads` lists the layer's attributes that the original is known to use. A version that uses another is left alone.
    """

    def any_obstacle(layer: Module) -> str | None:
        own = {*vars(layer), *layer._modules, *layer._parameters, *layer._buffers}
        unknown = names_in(inspect.unwrap(type(layer).forward)) & own - {*reads.split()}
        return f"this version of it uses {min(unknown)}, which ours would ignore" if unknown else obstacle(layer)

    def declare(forward: Function) -> Function:
        SWAPS.update(dict.fromkeys(classes, Swap(forward=lambda _: forward, obstacle=any_obstacle, **swap)))
        return forward

    return declare


@functools.cache
def helper_methods(kind: Any) -> tuple[str, ...]:
    """Those that its forward calls. A user may give one layer another, as for seamless tiling."""
    return tuple(name for owner, name, _ in bindings_of(kind) if owner is kind and name != "forward")


def methods_of(kind: type) -> dict[str, FunctionType]:
    """Its forward, and the plain methods that this calls."""
    named = {name: vars(kind).get(name) for name in ("forward", *helper_methods(kind))}
    return {name: method for name, method in named.items() if isinstance(method, FunctionType)}


def home_of(kind: Any) -> dict[str, Any]:
    """The globals of its forward."""
    return inspect.unwrap(kind.forward).__globals__


@functools.cache
def globals_used(kind: Any) -> dict[str, Any]:
    """By its methods, and by the functions of their module that those call."""
    home = home_of(kind)
    names = {name for method in methods_of(kind).values() for name in names_reached(method)}
    return {name: function_in(home[name], name) for name in sorted(names & home.keys())}


@functools.cache
def _recognised(kind: Any) -> tuple[Swap, ...]:
    swaps = [swap for recognise in _RECOGNISERS for swap in recognise(kind)]
    return tuple([swap for swap in swaps if swap.is_whole] or swaps)


def swaps_of(kind: Any) -> tuple[Swap, ...]:
    """None while somebody has replaced a function that the class runs."""
    listed = SWAPS.get(name_of(kind))
    is_readable = isinstance(vars(kind).get("forward"), FunctionType) and not kind.__module__.startswith(_NOT_READ)
    if not (listed or is_readable) or is_patched(kind) or changed_function(kind):
        return ()
    return (listed,) if listed else _recognised(kind)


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


@functools.cache
def _metaclass(own: type) -> type:
    """An abstract base, as in peft, brings a metaclass of its own."""
    return _Patched if own is type else type("_Patched", (_Patched, own), {})


def _choosing(kind: Any, name: str, ours: Any, can_serve: Any) -> Any:
    def method(self: Module, *args: Any, **kwargs: Any) -> Any:
        if can_serve(self):
            return ours(self, *args, **kwargs)
        return getattr(kind, name)(self, *args, **kwargs)

    # torch.jit.script compiles the source behind `__wrapped__` with this function's globals, so it is given the
    # original's. torch.compile keeps its graphs on the code object, so each class has a copy.
    copy = FunctionType(method.__code__.replace(co_name=name), home_of(kind), closure=method.__closure__)
    return functools.wraps(getattr(kind, name))(copy)


def _our_methods(kind: Any) -> dict[str, Any]:
    swaps, home, methods = swaps_of(kind), home_of(kind), {"forward": kind.forward}
    calls = {name: make(function_in(home.get(name), name)) for swap in swaps for name, make in swap.calls.items()}
    codes = {old: new for swap in swaps for old, new in swap.codes.items()}
    for name, method in methods_of(kind).items() if calls else ():
        if names_reached(method) & calls.keys() or inspect.unwrap(method).__code__ in codes:
            methods[name] = rebind(method, calls, codes)
    for swap in swaps:
        methods["forward"] = swap.forward(methods["forward"])
    return methods


@functools.cache
def patched_class(kind: Any) -> Any:
    """For a class that has swaps."""
    watched, helpers = tuple(map(tuple, bindings_of(kind))), helper_methods(kind)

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
    members |= {name: _choosing(kind, name, method, can_serve) for name, method in _our_methods(kind).items()}
    members |= {name: fact for swap in swaps_of(kind) for name, fact in swap.facts.items()}
    members |= {"_unpatched_forward": kind.forward, "_can_serve": can_serve}
    members |= {"__reduce_ex__": reduce, "__prepare_scriptable__": prepare_scriptable}
    metaclass: Any = type(kind)
    patched: Any = _metaclass(metaclass)(kind.__name__, (kind,), members)
    patched._choosing_forward = patched.forward  # which a base class may have wrapped, for checkpointing
    return patched


def _new_patched(kind: Any) -> Module:
    """Pickles of patched layers name this function."""
    return object.__new__(patched_class(kind) if swaps_of(kind) else kind)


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
    return kind.forward is kind._choosing_forward and (is_offloaded or not has_own_forward(layer))
