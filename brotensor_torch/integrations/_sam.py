"""Swaps for the image encoder of transformers' SAM."""

from typing import Any

from torch import Tensor

from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from ._attention_layers import has_torchs_sdpa
from ._calls import suits_us
from ._swap import SWAPS, Swap, replaces

_SAM = "transformers.models.sam.modeling_sam"


@replaces(
    f"{_SAM}.SamVisionSdpaAttention",
    reads="qkv proj num_attention_heads use_rel_pos rel_pos_h rel_pos_w",
    ops="rel_pos_attention",
    obstacle=lambda layer: None if layer.use_rel_pos else "it has no relative positions",
)
def _attention(self: Any, hidden_states: Tensor, output_attentions: bool = False) -> tuple[Tensor, None]:
    if not suits_us(hidden_states) or not has_torchs_sdpa():
        return self._unpatched_forward(hidden_states, output_attentions)
    batch, height, width, channels = hidden_states.shape
    size = channels // self.num_attention_heads
    fits = self.use_rel_pos and (len(self.rel_pos_h), len(self.rel_pos_w)) == (2 * height - 1, 2 * width - 1)
    if output_attentions or not fits or size > LARGEST_HEAD:
        return self._unpatched_forward(hidden_states, output_attentions)
    q, k, v = self.qkv(hidden_states).view(batch, height * width, 3, self.num_attention_heads, size).unbind(2)
    out = ops.rel_pos_attention.default(q, k, v, self.rel_pos_h, self.rel_pos_w, height, width)
    return self.proj(out.view(batch, height, width, channels)), None


SWAPS[f"{_SAM}.SamVisionAttention"] = Swap(
    "", obstacle=lambda layer: "it returns its weights; load the model with sdpa attention"
)
