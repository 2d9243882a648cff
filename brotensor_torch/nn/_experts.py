"""Reads a layer of transformers' experts interface as the arguments of `moe_experts`."""

import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._code.evaluate import SELF, ClassEvaluator
from .._code.smooth import agree, attempt, is_smooth, members_in, probing, stand_in
from .._code.source import Unreadable
from .._code.terms import Term, is_a, terms_in
from .._runtime.torch_private import constant_when_compiled
from ._plain import activation_of

# The interface's methods. tests/end_to_end/test_private_names.py holds them against transformers.
GATE, POST_NORM = "_apply_gate", "_apply_post_expert_norm"
_QUICK_GELUS_ALPHA = 1.702


def is_experts(layer: Module) -> bool:
    return vars(layer).keys() >= {"has_gate", "has_bias", "is_transposed"} and hasattr(layer, GATE)


def stack_names(layer: Any) -> tuple[str, str]:
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


class Gate(NamedTuple):
    """As `moe_experts` takes it."""

    activation: str
    gating: str = "none"
    limit: float | None = None
    up_offset: float = 0.0


# A gate's gating and offset, and the names of the attributes that hold its activation, its limit and its alpha.
_Form = tuple[str, float, str | None, str | None, str | None]


@functools.cache
def _read_gate(kind: Any, method: Any) -> _Form | None:
    try:
        graph = ClassEvaluator(kind).evaluate(method, SELF, Term("input", 0))
    except Unreadable:
        return None
    members = members_in(graph)
    act, limit, alpha = (next((name for name in members if part in name), None) for part in ("act", "limit", "alpha"))
    bounds = {bound for term in terms_in(graph) if is_a(term, "clamp") for bound in term.args[1:]}
    if not is_smooth(graph, ("clamp", "call")) or bounds - {
        None,
        Term("member", limit),
        Term("neg", Term("member", limit)),
    }:
        return None
    with probing() as draw:
        z, layer = 2 * draw(5, 24), stand_in(kind, **{act or "": F.softplus, limit or "": 0.8, alpha or "": 0.6})
        for gating, offset in itertools.product(("halves", "interleaved"), (0.0, 1.0)):
            gate, up = z.chunk(2, -1) if gating == "halves" else (z[:, ::2], z[:, 1::2])
            gate, up = (gate.clamp(max=0.8), up.clamp(-0.8, 0.8)) if limit else (gate, up)
            activated = F.softplus(gate) if act else gate * torch.sigmoid(gate * (0.6 if alpha else 1))
            if agree(attempt(method, layer, z), activated * (up + offset)):
                return gating, offset, act, limit, alpha
    return None


@constant_when_compiled
def _form_of(kind: Any, method: Any) -> _Form | None:
    return _read_gate(kind, method)


def gate_of(layer: Any, read: Callable[[str], Any] | None = None) -> Gate | None:
    """None if `moe_experts` has no such gate. `read` gives the layer's attributes."""
    read = read or functools.partial(getattr, layer)
    if getattr(layer, "has_post_expert_norm", False) or GATE in layer.__dict__:
        return None
    if not read("has_gate"):
        name = activation_of(read("act_fn"))
        return Gate(name) if name else None
    if (form := _form_of(type(layer), getattr(type(layer), GATE))) is None:
        return None
    gating, offset, act, limit, alpha = form
    if act:
        name = activation_of(read(act))
    else:
        name = {1: "silu", _QUICK_GELUS_ALPHA: "quick_gelu"}.get(read(alpha) if alpha else 1)
    bound = read(limit) if limit else None
    if name is None or name == "relu2" or (limit and not (isinstance(bound, int | float) and bound >= 0)):
        return None
    return Gate(name, gating, bound, offset)


class Stack(NamedTuple):
    """The experts' matrices for one product, `[E, out, in]`."""

    weight: Tensor
    qtype: str
    scales: Tensor | None
    bias: Tensor | None


def stack_of(layer: Any, name: str) -> Stack:
    held, bias = getattr(layer, name), getattr(layer, f"{name}_bias") if layer.has_bias else None
    if isinstance(held, Tensor):
        return Stack(held.mT if layer.is_transposed else held, "float", None, bias)
    scales = None if held.scales is None else held.scales.unflatten(0, (held.count, -1))
    return Stack(held.packed.unflatten(0, (held.count, -1)), held.qtype, scales, bias)


def operands_of(layer: Any, gate: Gate) -> tuple[Any, ...]:
    """The arguments of `moe_experts` that follow the routing weights."""
    up, down = (stack_of(layer, name) for name in stack_names(layer))
    packing = up.qtype, down.qtype, up.scales, down.scales, layer.__dict__.get("int8_activations", False)
    return up.weight, down.weight, up.bias, down.bias, *gate, *packing
