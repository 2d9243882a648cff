"""The gradient of an op that a user has defined.

torch.compile would trace the user's backward once, with no guard on what it reads, and keep that graph on disk through
any edit. So a compiled graph holds one op instead, which calls the backward as it runs.
"""

import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import refuse_gradients
from ..._runtime.compile_cache import mark_compiler_caches
from ..._runtime.library import ops
from ..._runtime.torch_private import allow_autograd, is_fake, is_traceable_wrapper_subclass
from ..gradients import summed_to

SAVED = {"inputs": ("a", "b"), "output": ("output",), "none": (), "a": ("a",), "b": ("b",)}

# An input's shape and dtype.
_Form = tuple[Sequence[int], torch.dtype]

_THIS_PROCESS = uuid.uuid4().hex
_gradients: dict[str, "UserGradient"] = {}


@dataclass(frozen=True)
class UserGradient:
    """The fields are those of `BinaryOpConfig`."""

    op: str
    backward: Callable[[Any, Tensor], tuple[Tensor | None, Tensor | None]] | None
    save_for_backward: str
    setup_context: Callable[[Any, tuple[Tensor, Tensor], Tensor], None] | None

    @property
    def saved_names(self) -> tuple[str, ...]:
        """In a compiled graph `setup_context` runs just before the backward, so all that it could save is kept."""
        return ("a", "b", "output") if self.setup_context else SAVED[self.save_for_backward]

    def register(self, definition: Any) -> None:
        _gradients[self.op] = self
        definition.register_autograd(self._differentiate, setup_context=self._save)
        mark_compiler_caches(f"{self.op} saves", self.saved_names if self.backward else None)

    def _save(self, ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        a, b = inputs
        if self.backward is None:
            refuse_gradients(getattr(ops, self.op).default, {"a": a, "b": b}, "ab")
        ctx._input_forms = (a.shape, a.dtype), (b.shape, b.dtype)
        ctx._deferred = is_fake(output)
        if ctx._deferred and is_traceable_wrapper_subclass(output):
            # A DTensor cannot pass through our op. Its backward is traced, into a graph that no other process finds.
            ctx._deferred = False
            mark_compiler_caches("process", _THIS_PROCESS)
        if self.setup_context and not ctx._deferred:
            self.setup_context(ctx, inputs, output)
        else:
            ctx.save_for_backward(*map({"a": a, "b": b, "output": output}.get, self.saved_names))

    def _differentiate(self, ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not ctx._deferred:
            return self.run(ctx, grad, ctx._input_forms)
        (form_a, form_b), needs = ctx._input_forms, ctx.needs_input_grad
        found = iter(torch.ops._brotensor.user_backward(self.op, grad, ctx.saved_tensors, *form_a, *form_b, needs))
        return tuple(next(found) if needed else None for needed in needs)

    def run(self, ctx: Any, grad: Tensor, forms: Sequence[_Form]) -> tuple[Tensor | None, ...]:
        """Calls the user's backward, checks what it returns, and sums that to the inputs' shapes."""
        assert self.backward
        grads = self.backward(ctx, grad)
        wish = f"brotensor::{self.op}: backward must return a pair, each None or of shape {list(grad.shape)}, got"
        if not (isinstance(grads, tuple | list) and len(grads) == 2):
            found = f"{len(grads)} values" if isinstance(grads, tuple | list) else type(grads).__name__
            raise RuntimeError(f"{wish} {found}")
        for name, g in zip("ab", grads, strict=True):
            if g is not None and not (isinstance(g, Tensor) and g.shape == grad.shape):
                raise RuntimeError(f"{wish} {list(g.shape) if isinstance(g, Tensor) else g} for {name}")
        wanted = zip(grads, forms, ctx.needs_input_grad, strict=True)
        return tuple(summed_to(g, *form) if needed and g is not None else None for g, form, needed in wanted)


class _Context(torch.autograd.function.FunctionCtx):
    """Stands in for autograd's, when a compiled graph runs."""

    def __init__(self, saved: Sequence[Tensor], needs_input_grad: Sequence[bool]) -> None:
        self.save_for_backward(*saved)
        self.needs_input_grad = tuple(needs_input_grad)

    @property
    def saved_tensors(self) -> tuple[Tensor, ...]:
        return self.to_save


def _empty_gradients(op: str, grad: Tensor, saved: list[Tensor], *rest: Any) -> list[Tensor]:
    shape_a, dtype_a, shape_b, dtype_b, needs = rest
    forms = zip((shape_a, shape_b), (dtype_a, dtype_b), needs, strict=True)
    return [grad.new_empty(shape, dtype=dtype) for shape, dtype, needed in forms if needed]


def _user_backward(op: str, grad: Tensor, saved: list[Tensor], *rest: Any) -> list[Tensor]:
    shape_a, dtype_a, shape_b, dtype_b, needs = rest
    gradient, ctx = _gradients[op], _Context(saved, needs)
    with allow_autograd(), torch.no_grad():  # a backward may use autograd
        if gradient.setup_context:
            a, b, output = saved
            ctx.save_for_backward()
            inputs = a.detach().requires_grad_(needs[0]), b.detach().requires_grad_(needs[1])
            gradient.setup_context(ctx, inputs, output)
        grads = gradient.run(ctx, grad, [(torch.Size(shape_a), dtype_a), (torch.Size(shape_b), dtype_b)])
        wanted = [g for g, needed in zip(grads, needs, strict=True) if needed]
        results = _empty_gradients(op, grad, saved, *rest)
        return [result.zero_() if g is None else result.copy_(g) for result, g in zip(results, wanted, strict=True)]


_internal = torch.library.Library("_brotensor", "FRAGMENT")
_internal.define(
    "user_backward(str op, Tensor grad, Tensor[] saved, SymInt[] shape_a, ScalarType dtype_a, SymInt[] shape_b, "
    "ScalarType dtype_b, bool[] needs) -> Tensor[]"
)
_internal.impl("user_backward", _user_backward, "CompositeExplicitAutograd")
_internal.impl("user_backward", _empty_gradients, "Meta")
