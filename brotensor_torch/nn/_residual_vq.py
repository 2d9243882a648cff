import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .._ops.gradients import wide_dtype
from .._runtime.library import ops


class ResidualVQ(torch.nn.Module):
    """A residual vector quantiser, as in EnCodec: each stage quantises what the stages before it left.

    Signals are `[N, dim, T]`, and codes are int64 `[N, stages, T]`. Its state is `codebooks`, a parameter of shape
    `[stages, codebook_size, dim]`, which starts as standard normal values.

    Args:
        commitment: the weight, in the loss, of the term that draws the input to its codes. It is not part of the state.
    """

    def __init__(
        self,
        dim: int,
        codebook_size: int,
        stages: int,
        *,
        commitment: float = 0.25,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        for name, size in (("dim", dim), ("codebook_size", codebook_size), ("stages", stages)):
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"ResidualVQ: {name} must be an integer of at least 1, got {size!r}")
        if not 0 <= commitment < math.inf:
            raise ValueError(f"ResidualVQ: commitment must be finite and at least 0, got {commitment}")
        self.dim, self.codebook_size, self.stages, self.commitment = dim, codebook_size, stages, commitment
        self.codebooks = torch.nn.Parameter(torch.empty(stages, codebook_size, dim, device=device, dtype=dtype))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        torch.nn.init.normal_(self.codebooks)

    def _search(self, x: Tensor, stages: int | None) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Each stage's input, choices and codes, with vectors last. The residual is never rounded to a half type."""
        if x.dim() != 3 or x.shape[1] != self.dim or not x.is_floating_point():
            raise RuntimeError(f"ResidualVQ: x must be floating [N, {self.dim}, T], got {x.dtype} {list(x.shape)}")
        if stages is not None and not 1 <= stages <= self.stages:
            raise ValueError(f"ResidualVQ: stages must be from 1 to {self.stages}, got {stages}")
        residual = x.mT.to(wide_dtype(x)).contiguous()
        for codebook in self.codebooks.detach()[:stages]:
            chosen, codes = ops.vq_encode.default(residual.detach(), codebook)
            yield residual, chosen, codes
            residual = residual - chosen

    def encode(self, x: Tensor, stages: int | None = None) -> Tensor:
        """The codes of the first `stages` stages, or of all."""
        return torch.stack([codes for _, _, codes in self._search(x.detach(), stages)], 1)

    def decode(self, codes: Tensor) -> Tensor:
        """The signal that some first stages' codes stand for, in the codebooks' dtype."""
        if codes.dim() != 3 or not 1 <= codes.shape[1] <= self.stages:
            raise RuntimeError(f"ResidualVQ: codes must be [N, 1 to {self.stages}, T], got shape {list(codes.shape)}")
        total = self.codebooks.new_zeros((1,), dtype=wide_dtype(self.codebooks))
        for codebook, indices in zip(self.codebooks.unbind(), codes.unbind(1), strict=False):
            total = total + ops.embedding_lookup.default(codebook, indices)
        return total.mT.to(self.codebooks.dtype).contiguous()

    def forward(self, x: Tensor, stages: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
        """The quantised signal, whose gradient passes straight through to x; the codes; and the loss.

        The loss is VQ-VAE's, summed over the stages: the mean squared distance between a stage's input and its choices,
        once with a gradient for the codebook, and `commitment` times with one for x.
        """
        loss: Tensor | int = 0
        total: Tensor | int = 0
        all_codes = []
        for (residual, chosen, codes), codebook in zip(self._search(x, stages), self.codebooks.unbind(), strict=False):
            trained = ops.embedding_lookup.default(codebook, codes).to(chosen.dtype)
            loss = loss + F.mse_loss(trained, residual.detach()) + self.commitment * F.mse_loss(residual, chosen)
            total = total + chosen.mT
            all_codes.append(codes)
        assert isinstance(loss, Tensor)
        return (x - x.detach() + total).to(x.dtype), torch.stack(all_codes, 1), loss

    def extra_repr(self) -> str:
        return f"{self.dim}, {self.codebook_size}, {self.stages}, commitment={self.commitment}"
