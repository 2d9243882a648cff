"""transformers' ways of saying that a row holds several sequences, as one: each token's sequence number."""

from typing import Any

import torch
from torch import Tensor


def numbers_from_offsets(offsets: Tensor, batch: int, length: int) -> Tensor:
    """The offsets count the tokens of all rows together."""
    tokens = torch.arange(batch * length, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets[1:].contiguous(), tokens, right=True).view(batch, length)


def numbers_from_positions(positions: Tensor) -> Tensor:
    """A sequence starts wherever a position is not one more than the last."""
    return (positions.diff(prepend=positions[:, :1] - 1) != 1).cumsum(-1)


def sequence_numbers(arguments: dict[str, Any], batch: int, length: int) -> Tensor | None:
    """`[batch, length]`, from a model's keyword arguments. None if they do not speak of packing."""
    if (numbers := arguments.get("seq_idx")) is not None:
        if numbers.dim() != 2 or numbers.shape[0] not in (1, batch) or numbers.shape[1] != length:
            raise ValueError(f"brotensor: seq_idx must have shape [{batch}, {length}], got {list(numbers.shape)}")
        return numbers.expand(batch, length)
    offsets = arguments.get("cu_seq_lens_q")
    return None if offsets is None else numbers_from_offsets(offsets, batch, length)
