"""Which layers of a model are packed, and why others are not."""

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module, Parameter

from .._ops.quant.formats import FORMATS
from ._experts import is_experts, stack_names
from ._half import HalfLinear
from ._lora import LoRALinear
from ._packed import _Packed, is_conv1d
from ._plain import has_hooks, is_plain

# The children of peft's modules that are the model's. All the others are adapters.
_ADAPTED = frozenset(["base_layer", "original_module", "base_model", "model", "word_embeddings"])
# A weight is large if it has this many values, or this share of the model's.
_LARGE_COUNT, _LARGE_SHARE = 2**20, 1 / 20


@dataclass
class Selection:
    """
    Attributes:
        groups: the names of the layers to pack, one list for each weight.
        stacks: the names of the experts' parameters to pack.
        left: the names of the layers that cannot be packed, by the reason.
        spared: adapters, and what `skip` names.
        held_back: the layers that stay float only for being adapters, or for being tied to a weight that does.
    """

    groups: list[list[str]] = field(default_factory=list)
    stacks: list[str] = field(default_factory=list)
    left: dict[str, list[str]] = field(default_factory=dict)
    spared: set[Module] = field(default_factory=set)
    held_back: set[Module] = field(default_factory=set)


def is_product(layer: Module) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer)


def as_rows(layer: Module, weight: torch.Tensor) -> torch.Tensor:
    """The layer's weight with a row for each output or entry."""
    return weight.t() if is_conv1d(layer) else weight


def _adapters(model: Module) -> Iterable[Module]:
    for module in model.modules():
        if any(kind.__module__.startswith("peft.") for kind in type(module).__mro__):
            yield from (child for name, child in module.named_children() if name not in _ADAPTED)


def _obstacle(layer: Any, qtype: str) -> str | None:
    if isinstance(layer, torch.nn.Embedding):  # it keeps its class's forward and its hooks
        if "forward" in vars(layer):
            return "a forward of its own"
        if layer.max_norm is not None:
            return "a max_norm"
    elif not is_product(layer):
        return "no packed form"
    else:
        conv1d = [kind for kind in type(layer).__mro__ if kind.__name__ == "Conv1D"][-1:]
        if not any(is_plain(layer, kind) for kind in (torch.nn.Linear, HalfLinear, *conv1d)):
            return "hooks" if has_hooks(layer) else "a forward of its own"
    return _weight_obstacle(layer._parameters.get("weight"), 2, 0 if is_conv1d(layer) else 1, qtype)


def _weight_obstacle(weight: Any, rank: int, along: int, qtype: str) -> str | None:
    if type(weight) is not Parameter or weight.dim() != rank:
        return "a weight that is computed, sharded or packed already"
    if weight.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"{str(weight.dtype).removeprefix('torch.')} weights"
    if weight.shape[along] % FORMATS[qtype].values:
        return f"rows that are not a multiple of {FORMATS[qtype].values} values"
    return None


def _owners(modules: dict[str, Module], ties: Mapping[str, str]) -> Iterable[list[tuple[str, str]]]:
    """For each parameter, the modules that hold it and its name in them."""
    places = {
        f"{name}.{own}".removeprefix("."): (name, own, parameter)
        for name, module in modules.items()
        for own, parameter in module._parameters.items()
        if parameter is not None
    }
    owners: dict[int, list[tuple[str, str]]] = {}
    for key, (name, own, _) in places.items():
        shared = places.get(ties.get(key, key), places[key])[2]
        owners.setdefault(id(shared), []).append((name, own))
    return owners.values()


