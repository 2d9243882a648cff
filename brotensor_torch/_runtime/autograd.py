"""Records gradients. Every op's goes through the one kernel that `register` makes from its record.

The C++ gate stands in front of that kernel, and calls it only when a gradient is wanted.
`torch.library.register_autograd` would reread the schema for each argument of each call, which for attention takes
far longer than a small kernel.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from .dtensor import call_sharded, holds_dtensor
from .library import FRAGMENT, defaults_of, qualified_name, tensor_arguments
from .records import Backward, Call, Record, Through
from .reference import reference_of
from .torch_private import DispatchKeySet, OpOverload, any_requires_grad, below_autograd, disable_autocast, schema_of

# The gradient of each argument, by name.
Grads = dict[str, Tensor | None]


class Saved(Call):
    """What a backward knows of its call: the arguments that are not tensors, and the tensors that it asked to save."""

    needed: set[str]  # the arguments that need a gradient
    forms: dict[str, Any]  # the shape and dtype of each that can have one

    def needs(self, *names: str) -> bool:
        """Whether any of these arguments needs a gradient."""
        return not self.needed.isdisjoint(names)

    def shape_of(self, name: str) -> Any:
        """For a list of tensors, a list of shapes."""
        return self.forms[name][0]

    def dtype_of(self, name: str) -> torch.dtype:
        return self.forms[name][1]


def refuse_gradients(op: OpOverload, arguments: dict[str, Any], names: Iterable[str]) -> None:
    """These arguments have no gradient, so asking for one must not give zeros."""
    for name in names:
        if any_requires_grad(arguments[name]):
            raise NotImplementedError(
                f"{qualified_name(op)}: {name} requires a gradient, but this op has none for it; detach it"
            )


def differentiate(function: Callable[..., Any], saved: Saved, grads: Sequence[Tensor | None]) -> Grads:
    """Autograd's gradients of a function that computes the op. `grads` has an entry for each of its first results."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), disable_autocast():
        arguments = dict(zip(defaults_of(saved.op), saved.arguments(), strict=True))
        # A view for each argument keeps the gradients apart where one derives from another, or is another.
        inputs = {name: t.view_as(t) for name, t in arguments.items() if saved.needs(name)}
        results = function(*(arguments | inputs).values())
        pairs = zip(results if isinstance(results, tuple) else (results,), grads, strict=False)
        used = [(result, grad) for result, grad in pairs if grad is not None and result.requires_grad]
        if not used:
            return dict.fromkeys(inputs)
        outputs, upstream = zip(*used, strict=True)
        found = torch.autograd.grad(
            outputs, list(inputs.values()), upstream, create_graph=create_graph, materialize_grads=True
        )
    return dict(zip(inputs, found, strict=True))


def differentiate_reference(saved: Saved, *grads: Tensor | None) -> Grads:
    """The backward under `create_graph=True`, for an op that saves its inputs and whose backward op has no gradient."""
    return differentiate(reference_of(saved.op.name()), saved, grads)


def _recorder(op: OpOverload, rule: Backward) -> Callable[..., Any]:
    """A function of `(keys, args, kwargs, arguments by name)`, which runs the op and gives its results a backward.

    This runs for every call in training, so it keeps to loops and built-ins, which cost less than comprehensions.
    """
    schema, tensors, below = schema_of(op), tensor_arguments(op), below_autograd(op)
    input_names, result_names, extras = rule.of, (*rule.results, *rule.extras), len(rule.extras)
    options = [name for name in defaults_of(op) if name not in tensors]
    saves = tensors if rule.saves == "inputs" else rule.saves
    # A list of tensors is the only argument with a gradient, or the only result.
    takes_list = any(str(a.type) == "List[Tensor]" for a in schema.arguments)
    returns_list = str(schema.returns[0].type) == "List[Tensor]"

    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> Any:
        keys, args, kwargs, values = call
        output = tuple(below(keys, args, kwargs)) if returns_list else below(keys, args, kwargs)
        if type(output) is tuple:
            values.update(zip(result_names, output))  # noqa: B905
            if extras:
                ctx.mark_non_differentiable(*output[-extras:])
        else:
            values[result_names[0]] = output

        needed: set[str] = set()
        forms: dict[str, Any] = {}
        if takes_list:
            needed.add(input_names[0])
            forms[input_names[0]] = [t.shape for t in inputs], inputs[0].dtype
        else:
            for name in input_names:
                if (t := values[name]) is not None:
                    forms[name] = t.shape, t.dtype
                    if t.requires_grad:
                        needed.add(name)
        known = {"op": op, "needed": needed, "forms": forms}
        for name in options:
            known[name] = values[name]

        saved_names = saves(Saved(**values, needed=needed)) if callable(saves) else saves
        if saved_names:
            ctx.save_for_backward(*map(values.__getitem__, saved_names))
        ctx.known, ctx.saved_names = known, saved_names
        if not rule.materialize_grads:
            ctx.set_materialize_grads(False)
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if extras:
            grads = grads[:-extras]
        if grads[0] is None and all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        saved = Saved(**ctx.known)
        vars(saved).update(zip(ctx.saved_names, ctx.saved_tensors))  # noqa: B905
        found = rule.function(saved, *grads)
        if type(found) is not dict:
            return (None, *found) if takes_list else (None, found)
        ordered: list[Tensor | None] = [None]  # for `call`
        for name in input_names:
            ordered.append(found[name] if name in saved.needed else None)
        return tuple(ordered)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(schema.name.replace("::", "_") + "_", (torch.autograd.Function,), members)

    def record(*call: Any) -> Any:
        arguments = call[-1]
        output = function.apply(call, *(arguments[input_names[0]] if takes_list else map(arguments.get, input_names)))
        return list(output) if returns_list else output

    return record


def register(record: Record) -> None:
    op, rule = record.op, record.gradient
    if not isinstance(rule, Backward | Through):
        return
    defaults, below = defaults_of(op), below_autograd(op)
    assert set(rule.of) <= set(tensor_arguments(op)), record.name
    constants = [name for name in tensor_arguments(op) if name not in rule.of]
    recorder = _recorder(op, rule) if isinstance(rule, Backward) else rule.forward

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # No backward meets a DTensor: it runs on each rank's shards instead.
        if holds_dtensor(args):
            return call_sharded(op, args, kwargs)
        # The gate has seen to this, except on a device that it does not know.
        if not (torch.is_grad_enabled() and any_requires_grad(*args)):
            return below(keys, args, kwargs)
        arguments = defaults.copy()
        arguments.update(zip(defaults, args), **kwargs)  # noqa: B905
        if constants:
            refuse_gradients(op, arguments, constants)
        return recorder(**arguments) if isinstance(rule, Through) else recorder(keys, args, kwargs, arguments)

    FRAGMENT.impl(op, kernel, "Autograd", with_keyset=True)
