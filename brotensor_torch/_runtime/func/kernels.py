"""Keeps an op's kernels under `grad` and `vmap`.

The backward runs the op again under ordinary autograd, so it is a function of the op's arguments alone. Its own
derivative, and any in forward mode, is then simply the reference's.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from ..records import Record
from ..torch_private import disable_autocast, in_forward_mode, tree_flatten, tree_leaves, tree_unflatten
from .plain import by_reference, promised_for

Tensors = tuple[Tensor, ...]


class _Task:
    """A function from tensors to tensors.

    Attributes:
        run: computes it by kernels, on plain tensors. None if there are none.
        exact: computes it in plain PyTorch.
        rows: the places of the inputs whose first dimension counts independent samples, as all the results' does.
        joins: that dimension is the op's only batch. Otherwise it takes any number in front of its own.
    """

    def __init__(self, run: Any, exact: Callable[..., Tensors], rows: Collection[int], joins: bool) -> None:
        self.run, self.exact, self.rows, self.joins = run, exact, rows, joins
        self.is_backward = False

    def backward(self, count: int, wanted: list[int], floating: list[int]) -> "_Task":
        """From the `count` inputs and the gradients of the floating results, to the gradients of the wanted inputs."""

        def restricted(function: Callable[..., Tensors], inputs: Tensors, *varied: Tensor) -> Tensors:
            given = dict(enumerate(inputs)) | dict(zip(wanted, varied, strict=True))
            results = function(*given.values())
            return tuple(results[i] for i in floating)

        def run(*tensors: Tensor) -> Tensors:
            inputs = tuple(t.detach() for t in tensors[:count])
            varied = [inputs[i].requires_grad_() for i in wanted]
            with torch.enable_grad():
                results = restricted(self.run, inputs, *varied)
            pairs = [
                (result, grad) for result, grad in zip(results, tensors[count:], strict=True) if result.requires_grad
            ]
            return torch.autograd.grad(
                *([pair[0] for pair in pairs], varied, [pair[1] for pair in pairs]), materialize_grads=True
            )

        def exact(*tensors: Tensor) -> Tensors:
            function = functools.partial(restricted, self.exact, tensors[:count])
            return torch.func.vjp(function, *(tensors[i] for i in wanted))[1](tensors[count:])

        rows = [*self.rows, *range(count, count + len(floating))] if {*wanted} <= {*self.rows} else []
        task = _Task(None if self.is_backward else run, exact, rows, self.joins)
        task.is_backward = True
        return task


class _OnKernels(torch.autograd.Function):
    @staticmethod
    def forward(task: _Task, *tensors: Tensor) -> Tensors:
        with disable_autocast():
            return tuple(t.view_as(t) if any(t is given for given in tensors) else t for t in task.run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensors) -> None:
        ctx.task, ctx.floating = inputs[0], [i for i, t in enumerate(output) if t.is_floating_point()]
        ctx.save_for_backward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        inputs, wanted = ctx.saved_tensors, [i for i, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        task, tensors = (
            ctx.task.backward(len(inputs), wanted, ctx.floating),
            (*inputs, *(grads[i] for i in ctx.floating)),
        )
        found = task.exact(*tensors) if task.run is None or in_forward_mode() else _OnKernels.apply(task, *tensors)
        return None, *map(dict(zip(wanted, found, strict=True)).get, range(len(inputs)))

    @staticmethod
    def vmap(info: Any, in_dims: Any, task: _Task, *tensors: Tensor) -> tuple[Tensors, Any]:
        count, dims = info.batch_size, in_dims[1:]
        if count == 0:
            results = torch.vmap(task.exact, dims)(*tensors)
        elif all(dim is None or i in task.rows for i, dim in enumerate(dims)):
            results = _all_at_once(task, count, dims, tensors)
        else:
            samples = (
                [t if dim is None else t.select(dim, i) for t, dim in zip(tensors, dims, strict=True)]
                for i in range(count)
            )
            results = tuple(
                map(torch.stack, zip(*(_OnKernels.apply(task, *sample) for sample in samples), strict=True))
            )
        return results, (0,) * len(results)


def _all_at_once(task: _Task, count: int, dims: Any, tensors: Tensors) -> Tensors:
    stacked = list(tensors)
    for i in task.rows:
        stacked[i] = tensors[i].expand(count, *tensors[i].shape) if dims[i] is None else tensors[i].movedim(dims[i], 0)
        stacked[i] = stacked[i].flatten(0, 1) if task.joins else stacked[i]
    results = _OnKernels.apply(task, *stacked)
    return tuple(t.unflatten(0, (count, len(t) // count)) for t in results) if task.joins else results


def on_kernels(record: Record, arguments: dict[str, Any], rows: Collection[str] = (), joins: bool = False) -> Any:
    """`vmap` makes one call if only the arguments named in `rows` are mapped or differentiated, else one a sample."""
    leaves, layout = tree_flatten(arguments)
    names = [name for name, value in arguments.items() for _ in tree_leaves(value)]
    places = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors = [leaves[i] for i in places]
    leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def with_tensors(given: Tensors) -> dict[str, Any]:
        return tree_unflatten(list((dict(enumerate(leaves)) | dict(zip(places, given, strict=True))).values()), layout)

    def run(*given: Tensor) -> Tensors:
        return tuple(tree_leaves(record.op(**with_tensors(given))))

    def exact(*given: Tensor) -> Tensors:
        call = with_tensors(given)
        return tuple(tree_leaves(by_reference(record, call, promised_for(record.op, call))))

    results = _OnKernels.apply(
        _Task(run, exact, [i for i, at in enumerate(places) if names[at] in rows], joins), *tensors
    )
    return results if len(results) > 1 else results[0]


# Runs an op, from its arguments by name.
Rule = Callable[[Record, dict[str, Any]], Any]


def by_rows(*rows: str) -> Rule:
    """The rule for an op that takes any dimensions in front of these arguments' own. With none, `vmap` loops."""
    return functools.partial(on_kernels, rows=rows)