def select(
    caller: str, model: Module, qtype: str, skip: Iterable[str], tables: bool, ties: Mapping[str, str] | None = None
) -> Selection:
    """A weight is packed in all the layers that share it, or in none.

    `ties` has, for a model that is not tied yet, the parameter whose place each tied one will take.
    """
    modules, skip = dict(model.named_modules(remove_duplicate=False)), list(skip)
    if unknown := [name for name in skip if not name or name not in modules]:
        raise ValueError(f"{caller}: skip must name modules of the model, got {unknown[0]!r}")
    adapters = {inner for outer in _adapters(model) for inner in outer.modules()}
    spared = adapters | {inner for name in skip for inner in modules[name].modules()}
    selection = Selection(spared=spared, held_back=adapters)

    def is_wanted(name: str) -> bool:
        layer = modules[name]
        return layer not in spared and (is_product(layer) or (tables and isinstance(layer, torch.nn.Embedding)))

    def tie_obstacle(layer: Module, owners: list[tuple[str, str]]) -> str | None:
        for name, own in owners:
            other = modules[name]
            if own != "weight" or other in spared or _obstacle(other, qtype) or is_conv1d(other) != is_conv1d(layer):
                return f"a weight that is tied to that of {name or 'the model'}, which stays float"
        return None

    owners_of = {name: owners for owners in _owners(modules, ties or {}) for name, own in owners if own == "weight"}
    taken: set[str] = set()
    for name in filter(is_wanted, modules):
        layer = modules[name]
        if isinstance(layer, _Packed):
            if layer.qtype != qtype:
                selection.left.setdefault(f"{layer.qtype} weights already", []).append(name)
        elif reason := _obstacle(layer, qtype):
            selection.left.setdefault(reason, []).append(name)
        elif reason := tie_obstacle(layer, owners_of[name]):
            selection.left.setdefault(reason, []).append(name)
            selection.held_back.add(layer)
        elif name not in taken:
            selection.groups.append([other for other, _ in owners_of[name]])
            taken.update(selection.groups[-1])

    shared = {owner for owners in _owners(dict(model.named_modules()), {}) if len(owners) > 1 for owner in owners}
    for name, layer in model.named_modules():
        for own in stack_names(layer) if is_experts(layer) and layer not in spared else ():
            key = f"{name}.{own}".removeprefix(".")
            if isinstance(stack := layer._modules.get(own), _Packed):
                if stack.qtype != qtype:
                    selection.left.setdefault(f"{stack.qtype} weights already", []).append(key)
            elif reason := "a weight that is tied" if (name, own) in shared else _stack_obstacle(layer, own, qtype):
                selection.left.setdefault(reason, []).append(key)
            else:
                selection.stacks.append(key)
    return selection


def _stack_obstacle(layer: Any, name: str, qtype: str) -> str | None:
    if "forward" in vars(layer):
        return "a forward of its own"
    return _weight_obstacle(layer._parameters.get(name), 3, 1 if layer.is_transposed else 2, qtype)


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")


def warn_of_what_is_left(caller: str, model: Module, selection: Selection, qtype: str) -> None:
    """For a model that is still to be packed."""
    messages = [
        f"{len(names)} layers were not packed as {qtype}, for having {reason}: {_some(names)}"
        for reason, names in selection.left.items()
    ]
    named = [name for names in (*selection.groups, selection.stacks, *selection.left.values()) for name in names]
    modules = dict(model.named_modules(remove_duplicate=False))
    known = selection.spared | {modules.get(name, modules[name.rpartition(".")[0]]) for name in named}
    known |= {module for module in model.modules() if isinstance(module, LoRALinear)}
    known_weights = {id(parameter) for module in known for parameter in module._parameters.values()}
    packed = [module for module in model.modules() if isinstance(module, _Packed)]
    total = sum(t.numel() for t in (*model.parameters(), *(layer.weight for layer in packed)))
    large = [
        name
        for name, parameter in sorted(model.named_parameters(), key=lambda item: -item[1].numel())
        if id(parameter) not in known_weights
        and parameter.dim() > 1
        and parameter.numel() >= min(_LARGE_COUNT, _LARGE_SHARE * total)
    ]
    if not named and not packed:
        messages.append("the model has no torch.nn.Linear layer to pack")
    if large:
        messages.append(
            f"{len(large)} large weights stay float, as only linear layers and experts are packed, "
            "and tables with tables=True: " + _some(large)
        )
    for message in messages:
        warnings.warn(f"{caller}: {message}", stacklevel=3)
