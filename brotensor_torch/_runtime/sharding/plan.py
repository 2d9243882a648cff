"""Chooses how a call is split over a mesh. It looks only at global shapes and placements, so all ranks agree."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import Partial, Placement, Replicate, Shard

from ..records import Call, composition_of
from ..torch_private import OpOverload

Placements = tuple[Placement, ...]

# Stands for an axis where a mesh dimension holds the terms of a sum.
_TERMS = "+"


@dataclass(frozen=True)
class Rule:
    """The axes along which an op may be split, in the manner of einsum.

    A form has a letter for each dimension of a tensor, or `_` for one that must be whole. A leading `*` is any number
    of dimensions that may be split, and a trailing `~` any number that may not. Forms are aligned on the right and a
    size of 1 broadcasts. A tensor that has no form is whole. A result that lacks a split axis is a partial sum.

    Where an axis has several sizes, as heads do in queries and keys, each rank must get the same share of them all.
    """

    forms: Mapping[str, str]
    results: tuple[str, ...]
    # What may be a plain tensor, which is then the same on every rank.
    constants: tuple[str, ...] = ()
    # The op is linear in these together, so partial sums go through it.
    linear: tuple[str, ...] = ()
    # This is added to a result, so a partial sum must count it once.
    addend: str | None = None
    # Whether a rank may have an axis from `start` to `stop`, as the first tensor that has the axis counts.
    fits: Mapping[str, Callable[[int, int], bool]] = field(default_factory=dict)
    # Runs in the op's place, where a rank must know its share: `local(op, arguments, share)`.
    local: Callable[..., Any] | None = None


# A function of a call's arguments, in which tensors are meta tensors of the global shapes.
Rules = Callable[[Call], Iterable[Rule]]


class Handler(NamedTuple):
    """Stands in for the rules of an op that takes its DTensors apart itself, in `function(op, arguments)`."""

    function: Callable[[OpOverload, dict[str, Any]], Any]


def fixed(*results: str, constants: tuple[str, ...] = (), **forms: str) -> Rules:
    """One rule for every call."""
    return lambda call: [Rule(forms, results, constants)]


def multiples_of(unit: int) -> Callable[[int, int], bool]:
    """For `fits`: each rank gets whole units, and at least one."""
    return lambda start, stop: start < stop and start % unit == stop % unit == 0


NOT_EMPTY = multiples_of(1)


def composed(op: OpOverload, local: dict[str, Any], share: Any) -> Any:
    """For `local`: a composition's parts. A backward that recomputes calls this, and must not meet itself again."""
    return composition_of(op)(*local.values())


class Placed(NamedTuple):
    """Where a tensor is during the local call, and where its gradient is."""

    value: Placements
    gradient: Placements


class Plan(NamedTuple):
    rule: Rule
    split: tuple[str | None, ...]  # the axis of each mesh dimension
    sizes: dict[str, int]  # of each axis
    operands: dict[str, Placed]
    results: list[tuple[Placed, torch.Size, tuple[int, ...]]]  # with their global shapes and strides


def span(size: int, cuts: Iterable[tuple[int, int]]) -> tuple[int, int]:
    """What is left of an axis after each (index, count) has taken its chunk, as Shard does."""
    start, stop = 0, size
    for index, count in cuts:
        step = (stop - start + count - 1) // count
        start, stop = min(start + index * step, stop), min(start + (index + 1) * step, stop)
    return start, stop


def _axes(form: str, dims: int) -> list[str]:
    if form.endswith("~"):
        return list(form[:-1].ljust(dims, "_")[:dims])
    named = form.removeprefix("*")
    leading = [f"*{i}" if form.startswith("*") else "_" for i in range(dims - len(named), 0, -1)]
    return [*leading, *named[max(len(named) - dims, 0) :]]


def _bytes_moved(t: Tensor, current: Placement, wanted: Placement) -> int:
    """Roughly, and twice over. Taking a shard of what a rank already has is free."""
    if current == wanted or current.is_replicate():
        return 0
    return t.numel() * t.element_size() * (1 + current.is_partial()) * (2 if wanted.is_replicate() else 1)


