"""torch's norm layers on our kernels. Each is a subclass, with the same arguments and state."""

from typing import Any

import torch
from torch import Tensor

from .._ops.gradients import wide_dtype
from .._ops.norm.channel_norm import batch_norm
from .._runtime.library import ops
from .._runtime.torch_private import BatchNormBase


def _flat(layer: torch.nn.LayerNorm | torch.nn.RMSNorm, x: Tensor, *vectors: Tensor | None) -> list[Any]:
    """With the normalised dimensions as one."""
    shape = layer.normalized_shape
    if x.shape[x.dim() - len(shape) :] != shape:
        raise RuntimeError(f"{type(layer).__name__}: input must end in {list(shape)}, got shape {list(x.shape)}")
    return [t if t is None or len(shape) == 1 else t.flatten(-len(shape)) for t in (x, *vectors)]


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm` on `layer_norm`."""

    def forward(self, input: Tensor) -> Tensor:
        return ops.layer_norm.default(*_flat(self, input, self.weight, self.bias), self.eps).view_as(input)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm` on `rms_norm`."""

    def forward(self, x: Tensor) -> Tensor:
        eps = torch.finfo(wide_dtype(x)).eps if self.eps is None else self.eps
        return ops.rms_norm.default(*_flat(self, x, self.weight), eps).view_as(x)


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm` on `group_norm`, whose `activation` it takes by keyword."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: str = "none",
    ) -> None:
        # torch 2.11's layer has no such argument, and refuses it by name.
        without_bias = {} if bias else {"bias": False}
        super().__init__(num_groups, num_channels, eps, affine, device, dtype, **without_bias)
        ops.group_norm.default(torch.empty(0, 1, dtype=torch.float32, device="meta"), 1, activation=activation)
        self.activation = activation

    def forward(self, input: Tensor) -> Tensor:
        return ops.group_norm.default(input, self.num_groups, self.weight, self.bias, self.eps, self.activation)

    def extra_repr(self) -> str:
        return super().extra_repr() + ("" if self.activation == "none" else f", activation={self.activation!r}")


class _BatchNorm(BatchNormBase):
    def forward(self, input: Tensor) -> Tensor:
        self._check_input_dim(input)
        mean, var, count = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training and mean is not None:
            return ops.batch_norm_inference.default(input, mean, var, self.weight, self.bias, self.eps)
        if not (self.training and self.track_running_stats) or count is None:
            return ops.batch_norm.default(input, self.weight, self.bias, self.eps)[0]
        momentum = 1 / (count + 1) if self.momentum is None else self.momentum
        y = batch_norm(input, self.weight, self.bias, self.eps, running_mean=mean, running_var=var, momentum=momentum)[
            0
        ]
        count.add_(1)
        return y


class BatchNorm1d(_BatchNorm, torch.nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on `batch_norm` and `batch_norm_inference`."""


class BatchNorm2d(_BatchNorm, torch.nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on `batch_norm` and `batch_norm_inference`."""


class BatchNorm3d(_BatchNorm, torch.nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on `batch_norm` and `batch_norm_inference`."""
