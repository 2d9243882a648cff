"""What a whole transformer layer computes: its code and its children's, evaluated with their present settings.

The graph's leaves are `linear`, `layer_norm`, `rms_norm`, `activation`, `rope`, `attention` and `experts`. A `Reading`
holds what a caller made of the graph, and everything that was read on the way. So a quick check says whether it still
holds. It refers to modules and tensors only by their places, and keeps none of them alive.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._code.changes import Binding, watched
from .._code.evaluate import Evaluator, Method
from .._code.source import Unreadable
from .._code.terms import Term, is_a
from ..nn import PackedLinear
from ..nn._experts import GATE, gate_of, is_experts, stack_names
from ..nn._half import HalfLinear
from ..nn._packed_experts import PackedExperts
from ..nn._plain import ACTIVATION_MODULES, activation_of_class, is_defined_in
from . import _private
from ._calls import ORDINARY
from ._experts import experts_obstacle
from ._guards import Guards
from ._norms import norm_form
from ._rotary import rotary_form
from ._swap import has_own_forward, helper_methods, is_patched, name_of

BATCH, LENGTH, WIDTH = Term("batch"), Term("length"), Term("width")
_SETTINGS = bool, int, float, str, type(None), FunctionType


class Slot(NamedTuple):
    """Stands for one of the tensors that `Reading.tensors` gives."""

    number: int


class Part:
    """Stands for one of the modules that `Reading.modules` gives."""

    def __init__(self, number: int) -> None:
        self.number = number


class Linear(NamedTuple):
    weight: Any
    qtype: str
    scales: Any
    bias: Any
    int8_activations: bool | None  # None for a float weight
    out_features: int


class _Place(NamedTuple):
    """Where a module stands, and how it was."""

    parent: int
    name: str
    kind: type
    size: int  # of its __dict__, which grows if it is given a method of its own
    hooks: tuple[int, ...] | None
    settings: dict[str, Any]


class _Config(NamedTuple):
    of: int


class Reading:
    """
    Attributes:
        result: what was made of the graph, or None.
        cause: why nothing was.
        has_recorders: a module has transformers' hooks that collect outputs.
    """

    def __init__(self) -> None:
        self.result: Any = None
        self.cause, self.has_recorders = "", False
        self.places: list[_Place] = []
        self.slots: list[tuple[int, str, str, type]] = []  # a module's number, its dictionary, a name and a type
        self.options: dict[tuple[int, str], Any] = {}  # of the modules' configurations
        self.bindings: dict[Binding, None] = {}

    @functools.cached_property
    def filled(self) -> Any:
        """Given the tensors, it returns the result with those for its slots."""
        return _filler(self.result)

    @functools.cached_property
    def _columns(self) -> tuple[Any, ...]:
        return tuple(zip(*self.bindings, strict=True)) or ((), (), ())

    def modules(self, layer: Module) -> list[Module] | None:
        """None if anything has changed."""
        found: list[Any] = []
        for parent, name, kind, size, hooks, settings in self.places:
            module: Any = found[parent]._modules.get(name) if found else layer
            if type(module) is not kind:
                return None
            state = module.__dict__ if module is not None else {}
            if len(state) != size or not settings.items() <= state.items():
                return None
            if hooks is not None and hooks != (*state["_forward_pre_hooks"], *state["_forward_hooks"]):
                return None
            found.append(module)
        for (number, name), value in self.options.items():
            if getattr(found[number].config, name, _ABSENT) != value:
                return None
        owners, names, functions = self._columns
        return found if all(map(operator.is_, map(getattr, owners, names), functions)) else None

    def tensors(self, modules: list[Module]) -> list[Any] | None:
        found = []
        for number, holder, name, kind in self.slots:
            t = modules[number].__dict__[holder].get(name, _ABSENT)
            if type(t) is not kind:
                return None
            found.append(t)
        return found

    def guard(self, modules: list[Module], guards: Guards) -> None:
        """Adds the same checks in a form that is quicker still, and holds the modules."""
        for module, place in zip(modules, self.places, strict=True):
            if module is not modules[0]:
                guards.item(modules[place.parent]._modules, place.name)
            if module is not None:
                guards.type_of(module)
                guards.size(vars(module), module._forward_pre_hooks, module._forward_hooks)
            for name in place.settings:
                guards.item(vars(module), name)
        for number, holder, name, _ in self.slots:
            guards.item(vars(modules[number])[holder], name)
        for (number, name), value in self.options.items():
            if value is not _ABSENT:
                guards.attribute(modules[number].config, name)
        for owner, name, _ in self.bindings:
            guards.attribute(owner, name)


_ABSENT = object()


def _keeps_shape(term: Term) -> bool:
    """Whether it has the layer's batch and length in front, and one more dimension."""
    if term.op in ("add", "mul"):
        return any(isinstance(each, Term) and _keeps_shape(each) for each in term.args)
    return term is HIDDEN or (
        term.op in ("linear", "layer_norm", "rms_norm", "activation") and _keeps_shape(term.args[0])
    )


