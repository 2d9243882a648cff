"""What `from_pretrained` does for us, in transformers and diffusers alike. Each is given a model on the meta device."""

import re
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..nn import LoRALinear
from ..nn._experts import is_experts, stack_names
from ..nn._matrix import check_options, quantize, zeros
from ..nn._packed import PLACEHOLDER_SHAPE, _Packed, pack_
from ..nn._packed_experts import pack_stack_, stack_as_rows
from ..nn._packed_weight import Tie
from ..nn._selection import as_rows, is_product, select, warn_of_what_is_left
from . import _private
from ._quantization_config import BrotensorConfig

_CALLER = "from_pretrained"


class FloatCheckpoint:
    """Packs each weight as it is read. A layer that the checkpoint lacks, such as a new head, stays float."""

    def __init__(self, model: Module, config: BrotensorConfig, ties: Mapping[str, str]) -> None:
        self.config = config
        selection = select(_CALLER, model, config.qtype, config.skip, config.tables, ties)
        warn_of_what_is_left(_CALLER, model, selection, config.qtype)
        # For the key of each weight to pack, the layers that share it.
        self.groups = {f"{name}.weight": names for names in selection.groups for name in names}
        self.groups |= {key: [] for key in selection.stacks}

    def pack(self, model: Module, key: str, weight: Tensor) -> list[str]:
        """Returns the keys that this one stands for. A weight of another shape is left to the library, and has none."""
        name, _, own = key.rpartition(".")
        layer: Any = model.get_submodule(name)
        if weight.shape != getattr(layer, own).shape:
            del self.groups[key]
            return []
        if is_experts(layer):
            matrix = quantize(f"{_CALLER}: {key}", stack_as_rows(layer, weight), self.config.qtype)
            pack_stack_(layer, own, matrix, self.config.int8_activations)
            return [key]
        matrix = quantize(f"{_CALLER}: {name}", as_rows(layer, weight), self.config.qtype)
        if not isinstance(layer, _Packed):
            tie = Tie()
            for tied in {model.get_submodule(other) for other in self.groups[key]}:
                pack_(tied, matrix, self.config.int8_activations, tie)
        elif not _are_equal(layer.packed, matrix.packed) or not _are_equal(layer.scales, matrix.scales):
            layer._hold(matrix)  # the checkpoint has other values for it than for the layer that it was tied to
        return [f"{other}.weight" for other in self.groups[key]]


def _are_equal(a: Tensor | None, b: Tensor | None) -> bool:
    return a is None or b is None or torch.equal(a, b.to(a.device))


