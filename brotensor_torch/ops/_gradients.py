"""Pieces of gradient formulas that several families use."""

import math

import torch
from torch import Tensor


def as_matrix(t: Tensor) -> Tensor:
    return t.reshape(math.prod(t.shape[:-1]), t.shape[-1])


def bias_gradient(grad: Tensor, dtype: torch.dtype) -> Tensor:
    """The sum of the rows. A float32 bias beside half activations gets it unrounded."""
    return as_matrix(grad).sum(0, dtype=torch.promote_types(dtype, grad.dtype))
