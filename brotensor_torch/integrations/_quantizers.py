"""Tells Hugging Face's libraries and torch's tensor parallelism of packed layers, as each is imported."""

import functools
import importlib
from typing import Any

from torch.nn import Module

from .._runtime.imports import after_import
from ..nn._packed import PackedEmbedding, _Packed
from ..nn._packed_experts import unpack_all_
from . import _by_name
from ._saving import edit_for_saving, our_layers


def _enrol_in_transformers() -> None:
    if _by_name.is_supported():
        importlib.import_module("._transformers_quantizer", __package__)


def _enrol_in_diffusers() -> None:
    importlib.import_module("._diffusers_quantizer", __package__)


def _extend_hub_mixin() -> None:
    """Its `from_pretrained` passes over missing keys. With the placeholders it raises, unless the class is packed."""
    from huggingface_hub.hub_mixin import ModelHubMixin

    original = ModelHubMixin.save_pretrained

    @functools.wraps(original)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not (isinstance(self, Module) and our_layers(self)):
            return original(self, *args, **kwargs)
        with self.register_state_dict_post_hook(edit_for_saving):
            return original(self, *args, **kwargs)

    ModelHubMixin.save_pretrained = save_pretrained


def _extend_modules_to_save() -> None:
    """peft trains a copy of each module in `modules_to_save`. A packed copy would have no weight to train."""
    from peft.utils.other import ModulesToSaveWrapper

    original = ModulesToSaveWrapper.update

    @functools.wraps(original)
    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        original(self, adapter_name, *args, **kwargs)
        for weight in unpack_all_(self.modules_to_save):
            weight.requires_grad_(adapter_name in self.active_adapters)

    ModulesToSaveWrapper.update = update


def _extend_prompt_learning() -> None:
    """For prompt tuning and its kin, peft looks for the table of tokens among the model's parameters."""
    from peft.peft_model import PeftModel

    original = PeftModel.add_adapter

    @functools.wraps(original)
    def add_adapter(self: Any, adapter_name: str, peft_config: Any, *args: Any, **kwargs: Any) -> None:
        searched = self.modules() if peft_config.is_prompt_learning else ()
        tables = [module for module in searched if isinstance(module, PackedEmbedding)]
        for table in tables:
            table._parameters["weight"] = table.weight
        try:
            original(self, adapter_name, peft_config, *args, **kwargs)
        finally:
            for table in tables:
                del table._parameters["weight"]

    PeftModel.add_adapter = add_adapter


def _extend_style(style: Any) -> None:
    original = style._apply

    @functools.wraps(original)
    def apply(self: Any, module: Any, device_mesh: Any) -> Any:
        if not isinstance(module, _Packed):
            return original(self, module, device_mesh)
        from .. import distributed

        return getattr(distributed, style.__name__)._apply(self, module, device_mesh)

    style._apply = apply


def _enrol_in_tensor_parallelism() -> None:
    """torch's styles take any `Linear` or `Embedding`, but split only its parameters, which the blocks are not."""
    from torch.distributed.tensor.parallel.style import ColwiseParallel, RowwiseParallel

    _extend_style(ColwiseParallel)
    _extend_style(RowwiseParallel)


def enrol() -> None:
    after_import("transformers.modeling_utils", _enrol_in_transformers)
    after_import("diffusers.models.modeling_utils", _enrol_in_diffusers)
    after_import("huggingface_hub.hub_mixin", _extend_hub_mixin)
    after_import("peft.utils.other", _extend_modules_to_save)
    after_import("peft.peft_model", _extend_prompt_learning)
    after_import("torch.distributed.tensor.parallel.style", _enrol_in_tensor_parallelism)
