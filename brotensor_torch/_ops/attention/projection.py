"""The steps that the attention layers are composed of, each with its checks.

`letter` is the q, k, v or o in the names of a projection's weight, bias and scales.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from ..._runtime.check import Check
from ..._runtime.library import ops
from ..._runtime.torch_private import safe_softmax
from ..gradients import wide_dtype

LARGEST_HEAD = 576  # of the fused kernels


class Projection(NamedTuple):
    letter: str
    weight: Tensor
    bias: Tensor | None = None
    scales: Tensor | None = None

    def _rows(self, check: Check) -> int:
        check.given(**{f"w{self.letter}": self.weight})
        check.rank(f"w{self.letter}", self.weight, 2, "[out, in]")
        return self.weight.shape[0]

    def check(self, check: Check, width: int) -> int:
        """Returns the width of the result."""
        name, rows = f"w{self.letter}", self._rows(check)
        if self.scales is None:
            check.floating(name, self.weight, (rows, width))
        else:
            check.dtype(name, self.weight, torch.int8, (rows, width))
            check.floating(f"s{self.letter}", self.scales, (rows,))
            check.constant(f"s{self.letter}", self.scales)
        check.floating(f"b{self.letter}", self.bias, (rows,))
        return rows

    def check_parts(self, check: Check, width: int, part: int, what: str) -> int:
        """The rows must be a positive multiple of `part`. Returns which."""
        rows = self._rows(check)
        for holds in (rows > 0, rows % part == 0):
            check.that(
                holds, f"w{self.letter}", "must have a positive multiple of ", part, " rows, ", what, ", got ", rows
            )
        return self.check(check, width) // part

    def __call__(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return ops.linear(x, self.weight, self.bias)
        return ops.linear_int8w(x, self.weight, self.scales, self.bias)

    def heads(self, x: Tensor, count: int) -> Tensor:
        return self(x).unflatten(-1, (count, self.weight.shape[0] // count))


def check_head_count(check: Check, num_heads: int) -> None:
    check.that(num_heads >= 1, "num_heads", "must be at least 1, got ", num_heads)


def check_head_size(check: Check, name: str, size: int) -> None:
    check.that(size <= LARGEST_HEAD, name, "must give heads of at most ", LARGEST_HEAD, " features, got ", size)


def check_key_heads(check: Check, name: str, kv_heads: int, heads: int) -> None:
    check.that(heads % kv_heads == 0, name, "must give a number of heads that divides ", heads, ", got ", kv_heads)


def as_mask(key_mask: Tensor | None) -> Tensor | None:
    return None if key_mask is None else key_mask[:, None, None]


def attend_with_weights(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, bias: Tensor | None, scale: float | None
) -> tuple[Tensor, Tensor]:
    """Attention by matrix products, for any head size, and its weights `[B, H, Lq, Lk]`, which are left wide."""
    wide, group = wide_dtype(q), q.shape[2] // k.shape[2]
    k, v = (t.to(wide).transpose(1, 2) for t in (k, v))
    if mask is not None:
        k, v = (t.masked_fill(~mask.mT, 0) for t in (k, v))
    if group > 1:
        k, v = (t.repeat_interleave(group, 1) for t in (k, v))
    k = k * k.new_full((), q.shape[3] ** -0.5 if scale is None else scale)
    scores = ops.matmul(q.to(wide).transpose(1, 2), k.mT)
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf)
    # This softmax gives zeros for a row with nothing above -inf.
    weights = scores.softmax(-1) if mask is None and bias is None else safe_softmax(scores, -1)
    return ops.matmul(weights, v).transpose(1, 2).to(q.dtype), weights
