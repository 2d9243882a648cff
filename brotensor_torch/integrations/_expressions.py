"""Swaps expressions wherever they stand in a class's code: gated units, activated products, and adaptive norms.

Each becomes a call of a function here, which computes the expression as it was written unless our op can serve it.
"""

import ast
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._code.rewrite import call, member, rewritten
from .._code.source import Unreadable, undecorated
from .._ops.linear.fused_linear import GATED_UNITS
from .._runtime.library import ops
from ..nn import PackedLinear
from ..nn._packed import _PackedProduct
from ..nn._plain import activation_of, is_plain
from ._calls import ORDINARY, parameter, suits_cpu, suits_us
from ._recompute import recomputing
from ._swap import Swap, methods_of, recogniser

_UNITS: dict[str | None, Any] = {name: getattr(ops, unit).default for name, unit in GATED_UNITS.items()}
_LINEAR, _FUSED_LINEAR = ops.linear.default, ops.fused_linear.default
_EPILOGUES = "silu", "gelu", "gelu_exact", "quick_gelu", "relu"


def _are_alike(a: Any, b: Any) -> bool:
    return suits_us(a) and suits_us(b) and a.dtype == b.dtype


class _Pending(NamedTuple):
    """An activation that has not been applied yet."""

    activation: Any
    gate: Tensor


def pending(activation: Any, gate: Any) -> Any:
    """Stands for `activation(gate)` in a product. One with hooks runs now, in its turn."""
    return _Pending(activation, gate) if activation_of(activation) in _UNITS else activation(gate)


def gated(a: Any, b: Any, then: Any = None) -> Any:
    """`a * b`, or `then` of that, where one of the two came from `pending`."""
    if isinstance(a, _Pending) or isinstance(b, _Pending):
        (activation, gate), up = (a, b) if isinstance(a, _Pending) else (b, a)
        if _are_alike(gate, up) and gate.shape == up.shape:
            unit = _UNITS[activation_of(activation)]
            return unit(gate, up) if then is None else recomputing(then, unit, gate, up)
        a, b = activation(gate), up
    return a * b if then is None else then(a * b)


def product_with_epilogue(name: str | None, linear: Any, x: Any) -> Tensor | None:
    """None if no op of ours serves the call. A backward would need the product itself, so this is for inference."""
    if name not in _EPILOGUES or torch.is_grad_enabled() or torch.is_autocast_enabled("cpu") or not suits_cpu(x):
        return None
    if not isinstance(linear, torch.nn.Linear):
        return None
    if is_plain(linear):
        weight, bias = parameter(linear, "weight"), parameter(linear, "bias")
        return (
            _LINEAR(x, weight, bias, name)
            if suits_cpu(x, weight) and (bias is None or type(bias) in ORDINARY)
            else None
        )
    if (
        type(linear) is PackedLinear
        and is_plain(linear, _PackedProduct)
        and type(linear.packed) is Tensor
        and x.dtype != torch.float64
    ):
        weights = [linear.packed], linear.qtype, [linear.scales], [linear.bias]
        return _FUSED_LINEAR(x, *weights, activation=name, int8_activations=linear.int8_activations)
    return None


def activated_product(activation: Any, linear: Any, x: Any) -> Any:
    """`activation(linear(x))`."""
    found = product_with_epilogue(activation_of(activation), linear, x)
    return activation(linear(x)) if found is None else found


def _are_per_sample(x: Any, scale: Any, shift: Any) -> bool:
    if not (_are_alike(x, scale) and _are_alike(x, shift) and x.dim() == 3):
        return False
    return scale.shape == shift.shape == (x.shape[0], 1, x.shape[2])


def modulated(x: Any, scale: Any, shift: Any) -> Any:
    """`x * (1 + scale) + shift`."""
    if _are_per_sample(x, scale, shift):
        return ops.modulate.default(x, scale[:, 0], shift[:, 0])
    return x * (1 + scale) + shift


def modulated_norm(norm: Any, x: Any, scale: Any, shift: Any) -> Any:
    """`norm(x) * (1 + scale) + shift`. For one sample, those two are a layer norm's weight and bias."""
    is_bare = isinstance(norm, torch.nn.LayerNorm) and is_plain(norm, torch.nn.LayerNorm) and norm.weight is None
    if is_bare and _are_per_sample(x, scale, shift) and x.shape[0] == 1 and x.shape[2:] == norm.normalized_shape:
        return ops.layer_norm.default(x, 1 + scale[0, 0], shift[0, 0], norm.eps)
    return modulated(norm(x), scale, shift)