HIDDEN = Term("input", 0)


class _LayerEvaluator(Evaluator):
    def __init__(self, reading: Reading) -> None:
        super().__init__()
        self.reading, self.modules = reading, list[Any]()
        self.parts: dict[tuple[int, str], Part] = {}
        self.method_calls: list[Term] = []  # on the layer's arguments, which may have effects

    # Reading a module

    def part(self, module: Any, parent: int = 0, name: str = "", is_bypassed: bool = True) -> Part | None:
        if (parent, name) not in self.parts:
            self.parts[parent, name] = Part(len(self.modules))
            self.modules.append(module)
            hooks = (*module._forward_pre_hooks, *module._forward_hooks) if module is not None and is_bypassed else None
            size = 0 if module is None else len(vars(module))
            self.reading.places.append(_Place(parent, name, type(module), size, hooks, {}))
            if hooks is not None:
                self._check_is_plain(module, self.reading.places[-1])
        return None if module is None else self.parts[parent, name]

    def _check_is_plain(self, module: Any, place: _Place) -> None:
        own, kind = type(module), _class_of(module)
        if module._forward_pre_hooks or not all(map(_private.is_output_recorder, module._forward_hooks.values())):
            raise Unreadable(f"a {kind.__name__} has hooks")
        self.reading.has_recorders |= bool(module._forward_hooks)
        self.reading.bindings[Binding(own, "forward", own.forward)] = None
        if is_patched(own) and own.forward is not own._choosing_forward:
            raise Unreadable(f"the forward of {kind.__name__} was replaced")
        if has_own_forward(module) or not vars(module).keys().isdisjoint(helper_methods(kind)):
            raise Unreadable(f"a {kind.__name__} has a method of its own")
        if "forward" in vars(module):
            raise Unreadable(f"a {kind.__name__} was once given a forward of its own")

    def _watch(self, kind: type, method: str) -> None:
        """Nobody may have replaced the method, or a function that it runs."""
        owner = next(base for base in kind.__mro__ if method in vars(base))
        if owner.__module__ in ACTIVATION_MODULES:
            bindings = [Binding(owner, method, getattr(owner, method))]
            changed = None if is_defined_in(bindings[0].function, owner.__module__) else method
        else:
            bindings, changed = watched(owner, method)
        self.reading.bindings |= dict.fromkeys(bindings)
        if changed:
            raise Unreadable(f"the {changed} that {kind.__name__} runs was replaced")

    def _member(self, part: Part, name: str) -> Any:
        module = self.modules[part.number]
        if name in vars(module):
            value = vars(module)[name]
            if name == "config":
                return _Config(part.number)
            if not isinstance(value, _SETTINGS):
                raise Unreadable(f"it reads {name}, which is a {type(value).__name__}")
            self.reading.places[part.number].settings[name] = value
            return value
        if name in module._modules:
            return self.part(module._modules[name], part.number, name)
        for holder in ("_parameters", "_buffers"):
            if name in vars(module)[holder]:
                return self._tensor(part, holder, name)
        if not isinstance(method := getattr(_class_of(module), name), FunctionType):
            raise Unreadable(f"it reads {name}, which is its class's")
        self._watch(_class_of(module), name)
        return Method(method, part)

    def _tensor(self, part: Part, holder: str, name: str) -> Term | None:
        module = self.modules[part.number]
        t = vars(module)[holder][name]
        if (slot := (part.number, holder, name, type(t))) not in self.reading.slots:
            self.reading.slots.append(slot)
        if t is not None and (type(t) not in ORDINARY or t.layout != torch.strided):
            raise Unreadable(f"a {type(module).__name__}'s {name} is a {type(t).__name__} of {t.layout}")
        return None if t is None else Term("tensor", Slot(self.reading.slots.index(slot)), tuple(t.shape))

    def _slot(self, part: Part, name: str) -> Slot | None:
        return _slot_of(self._member(part, name))

    # What the code does with them

    def attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, Part):
            return self._member(owner, name)
        if isinstance(owner, _Config):
            value = self.reading.options[owner.of, name] = getattr(self.modules[owner.of].config, name, _ABSENT)
            if value is not _ABSENT and not isinstance(value, _SETTINGS):
                del self.reading.options[owner.of, name]
                raise Unreadable(f"it reads {name} of its configuration, which is a {type(value).__name__}")
            return value
        if name == "shape" and isinstance(owner, Term) and _keeps_shape(owner):
            return BATCH, LENGTH, WIDTH
        if name == "get_interface" and type(owner).__name__ == "AttentionInterface":
            return Term("get_interface")
        return super().attribute(owner, name)

    def has_attribute(self, owner: Any, name: str) -> Any:
        if isinstance(owner, _Config):
            return self.attribute(owner, name) is not _ABSENT
        if isinstance(owner, Part) and not hasattr(self.modules[owner.number], name):
            self.part(None, owner.number, name)
            return False
        return isinstance(owner, Part) or super().has_attribute(owner, name)

    def is_none(self, value: Term) -> Any:
        return value.op == "weights" and Term("is_", value, None)

    def tensor_op(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        term = super().tensor_op(name, args, kwargs)
        if is_a(term, "dropout") and term.args[2] is not None:
            if term.args[1] != 0 and term.args[2]:
                raise Unreadable("it is in training mode, with dropout")
            return term.args[0]
        if is_a(term, "linear") and name == "linear" and is_a(term.args[1], "tensor"):
            x, weight, bias = term.args
            return Term("linear", x, Linear(_slot_of(weight), "float", None, _slot_of(bias), None, weight.args[1][0]))
        if name == "silu":
            return Term("activation", term.args[0], "silu")
        if is_a(args[0], "input") and args[0] is not HIDDEN:
            self.method_calls.append(term)
        return term

    def call(self, callee: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if isinstance(callee, Part):
            return self._call_module(callee, args, kwargs)
        if is_a(callee, "get_interface"):
            return Term("interface", *args)
        if is_a(callee, "interface"):
            operands = [*args, *([kwargs["attention_mask"]] if len(args) == 4 else [])]
            options = {name: value for name, value in kwargs.items() if name != "attention_mask"}
            term = self.apply("attention", *callee.args, *operands, options)
            return term, Term("weights", term)
        if getattr(callee, "__name__", "") == "apply_chunking_to_forward" and args[1] == 0:
            return self.call(args[0], args[3:], kwargs)
        if isinstance(callee, FunctionType) and (form := rotary_form(callee)) and len(args) == form.count_rotated + 2:
            head_axis = kwargs.get(form.axis_name or "", form.head_axis)
            if kwargs.keys() <= {form.axis_name} and head_axis == 1:
                rotated = tuple(Term("rope", x, *args[-2:], form) for x in args[:-2])
                return rotated if len(rotated) == 2 else rotated[0]
        return super().call(callee, args, kwargs)

    def _call_module(self, part: Part, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        module = self.modules[part.number]
        kind = _class_of(module)
        if is_experts(module):
            return self._experts(part, args, kwargs)
        self._watch(kind, "forward")
        if len(args) == 1 and not kwargs and (leaf := self._leaf(part, kind, args[0])) is not None:
            return leaf
        if kind.__module__.startswith("torch.") and kind is not torch.nn.Identity:
            raise Unreadable(f"it has a {name_of(kind)}")
        try:
            return self.inline_forward(kind, part, args, kwargs)
        except Unreadable as cause:
            if isinstance(getattr(module, "base_layer", None), Module):
                raise Unreadable(f"it has an adapter, {name_of(kind)}") from cause
            raise

    def inline_forward(self, kind: Any, part: Part, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        return args[0] if kind is torch.nn.Identity else super().call(kind.forward, (part, *args), kwargs)

    def _leaf(self, part: Part, kind: type, x: Term) -> Any:
        module, read = self.modules[part.number], functools.partial(self._member, part)
        if kind is PackedLinear:
            stored = self._slot(part, "packed"), read("qtype"), self._slot(part, "scales"), self._slot(part, "bias")
            return Term("linear", x, Linear(*stored, read("int8_activations"), len(module.packed)))
        if kind in (torch.nn.Linear, HalfLinear):
            weight, bias = self._slot(part, "weight"), self._slot(part, "bias")
            return Term("linear", x, Linear(weight, "float", None, bias, None, len(module.weight)))
        if kind is torch.nn.LayerNorm and len(module.normalized_shape) == 1:
            return Term("layer_norm", x, self._slot(part, "weight"), self._slot(part, "bias"), read("eps"))
        if kind is torch.nn.Dropout:
            return self.tensor_op("dropout", (x, read("p"), read("p") > 0 and read("training")), {})
        if name := activation_of_class(module):
            if kind is torch.nn.GELU:
                read("approximate")
            return Term("activation", x, name)
        form = None if kind.__module__.startswith("torch.") else norm_form(kind)
        if form and form.gate_first is None and form.weight and all(map(read, form.flags)):
            keeps_dtype = all(found == given for (given, weight), found in form.dtypes.items() if weight == given)
            if keeps_dtype and is_a(gain := read(form.weight), "tensor") and len(gain.args[1]) == 1:
                return Term("rms_norm", x, _slot_of(gain), read(form.eps), form.offset)
        return None

    def _experts(self, part: Part, args: Sequence[Any], kwargs: dict[str, Any]) -> Term:
        module = self.modules[part.number]
        self.reading.bindings[Binding(type(module), GATE, getattr(module, GATE).__func__)] = None
        if not isinstance(module, PackedExperts):
            self._watch(_class_of(module), "forward")
            self.attribute(_Config(part.number), _private.EXPERTS_ATTRIBUTE)

        def read(name: str) -> Any:
            value = self._member(part, name)
            return self.modules[value.number] if isinstance(value, Part) else value

        gate = gate_of(module, read)
        if (
            gate is None
            or len(args) != 3
            or kwargs
            or (not isinstance(module, PackedExperts) and experts_obstacle(module))
        ):
            raise Unreadable("its experts are not for moe_experts")
        for name in stack_names(module):
            if isinstance(stack := self._member(part, name), Part):
                for own in ("packed", "scales", "qtype"):
                    self._member(stack, own)
                read("int8_activations")
            if read("has_bias"):
                read(f"{name}_bias")
        return Term("experts", *args, part, gate)


def _class_of(module: Module) -> Any:
    return type(module).__base__ if is_patched(type(module)) else type(module)


def _slot_of(tensor: Term | None) -> Slot | None:
    return None if tensor is None else tensor.args[0]


def _symbol(key: Any, value: Any) -> Any:
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, tuple):
        return tuple(Term("input", key, i) for i in range(len(value)))
    return Term("input", key)


def _kind_of(value: Any) -> Any:
    return value if value is None or value is True or value is False else (len(value),) if type(value) is tuple else ...


def resolve(value: Any, arguments: dict[Any, Any]) -> Any:
    """An `input` term's value in a call, whose arguments are by position or keyword. Anything else is itself."""
    if not isinstance(value, Term):
        return value
    return arguments[value.args[0]] if len(value.args) == 1 else arguments[value.args[0]][value.args[1]]


def _filler(template: Any) -> Callable[[list[Tensor]], Any] | None:
    """The function that copies lists and named tuples with tensors for their slots. None if there are no slots."""
    kind = type(template)
    if kind is Slot:
        return operator.itemgetter(template.number)
    if kind is not list and not hasattr(template, "_make"):
        return None
    fillers = [(i, filler) for i, each in enumerate(template) if (filler := _filler(each))]

    def fill(tensors: list[Tensor]) -> Any:
        values = [*template]
        for i, filler in fillers:
            values[i] = filler(tensors)
        return values if kind is list else tuple.__new__(kind, values)

    return fill if fillers else None


Interpreter = Callable[[Any, list[Term]], Any]
_READINGS: weakref.WeakKeyDictionary[Module, dict[Any, Reading]] = weakref.WeakKeyDictionary()


def _read(layer: Module, arguments: dict[Any, Any], interpret: Interpreter, is_bypassed: bool) -> Reading:
    reading = Reading()
    evaluator = _LayerEvaluator(reading)
    args = [_symbol(key, value) for key, value in arguments.items() if isinstance(key, int)]
    kwargs = {key: _symbol(key, value) for key, value in arguments.items() if isinstance(key, str)}
    try:
        graph = evaluator.evaluate(evaluator.part(layer, is_bypassed=is_bypassed), *args, **kwargs)
        reading.result = interpret(graph, evaluator.method_calls)
    except Unreadable as cause:
        reading.cause = str(cause)
    return reading


def read(
    layer: Module, arguments: dict[Any, Any], interpret: Interpreter, is_bypassed: bool
) -> tuple[Reading, list[Module], list[Tensor]]:
    """What `interpret` makes of the layer's graph for a call like this, with the present modules and tensors.

    Args:
        arguments: by position or keyword. The hidden states are at 0.
        interpret: is also given the calls of the arguments' methods. It raises `Unreadable`.
        is_bypassed: the layer itself will not be called, so it may have no hooks either.
    """
    if (readings := _READINGS.get(layer)) is None:
        readings = _READINGS[layer] = {}
    key = interpret, *arguments, *map(_kind_of, arguments.values())
    if reading := readings.get(key):
        modules = reading.modules(layer)
        if modules is not None and (tensors := reading.tensors(modules)) is not None:
            return reading, modules, tensors
    reading = readings[key] = _read(layer, arguments, interpret, is_bypassed)
    modules = reading.modules(layer)
    assert modules is not None
    return reading, modules, reading.tensors(modules) or []
