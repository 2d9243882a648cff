import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.gradients import wide_dtype
from .._ops.random.draw import rand_bernoulli
from .._runtime.library import ops
from ._packed import PackedLinear, _PackedProduct, drop_placeholder
from ._plain import is_plain


def _dropout(x: Tensor, p: float) -> Tensor:
    """Compiled under a memory budget, torch's dropout draws another mask for the backward. Our key is kept."""
    if not (torch.compiler.is_dynamo_compiling() and type(x) in (Tensor, torch.nn.Parameter)):
        return F.dropout(x, p)
    return x * rand_bernoulli(x.shape, p=1 - p, dtype=torch.bool, device=x.device) / (1 - p)


class LoRALinear(torch.nn.Module):
    """A frozen linear layer plus a trainable update of low rank: `base(x) + alpha / rank * x @ down.T @ up.T`.

    It starts out equal to its base. Its state is `down`, `up`, `alpha`, and the base's under `base.`.

    Args:
        base: a `torch.nn.Linear` or a `PackedLinear`. It is shared, and its parameters stop requiring gradients.
        alpha: the rank by default. Loading a state sets it.
        dropout: the share of x that the update does not see in training.
        dtype: of `down` and `up`; by default float32, so that small steps are not rounded away, or a base's float64.
    """

    def __init__(
        self,
        base: torch.nn.Linear,
        rank: int,
        alpha: float | None = None,
        dropout: float = 0.0,
        *,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(base, torch.nn.Linear):
            raise TypeError(f"LoRALinear: base must be a torch.nn.Linear or a PackedLinear, got {type(base).__name__}")
        if not isinstance(rank, int) or rank < 1:
            raise ValueError(f"LoRALinear: rank must be an integer of at least 1, got {rank!r}")
        if alpha is not None and not math.isfinite(alpha):
            raise ValueError(f"LoRALinear: alpha must be finite, got {alpha}")
        if not 0 <= dropout < 1:
            raise ValueError(f"LoRALinear: dropout must be at least 0 and below 1, got {dropout}")
        stored = base.packed if isinstance(base, PackedLinear) else base.weight
        like = stored.new_empty(0, dtype=dtype or wide_dtype(stored))
        self.in_features, self.out_features = base.in_features, base.out_features
        self.rank, self.alpha, self.dropout = rank, float(rank if alpha is None else alpha), dropout
        self.down = torch.nn.Parameter(like.new_empty(rank, self.in_features))
        self.up = torch.nn.Parameter(like.new_empty(self.out_features, rank))
        self.reset_parameters()
        self.base = base.requires_grad_(False)
        self.training = base.training

    def reset_parameters(self) -> None:
        bound = max(self.in_features, 1) ** -0.5  # as torch.nn.Linear starts
        torch.nn.init.uniform_(self.down, -bound, bound)
        torch.nn.init.zeros_(self.up)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "alpha"] = torch.tensor(self.alpha, dtype=torch.float64, device="cpu")

    def _load_from_state_dict(
        self,
        state: dict[str, Any],
        prefix: str,
        metadata: Any,
        strict: bool,
        missing: list[str],
        unexpected: list[str],
        errors: list[str],
    ) -> None:
        drop_placeholder(state, prefix)
        alpha = state.pop(prefix + "alpha", None)  # 0.1.0 did not store it
        if alpha is not None and not (isinstance(alpha, Tensor) and alpha.numel() == 1 and alpha.isfinite()):
            errors.append(f"{prefix}alpha must be a tensor of one finite number, got {alpha}")
            return
        earlier = len(errors)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if alpha is not None and len(errors) == earlier:
            self.alpha = float(alpha)

    def forward(self, x: Tensor) -> Tensor:
        base, scale, drops = self.base, self.alpha / self.rank, self.training and self.dropout > 0
        if is_plain(base) and not drops:
            return ops.lora_linear.default(x, base.weight, base.bias, self.down, self.up, scale)
        if type(base) is PackedLinear and is_plain(base, _PackedProduct) and not drops and type(base.packed) is Tensor:
            packing = base.qtype, base.scales, base.int8_activations
            return ops.lora_linear.default(x, base.packed, base.bias, self.down, self.up, scale, None, *packing)
        narrow = ops.linear.default(_dropout(x, self.dropout) if drops else x, self.down)
        return torch.add(base(x), ops.linear.default(narrow, self.up), alpha=scale)

    @torch.no_grad()
    def merged(self) -> torch.nn.Linear:
        """A new float layer with the update added to the base's weight, which is expanded if it is packed."""
        weight, bias = self.base.weight, self.base.bias
        wide = wide_dtype(weight)
        total = weight.to(wide).addmm(self.up.to(wide), self.down.to(wide), alpha=self.alpha / self.rank)
        layer = torch.nn.Linear(self.in_features, self.out_features, bias is not None, device="meta")
        layer.weight = torch.nn.Parameter(total.to(weight.dtype))
        if bias is not None:
            layer.bias = torch.nn.Parameter(bias.clone())
        return layer.train(self.training)

    def extra_repr(self) -> str:
        return f"rank={self.rank}, alpha={self.alpha}" + (f", dropout={self.dropout}" if self.dropout else "")
