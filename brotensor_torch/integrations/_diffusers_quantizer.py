"""Our quantiser for diffusers. Importing this registers it, and wraps two methods as for transformers."""

import functools
from typing import Any

import torch
from diffusers.configuration_utils import FrozenDict
from diffusers.models.modeling_utils import ModelMixin
from diffusers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AUTO_QUANTIZER_MAPPING
from diffusers.quantizers.base import DiffusersQuantizer
from torch import Tensor

from ..nn._packed_experts import unpack_all_
from . import _private
from ._loading import FloatCheckpoint, PackedCheckpoint
from ._quantization_config import BrotensorConfig, Method
from ._saving import check_loads_again, count_packed, describe, edit_for_saving, method_of, our_layers


class BrotensorQuantizer(DiffusersQuantizer):
    is_serializable = True
    is_trainable = True
    is_compileable = True
    supports_parallel_loading = False
    use_keep_in_fp32_modules = True
    # While a model loads, one of these.
    floats: FloatCheckpoint | None = None
    packed: PackedCheckpoint | None = None

    def maybe_update_loaded_keys(self, loaded_keys: list[str], checkpoint_files: list[str]) -> list[str]:
        self.keys, config = loaded_keys, self.quantization_config
        unread = {
            f"{name}.{key}" for name in (*config.layers, *config.adapters) for key in ("weight", "format", "alpha")
        }
        return [key for key in loaded_keys if not (self.pre_quantized and key in unread)]

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        if self.pre_quantized:
            self.packed = PackedCheckpoint(model, self.quantization_config)
            self.packed.check_keys(self.keys)
        else:
            self.floats = FloatCheckpoint(model, self.quantization_config, {})
        del self.keys

    def maybe_update_state_dict(self, state_dict: dict[str, Any]) -> dict[str, Any]:
        if self.packed:
            self.packed.check_tensors(state_dict)
        return state_dict

    def check_if_quantized_param(self, model: Any, value: Tensor, key: str, state_dict: Any, **options: Any) -> bool:
        if self.floats:
            return key in self.floats.groups
        name, _, own = key.rpartition(".")
        assert self.packed
        return (name in self.packed.layers and own in ("packed", "scales")) or name in self.packed.adapters

    def create_quantized_param(
        self, model: Any, value: Tensor, key: str, device: Any, state_dict: Any, *more: Any, **options: Any
    ) -> None:
        if self.floats:
            self.floats.pack(model, key, value.to(device))
            return
        name, _, own = key.rpartition(".")
        layer, stored = model.get_submodule(name), state_dict[key].to(device)  # `value` has been cast
        setattr(layer, own, torch.nn.Parameter(stored) if own in layer._parameters else stored)

    def _dequantize(self, model: Any) -> Any:
        unpack_all_(model)
        return model

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.packed:
            self.packed.finish(model)
        self.floats = self.packed = None
        return model


AUTO_QUANTIZER_MAPPING[Method.BROTENSOR.value] = BrotensorQuantizer
AUTO_QUANTIZATION_CONFIG_MAPPING[Method.BROTENSOR.value] = BrotensorConfig

_save, _count = ModelMixin.save_pretrained, ModelMixin.num_parameters


@functools.wraps(_save)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    before, layers = getattr(self, "config", {}), our_layers(self)
    if not (layers or method_of(before.get("quantization_config")) == Method.BROTENSOR):
        return _save(self, *args, **kwargs)

    config = {key: value for key, value in before.items() if key != "quantization_config"}
    if layers:
        if kwargs.get("use_flashpack"):
            raise ValueError("save_pretrained: use_flashpack must be False with packed layers or LoRALinear, got True")
        check_loads_again(self, lambda: type(self).from_config(dict(config)))
        config["quantization_config"] = describe(self, before.get("quantization_config")).to_dict()
    _private.set_diffusers_config(self, FrozenDict(config))
    try:
        with self.register_state_dict_post_hook(edit_for_saving):
            return _save(self, *args, **kwargs)
    finally:
        _private.set_diffusers_config(self, before)


@functools.wraps(_count)
def _num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    count = _count(self, only_trainable, exclude_embeddings)
    return count if only_trainable else count + count_packed(self, exclude_embeddings)


ModelMixin.save_pretrained, ModelMixin.num_parameters = _save_pretrained, _num_parameters
