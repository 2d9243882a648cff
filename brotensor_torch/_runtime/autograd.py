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

    needed: frozenset[str]  # the arguments that need a gradient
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
        if (t := arguments[name]) is not None and t.requires_grad:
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
    """A function of `(run, arguments)`, which calls `run()` for the op's results and gives them a backward."""
    schema, tensors = schema_of(op), tensor_arguments(op)
    options = [name for name in defaults_of(op) if name not in tensors]
    saves = tensors if rule.saves == "inputs" else rule.saves
    result_names = (*rule.results, *rule.extras)
    # A list of tensors is the only argument with a gradient, or the only result.
    takes_list = any(str(a.type) == "List[Tensor]" for a in schema.arguments)
    returns_list = str(schema.returns[0].type) == "List[Tensor]"

    def forward(ctx: Any, run: Callable[[], Any], arguments: dict[str, Any], *inputs: Any) -> Any:
        output = tuple(run()) if returns_list else run()
        results = output if isinstance(output, tuple) else (output,)

        if takes_list:
            needed, forms = frozenset(rule.of), {rule.of[0]: ([t.shape for t in inputs], inputs[0].dtype)}
        else:
            needed = frozenset(name for name, needs in zip(rule.of, ctx.needs_input_grad[2:], strict=True) if needs)
            forms = {name: (t.shape, t.dtype) for name, t in zip(rule.of, inputs, strict=True) if t is not None}
        ctx.known = {name: arguments[name] for name in options} | {"op": op, "needed": needed, "forms": forms}
        values = arguments | dict(zip(result_names, results, strict=False))
        ctx.saved_names = tuple(saves(Saved(**values | ctx.known))) if callable(saves) else saves
        ctx.save_for_backward(*[values[name] for name in ctx.saved_names])
        ctx.set_materialize_grads(rule.materialize_grads)
        if rule.extras:
            ctx.mark_non_differentiable(*results[-len(rule.extras) :])
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        grads = grads[: len(grads) - len(rule.extras)]
        if all(grad is None for grad in grads):
            return (None,) * len(ctx.needs_input_grad)
        saved = Saved(**ctx.known, **dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True)))
        found = rule.function(saved, *grads)
        if not isinstance(found, dict):
            return (None, None, *found) if takes_list else (None, None, found)
        return None, None, *[found[name] if name in saved.needed else None for name in rule.of]

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(schema.name.replace("::", "_") + "_", (torch.autograd.Function,), members)

    def record(run: Callable[[], Any], arguments: dict[str, Any]) -> Any:
        inputs = arguments[rule.of[0]] if takes_list else [arguments[name] for name in rule.of]
        output = function.apply(run, arguments, *inputs)
        return list(output) if returns_list else output

    return record


def register(record: Record) -> None:
    op, rule = record.op, record.gradient
    if not isinstance(rule, Backward | Through):
        return
    defaults, below = defaults_of(op), below_autograd(op)
    assert set(rule.of) <= set(tensor_arguments(op)), record.name
    constants = [name for name in tensor_arguments(op) if name not in rule.of]
    recorder = _recorder(op, rule) if isinstance(rule, Backward) else lambda run, arguments: rule.forward(**arguments)

    def kernel(keys: DispatchKeySet, *args: Any, **kwargs: Any) -> Any:
        # No backward meets a DTensor: it runs on each rank's shards instead.
        if holds_dtensor(args):
            return call_sharded(op, args, kwargs)
        # The gate has seen to this, except on a device that it does not know.
        if not (torch.is_grad_enabled() and any_requires_grad(*args)):
            return below(keys, args, kwargs)
        arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        refuse_gradients(op, arguments, constants)
        return recorder(lambda: below(keys, args, kwargs), arguments)

    FRAGMENT.impl(op, kernel, "Autograd", with_keyset=True)
