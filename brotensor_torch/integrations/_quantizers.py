"""Tells transformers, diffusers, peft and torch's tensor parallelism of packed layers, as each is imported."""

import functools
import importlib
from typing import Any

from .._imports import after_import
from ..nn._packed import _Packed
from . import _by_name


def _enrol_in_transformers() -> None:
    if _by_name.is_supported():
        importlib.import_module("._transformers_quantizer", __package__)


def _enrol_in_diffusers() -> None:
    importlib.import_module("._diffusers_quantizer", __package__)


def _enrol_in_peft() -> None:
    """peft trains a copy of each module in `modules_to_save`. A packed copy would have no weight to train."""
    from peft.utils.other import ModulesToSaveWrapper

    original = ModulesToSaveWrapper.update

    @functools.wraps(original)
    def update(self: Any, adapter_name: str, *args: Any, **kwargs: Any) -> None:
        original(self, adapter_name, *args, **kwargs)
        for layer in self.modules_to_save.modules():
            if isinstance(layer, _Packed):
                layer.weight.requires_grad_().requires_grad_(adapter_name in self.active_adapters)

    ModulesToSaveWrapper.update = update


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
    after_import("peft.utils.other", _enrol_in_peft)
    after_import("torch.distributed.tensor.parallel.style", _enrol_in_tensor_parallelism)
