"""A mask of `[B, 1, Lq, Lk]` that holds only what it is made from: padding, a window, and where sequences start."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime.torch_private import make_wrapper_subclass, tree_map_only, version_of
from ._packing import numbers_from_offsets


class Band(NamedTuple):
    """How many keys before its position a query sees, and how many after, with -1 for all.

    The last query stands at the last key, but for the `spare` keys that a static cache has not filled yet.
    """

    left: int = -1
    right: int = -1
    spare: int = 0


class LazyMask(Tensor):
    """Our attention reads its parts. To any other op it is the dense mask, which is made then, and kept.

    It is bool, True to keep, or for eager attention a float that is 0 to keep and else the lowest.

    Attributes:
        kept: bool `[B, Lk]`, False for padding.
        has_padding: whether any of that is False.
        offsets: where packed sequences start, counting the tokens of all rows together, or None.
        longest: at least the length of the longest of those.
        dense: None until it is needed.
    """

    @staticmethod
    def __new__(cls: Any, queries: int, dtype: torch.dtype, band: Band, kept: Tensor, *_: Any) -> "LazyMask":
        return make_wrapper_subclass(cls, (kept.shape[0], 1, queries, kept.shape[1]), dtype=dtype, device=kept.device)

    def __init__(
        self,
        queries: int,
        dtype: torch.dtype,
        band: Band,
        kept: Tensor,
        has_padding: bool,
        offsets: Tensor | None = None,
        longest: int = 0,
    ) -> None:
        self.left, self.right, self.spare = band
        self.kept, self.has_padding, self.offsets, self.longest = kept, has_padding, offsets, longest
        self.dense: Tensor | None = None

    def _make_dense(self) -> Tensor:
        if self.dense is None:
            mask = _visible_keys(self)
            if self.dtype != torch.bool:
                mask = torch.zeros_like(mask, dtype=self.dtype).masked_fill_(~mask, torch.finfo(self.dtype).min)
            self.dense = mask
        return self.dense

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._make_dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._make_dense().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._make_dense().__reduce_ex__(protocol)

    def tolist(self) -> list[Any]:
        return self._make_dense().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self._make_dense().numpy(force=force)

    # These two let a layer that is compiled by itself take one.
    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [name for name in ("kept", "offsets", "dense") if getattr(self, name) is not None]
        return names, (self.dtype, self.left, self.right, self.spare, self.has_padding)

    @staticmethod
    def __tensor_unflatten__(tensors: dict[str, Tensor], facts: Any, shape: Any, strides: Any) -> "LazyMask":
        dtype, left, right, spare, has_padding = facts
        mask = LazyMask(shape[2], dtype, Band(left, right, spare), tensors["kept"], has_padding, tensors.get("offsets"))
        mask.dense = tensors.get("dense")
        return mask


def _visible_keys(mask: LazyMask) -> Tensor:
    """The bools that its parts stand for."""
    (batch, _, queries, keys), device = mask.shape, mask.kept.device
    positions = torch.arange(queries, device=device)[:, None] + (keys - mask.spare - queries)
    places = torch.arange(keys, device=device)
    visible = mask.kept[:, None, None].expand(batch, 1, queries, keys)
    if mask.left >= 0:
        visible = visible & (places >= positions - mask.left)
    if mask.right >= 0:
        visible = visible & (places <= positions + mask.right)
    if mask.offsets is not None:
        numbers = numbers_from_offsets(mask.offsets, batch, keys)
        visible = visible & (numbers[:, None, :, None] == numbers[:, None, None, :])
    return visible.clone(memory_format=torch.contiguous_format)


def is_intact(mask: Tensor | None) -> bool:
    """Whether it is a lazy mask that nobody has written to."""
    if not isinstance(mask, LazyMask):
        return False
    if mask.dense is None:
        return True
    return not torch.compiler.is_compiling() and not mask.is_inference() and version_of(mask) == 0
