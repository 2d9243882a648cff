"""Swaps for the layers of diffusers that are listed by name."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._code.rebind import module_like
from .._runtime.library import ops
from ..nn._plain import is_plain
from ._calls import ORDINARY, mixes_float64, parameter, suits_cpu, suits_us
from ._expressions import product_with_epilogue
from ._swap import SWAPS, Swap, replaces


def _interpolate(input: Tensor, *args: Any, **options: Any) -> Tensor:
    if not args and options == {"scale_factor": 2.0, "mode": "nearest"} and input.dim() == 4 and suits_cpu(input):
        return ops.upsample_nearest_2x.default(input)
    return F.interpolate(input, *args, **options)


SWAPS["diffusers.models.upsampling.Upsample2D"] = Swap(
    "upsample_nearest_2x",
    calls={"F": lambda torchs: module_like(vars(torchs), {"interpolate": _interpolate})},
    cpu_only=True,
)


@replaces("diffusers.models.normalization.RMSNorm", reads="weight bias eps", ops="rms_norm")
def _rms_norm(self: Any, hidden_states: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    is_usual = weight is None or (weight.dtype == hidden_states.dtype and weight.shape == hidden_states.shape[-1:])
    if not is_usual or self.bias is not None or not suits_us(hidden_states, weight):
        return self._unpatched_forward(hidden_states)
    return ops.rms_norm.default(hidden_states, weight, self.eps)


@replaces("diffusers.models.normalization.FP32LayerNorm", reads="normalized_shape weight bias eps", ops="layer_norm")
def _float32_layer_norm(self: Any, inputs: Tensor) -> Tensor:
    weight, bias = parameter(self, "weight"), parameter(self, "bias")
    is_usual = inputs.shape[-1:] == self.normalized_shape and (bias is None or type(bias) in ORDINARY)
    if not is_usual or not suits_us(inputs, weight) or mixes_float64(inputs, weight, bias):
        return self._unpatched_forward(inputs)
    return ops.layer_norm.default(inputs, weight, bias, self.eps)


@replaces(
    "diffusers.models.activations.GELU",
    reads="proj",
    ops="linear with its activation",
    absorbs=("proj",),
    cpu_only=True,
)
def _gelu(self: Any, hidden_states: Tensor) -> Tensor:
    found = product_with_epilogue("gelu" if self.approximate == "tanh" else "gelu_exact", self.proj, hidden_states)
    return self._unpatched_forward(hidden_states) if found is None else found


@replaces("diffusers.models.activations.GEGLU", reads="proj", ops="geglu_exact")
def _geglu(self: Any, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if args or kwargs or not suits_us(hidden_states):
        return self._unpatched_forward(hidden_states, *args, **kwargs)
    return ops.geglu_exact.default(self.proj(hidden_states))


def _block_obstacle(block: Any) -> str | None:
    if block.upsample is not None or block.downsample is not None or block.time_embedding_norm != "default":
        return "it resamples, or scales by the time embedding"
    fusible = is_plain(block.norm1, torch.nn.GroupNorm) and is_plain(block.norm2, torch.nn.GroupNorm)
    return None if fusible and is_plain(block.nonlinearity, torch.nn.SiLU) else "it has no plain GroupNorm and SiLU"


def _norm_and_silu(norm: Any, x: Tensor) -> Tensor:
    return ops.group_norm.default(x, norm.num_groups, norm.weight, norm.bias, norm.eps, "silu")


@replaces(
    "diffusers.models.resnet.ResnetBlock2D",
    reads="norm1 norm2 nonlinearity upsample downsample conv1 conv2 conv_shortcut dropout training "
    "time_emb_proj skip_time_act time_embedding_norm output_scale_factor",
    ops="group_norm with SiLU",
    obstacle=_block_obstacle,
    absorbs=("norm1", "norm2", "nonlinearity"),
)
def _residual_block(self: Any, input_tensor: Tensor, temb: Tensor | None, *args: Any, **kwargs: Any) -> Tensor:
    """The `resblock` op would bypass the convolutions' modules, and with them any adapter or hook."""
    unusual = args or kwargs or _block_obstacle(self) or (temb is not None and self.time_emb_proj is None)
    if unusual or not suits_us(input_tensor, self.norm1.weight):
        return self._unpatched_forward(input_tensor, temb, *args, **kwargs)
    hidden = self.conv1(_norm_and_silu(self.norm1, input_tensor))
    if self.time_emb_proj is not None:
        hidden = hidden + self.time_emb_proj(temb if self.skip_time_act else self.nonlinearity(temb))[:, :, None, None]
    hidden = self.conv2(self.dropout(_norm_and_silu(self.norm2, hidden)))
    total = hidden + (input_tensor if self.conv_shortcut is None else self.conv_shortcut(input_tensor))
    return total if self.output_scale_factor == 1 else total / self.output_scale_factor
