"""What a transformers model's code can do, read from the code, as transformers declares none of it."""

import ast
import dis
import functools
import inspect
import sys
import textwrap
from types import CellType
from typing import Any

import torch
from torch.nn import Module

from .._code.source import names_in
from . import _private
from ._attention_layers import attention_layers

# The `layer_types` whose tokens meet only in attention under a mask.
_MASKED_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention", "mlp", "moe"}


def is_transformers_model(module: Module) -> bool:
    modeling = sys.modules.get("transformers.modeling_utils")
    return modeling is not None and isinstance(module, modeling.PreTrainedModel)


def parameter_names(module: Module) -> list[str]:
    """Those of its forward that can be given by position."""
    parameters = list(inspect.signature(type(module).forward).parameters.values())[1:]
    return [parameter.name for parameter in parameters if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]


def text_models(model: Module) -> dict[str, Any]:
    """The transformers models that take tokens, outermost first, by name."""
    models = {name: module for name, module in model.named_modules() if is_transformers_model(module)}
    return {name: module for name, module in models.items() if "input_ids" in parameter_names(module)}


def _decorated(function: Any) -> list[Any]:
    """A function, and those that it closes over, which for a decorator's result is the original."""
    found = [function]
    for known in found:  # which grows
        held = [cell.cell_contents for cell in known.__closure__ or () if cell != CellType()]
        found += [value for value in held if inspect.isfunction(value) and value not in found]
    return found


def _globals_named(kind: type) -> list[Any]:
    """The values of the globals that a class's methods mention. Its initialiser names layers that it may not have."""
    members = [member for name, member in vars(kind).items() if name != _private.INITIALISER]
    methods = filter(inspect.isfunction, members)
    functions = [function for method in methods for function in _decorated(method)]
    return [f.__globals__[name] for f in functions for name in sorted(names_in(f)) if name in f.__globals__]


def _is_layer_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, Module) and not value.__module__.startswith("torch.")


@functools.cache
def classes_built(kind: type) -> list[type]:
    """A model's class and those of its layers, known before any exists. It stops at the models that it holds."""
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    found = [each for each in kind.__mro__ if _is_layer_class(each) and each not in base.__mro__]
    for known in found:  # which grows
        for value in (*known.__bases__, *_globals_named(known)):
            for inner in value.values() if type(value) is dict else [value]:
                if _is_layer_class(inner) and not issubclass(inner, base) and inner not in (*found, *base.__mro__):
                    found.append(inner)
    return found


def tables_of_attention(kind: type) -> list[dict[str, Any]]:
    """The dictionaries in which a class looks up a layer's class by the name of the attention."""
    return [value for value in _globals_named(kind) if type(value) is dict and _is_layer_class(value.get("eager"))]


def words_in(kind: type) -> set[str]:
    """The names and short strings in a class's methods, keywords of calls included."""
    words: set[str] = set()
    for member in vars(kind).values():
        if inspect.isfunction(member):
            function = inspect.unwrap(member)
            constants = [c if isinstance(c, tuple | frozenset) else (c,) for c in function.__code__.co_consts]
            words |= names_in(function) | {word for group in constants for word in group if isinstance(word, str)}
    return words


def _reads(function: Any, name: str) -> bool:
    """Whether it uses this parameter of its own."""
    loads = (step.argval for step in dis.get_instructions(function) if step.opname.startswith("LOAD"))
    return any(name == loaded or (isinstance(loaded, tuple) and name in loaded) for loaded in loads)


@functools.cache
def passes_on(forward: Any, name: str) -> bool:
    """Whether a forward uses this keyword argument, or hands on those that it does not know."""
    function, parameters = inspect.unwrap(forward), inspect.signature(forward).parameters
    if name in parameters:
        return _reads(function, name)
    return any(each.kind == each.VAR_KEYWORD and _reads(function, each.name) for each in parameters.values())


def keywords_reach_attention(module: Module) -> bool:
    """Whether a keyword argument of the module travels down to every attention layer, and through it."""
    layers = attention_layers(module)
    holders = [inner for inner in module.modules() if not {*layers}.isdisjoint(inner.modules())]
    forwards = [type(inner).forward for inner in holders if type(inner).forward is not Module.forward]
    return bool(layers) and all(passes_on(forward, "shared_masks") for forward in forwards)


@functools.cache
def _keyword_sets(function: Any) -> list[set[str | None]]:
    """The keywords of each call in a function, and the keys of each dictionary, less those that are set to None."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):
        return []
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            pairs = [(keyword.arg, keyword.value) for keyword in node.keywords]
        elif isinstance(node, ast.Dict):
            pairs = [(getattr(key, "value", None), value) for key, value in zip(node.keys, node.values, strict=True)]
        else:
            continue
        found.append({name for name, value in pairs if ast.unparse(value) != "None"})
    return found


def mask_requests(model: Module) -> list[set[str | None]]:
    """The keywords with which a model asks transformers for each of its self-attention masks."""
    kind = type(model)
    forward = inspect.unwrap(kind.forward)
    methods = [getattr(kind, name) for name in names_in(forward) if inspect.isfunction(getattr(kind, name, None))]
    every_set = [keywords for function in (forward, *methods) for keywords in _keyword_sets(function)]
    requests = [keywords for keywords in every_set if keywords >= {"config", "inputs_embeds"}]
    return [keywords for keywords in requests if "encoder_hidden_states" not in keywords]


def wants_four_rows_of_positions(model: Module) -> bool:
    """As Qwen2-VL does, whose masks follow the positions only if a row for the text comes before an image's three."""
    code = inspect.unwrap(type(model).forward).__code__
    return "text_position_ids" in code.co_varnames and 4 in code.co_consts


def mixes_outside_attention(model: Any) -> bool:
    """Whether tokens also meet in recurrences, convolutions or the like, which no mask governs."""
    layer_types = getattr(model.config, "layer_types", None) or ()
    if not _MASKED_LAYERS.issuperset(layer_types):
        return True
    parameters = inspect.signature(type(model).forward).parameters
    if "state" in parameters or "attention_mask" not in parameters:  # as with RWKV and xLSTM
        return True
    if any(value for name, value in vars(model.config).items() if "gram" in name):  # embeddings of n-grams
        return True
    return any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
