"""Tensor-parallel styles for `parallelize_module` that also take the packed and LoRA layers of `brotensor_torch.nn`.

The ops themselves take DTensors without this import.
"""

from ._styles import ColwiseParallel, RowwiseParallel

__all__ = ["ColwiseParallel", "RowwiseParallel"]
