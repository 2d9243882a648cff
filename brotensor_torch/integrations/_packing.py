"""transformers' ways of saying that a row holds several sequences, as one: each token's sequence number."""

from typing import Any

import torch
from torch import Tensor

# The keywords that give the arguments of `flash_attention_varlen`.
PACKING = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"


def numbers_from_offsets(offsets: Tensor, batch: int, length: int) -> Tensor:
    """The offsets count the tokens of all rows together."""
    tokens = torch.arange(batch * length, device=offsets.device, dtype=offsets.dtype)
    return torch.searchsorted(offsets[1:].contiguous(), tokens, right=True).view(batch, length)


def numbers_from_positions(positions: Tensor, real: Tensor | None) -> Tensor:
    """A sequence starts where a position falls, or repeats the row's lowest. `real` is False at the padding."""
    real = torch.ones_like(positions, dtype=torch.bool) if real is None else real
    places = torch.arange(positions.shape[1], device=positions.device)
    latest_real = places.where(real, -1).cummax(1).values
    previous_real = torch.nn.functional.pad(latest_real[:, :-1], (1, 0), value=-1)
    previous = positions.gather(1, previous_real.clamp(min=0))
    lowest = positions.where(real, positions.amax()).amin(1, keepdim=True)
    restarts = (positions < previous) | (positions == lowest)
    return (restarts & real & (previous_real >= 0)).cumsum(1)


def offsets_from_numbers(numbers: Tensor) -> Tensor:
    """The inverse of `numbers_from_offsets`."""
    starts = numbers.diff(prepend=numbers[:, :1] - 1) != 0
    return torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=numbers.numel()).int()


def sequence_numbers(arguments: dict[str, Any], batch: int, length: int) -> Tensor | None:
    """`[batch, length]`, from a model's keyword arguments. None if they do not speak of packing."""
    if (numbers := arguments.get("seq_idx")) is not None:
        if numbers.dim() != 2 or numbers.shape[0] not in (1, batch) or numbers.shape[1] != length:
            raise ValueError(f"brotensor: seq_idx must have shape [{batch}, {length}], got {list(numbers.shape)}")
        return numbers.expand(batch, length)
    offsets = arguments.get("cu_seq_lens_q")
    return None if offsets is None else numbers_from_offsets(offsets, batch, length)
