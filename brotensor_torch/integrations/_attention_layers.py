"""Puts an attention layer on our attention where its configuration says "sdpa" or "eager".

The configuration stays as it is, and the masks keep their meaning for a layer that was skipped or changed.
"""

import functools
import inspect
import itertools
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._code.source import names_in
from .._runtime.torch_private import BUILT_IN_SDPA
from ..nn._plain import is_defined_in
from . import _private
from ._attention import NAME, attention, is_marked
from ._calls import suits_cpu, suits_us
from ._eager_attention import EagerForm, eager_form
from ._lazy_mask import is_intact
from ._swap import Swap, globals_used, home_of, is_patched, methods_of, recogniser, runs_swap

UNTIMED = "torch's GPU kernel is not known to be slower"
_TORCHS_SDPA = BUILT_IN_SDPA
_SDPA_MODULE = "transformers.integrations.sdpa_attention"


def has_torchs_sdpa() -> bool:
    return F.scaled_dot_product_attention is _TORCHS_SDPA


def _is_plain_sdpa(function: Any) -> bool:
    """Whether it is transformers' function, on torch's."""
    return is_defined_in(function, _SDPA_MODULE) and has_torchs_sdpa()


def _has_usual_shapes(query: Tensor, key: Tensor, mask: Tensor | None) -> bool:
    return query.dim() == key.dim() == 4 and (mask is None or mask.dim() == 4)


def _for_sdpa(original: Any, module: Module, query: Tensor, *args: Any, **arguments: Any) -> Any:
    mask = args[2] if len(args) > 2 else arguments.get("attention_mask")
    is_usual = len(args) in (2, 3) and _has_usual_shapes(query, args[0], mask)
    may_be_packed = query.is_cpu and "shared_masks" in arguments
    if is_usual and (may_be_packed or suits_cpu(query)):
        return attention(module, query, *args, **arguments)
    return original(module, query, *args, **arguments)


def _is_watched(module: Module) -> bool:
    """Whether somebody may read the weights that an eager attention returns."""
    hooks = module._forward_hooks
    return bool(hooks) and (
        _private.is_recording("attentions") or not all(map(_private.is_output_recorder, hooks.values()))
    )


def _for_eager(original: Any, form: EagerForm, module: Any, *args: Any, **arguments: Any) -> Any:
    shared, ours = arguments.get("shared_masks"), dict(arguments)
    mask = args[3] if len(args) == 4 else ours.pop("attention_mask", None)
    fits = len(args) in (3, 4) and _has_usual_shapes(args[0], args[1], mask)
    fits = fits and (mask is None or mask.dtype != torch.bool) and (shared is not None or suits_us(args[0]))
    if not fits or (arguments.get("scaling") is None and not form.has_usual_scale):
        if shared is not None and is_marked(arguments):
            raise ValueError(f"brotensor: {type(module).__name__} cannot keep packed sequences apart in this call")
        return original(module, *args, **arguments)
    if _is_watched(module):
        if shared is None or not is_marked(arguments):
            return original(module, *args, **arguments)
        ours["output_attentions"] = True
    ours |= dict.fromkeys(form.ignored) | ({"s_aux": module.sinks} if form.has_sinks else {})
    if shared is not None and shared.only_hide and mask is not None and not is_intact(mask):
        # With bools, the kernels skip the tiles that it hides. The layer may have added to it, so it is a bias too.
        bias, given = mask, ours.get("position_bias")
        mask = shared.derive("bool", bias, lambda: bias > torch.finfo(bias.dtype).min / 2)
        ours["position_bias"] = bias if given is None else bias + given
    ours["is_causal"] = False  # eager attention hides only what its mask does
    return attention(module, args[0], args[1], args[2], mask, **ours)


class AttentionChooser:
    """Stands for `ALL_ATTENTION_FUNCTIONS` in a forward. `form` is that of its eager attention, if we take it."""

    def __init__(self, form: EagerForm | None, functions: Any) -> None:
        self.form, self.functions = form, functions

    def get_interface(self, name: str, eager: Any) -> Any:
        original = self.functions.get_interface(name, eager)
        if original is eager:
            return original if self.form is None else functools.partial(_for_eager, original, self.form)
        return functools.partial(_for_sdpa, original) if _is_plain_sdpa(original) else original


def _names(kind: type) -> set[str]:
    return {name for method in methods_of(kind).values() for name in names_in(inspect.unwrap(method))}


def _takes_output_attentions(kind: Any) -> bool:
    return "output_attentions" in inspect.signature(kind.forward).parameters


def _says_eager(kind: type) -> bool:
    methods = [inspect.unwrap(member) for member in vars(kind).values() if inspect.isfunction(member)]
    return any("eager" in method.__code__.co_consts for method in methods if inspect.isfunction(method))


