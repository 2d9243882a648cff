"""Recognises RMS norms, plain and gated, by what they compute."""

import functools
import inspect
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._code.evaluate import SELF, ClassEvaluator
from .._code.smooth import agree, attempt, is_smooth, members_in, probing, stand_in
from .._code.source import Unreadable
from .._code.terms import Term, is_a, terms_in
from .._runtime.library import ops
from ._calls import in_dtype, parameter, suits_us
from ._swap import Swap, recogniser

_RMS_NORM, _GATED_RMS_NORM = ops.rms_norm.default, ops.gated_rms_norm.default
_WIDTH, _EPS = 8, 0.3
# What a gated norm may also read, with the values at which it is tried.
_GATE_SETTINGS = {"group_size": 4, "activation": "silu"}
_DTYPES = [*itertools.product((torch.float32, torch.float16, torch.bfloat16), repeat=2), (torch.float64,) * 2]


class NormForm(NamedTuple):
    """
    Attributes:
        eps, weight: the names of those attributes. It may have no weight.
        offset: what it adds to the weight.
        gate_first: as in `gated_rms_norm`, or None if it has no gate.
        flags: attributes that must be true.
        settings: those of `_GATE_SETTINGS` that it reads.
        dtypes: the result's, by the input's and the weight's.
    """

    eps: str
    weight: str | None
    offset: float
    gate_first: bool | None
    flags: tuple[str, ...]
    settings: tuple[str, ...]
    dtypes: dict[tuple[torch.dtype, torch.dtype], torch.dtype]


def _expected(form: NormForm, x: Tensor, gate: Tensor, weight: Tensor) -> Tensor:
    size = _GATE_SETTINGS["group_size"] if "group_size" in form.settings else _WIDTH
    groups = (x * F.silu(gate) if form.gate_first else x).unflatten(-1, (-1, size))
    y = (groups * (groups.square().mean(-1, keepdim=True) + _EPS).rsqrt()).flatten(-2)
    y = y * (weight + form.offset) if form.weight else y
    return y * F.silu(gate) if form.gate_first is False else y


def _run(kind: type, form: NormForm, x: Tensor, gate: Tensor, weight: Tensor) -> Any:
    attributes = _GATE_SETTINGS | dict.fromkeys(form.flags, True) | {form.eps: _EPS, form.weight or "": weight}
    return attempt(stand_in(kind, **attributes).forward, *([x] if form.gate_first is None else [x, gate]))


def _candidates(kind: Any, gated: bool) -> Iterator[NormForm]:
    try:
        graph = ClassEvaluator(kind).evaluate(kind.forward, SELF, *(Term("input", i) for i in range(1 + gated)))
    except Unreadable:
        return
    if inspect.isabstract(kind) or not any(is_a(term, "rsqrt", "sqrt", "pow", "rms_norm") for term in terms_in(graph)):
        return
    if not is_smooth(graph, ("call", "table") if gated else (), lambda test: is_a(test, "member")):
        return
    flags = tuple(
        members_in(tuple(term.args[0] for term in terms_in(graph) if is_a(term, "if") and is_a(term.args[0], "member")))
    )
    settings = tuple(name for name in members_in(graph) if gated and name in _GATE_SETTINGS)
    others: list[Any] = [name for name in members_in(graph) if name not in flags + settings]
    roles = {1: [[*others, None]], 2: [others, others[::-1]]}.get(len(others), [])
    variants = [(0.0, True), (0.0, False)] if gated else [(0.0, None), (1.0, None)]
    for (eps, weight), (offset, gate_first) in itertools.product(roles, variants):
        yield NormForm(eps, weight, offset, gate_first, flags, settings, {})


@functools.cache
def norm_form(kind: Any) -> NormForm | None:
    for form in itertools.chain(_candidates(kind, gated=False), _candidates(kind, gated=True)):
        with probing() as draw:
            samples = [(draw(*rows, _WIDTH), draw(*rows, _WIDTH), draw(_WIDTH)) for rows in ((6,), (4, 5, 7))]
            if not all(agree(_run(kind, form, *sample), _expected(form, *sample)) for sample in samples):
                continue
            x, gate, weight = samples[0]
            for of_x, of_weight in _DTYPES:
                y = _run(kind, form, x.to(of_x), gate.to(of_x), weight.to(of_weight))
                if agree(y, _expected(form, x, gate, weight), 0.05):
                    form.dtypes[of_x, of_weight] = y.dtype
        return form
    return None


def _forward_for(form: NormForm) -> Any:
    eps_name, weight_name, offset, gate_first, flags, settings, dtypes = form
    count = 1 if gate_first is None else 2

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != count or kwargs or ((flags or settings) and _obstacle(form, self)):
            return self._unpatched_forward(*args, **kwargs)
        x, eps, weight = args[0], getattr(self, eps_name), parameter(self, weight_name) if weight_name else None
        fits = suits_us(x, weight) and isinstance(eps, float) and (weight is None or weight.shape == x.shape[-1:])
        dtype = dtypes.get((x.dtype, (x if weight is None else weight).dtype)) if fits else None
        if dtype is None or (count == 2 and not (suits_us(args[1]) and args[1].shape == x.shape)):
            return self._unpatched_forward(*args)
        if dtype != x.dtype:
            x = x.to(torch.promote_types(dtype, x.dtype))
        if count == 1:
            return in_dtype(_RMS_NORM(x, weight, eps, offset), dtype)
        groups = x.shape[-1] // self.group_size if "group_size" in settings else 1
        return in_dtype(_GATED_RMS_NORM(x, args[1], weight, eps, groups, gate_first), dtype)

    return forward


def _obstacle(form: NormForm, layer: Any) -> str | None:
    for flag in form.flags:
        if not getattr(layer, flag):
            return f"its {flag} is off"
    return "its gate is not SiLU" if "activation" in form.settings and layer.activation != "silu" else None


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    if form := norm_form(kind):
        name = "rms_norm" if form.gate_first is None else "gated_rms_norm"
        yield Swap(
            name, forward=lambda _: _forward_for(form), obstacle=functools.partial(_obstacle, form), is_whole=True
        )
