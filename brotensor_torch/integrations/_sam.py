"""Swaps for the image encoder of transformers' SAM."""

from typing import Any

from torch import Tensor

from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from ..nn._plain import activation_name, is_plain
from ._attention_layers import has_torchs_sdpa
from ._calls import suits_cpu, suits_us
from ._swap import SWAPS, Swap, replaces
from ._transformers import classes


@replaces(
    *classes("VisionSdpaAttention", "Sam"),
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


_EAGER = Swap("", lambda own: own, obstacle=lambda layer: "it returns its weights; load the model with sdpa attention")
SWAPS.update(dict.fromkeys(classes("VisionAttention", "Sam"), _EAGER))

# By the class of an activation, its name in `linear`.
_FUSED: dict[str | None, str] = {"GELUActivation": "gelu_exact", "ReLU": "relu"}


def _mlp_obstacle(layer: Any) -> str | None:
    if activation_name(layer.act) not in _FUSED:
        return "we cannot fuse its activation"
    return None if is_plain(layer.lin1) else "its first layer is not a plain Linear"


@replaces(
    *classes("MLPBlock", "Sam"),
    reads="lin1 lin2 act",
    ops="linear with its activation",
    obstacle=_mlp_obstacle,
    absorbs=("lin1", "act"),
    cpu_only=True,
)
def _mlp(self: Any, hidden_states: Tensor) -> Tensor:
    first, activation = self.lin1, _FUSED.get(activation_name(self.act))
    if activation is None or not is_plain(first) or not suits_cpu(hidden_states, first.weight):
        return self._unpatched_forward(hidden_states)
    return self.lin2(ops.linear.default(hidden_states, first.weight, first.bias, activation))