@functools.cache
def eager_form_of(kind: Any) -> EagerForm | str:
    """Or why the class keeps its eager attention. Ours returns no weights unless it learns that they are wanted."""
    functions = [value for name, value in globals_used(kind).items() if "eager" in name]
    if len(functions) != 1 or (form := eager_form(functions[0])) is None:
        return "its eager attention is not one that we know"
    home = home_of(kind).values()
    others = [each for each in home if isinstance(each, type) and issubclass(each, Module)]
    others = [each for each in others if each.__module__ == kind.__module__ and each is not kind]
    models = [each for each in others if issubclass(each, sys.modules["transformers.modeling_utils"].PreTrainedModel)]
    has_other_attention = any(_private.takes_sdpa(each) or _private.takes_fused_attention(each) for each in models)
    is_told = _takes_output_attentions(kind) or not any(_takes_output_attentions(each) for each in others)
    if not has_other_attention or not is_told or any(map(_says_eager, others)):
        return "its model may want the weights of its eager attention"
    if _reads_padding(others, home_of(kind)):
        return "its model's recurrence reads what eager attention leaves at padded positions"
    return form


def _reads_padding(classes: list[type], home: dict[str, Any]) -> bool:
    """As RecurrentGemma does, whose convolutions are given unmasked inputs."""
    is_decoder = "EncoderDecoderCache" not in home and any("causal_mask" in name for name in home)
    convolves = any("Conv1d" in names_in(vars(each).get("__init__")) for each in classes)
    return is_decoder and convolves and "apply_mask_to_padding_states" not in home


def _unless_weights_are_wanted(kind: Any, forward: Any) -> Any:
    """For a class that is told so, and does not tell its attention function."""
    position = list(inspect.signature(kind.forward).parameters).index("output_attentions") - 1

    def choosing(self: Any, *args: Any, **kwargs: Any) -> Any:
        is_wanted = args[position] if len(args) > position else kwargs.get("output_attentions")
        return (kind.forward if is_wanted and "shared_masks" not in kwargs else forward)(self, *args, **kwargs)

    return choosing


@functools.cache
def uses_interface(kind: Any) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in globals_used(kind) and "get_interface" in _names(kind)


def chooser_for(kind: Any, functions: Any) -> AttentionChooser:
    form = eager_form_of(kind)
    return AttentionChooser(form if isinstance(form, EagerForm) else None, functions)


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    if uses_interface(kind):
        calls: dict[str, Any] = {"ALL_ATTENTION_FUNCTIONS": functools.partial(chooser_for, kind)}
        around = functools.partial(_unless_weights_are_wanted, kind) if _takes_output_attentions(kind) else lambda f: f
        taken = ("sdpa", "eager") if isinstance(eager_form_of(kind), EagerForm) else ("sdpa",)
        yield Swap(
            "flash_attention", calls, forward=around, obstacle=switch_obstacle, facts={"_takes_attentions": taken}
        )


def choice_obstacle(name: str, on_cpu: bool) -> str | None:
    """Why `AttentionChooser` leaves the attention of this name as it is."""
    if name not in ("eager", "sdpa", NAME):
        return f"it was set to {name}"
    function = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS.get(name)
    if (name == "sdpa" and not _is_plain_sdpa(function)) or (name == "eager" and function is not None):
        return f"the function behind {name} was replaced"
    return UNTIMED if name == "sdpa" and not on_cpu else None


def own_class(layer: Module) -> Any:
    return next(kind for kind in type(layer).__mro__ if "forward" in vars(kind) and not is_patched(kind))


def interface_obstacle(layer: Any, name: str) -> str | None:
    """Why the layer would not call our attention in the place of the one of this name."""
    kind = own_class(layer)
    if not uses_interface(kind):
        return f"{kind.__name__} does not go through transformers' attention interface"
    form = eager_form_of(kind)
    return form if name == "eager" and isinstance(form, str) else None


def switch_obstacle(layer: Any) -> str | None:
    if not hasattr(layer, "config"):
        return "it has no configuration"
    name, weight = (
        _private.attention_name(layer.config),
        next(itertools.chain(layer.parameters(), layer.buffers()), None),
    )
    return choice_obstacle(name, weight is None or weight.is_cpu or weight.is_meta) or interface_obstacle(layer, name)


def attention_layers(module: Module, name: str = "") -> list[Module]:
    """The innermost modules that are called attention, by their class or by their place."""
    inner = [layer for name, child in module.named_children() for layer in attention_layers(child, name)]
    if inner or not (name == "self_attn" or type(module).__name__.endswith("Attention")):
        return inner
    return [module]


def runs_our_attention(model: Any, on_cpu: bool) -> bool:
    """Whether every attention layer of a transformers model would now call our attention."""
    name = _private.attention_name(model.config)
    if name == NAME:
        return True
    layers = attention_layers(model)
    are_ours = all(runs_swap(layer) and name in getattr(layer, "_takes_attentions", ()) for layer in layers)
    return len(layers) > 0 and are_ours and choice_obstacle(name, on_cpu) is None