def gated_residual(residual: Any, a: Any, b: Any) -> Any:
    """`residual + a * b`, in one of ATen's kernels."""
    return torch.addcmul(residual, a, b) if _are_alike(residual, a) and _are_alike(a, b) else residual + a * b


_HELPERS = pending, gated, activated_product, modulated, modulated_norm, gated_residual
_CALLS = {f"brotensor_{each.__name__}": functools.partial(lambda ours, _: ours, each) for each in _HELPERS}


def _activation_obstacle(name: str | None, known: Any, layer: Any) -> str | None:
    activation = getattr(layer, name, None) if name else torch.nn.functional.silu
    if activation_of(activation) in known:
        return None
    if isinstance(activation, torch.nn.Module) and not is_plain(activation, type(activation)):
        return "its activation has hooks or a forward of its own"
    return f"we have no gated unit for {type(activation).__name__}"


def _product_obstacle(activation: str, linear: str, layer: Any) -> str | None:
    child = getattr(layer, linear, None)
    if not isinstance(child, torch.nn.Linear) or not (is_plain(child) or type(child) is PackedLinear):
        return f"its {linear} is not a plain Linear"
    return "we cannot fuse its activation" if _activation_obstacle(activation, _EPILOGUES, layer) else None


def _applied(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """`f(x)` as f and x."""
    match node:
        case ast.Call(function, [argument], []) if not isinstance(argument, ast.Starred):
            return function, argument
    return None


def _activated(node: ast.AST) -> tuple[ast.expr, ast.expr] | None:
    """The same, if f is named like an activation. What it is, each call finds out."""
    found = _applied(node)
    is_named = found and re.fullmatch(r"self\.\w*(act\w*|lu)|(F|(torch\.)?nn\.functional)\.silu", ast.unparse(found[0]))
    return found if is_named else None


class _Sites:
    """A rule for `rewritten`, which notes a swap for each expression that it replaces."""

    def __init__(self) -> None:
        self.swaps: dict[tuple[Any, ...], dict[str, Any]] = {}

    def __call__(self, node: ast.expr) -> ast.expr | None:
        return self._gated(node) or self._product(node) or self._adaptive(node)

    def _gated(self, node: ast.expr) -> ast.expr | None:
        then = []
        if (outer := _applied(node)) and member(outer[0]):
            then, node = [outer[0]], outer[1]
        match node:
            case ast.BinOp(left, ast.Mult(), right) if found := _activated(left) or _activated(right):
                name, gate = member(found[0]), call("brotensor_pending", *found)
                obstacle = functools.partial(_activation_obstacle, name, _UNITS)
                self.swaps["a gated unit", name] = {"obstacle": obstacle, "absorbs": (name,) if name else ()}
                return call("brotensor_gated", *((gate, right) if _activated(left) else (left, gate)), *then)
        return None

    def _product(self, node: ast.expr) -> ast.expr | None:
        if (outer := _activated(node)) and (inner := _applied(outer[1])):
            activation, linear = member(outer[0]), member(inner[0])
            if activation and linear:
                obstacle = functools.partial(_product_obstacle, activation, linear)
                facts = {"obstacle": obstacle, "absorbs": (linear, activation), "cpu_only": True, "is_guess": True}
                self.swaps["linear with its activation", activation, linear] = facts
                return call("brotensor_activated_product", outer[0], *inner)
        return None

    def _adaptive(self, node: ast.expr) -> ast.expr | None:
        match node:
            case ast.BinOp(ast.BinOp(x, ast.Mult(), ast.BinOp(ast.Constant(1), ast.Add(), scale)), ast.Add(), shift):
                if (normed := _applied(x)) and (norm := member(normed[0])):
                    self.swaps["a modulated norm", norm] = {"absorbs": (norm,)}
                    return call("brotensor_modulated_norm", *normed, scale, shift)
                self.swaps["modulate",] = {}
                return call("brotensor_modulated", x, scale, shift)
            case ast.BinOp(residual, ast.Add(), ast.BinOp(a, ast.Mult(), b) as product) if _names_a_gate(product):
                self.swaps["ATen's addcmul",] = {}
                return call("brotensor_gated_residual", residual, a, b)
        return None


def _names_a_gate(node: ast.AST) -> bool:
    return any(isinstance(each, ast.Name) and "gate" in each.id for each in ast.walk(node))


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    codes, found = {}, _Sites()
    for method in methods_of(kind).values():
        try:
            function = undecorated(method)
            if code := rewritten(function, _Sites(), found):
                codes[function.__code__] = code
        except Unreadable:
            continue
    for (name, *_), facts in found.swaps.items():
        yield Swap(name, _CALLS, codes, **facts)
