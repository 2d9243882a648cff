"""Puts diffusers' attention processors on our attention and our rotary embedding.

A layer keeps its processor, as diffusers and its users test for the class, and may set another at any time. For the
processors here it calls a copy of their code, in which a few functions have been replaced.
"""

import ast
import copy
import inspect
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._code.changes import bindings_of, changed_function
from .._code.rebind import module_like, names_reached, rebind
from .._code.rewrite import call, member, rewritten
from .._code.smooth import agree, attempt, probing
from .._code.source import Unreadable, compiled, tree_of, undecorated
from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from . import _private
from ._attention import bias_for
from ._attention_layers import UNTIMED, has_torchs_sdpa
from ._calls import has_values, mixes_float64, suits_cpu, suits_us
from ._rotary import pairs_of
from ._swap import Swap, recogniser

_ROPE_APPLY = ops.rope_apply.default


def _on_our_kernel(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor | None:
    """On `[B, L, H, D]`."""
    is_plain = not any(options.values()) and (mask is None or mask.dim() == 4) and has_torchs_sdpa()
    if not (is_plain and suits_cpu(q) and max(q.shape[3], v.shape[3]) <= LARGEST_HEAD and q.shape[0] == k.shape[0]):
        return None
    mask, bias = (mask, None) if mask is None or mask.dtype == torch.bool else (None, mask)
    return ops.flash_attention.default(q, k, v, mask, bias_for(q, bias))


def _sdpa(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    if query.dim() == key.dim() == 4:
        found = _on_our_kernel(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), attn_mask, options)
        if found is not None:
            return found.transpose(1, 2)
    return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)


def _dispatch(original: Any) -> Any:
    def attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
        found = _on_our_kernel(query, key, value, attn_mask, options) if _private.has_native_attention() else None
        return original(query, key, value, attn_mask, **options) if found is None else found

    return attend


# Each of these rotates neighbouring features of `[B, L, H, D]`. It returns None for a call that it cannot serve.


def _takes_tables(x: Tensor, cos: Tensor, sin: Tensor) -> bool:
    is_constant = not (cos.requires_grad or sin.requires_grad) and cos.device == sin.device == x.device
    suits = suits_us(x, cos) and not mixes_float64(x, cos, sin)
    return is_constant and suits and x.dim() == 4 and cos.shape == sin.shape and x.shape[3] % 2 == 0


def _rotate_as_flux(x: Tensor, tables: Any, **options: Any) -> Tensor | None:
    if options != {"sequence_dim": 1} or not _takes_tables(x, *tables) or tables[0].shape != x.shape[1::2]:
        return None
    cos, sin = (pairs_of(t, interleaved=True) if has_values(t) else None for t in tables)
    return None if cos is None or sin is None else _ROPE_APPLY(x, cos, sin, True)


