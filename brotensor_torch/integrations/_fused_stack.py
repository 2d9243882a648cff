"""Puts the fused step in a transformers model, whose own forward still makes the embeddings, masks and rotary tables.

That forward runs on a shallow copy of the model, in which each layer only notes its arguments. When it comes to the
final norm, the layers run: all at once if the step can serve the call, and otherwise one by one.
"""

import ast
import functools
import inspect
import itertools
import sys
import textwrap
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime.torch_private import count_dispatch_modes, in_any_autocast
from . import _private
from ._attention_layers import choice_obstacle
from ._calls import GPU_DTYPES, suits_us
from ._guards import Guards
from ._step import LayerArguments, Step, Unfusable, cache_in, fused_layer
from ._swap import Swap, recogniser

_ENABLED = "_fuses_steps"
_OUTPUTS = "output_attentions", "output_hidden_states", "output_router_logits"
# A layer may be given these, and any other argument that is None.
_UNDERSTOOD = {"attention_mask", "position_embeddings", "position_ids", "cache", "past_key_values", "use_cache"}
_UNDERSTOOD |= {"cache_position", "shared_masks", *_OUTPUTS}

# By model and by cache; None for a pair that cannot be fused. A step holds neither, so it goes when either does.
_STEPS: weakref.WeakKeyDictionary[Module, weakref.WeakKeyDictionary[Any, Step | None]] = weakref.WeakKeyDictionary()


class _Deferred:
    """Stands for a layer."""

    __slots__ = "_called", "_calls", "_layer"

    def __init__(self, layer: Module, called: list[Module], calls: list[LayerArguments]) -> None:
        self._layer, self._called, self._calls = layer, called, calls

    def __call__(self, hidden_states: Tensor, **arguments: Any) -> Tensor:
        self._called.append(self._layer)
        self._calls.append(arguments)
        return hidden_states

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def _step_for(stack: Any, layers: list[Module], x: Tensor, calls: list[LayerArguments]) -> Step | None:
    arguments = calls[0]
    cache = cache_in(arguments)
    if type(cache) is not sys.modules["transformers.cache_utils"].DynamicCache or cache.offloading:
        return None
    if type(x) is not Tensor or not suits_us(x) or x.dtype not in GPU_DTYPES or x.is_meta:
        return None
    if x.dim() != 3 or not x.numel() or "attention_mask" not in arguments:
        return None
    if x.shape[1] > 1 and not x.is_cpu:  # torch's attention serves a GPU's prompts
        return None
    if any(arguments[name] is not None for name in arguments.keys() - _UNDERSTOOD):
        return None

    if (steps := _STEPS.get(stack)) is None:
        steps = _STEPS[stack] = weakref.WeakKeyDictionary()
    if cache in steps and ((step := steps[cache]) is None or step.is_current(layers, arguments, x)):
        return step
    try:
        steps[cache] = Step(layers, calls, stack.config, x)
    except Unfusable:
        steps[cache] = None
    return steps[cache]


def _run_layers(
    stack: Any, layers: list[Module], calls: list[LayerArguments], x: Tensor, has_own_masks: bool
) -> Tensor:
    if layers and (step := _step_for(stack, layers, x, calls)):
        try:
            return step(x, calls, has_own_masks)
        except Unfusable:
            pass
    for layer, arguments in zip(layers, calls, strict=True):
        x = layer(x, **arguments)
    return x


def _may_fuse(stack: Any, arguments: dict[str, Any]) -> bool:
    if _ENABLED not in vars(stack) or torch.is_grad_enabled() or in_any_autocast() or count_dispatch_modes():
        return False
    for name, wanted in (*arguments.items(), *((name, getattr(stack.config, name, None)) for name in _OUTPUTS)):
        if name.startswith("output_") and wanted is not None and wanted is not False:
            return False
    return choice_obstacle(_private.attention_name(stack.config), on_cpu=True) is None


def _with_fused_step(forward: Any) -> Any:
    """Around the forward of the model that holds the layers."""

    def fused(self: Any, *args: Any, **arguments: Any) -> Any:
        if torch.compiler.is_compiling() or not _may_fuse(self, arguments):
            return forward(self, *args, **arguments)
        mask = args[1] if len(args) > 1 else arguments.get("attention_mask")
        has_own_masks = mask is not None and getattr(mask, "ndim", None) != 2
        layers: list[Module] = []
        calls: list[LayerArguments] = []
        copy = object.__new__(type(self))
        vars(copy).update(
            vars(self),
            layers=[_Deferred(layer, layers, calls) for layer in self.layers],
            norm=lambda x: self.norm(_run_layers(self, layers, calls, x, has_own_masks)),
        )
        return forward(copy, *args, **arguments)

    return fused


@functools.cache
def _only_chains_layers(forward: Any) -> bool:
    """Whether it uses `self.layers` only in a loop that hands the hidden states on, straight into `self.norm`."""
    try:
        source = textwrap.dedent(inspect.getsource(forward))
    except OSError:
        return False
    body: Any = ast.parse(source).body[0].body  # type: ignore[attr-defined]
    for loop, after in itertools.pairwise(body):
        if isinstance(loop, ast.For) and "self.layers" in ast.unparse(loop.iter):
            match loop.body:
                case [ast.Assign([ast.Name(x)], ast.Call(ast.Name(), [ast.Name(given)], keywords))] if given == x:
                    used = {node.id for each in keywords for node in ast.walk(each) if isinstance(node, ast.Name)}
                    used_once = source.count("self.layers") == source.count("self.norm") == 1
                    return x not in used and used_once and ast.unparse(after) == f"{x} = self.norm({x})"
    return False


def is_decoder_stack(kind: Any) -> bool:
    parameters = list(inspect.signature(kind.forward).parameters)
    has_cache = not {"cache", "past_key_values"}.isdisjoint(parameters) and parameters[2:3] == ["attention_mask"]
    return (
        has_cache and kind.__module__.startswith("transformers") and _only_chains_layers(inspect.unwrap(kind.forward))
    )


def _unless_enabled(stack: Module) -> str | None:
    return None if _ENABLED in vars(stack) else "it takes no fused step"


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    if is_decoder_stack(kind):
        yield Swap("", forward=_with_fused_step, obstacle=_unless_enabled, is_guess=True)


def present_obstacle(stack: Any) -> str | None:
    """Why it takes no fused step as it is now. It will once, say, its hooks are removed or its adapters merged."""
    for layer in stack.layers:
        parameters = inspect.signature(layer.forward).parameters
        arguments = {"position_embeddings": (..., ...), "cache" if "cache" in parameters else "past_key_values": ...}
        try:
            fused_layer(layer, arguments, stack.config, Guards())
        except Unfusable as cause:
            return str(cause)
    return None


def enable_fused_step(stack: Module) -> None:
    vars(stack)[_ENABLED] = True


def disable_fused_step(stack: Module) -> None:
    vars(stack).pop(_ENABLED, None)
    _STEPS.pop(stack, None)
