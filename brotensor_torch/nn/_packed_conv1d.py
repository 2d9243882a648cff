"""Imported only for a model that has transformers' `Conv1D`."""

import torch
from transformers.pytorch_utils import Conv1D

from ._packed import _PackedProduct


class PackedConv1D(_PackedProduct, Conv1D):
    """Stored as a `PackedLinear` is. Its `weight` is still `[in, out]`, as peft and float checkpoints expect."""

    _float_class = Conv1D
    _transposed = True
    __repr__ = torch.nn.Module.__repr__

    def _set_sizes(self, rows: int, columns: int) -> None:
        self.nf, self.nx = rows, columns