def _rotate_as_qwen(x: Tensor, turns: Any, **options: Any) -> Tensor | None:
    if options != {"use_real": False} or not turns.is_complex() or turns.is_conj() or torch.compiler.is_compiling():
        return None
    cos, sin = torch.view_as_real(turns).unbind(-1)
    fits = _takes_tables(x, cos, sin) and cos.shape == (x.shape[1], x.shape[3] // 2)
    return _ROPE_APPLY(x, cos, sin, True) if fits else None


def _rotate_as_wan(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor | None:
    if not _takes_tables(x, cos, sin) or cos.shape != (1, x.shape[1], 1, x.shape[3]):
        return None
    return _ROPE_APPLY(x, cos[0, :, 0, ::2], sin[0, :, 0, 1::2], True)


def _rotation(original: Any) -> Any:
    """Ours for whichever of those conventions it has, as a small input shows. Each family has a function of its own."""
    with probing() as draw:
        x, (cos, sin) = draw(2, 5, 3, 8), draw(2, 5, 8)
        doubled = tuple(t[:, :4].repeat_interleave(2, 1) for t in (cos, sin))
        trials: list[Any] = [
            (_rotate_as_flux, [x, doubled], {"sequence_dim": 1}),
            (_rotate_as_qwen, [x, torch.complex(cos[:, :4], sin[:, :4])], {"use_real": False}),
            (_rotate_as_wan, [x, cos[None, :, None], sin[None, :, None]], {}),
        ]
        passed = [
            trial
            for trial in trials
            if agree(attempt(original, *trial[1], **trial[2]), trial[0](*trial[1], **trial[2]))
        ]
    if not passed or {"clamp", "clip", "where"} & set(original.__code__.co_names):
        return original
    ours, count, keywords = passed[0][0], len(passed[0][1]), passed[0][2].keys()

    def rotate(*args: Any, **kwargs: Any) -> Any:
        found = ours(*args, **kwargs) if len(args) == count and kwargs.keys() == keywords else None
        return original(*args, **kwargs) if found is None else found

    return rotate


def _with_inner_rotations_replaced(function: Any, replacements: dict[str, Any]) -> dict[Any, Any]:
    """New code for a function that defines its rotation inside itself, as Wan's does. Ours joins `replacements`."""
    tree = copy.deepcopy(tree_of(function))
    nested = [code for code in function.__code__.co_consts if inspect.iscode(code) and "rotary" in code.co_name]
    if len(nested) != 1 or nested[0].co_freevars:
        return {}
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef) and node.name == nested[0].co_name and not node.args.defaults:
            ours = _rotation(type(function)(nested[0], function.__globals__))
            replacements["brotensor_rotation"] = lambda _, ours=ours: ours
            node.decorator_list.append(ast.copy_location(ast.Name("brotensor_rotation", ast.Load()), node))
    return {function.__code__: compiled(tree, function.__code__)}


# By class of processor: the functions that its code runs, and our copy of that. None if it has nothing for us.
_COPIES: dict[type, tuple[tuple[Any, ...], Any] | None] = {}


def _copy_of(kind: Any) -> tuple[tuple[Any, ...], Any] | None:
    if (
        not kind.__module__.startswith("diffusers.")
        or "__call__" not in vars(kind)
        or changed_function(kind, "__call__")
    ):
        return None
    function, replacements = kind.__call__, dict[str, Any]()
    for name in names_reached(function):
        value = function.__globals__[name]
        if name == "dispatch_attention_fn":
            replacements[name] = _dispatch(value)
        elif value is F and "scaled_dot_product_attention" in function.__code__.co_names:
            replacements[name] = module_like(vars(F), {"scaled_dot_product_attention": _sdpa})
        elif name.startswith("apply_rotary_emb") and inspect.isfunction(value):
            replacements[name] = _rotation(value)
    try:
        codes = _with_inner_rotations_replaced(function, replacements)
    except Unreadable:
        codes = {}
    watched = tuple(map(tuple, bindings_of(kind, "__call__")))
    return (watched, rebind(function, replacements, codes)) if replacements else None


def _ours_for(processor: Any) -> Any:
    kind = type(processor)
    if kind not in _COPIES and not torch.compiler.is_compiling():
        _COPIES[kind] = _copy_of(kind)
    if (known := _COPIES.get(kind)) is None:
        return None
    for owner, name, function in known[0]:
        if getattr(owner, name) is not function:
            return None
    return known[1]


def _process(processor: Any, *args: Any, **kwargs: Any) -> Any:
    # A processor that is a module may have hooks.
    ours = None if isinstance(processor, torch.nn.Module) else _ours_for(processor)
    return processor(*args, **kwargs) if ours is None else ours(processor, *args, **kwargs)


def _obstacle(layer: Any) -> str | None:
    kind = type(layer.processor)
    if kind.__module__.startswith("diffusers.") and (
        changed := "__call__" in vars(kind) and changed_function(kind, "__call__")
    ):
        return f"the {changed} that its class runs was replaced"
    _COPIES[kind] = _COPIES.get(kind) or _copy_of(kind)
    if isinstance(layer.processor, torch.nn.Module) or _ours_for(layer.processor) is None:
        return f"its processor is {kind.__name__}"
    if getattr(layer, "inner_dim", 0) > LARGEST_HEAD * getattr(layer, "heads", 1):
        return f"its heads are wider than {LARGEST_HEAD}"
    is_on_gpu = any(not (t.is_cpu or t.is_meta) for t in layer.parameters())
    rotates = any("rotary" in name for name in inspect.signature(kind.__call__).parameters)
    return UNTIMED if is_on_gpu and not rotates else None


def _rule(node: ast.expr) -> ast.expr | None:
    if isinstance(node, ast.Call) and member(node.func) == "processor":
        return ast.Call(call("brotensor_process").func, [node.func, *node.args], node.keywords)
    return None


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    try:
        forward = undecorated(kind.forward)
        code = rewritten(forward, _rule, _rule) if kind.__module__.startswith("diffusers.") else None
    except Unreadable:
        return
    if code:
        calls = {"brotensor_process": lambda _: _process}
        yield Swap("flash_attention", calls, {forward.__code__: code}, obstacle=_obstacle)
