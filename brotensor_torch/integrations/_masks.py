"""Our mask functions for transformers. A mask whose parts they know is lazy, and any other is transformers' own."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..nn._plain import is_defined_in
from . import _private
from ._attention import NAME
from ._calls import needs_torchs_ops
from ._lazy_mask import Band, LazyMask
from ._packing import offsets_from_numbers

_MASKING = "transformers.masking_utils"
# Our names for the masks of "sdpa" and of "eager". Only the first is also an attention's.
_OUR_NAMES = {"sdpa": NAME, "eager": f"{NAME}|eager"}
# The classes of configuration whose models know no masks but eager attention's.
WANT_EAGER_MASKS: set[type] = set()


class _Parts:
    """What a mask function is the intersection of."""

    def __init__(self) -> None:
        self.left = self.right = sys.maxsize
        self.numbers: Tensor | None = None  # each token's sequence
        self.positions: Tensor | None = None  # which the window goes by

    def add(self, function: Any) -> bool:
        """Returns whether it was recognised."""
        match _private.mask_part(function):
            case "and_masks", (functions,):
                return all(map(self.add, functions))
            case "causal_mask_function", ():
                self.right = 0
            case "bidirectional_mask_function", ():
                pass
            case "sliding_window_overlay", (int(window),) if window > 0:
                self.left = min(self.left, window - 1)
            case "sliding_window_bidirectional_overlay", (int(window),) if window >= 0:
                self.left, self.right = min(self.left, window), min(self.right, window)
            case "packed_sequence_mask_function", (numbers,) if self.numbers is None:
                self.numbers = numbers
            case "remap_positions_for_packed_sequence", (inner, positions) if (
                self.positions is None and self.numbers is None
            ):
                self.positions = positions
                return self.add(inner) and self.numbers is None
            case _:
                return False
        return True

    def are_plain_sequences(self, shape: tuple[int, int]) -> bool:
        """Whether each lies in one piece, with positions that rise by 1."""
        if self.numbers is None or self.numbers.shape != shape:
            return False
        steps = self.numbers.diff()
        if self.positions is None:
            return bool((steps >= 0).all())
        return self.positions.shape == shape and bool(
            ((steps > 0) | ((steps == 0) & (self.positions.diff() == 1))).all()
        )


def _lazy_mask(dtype: torch.dtype, arguments: dict[str, Any]) -> LazyMask | None:
    parts, padding, device = _Parts(), arguments.get("attention_mask"), arguments.get("device")
    batch, queries, keys = (arguments.get(name, 0) for name in ("batch_size", "q_length", "kv_length"))
    if (
        queries < 2
        or device is None
        or torch.device(device).type == "meta"
        or not parts.add(arguments.get("mask_function"))
    ):
        return None
    if padding is not None and (
        type(padding) is not Tensor or padding.dtype != torch.bool or padding.shape[:-1] != (batch,)
    ):
        return None

    offset, first_key = arguments.get("q_offset", 0), int(arguments.get("kv_offset", 0))
    if isinstance(offset, Tensor) and offset > 0:
        return None  # a static cache that is partly filled: a compiled model would need a graph for each offset
    first_query = int(offset) - first_key  # its position among the keys
    left = parts.left if parts.left < first_query + queries - 1 else -1
    right = parts.right if first_query + parts.right < keys - 1 else -1
    spare = 0 if left == right == -1 else keys - first_query - queries
    if first_query < 0 or spare < 0 or (spare > 0 and right != 0):
        return None
    kept = torch.ones(batch, keys, dtype=torch.bool, device=device)
    if padding is not None:
        kept = kept & F.pad(padding, (-first_key, first_key + keys - padding.shape[1]))
    has_padding = padding is not None and not kept[:, : keys - spare].all()
    band = Band(left, right, spare)
    if parts.numbers is None and parts.positions is None:
        return LazyMask(queries, dtype, band, kept, has_padding)
    if first_key or first_query or keys != queries or not parts.are_plain_sequences((batch, keys)):
        return None
    offsets = offsets_from_numbers(parts.numbers)  # type: ignore[arg-type]
    return LazyMask(queries, dtype, band, kept, has_padding, offsets, int(offsets.diff().max()))


def _is_implied(mask: LazyMask, additive: bool, arguments: dict[str, Any]) -> bool:
    """Whether an attention takes None to mean this mask."""
    if mask.has_padding or mask.offsets is not None or mask.left >= 0:
        return False
    if mask.right < 0:
        return arguments.get("allow_is_bidirectional_skip", False)
    is_top_left = mask.right == 0 and mask.shape[3] - mask.spare == mask.shape[2]
    return is_top_left and not additive and arguments.get("allow_is_causal_skip", True)


def _mask(additive: bool, arguments: dict[str, Any]) -> Any:
    masking = sys.modules[_MASKING]
    if not masking.is_tracing(arguments.get("attention_mask")) and not needs_torchs_ops():
        mask = _lazy_mask(arguments.get("dtype", torch.float32) if additive else torch.bool, arguments)
        if mask is not None:
            return None if _is_implied(mask, additive, arguments) else mask
    return (masking.eager_mask if additive else masking.sdpa_mask)(**arguments)


def _eager_mask(**arguments: Any) -> Any:
    return _mask(True, arguments)


def _mask_by_name(**arguments: Any) -> Any:
    config = arguments.get("config")
    # Gemma 4 drops queries before its layers that share keys, and only for "sdpa" minds that this needs a mask.
    if getattr(config, "num_kv_shared_layers", 0):
        arguments["allow_is_causal_skip"] = False
    return _mask(type(config) in WANT_EAGER_MASKS, arguments)


def register_masks() -> None:
    from transformers.masking_utils import AttentionMaskInterface

    # For a name that has no mask function, transformers passes None and drops the padding.
    AttentionMaskInterface.register(_OUR_NAMES["sdpa"], _mask_by_name)
    AttentionMaskInterface.register(_OUR_NAMES["eager"], _eager_mask)


def with_our_masks(create_mask: Any) -> Any:
    """For `redirects`, in the place of a function such as `create_causal_mask`."""

    def create(config: Any, *args: Any, **arguments: Any) -> Any:
        name = _private.attention_name(config)
        functions = sys.modules[_MASKING].ALL_MASK_ATTENTION_FUNCTIONS
        embeddings = args[0] if args else arguments["inputs_embeds"]
        is_ours = name == "eager" or (name == "sdpa" and (embeddings.is_cpu or embeddings.is_meta))
        if not torch.compiler.is_compiling() and is_ours and is_defined_in(functions[name], _MASKING):
            config = _private.WithAttentionName(config, _OUR_NAMES[name])
        return create_mask(config, *args, **arguments)

    return create
