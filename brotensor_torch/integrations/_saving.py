"""What `save_pretrained` writes for a model with packed layers or `LoRALinear`s, in transformers and diffusers alike.

The configuration describes the layers as they are at that moment, however they came to be so.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import Module

from ..nn import LoRALinear
from ..nn._packed import PLACEHOLDER_SHAPE, _Packed, is_conv1d
from ..nn._packed_experts import PackedStack, float_shape
from ..nn._packed_weight import PackedWeight
from ._quantization_config import BrotensorConfig, Method


def our_layers(model: Module) -> dict[str, Any]:
    modules = model.named_modules(remove_duplicate=False)
    return {name: layer for name, layer in modules if isinstance(layer, _Packed | LoRALinear)}


def count_packed(model: Module, exclude_embeddings: bool) -> int:
    """The values in its packed weights, which `parameters()` does not list."""
    layers = [layer for layer in model.modules() if isinstance(layer, _Packed)]
    sizes = {id(layer.packed): len(layer.packed) * layer._columns for layer in layers}
    if exclude_embeddings:
        sizes |= {id(layer.packed): 0 for layer in layers if isinstance(layer, torch.nn.Embedding)}
    return sum(sizes.values())


def method_of(config: Any) -> Any:
    """Of a quantisation config, which may be a dict or None."""
    return config.get("quant_method") if isinstance(config, dict) else getattr(config, "quant_method", None)


def _ties(layers: dict[str, Any]) -> dict[str, str]:
    """For each layer that shares its blocks with an earlier one, the name of the first."""
    first: dict[int, str] = {}
    owners = {name: first.setdefault(id(t.packed), name) for name, t in layers.items() if isinstance(t, _Packed)}
    return {name: owner for name, owner in owners.items() if owner != name}


def _user_of(model: Module, name: str, layer: Module) -> Module:
    """The layer that multiplies by its matrix."""
    return model.get_submodule(name.rpartition(".")[0]) if isinstance(layer, PackedStack) else layer


def describe(model: Any, present: Any) -> BrotensorConfig:
    """`present` is the quantisation config that the model has, if any."""
    if method_of(present) not in (None, Method.BROTENSOR):
        raise NotImplementedError(
            f"save_pretrained: from_pretrained could not load our layers beside those of {method_of(present)}; save "
            "the model's state_dict instead"
        )
    ours = our_layers(model)
    ties, layers, adapters = _ties(ours), {}, {}
    for name, layer in ours.items():
        entry: dict[str, Any]
        if isinstance(layer, LoRALinear):
            entry = {"rank": layer.rank, "alpha": layer.alpha, "dropout": layer.dropout}
            adapters[name] = entry | {"dtype": str(layer.up.dtype).removeprefix("torch.")}
            continue
        flags = {
            "bias": getattr(layer, "bias", None) is not None,
            "int8_activations": getattr(_user_of(model, name, layer), "int8_activations", False),
            "float32": layer.weight.dtype == torch.float32 != model.dtype,  # as T5 keeps some in a float16 model
            "tied_to": ties.get(name),
        }
        layers[name] = {"qtype": layer.qtype} | {key: value for key, value in flags.items() if value}

    kinds = Counter((entry["qtype"], entry.get("int8_activations", False)) for entry in layers.values())
    config = BrotensorConfig(*(kinds.most_common(1)[0][0] if kinds else ("int8", False)))
    config.layers, config.adapters = layers, adapters
    return config


def _kind(layer: Module) -> str:
    if isinstance(layer, torch.nn.Embedding):
        return "Embedding"
    return "Linear" if isinstance(layer, torch.nn.Linear) else "Conv1D" if is_conv1d(layer) else type(layer).__name__


def check_loads_again(model: Module, build: Callable[[], Module]) -> None:
    """Raises unless each of our layers stands where `build`, which is what `from_pretrained` does, puts its like."""
    with torch.device("meta"):
        fresh = dict(build().named_modules(remove_duplicate=False))
    modules = dict(model.named_modules(remove_duplicate=False))
    for name, layer in our_layers(model).items():
        if isinstance(modules[name.rpartition(".")[0]], LoRALinear):
            continue
        if isinstance(layer, LoRALinear):
            layer = layer.base
        if isinstance(layer, PackedStack):
            parent, _, own = name.rpartition(".")
            if getattr(getattr(fresh.get(parent), own, None), "shape", None) == float_shape(modules[parent], layer):
                continue
        theirs: Any = fresh.get(name)
        if theirs is None or _kind(theirs) != _kind(layer) or theirs.weight.shape != layer.weight.shape:
            raise NotImplementedError(
                f"save_pretrained: from_pretrained could not load {name}, since {type(model).__name__} has no "
                f"{_kind(layer)} of shape {list(layer.weight.shape)} there. Save adapters through peft's model, or "
                "merge them first; otherwise save the model's state_dict"
            )
    for name, layer in modules.items():  # a packed layer may have one, as from a GGUF file, and then become float
        has_bias = isinstance(layer, torch.nn.Linear) and not isinstance(layer, _Packed) and layer.bias is not None
        if has_bias and getattr(fresh.get(name), "bias", True) is None:
            raise NotImplementedError(
                f"save_pretrained: from_pretrained would drop {name}.bias, which {type(model).__name__} does not have; "
                "pack that layer, or save the model's state_dict"
            )


def edit_for_saving(model: Module, state: dict[str, Any], *_: Any) -> None:
    """Stores tied blocks once, and adds the placeholders. It can be a state dict hook."""
    ours = our_layers(model)
    for name, owner in _ties(ours).items():
        if f"{owner}.packed" in state:
            for key in ("packed", "scales", "format"):
                state.pop(f"{name}.{key}", None)
    for name, t in state.items():
        if isinstance(t, PackedWeight):  # a float layer's, which was tied to a packed one
            state[name] = t.dequantize()
    for name in ours:
        if f"{name}.packed" in state or f"{name}.up" in state:
            state[f"{name}.weight"] = torch.zeros(PLACEHOLDER_SHAPE, dtype=getattr(model, "dtype", None), device="cpu")
