"""Copies, joins and splits."""

from collections.abc import Sequence

from torch import Tensor

from ..._runtime.autograd import Saved
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, FLOATS, INTEGERS, OURS, Backward
from ..gradients import linear_in

__all__ = ["concat_batched_rows", "concat_nchw_channels", "concat_rows", "copy_d2d", "copy_d2d_strided", "split_rows"]

family = Family(__name__)


def concat_rows(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat(parts, 0)`, with the first part's dtype and layout. The parts may be integers or bool too."""
    return ops.concat_rows.default(parts)


def concat_batched_rows(parts: Sequence[Tensor]) -> Tensor:
    """`concat_rows` along the last dimension."""
    return ops.concat_batched_rows.default(parts)


def concat_nchw_channels(parts: Sequence[Tensor]) -> Tensor:
    """`concat_rows` along dimension 1."""
    return ops.concat_nchw_channels.default(parts)


def split_rows(x: Tensor, sizes: Sequence[int]) -> list[Tensor]:
    """`x.split(sizes)` along dimension 0, as copies. The sizes add up to its length."""
    return ops.split_rows.default(x, sizes)


def copy_d2d(src: Tensor, src_offset: int, dst: Tensor, dst_offset: int, count: int) -> Tensor:
    """Copies `count` elements into dst, and returns it. Offsets count the elements of the flattened tensors.

    The two stretches may lie in one tensor, but must not overlap.
    """
    ops.copy_d2d.default(src, src_offset, dst, dst_offset, count)
    return dst


def copy_d2d_strided(
    src: Tensor, src_offset: int, src_pitch: int, dst: Tensor, dst_offset: int, dst_pitch: int, width: int, height: int
) -> Tensor:
    """`copy_d2d` for `height` stretches of `width` elements, each of which starts a pitch after the one before."""
    ops.copy_d2d_strided.default(src, src_offset, src_pitch, dst, dst_offset, dst_pitch, width, height)
    return dst


def _declare(name: str, gradient: Backward) -> None:
    family.declare(name, cpu=OURS | ATEN, gpu=ATEN, gradient=gradient, dtypes=FLOATS + INTEGERS)


def _concat_gradient(dim: int) -> Backward:
    return linear_in("parts", lambda saved, grad: grad.split([shape[dim] for shape in saved.shape_of("parts")], dim))


def _split_backward(saved: Saved, *grads: Tensor) -> Tensor:
    return ops.concat_rows.default(grads)


_declare("concat_rows", gradient=_concat_gradient(0))
_declare("concat_batched_rows", gradient=_concat_gradient(-1))
_declare("concat_nchw_channels", gradient=_concat_gradient(1))
_declare("split_rows", gradient=Backward(("x",), _split_backward, materialize_grads=True, twice=True))
family.declare("copy_d2d", "copy_d2d_strided", cpu=ATEN, gpu=ATEN, dtypes=FLOATS + INTEGERS)
