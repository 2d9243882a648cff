"""Our quantiser for transformers. Importing this registers it.

A quantiser is asked only about the model that `from_pretrained` gave it. Our layers also come from `quantize_` on any
part of a model, from `load_gguf` and from users' own code, so `save_pretrained` and `num_parameters` are wrapped too.
For a model with none of our layers, they do what they did.
"""

import contextlib
import copy
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._ops.quant.formats import FORMATS
from ..nn import LoRALinear
from ..nn._packed_experts import unpack_all_
from . import _private, _quantization_config
from ._loading import FloatCheckpoint, PackedCheckpoint
from ._quantization_config import Method
from ._saving import check_loads_again, count_packed, describe, edit_for_saving, method_of, our_layers


@register_quantization_config(Method.BROTENSOR.value)
class BrotensorConfig(_quantization_config.BrotensorConfig, QuantizationConfigMixin):
    """A saved model's. transformers wants its own base class, and the name of the class that users pass."""


class _Pack:
    """The last of the operations that transformers applies to a weight that it has read."""

    def __init__(self, checkpoint: FloatCheckpoint, refusals: list[ValueError]) -> None:
        self.checkpoint, self.refusals = checkpoint, refusals

    def convert(self, tensors: dict[str, Any], model: Any, missing_keys: set[str], **_: Any) -> dict[str, Any]:
        others = {}
        for key, value in tensors.items():
            weight: Tensor = value[0] if isinstance(value, list) else value
            try:
                loaded = self.checkpoint.pack(model, key, weight) if key in self.checkpoint.groups else []
            except ValueError as refusal:  # transformers would log it, and raise an error that does not name it
                self.refusals.append(refusal)
                loaded = []
            missing_keys.difference_update(loaded)
            if not loaded:
                others[key] = value
        return others


@register_quantizer(Method.BROTENSOR.value)
class BrotensorQuantizer(HfQuantizer):
    is_trainable = True
    is_qat_trainable = True  # or Trainer would refuse any adapters but peft's
    is_compileable = True
    # While a model loads, one of these.
    floats: FloatCheckpoint | None = None
    packed: PackedCheckpoint | None = None

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **_: Any) -> None:
        config = self.quantization_config
        self.refusals: list[ValueError] = []
        if not self.pre_quantized:
            self.floats = FloatCheckpoint(model, config, model.all_tied_weights_keys)
            return
        if not (config.layers or config.adapters):
            raise ValueError(
                "from_pretrained: the configuration has a quantization_config that describes no saved layer; remove it "
                "from there, and pass it as the argument quantization_config"
            )
        self.packed = PackedCheckpoint(model, config)
        if checkpoint_files:
            _check_files(self.packed, checkpoint_files)
        adapted = {f"{name}.weight" for name, layer in our_layers(model).items() if isinstance(layer, LoRALinear)}
        ties = model.all_tied_weights_keys
        model.all_tied_weights_keys = {key: source for key, source in ties.items() if not adapted & {key, source}}

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self.floats is not None and param_name in self.floats.groups

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For `device_map`."""
        if not self.param_needs_quantization(model, param_name):
            return param.element_size()
        form = FORMATS[self.quantization_config.qtype]
        return form.bytes / form.values

    def get_quantize_ops(self) -> _Pack:
        assert self.floats
        return _Pack(self.floats, self.refusals)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        for weight in unpack_all_(model):
            weight.data = weight.data.to(dtype)
        return model

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.refusals:
            raise self.refusals[0]
        if self.packed:
            _check_loaded(self.packed, model)
            self.packed.finish(model)
        self.floats = self.packed = None
        return model


def _check_files(checkpoint: PackedCheckpoint, paths: list[str]) -> None:
    needed, found = checkpoint.needed(), list[str]()
    for path in paths:
        if str(path).endswith(".safetensors"):
            with safe_open(path, "pt") as file:  # it is mapped, so only the formats are read
                tensors = {key: file.get_tensor(key) for key in needed.keys() & file.keys()}
        else:
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
        checkpoint.check_tensors(tensors)
        found += tensors
    checkpoint.check_keys(found)


def _check_loaded(checkpoint: PackedCheckpoint, model: Any) -> None:
    """transformers marks what it loads, and leaves other buffers uninitialised. Moving them drops the marks."""
    if not hasattr(model, "hf_device_map"):
        tensors = checkpoint.needed().items()
        checkpoint.check_keys([key for key, t in tensors if key.endswith(".format") or _private.was_loaded(t)])


@contextlib.contextmanager
def _replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute for a while, or removes it if the value is None."""
    before = vars(owner).pop(name, None)
    if value is not None:
        vars(owner)[name] = value
    try:
        yield
    finally:
        vars(owner).pop(name, None)
        if before is not None:
            vars(owner)[name] = before


def _needs_only_a_config(model: Any) -> bool:
    parameters = list(inspect.signature(type(model).__init__).parameters.values())[2:]
    return all(p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in parameters)


_save, _count = PreTrainedModel.save_pretrained, PreTrainedModel.num_parameters


@functools.wraps(_save)
def _save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
    present, layers = getattr(self.config, "quantization_config", None), our_layers(self)
    if _private.has_peft_adapters(self) or not (layers or method_of(present) == Method.BROTENSOR):
        return _save(self, *args, **kwargs)

    call, config = inspect.signature(_save).bind(self, *args, **kwargs), None
    if layers:
        for option in ("save_original_format", "distributed_checkpoint"):
            if call.arguments.get(option):
                raise ValueError(f"save_pretrained: {option} must be False with packed layers or LoRALinear, got True")
        config = describe(self, present).to_dict()
        if _needs_only_a_config(self):
            check_loads_again(self, lambda: type(self)(copy.deepcopy(self.config)))
        given = call.arguments.get("state_dict")
        edit_for_saving(self, state := self.state_dict() if given is None else dict(given))
        # The conversions to a model's original format split and join float weights.
        call.arguments.update(state_dict=state, save_original_format=False)
    # With a quantiser, transformers would ignore state_dict.
    with _replaced(self.config, "quantization_config", config), _replaced(self, "hf_quantizer", None):
        return _save(*call.args, **call.kwargs)


@functools.wraps(_count)
def _num_parameters(self: Any, only_trainable: bool = False, exclude_embeddings: bool = False) -> int:
    count = _count(self, only_trainable, exclude_embeddings)
    return count if only_trainable else count + count_packed(self, exclude_embeddings)


PreTrainedModel.save_pretrained, PreTrainedModel.num_parameters = _save_pretrained, _num_parameters