class _Options:
    """The ways to split one call by one rule."""

    def __init__(self, rule: Rule, tensors: Mapping[str, Tensor], current: Mapping[str, Placements]) -> None:
        self.rule, self.tensors, self.current = rule, tensors, current
        self.axes = {name: _axes(rule.forms.get(name, ""), t.dim()) for name, t in tensors.items()}
        self.sizes: dict[str, list[int]] = {}
        for name in filter(tensors.__contains__, rule.forms):
            for axis, size in zip(self.axes[name], tensors[name].shape, strict=True):
                self.sizes.setdefault(axis, []).append(size)
        self.sizes = {axis: [n for n in sizes if n != 1] or [1] for axis, sizes in self.sizes.items() if axis != "_"}
        for name, t in tensors.items():
            pairs = zip(self.axes[name], t.shape, strict=True)
            self.axes[name] = ["_" if a != "_" and n == 1 and self.sizes[a][0] != 1 else a for a, n in pairs]

    def candidates(self, mesh_dim: int) -> list[str | None]:
        """An axis is split only if some operand already is."""
        here = {name: placements[mesh_dim] for name, placements in self.current.items()}
        found = [self.axes[name][p.dim] for name, p in here.items() if type(p) is Shard]
        if not found and self.rule.linear and all(here[name] == Partial() for name in self.rule.linear):
            found = [_TERMS]
        return [*dict.fromkeys(axis for axis in found if axis != "_"), None]

    def allows(self, split: Sequence[str | None], mesh: Sequence[int]) -> bool:
        for axis in self.sizes.keys() & split:
            (first, *others), fits = self.sizes[axis], self.rule.fits.get(axis)
            others = [size for size in others if size != first]
            counts = [count for count, chosen in zip(mesh, split, strict=True) if chosen == axis]
            for place in itertools.product(*map(range, counts)) if fits or others else ():
                start, stop = span(first, cuts := list(zip(place, counts, strict=True)))
                if fits and not fits(start, stop):
                    return False
                if any([first * end for end in span(size, cuts)] != [size * start, size * stop] for size in others):
                    return False
        return True

    def operand(self, name: str, split: Sequence[str | None]) -> Placed:
        rule = self.rule

        def place(axis: str | None) -> tuple[Placement, Placement]:
            if axis is None:
                return Replicate(), Replicate()
            if axis in self.axes[name]:
                return (Shard(self.axes[name].index(axis)),) * 2
            summed = axis == _TERMS or not (axis.startswith("*") or axis in "".join(rule.results))
            is_term = (summed and name == rule.addend) or (axis == _TERMS and name in rule.linear)
            return (Partial(), Replicate()) if is_term else (Replicate(), Partial())

        return Placed(*zip(*map(place, split), strict=True))

    def result(self, form: str, like: Tensor, split: Sequence[str | None]) -> Placed:
        axes = _axes(form, like.dim())
        value = tuple(Replicate() if a is None else Shard(axes.index(a)) if a in axes else Partial() for a in split)
        return Placed(value, tuple(Replicate() if p.is_partial() else p for p in value))


def cheapest(
    rules: Iterable[Rule],
    tensors: Mapping[str, Tensor],
    current: Mapping[str, Placements],
    written: Sequence[str],
    results: Sequence[Tensor],
    mesh: Sequence[int],
) -> Plan | None:
    """The valid plan that moves the fewest bytes. There is none only if a written tensor would have to move."""

    def plans() -> Iterator[Plan]:
        for rule in rules:
            options = _Options(rule, tensors, current)
            for split in itertools.product(*map(options.candidates, range(len(mesh)))):
                operands = {name: options.operand(name, split) for name in tensors}
                # Each rank would write values of its own into a replicated tensor.
                diverges = any(p.is_partial() for name in written for p in operands[name].gradient)
                if diverges or any(operands[name].value != current[name] for name in written):
                    continue
                if options.allows(split, mesh):
                    pairs = zip(rule.results, results, strict=True)
                    placed = [(options.result(form, t, split), t.shape, t.stride()) for form, t in pairs]
                    yield Plan(rule, split, {axis: sizes[0] for axis, sizes in options.sizes.items()}, operands, placed)

    def cost(plan: Plan) -> int:
        moves = (
            (name, *pair) for name in tensors for pair in zip(current[name], plan.operands[name].value, strict=True)
        )
        return sum(_bytes_moved(tensors[name], before, after) for name, before, after in moves)

    return min(plans(), key=cost, default=None)
