"""Swaps for the blocks of diffusers' U-Nets."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from ..nn._plain import is_plain
from ._attention import bias_for
from ._calls import suits_cpu, suits_us
from ._rebind import module_like, rebind
from ._swap import SWAPS, Swap, name_of, redirects, replaces

_PROCESSOR = "diffusers.models.attention_processor.AttnProcessor2_0"


def _attend(query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any) -> Tensor:
    plain = not any(options.values()) and query.dim() == 4 and max(query.shape[3], value.shape[3]) <= LARGEST_HEAD
    if not plain or not suits_cpu(query):
        return F.scaled_dot_product_attention(query, key, value, attn_mask, **options)
    mask, bias = (attn_mask, None) if attn_mask is None or attn_mask.dtype == torch.bool else (None, attn_mask)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return ops.flash_attention.default(q, k, v, mask, bias_for(query, bias)).transpose(1, 2)


def _interpolate(input: Tensor, *args: Any, **options: Any) -> Tensor:
    if not args and options == {"scale_factor": 2.0, "mode": "nearest"} and input.dim() == 4 and suits_cpu(input):
        return ops.upsample_nearest_2x.default(input)
    return F.interpolate(input, *args, **options)


def _functional(torchs: Any) -> Any:
    return module_like(vars(torchs), {"scaled_dot_product_attention": _attend, "interpolate": _interpolate})


def _processor() -> Any:
    from diffusers.models.attention_processor import AttnProcessor2_0

    return AttnProcessor2_0


def _with_our_processor(forward: Any) -> Any:
    """The processor stays, as diffusers and its users test for its class, and may set another at any time."""
    usual = _processor()
    process = rebind(usual.__call__, {"F": _functional(F)})

    def attention(
        self: Any,
        hidden_states: Tensor,
        encoder_hidden_states: Tensor | None = None,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if type(self.processor) is not usual or any(name != "temb" for name in others):
            return forward(self, hidden_states, encoder_hidden_states, attention_mask, **others)
        return process(self.processor, self, hidden_states, encoder_hidden_states, attention_mask, **others)

    return attention


def _attention_obstacle(layer: Any) -> str | None:
    if name_of(type(layer.processor)) != _PROCESSOR:
        return f"its processor is {type(layer.processor).__name__}"
    return f"its heads are wider than {LARGEST_HEAD}" if layer.inner_dim > LARGEST_HEAD * layer.heads else None


SWAPS["diffusers.models.attention_processor.Attention"] = Swap(
    "flash_attention",
    _with_our_processor,
    obstacle=_attention_obstacle,
    cpu_only=True,
    watches=lambda: [(_processor(), "__call__")],
)
redirects("diffusers.models.upsampling.Upsample2D", calls={"F": _functional}, ops="upsample_nearest_2x", cpu_only=True)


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