class PackedCheckpoint:
    """Gives the model the layers that were saved, so that the library loads their buffers as it does any others."""

    def __init__(self, model: Any, config: BrotensorConfig) -> None:
        self.layers: dict[str, Any] = {}  # by their names in the checkpoint, if it holds their blocks
        self.adapters: dict[str, LoRALinear] = {}
        self.hidden: list[str] = []  # keys of the model's state that the library is not to look for

        for saved, entry in config.adapters.items():
            if name := _name_in(model, saved):
                options = entry | {"dtype": getattr(torch, entry["dtype"])}
                self.adapters[saved] = adapter = LoRALinear(model.get_submodule(name), **options)
                # A model's initialisers may reach for these.
                vars(adapter).update(weight=adapter.base.weight, bias=None)
                model.set_submodule(name, adapter)
                self.hidden.append(f"{name}.alpha")
        for saved, entry in sorted(config.layers.items(), key=lambda item: "tied_to" in item[1]):
            if name := _name_in(model, saved):
                self._restore(model.get_submodule(name), name, saved, entry)
            elif name := _name_in(model, saved.rpartition(".")[0]):
                self._restore_stack(model.get_submodule(name), name, saved, entry)

        self.hook = model.register_state_dict_post_hook(lambda _, state, prefix, metadata: self._hide(state, prefix))
        ignored = [rf"^{re.escape(name)}\.(weight|format|alpha)$" for name in (*config.layers, *config.adapters)]
        self.ignored_before = _private.ignored_keys(model)
        _private.set_ignored_keys(model, {*(self.ignored_before or ()), *ignored})

    def _restore(self, layer: Any, name: str, saved: str, entry: dict[str, Any]) -> None:
        if not (is_product(layer) or isinstance(layer, torch.nn.Embedding)):
            raise ValueError(f"{_CALLER}: {saved} was saved packed, but is a {type(layer).__name__} in this model")
        owner = entry.get("tied_to", saved)
        if owner != saved and owner not in self.layers:
            raise ValueError(f"{_CALLER}: {saved} was saved tied to {owner}, which this model does not have")
        rounds, weight = entry.get("int8_activations", False), layer.weight
        if not isinstance(layer, _Packed):  # one layer may have several names
            if owner in self.layers:
                pack_(layer, self.layers[owner]._matrix(), rounds, self.layers[owner]._tie)
            else:
                rows, columns = as_rows(layer, weight).shape
                check_options(f"{_CALLER}: {saved}", entry["qtype"], columns)
                dtype = torch.float32 if entry.get("float32") else weight.dtype
                pack_(layer, zeros(rows, columns, entry["qtype"], "meta", dtype), rounds)
        if is_product(layer) and entry.get("bias", False) != (layer.bias is not None):
            bias = torch.empty(len(layer.packed), dtype=weight.dtype, device="meta")
            layer.bias = torch.nn.Parameter(bias) if entry.get("bias") else None
        self.hidden += [f"{name}.{key}" for key in (("packed", "scales") if owner in self.layers else ())]
        self.hidden.append(f"{name}.format")
        self.layers.setdefault(owner, layer)

    def _restore_stack(self, layer: Any, name: str, saved: str, entry: dict[str, Any]) -> None:
        if is_experts(layer) and (own := saved.rpartition(".")[2]) in stack_names(layer):
            weight = getattr(layer, own)
            rows, columns = stack_as_rows(layer, weight).shape
            check_options(f"{_CALLER}: {saved}", entry["qtype"], columns)
            matrix = zeros(
                rows, columns, entry["qtype"], "meta", torch.float32 if entry.get("float32") else weight.dtype
            )
            pack_stack_(layer, own, matrix, entry.get("int8_activations", False))
            self.layers[saved] = getattr(layer, own)
            self.hidden.append(f"{name}.{own}.format")

    def _hide(self, state: dict[str, Any], prefix: str) -> None:
        for key in self.hidden:
            state.pop(prefix + key, None)

    def needed(self) -> dict[str, Tensor]:
        """The keys that the checkpoint must have for our layers, each with a tensor of its shape."""
        owned = [(self.layers, ("packed", "scales", "format")), (self.adapters, ("down", "up"))]
        tensors = {
            f"{name}.{key}": getattr(layer, key)
            for layers, keys in owned
            for name, layer in layers.items()
            for key in keys
        }
        return {key: t for key, t in tensors.items() if t is not None}

    def check_keys(self, keys: Collection[str]) -> None:
        """The libraries only warn of a key that is missing."""
        if missing := self.needed().keys() - set(keys):
            raise ValueError(f"{_CALLER}: the checkpoint lacks {min(missing)}, which its quantization_config describes")

    def check_tensors(self, tensors: Mapping[str, Tensor]) -> None:
        for key, like in self.needed().items():
            if (stored := tensors.get(key)) is None:
                continue
            name, _, own = key.rpartition(".")
            if own == "format" and (mismatch := self.layers[name]._format_mismatch(stored, f"{name}.")):
                raise ValueError(f"{_CALLER}: {mismatch}")
            if stored.shape != like.shape or (own == "packed" and stored.dtype != like.dtype):
                raise ValueError(
                    f"{_CALLER}: {key} must be {like.dtype} {list(like.shape)} in this model, "
                    f"got {stored.dtype} {list(stored.shape)}"
                )

    def finish(self, model: Any) -> None:
        self.hook.remove()
        _private.set_ignored_keys(model, self.ignored_before)
        for adapter in self.adapters.values():
            del adapter.weight, adapter.bias
            adapter.base.requires_grad_(False)
        for name, parameter in model.named_parameters():
            if name.endswith(".weight") and parameter.shape == PLACEHOLDER_SHAPE and is_product(_holder(model, name)):
                raise ValueError(f"{_CALLER}: {name} was saved packed, under a name that this model does not have")


def _holder(model: Module, key: str) -> Module:
    return model.get_submodule(key.rpartition(".")[0])


def _name_in(model: Module, saved: str) -> str | None:
    """transformers loads a model with a head from a checkpoint without one, and the other way round."""
    prefix = getattr(model, "base_model_prefix", "") + "."
    for name in (saved, saved.removeprefix(prefix), prefix + saved):
        try:
            model.get_submodule(name)
        except AttributeError:
            continue
        return name
    return None
