"""`quantize_`: packs the layers of a model that is in memory."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch.nn import Module
from tqdm import tqdm

from ._half import HalfEmbedding, HalfLinear, ScaledHalfEmbedding
from ._matrix import check_options, quantize
from ._packed import accept_packed_state, pack_
from ._packed_experts import pack_stack_, stack_as_rows
from ._packed_weight import Tie
from ._selection import as_rows, is_product, select, warn_of_what_is_left

_Model = TypeVar("_Model", bound=Module)
_SECONDS_BEFORE_PROGRESS = 2


def _copy(layer: Any) -> Module:
    """With the same tensors and hooks, so that whoever else holds the layer keeps its float weight."""
    new = object.__new__(type(layer))
    own = ("_parameters", "_buffers", "_non_persistent_buffers_set", "_modules")
    vars(new).update(vars(layer), **{name: vars(layer)[name].copy() for name in own})
    vars(new).pop("_compiled_call_impl", None)  # after `layer.compile()`, this would call the float layer
    new._load_state_dict_pre_hooks = OrderedDict()
    for hook in layer._load_state_dict_pre_hooks.values():  # each is bound to its layer
        new._register_load_state_dict_pre_hook(hook.hook, hook.with_module)
    return new


def _dtype_of_activations(model: Module) -> torch.dtype:
    """In a model from `load_gguf`, only matrices are narrower than they."""
    return next((t.dtype for t in model.parameters() if t.dim() == 1), torch.float32)


def quantize_(
    model: _Model, qtype: str, *, int8_activations: bool = False, skip: Iterable[str] = (), tables: bool = False
) -> _Model:
    """Replaces a model's linear layers with packed ones, in place, and returns it.

    Those are `torch.nn.Linear`, GPT-2's `Conv1D` and transformers' experts, but not peft's adapters. A table that is
    tied to one of them is packed with it, and stays tied. A warning names each layer that cannot be packed, as when
    its rows are not whole blocks, and any other large weight. After an error, nothing has changed.

    Args:
        qtype: a GGUF type, such as "Q4_K", or "int8".
        int8_activations: as in `gguf_linear` or `linear_int8w`.
        skip: the names of modules to leave alone, with all that they hold and all that is tied to them.
        tables: pack every `torch.nn.Embedding` too.

    Raises:
        ValueError: for a weight that the type cannot hold.
    """
    check_options("quantize_", qtype, from_floats=True)
    if is_product(model) or isinstance(model, torch.nn.Embedding):
        kind = "Linear" if is_product(model) else "Embedding"
        raise ValueError(
            f"quantize_: model must hold its layers, got a {type(model).__name__} itself; use Packed{kind}.from_float"
        )
    selection = select("quantize_", model, qtype, [skip] if isinstance(skip, str) else skip, tables)
    modules: dict[str, Any] = dict(model.named_modules(remove_duplicate=False))

    packed: dict[Module, Module] = {}  # a layer that appears twice stays one
    total = sum(modules[names[0]].weight.numel() for names in selection.groups)
    total += sum(model.get_parameter(name).numel() for name in selection.stacks)
    stacks = []
    with tqdm(
        desc=f"Packing as {qtype}", total=total, unit=" weights", unit_scale=True, delay=_SECONDS_BEFORE_PROGRESS
    ) as progress:
        for names in selection.groups:
            first = modules[names[0]]
            matrix, tie = quantize(f"quantize_: {names[0]}", as_rows(first, first.weight), qtype), Tie()
            if isinstance(first, HalfLinear | HalfEmbedding | ScaledHalfEmbedding):
                matrix = matrix._replace(dtype=_dtype_of_activations(model))
            for layer in {modules[name] for name in names}:
                packed[layer] = _copy(layer)
                pack_(packed[layer], matrix, int8_activations, tie)
            progress.update(first.weight.numel())
        for key in selection.stacks:
            (name, _, own), weight = key.rpartition("."), model.get_parameter(key)
            matrix = quantize(f"quantize_: {key}", stack_as_rows(modules[name], weight), qtype)
            stacks.append((modules[name], own, matrix))
            progress.update(weight.numel())
    warn_of_what_is_left("quantize_", model, selection, qtype)

    for experts, own, matrix in stacks:
        pack_stack_(experts, own, matrix, int8_activations)
    for name, layer in modules.items():
        if layer in packed:
            parent, _, child = name.rpartition(".")
            setattr(packed.get(modules[parent], modules[parent]), child, packed[layer])
    for layer in selection.held_back:
        accept_packed_state(layer, int8_activations)
    return model
