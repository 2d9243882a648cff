"""Recognises the functions that apply rotary position embeddings, by what they compute."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from .._code.evaluate import Evaluator
from .._code.smooth import agree, attempt, is_smooth, probing
from .._code.source import Unreadable, undecorated
from .._code.terms import Term
from .._runtime.library import ops
from .._runtime.torch_private import version_of
from ._calls import has_values, mixes_float64, suits_us
from ._swap import Swap, globals_used, recogniser

_ROPE_APPLY = ops.rope_apply.default
# By table: its version and layout when it was last checked, and whether it then had each angle twice.
_CHECKED = WeakIdKeyDictionary()


def pairs_of(table: Tensor, interleaved: bool) -> Tensor | None:
    """One column for each pair, from a table that has one for each feature. None unless the two of each pair agree.

    Every layer is given the same table, so it is checked once.
    """
    half = table.shape[-1] // 2
    first = table[..., ::2] if interleaved else table[..., :half]
    state = None if table.is_inference() else version_of(table), interleaved
    checked = _CHECKED.get(table)
    if checked is None or checked[0] != state:
        second = table[..., 1::2] if interleaved else table[..., half:]
        checked = _CHECKED[table] = state, torch.equal(first, second)
    return first if checked[1] else None


class RotaryForm(NamedTuple):
    """Of `function(*rotated, cos, sin, ...)`.

    Attributes:
        count_rotated: how many tensors it rotates.
        interleaved: as in `rope_apply`.
        columns: its tables have one for each "feature", one for each "pair", or those in their "first half".
        partial: it also takes tables that are too narrow for all of a head.
        head_axis: where the heads stand, before the tokens (1) or after them (-2).
        axis_name: the parameter that can say otherwise, if any.
    """

    count_rotated: int
    interleaved: bool
    columns: str
    partial: bool
    head_axis: int
    axis_name: str | None

    def tables(self, cos: Tensor, sin: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
        """As `rope_apply` takes them, for heads of this size. It gives them no gradient."""
        width = cos.shape[-1] * (2 if self.columns == "pair" else 1)
        fits = cos.shape == sin.shape and width % 2 == 0 and (width == size or (self.partial and width < size))
        if not fits or cos.requires_grad or sin.requires_grad or not suits_us(cos, sin):
            return None
        if self.columns != "feature":
            return cos[..., : width // 2], sin[..., : width // 2]
        if not has_values(cos):
            return None
        cosines, sines = pairs_of(cos, self.interleaved), pairs_of(sin, self.interleaved)
        return None if cosines is None or sines is None else (cosines, sines)


def _expected(form: RotaryForm, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """On `[B, L, H, D]`, from tables with a column for each pair."""
    pairs = cos.shape[-1]
    first, second = (
        (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        if form.interleaved
        else (slice(pairs), slice(pairs, 2 * pairs))
    )
    y, cos, sin = x.clone(), cos[:, :, None], sin[:, :, None]
    y[..., first] = x[..., first] * cos - x[..., second] * sin
    y[..., second] = x[..., first] * sin + x[..., second] * cos
    return y


def _computes(function: Any, form: RotaryForm, pairs: int) -> bool:
    with probing() as draw:
        inputs, tables = [draw(2, 5, heads, 12) for heads in (4, 7)[: form.count_rotated]], draw(2, 2, 5, pairs)
        expected = [_expected(form, x, *tables) for x in inputs]
        if form.columns == "first half":
            tables = torch.cat([tables, draw(*tables.shape)], -1)
        elif form.columns == "feature":
            tables = tables.repeat_interleave(2, -1) if form.interleaved else tables.repeat(1, 1, 1, 2)
        if form.head_axis == 1:
            inputs, expected = ([t.transpose(1, 2) for t in each] for each in (inputs, expected))
        found = attempt(function, *inputs, *tables, **{form.axis_name: form.head_axis} if form.axis_name else {})
        found = found if isinstance(found, tuple) else (found,)
        return len(found) == len(expected) and all(map(agree, found, expected))


@functools.cache
def rotary_form(function: Any) -> RotaryForm | None:
    try:
        parameters = inspect.signature(undecorated(function)).parameters
        count = list(parameters).index("cos")
        graph = Evaluator().evaluate(function, *(Term("input", i) for i in range(count + 2)))
    except (Unreadable, ValueError):
        return None
    if count not in (1, 2) or not is_smooth(graph):
        return None
    axis_name = "unsqueeze_dim" if "unsqueeze_dim" in parameters else None
    axes = [parameters[axis_name].default] if axis_name else [1, -2]
    for interleaved, columns, axis in itertools.product((False, True), ("first half", "feature", "pair"), axes):
        form = RotaryForm(count, interleaved, columns, False, axis, axis_name)
        if axis in (1, 2, -2) and _computes(function, form, 6):
            if axis_name and not _computes(function, form._replace(head_axis=2 if axis == 1 else 1), 6):
                form = form._replace(axis_name=None)
            return form._replace(partial=_computes(function, form, 4))
    return None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, form: RotaryForm, heads_first: bool) -> Tensor:
    if x.dim() == 3:
        return _ROPE_APPLY(x[None], cos, sin, form.interleaved)[0]
    if heads_first:
        return _ROPE_APPLY(x.transpose(1, 2), cos, sin, form.interleaved).transpose(1, 2)
    return _ROPE_APPLY(x, cos, sin, form.interleaved)


def _fits(x: Tensor, table: Tensor, heads_first: bool) -> bool:
    if not suits_us(x) or x.dim() != table.dim() + 1 or x.dim() not in (3, 4):
        return False
    return table.shape[-2] == x.shape[2 if heads_first else -3] and (x.dim() == 3 or table.shape[0] in (1, x.shape[0]))


@functools.cache
def on_our_op(original: Any) -> Any:
    """For a function that has a `rotary_form`."""
    form: Any = rotary_form(original)
    count = form.count_rotated

    def rotate(*args: Any, **kwargs: Any) -> Any:
        axis = kwargs.get(form.axis_name, form.head_axis)
        if len(args) != count + 2 or len(kwargs) > (form.axis_name in kwargs) or axis not in (1, 2, -2):
            return original(*args, **kwargs)
        *inputs, cos, sin = args
        heads_first, size = axis == 1 and cos.dim() == 3, inputs[0].shape[-1]
        fits = all(_fits(x, cos, heads_first) and x.shape[-1] == size for x in inputs)
        if not fits or mixes_float64(*args) or (tables := form.tables(cos, sin, size)) is None:
            return original(*args, **kwargs)
        cos, sin = tables
        rotated = tuple(_rotate(x, cos, sin, form, heads_first) for x in inputs)
        return rotated if count == 2 else rotated[0]

    return rotate


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    functions = {name: value for name, value in globals_used(kind).items() if inspect.isfunction(value)}
    if calls := {name: on_our_op for name, function in functions.items() if rotary_form(function)}:
        yield Swap("rope_apply", calls=calls)
