"""The `weight` of a packed layer.

A layer keeps its blocks in buffers, which is how the compiler, export, FSDP2 and state dicts see them. This tensor
stands for those buffers as a float matrix. It holds no values: an op that reads it gets an expanded copy, and one that
writes it, or any view of it, hands that copy to the layer as its new, float weight.
"""

import copy
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import (
    disable_subclass_functions,
    make_wrapper_subclass,
    schema_of,
    tree_leaves,
    tree_map_only,
)
from ._matrix import Matrix

# Makes a view from what it is a view of.
_Step = Callable[[Tensor], Tensor]
_ALIASES = torch.ops.aten.detach.default, torch.ops.aten.alias.default


class Tie:
    """The layers that share one weight, and that weight's tensor for as long as somebody holds it."""

    def __init__(self) -> None:
        self.layers: weakref.WeakSet[Any] = weakref.WeakSet()
        self.weight: Callable[[], PackedWeight | None] = lambda: None
        # Those that a state dict has given blocks.
        self.loaded: weakref.WeakSet[Any] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return Tie, ()  # pickles name this class; its layers join it again as they are rebuilt


class _Source:
    """What a weight and all its views stand for. `floats` takes the matrix's place once any of them is written."""

    def __init__(self, layer: Any) -> None:
        self.layer, self.tie = layer, layer._tie
        self.matrix: Matrix = layer._matrix()
        self.transposed: bool = layer._transposed
        self.floats: Tensor | None = None
        self.parameter: torch.nn.Parameter | None = None

    def read(self) -> Tensor:
        if self.floats is not None:
            return self.floats
        return self.matrix.expand().t().contiguous() if self.transposed else self.matrix.expand()

    def holders(self) -> list[Any]:
        return [layer for layer in {self.layer, *self.tie.layers} if layer._buffers.get("packed") is self.matrix.packed]

    def replace(self, floats: Tensor) -> torch.nn.Parameter:
        """Makes these values the weight of every layer that holds the matrix."""
        if not (layers := self.holders()):
            raise RuntimeError("PackedWeight: its layer has moved or has another weight; read layer.weight again")
        for layer in layers:
            layer._check_can_unpack()
        with torch.inference_mode(False):
            self.parameter = torch.nn.Parameter(floats, requires_grad=False)
        for layer in layers:
            layer._unpack(self.parameter)
        return self.parameter


class PackedWeight(Tensor):
    """A packed layer's `weight`, or a view of it. `dequantize()` gives its values as an ordinary tensor."""

    _source: _Source
    _steps: tuple[_Step, ...]
    _expanded: Tensor | None  # of a view, which is expanded when it is made
    _is_weight = False  # as against a view or an alias of it
    _is_hf_initialized = True  # or transformers would overwrite it with random values, as a weight that is missing

    @staticmethod
    def __new__(cls: Any, source: _Source, steps: tuple[_Step, ...] = (), values: Tensor | None = None) -> Any:
        if values is None:
            matrix = source.matrix
            shape = matrix.shape[::-1] if source.transposed else matrix.shape
            make = partial(make_wrapper_subclass, cls, shape, dtype=matrix.dtype, device=matrix.packed.device)
        else:
            layout = values.shape, values.stride(), values.storage_offset()
            make = partial(make_wrapper_subclass, cls, *layout, dtype=values.dtype, device=values.device)
        with torch.inference_mode(False):  # a view and its base must agree in this, wherever each was made
            self: Any = make()
        self._source, self._steps, self._expanded = source, steps, values
        return self

    @classmethod
    def of(cls, layer: Any) -> "PackedWeight":
        """The same object for all the layers of a tie."""
        weight = layer._tie.weight()
        if weight is None or not weight._stands_for(layer):
            weight = cls(_Source(layer))
            weight._is_weight = True
            layer._tie.weight = weakref.ref(weight)
        return weight

    @property
    def _is_param(self) -> bool:
        """torch.nn.Parameter's test for its instances."""
        return self._is_weight

    @_is_param.setter
    def _is_param(self, _: bool) -> None:
        """The last step of `torch.nn.Parameter(weight)`, on a new alias. That is made an ordinary parameter."""
        torch.utils.swap_tensors(self, torch.nn.Parameter(self.dequantize(), self.requires_grad))

    def _stands_for(self, layer: Any) -> bool:
        mine, theirs = self._source.matrix, layer._matrix()
        is_same = mine.packed is theirs.packed and mine.scales is theirs.scales and mine.dtype == theirs.dtype
        return is_same and self._is_whole() and self._source.transposed == layer._transposed

    def _is_whole(self) -> bool:
        """Whether it is the matrix as it was packed, and no view."""
        return not self._steps and self._source.floats is None and not self._is_replaced()

    def _is_replaced(self) -> bool:
        return self._is_weight and self._source.parameter is not None

    def _view_of(self, whole: Tensor) -> Tensor:
        for step in self._steps:
            whole = step(whole)
        return whole

    def _read(self) -> Tensor:
        if self._expanded is not None and self._source.floats is None:
            return self._expanded
        return self._view_of(self._source.read())

    def dequantize(self) -> Tensor:
        return self._read() if self._is_whole() else self.detach().clone()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        if not self._is_weight:
            raise RuntimeError("PackedWeight: data can be set only on the weight itself, not on a view of it")
        if isinstance(values, PackedWeight):
            if values._source is self._source and values._is_whole() and self._is_whole():
                return
            values = values._read()
        if self._source.parameter is None:
            self._source.replace(values.detach())
        else:
            self._source.parameter.data = values

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        if not self._is_whole():
            return repr(self.dequantize())
        return f"PackedWeight({self._source.matrix.qtype!r}, {list(self.shape)}, {self.dtype}, device='{self.device}')"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._as_float().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return copy.deepcopy(self._as_float())

    def _as_float(self) -> Tensor:
        """Apart from its layer, it is copied and pickled as its values."""
        return torch.nn.Parameter(self.dequantize(), False) if self._is_weight else self.dequantize()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(isinstance(t, cls) and t._is_replaced() for t in _operands(args, kwargs)):
            args, kwargs = tree_map_only(cls, lambda t: t._source.parameter if t._is_replaced() else t, (args, kwargs))
            return func(*args, **kwargs)
        if func in _OWN and (result := _OWN[func](*args, **kwargs)) is not NotImplemented:
            return result
        with disable_subclass_functions():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func in _ALIASES:
            return cls(args[0]._source, args[0]._steps, args[0]._expanded)
        if func.is_view and isinstance(args[0], cls):
            # In inference mode, those that may or may not give a view, such as `to`, arrive whole.
            result = func.decompose(*args, **kwargs)
            return _view(func, args, kwargs) if result is NotImplemented else result
        if schema_of(func).is_mutable:
            return _write(func, args, kwargs)
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs))
        return func(*args, **kwargs)


def _operands(args: Any, kwargs: dict[str, Any]) -> Iterable[Any]:
    """`tree_leaves` as deep as torch looks for tensors, in a fraction of its time."""
    for value in (*args, *kwargs.values()):
        yield from value if isinstance(value, list | tuple) else (value,)


def _view(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    base = args[0]
    rest = tree_map_only(PackedWeight, PackedWeight._read, args[1:])

    def step(t: Tensor) -> Any:
        return func(t, *rest, **kwargs)

    result = step(base._read())
    if isinstance(result, Tensor):
        return PackedWeight(base._source, (*base._steps, step), result)
    pick = [partial(lambda index, t: step(t)[index], index) for index in range(len(result))]
    return [PackedWeight(base._source, (*base._steps, one), part) for one, part in zip(pick, result, strict=True)]


def _write(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The op runs first, so a weight stays packed if it fails."""
    declared = schema_of(func).arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(argument.name) for argument in declared if argument.is_write]
    targets = [t for t in tree_leaves(written) if isinstance(t, PackedWeight)]
    if targets and torch.Tag.inplace_view in func.tags:
        raise RuntimeError(f"PackedWeight: {func.__name__} cannot reshape it in place; assign to its data instead")
    with torch.inference_mode(False):
        floats = {t._source: t._source.read() for t in targets}

    def unwrap(t: PackedWeight) -> Tensor:
        return t._view_of(floats[t._source]) if t._source in floats else t._read()

    args, kwargs = tree_map_only(PackedWeight, unwrap, (args, kwargs))
    result = func(*args, **kwargs)
    for source, values in floats.items():
        if source.floats is None:
            source.replace(values)
            source.floats = values
    return result


def _is_matrix(t: Any) -> bool:
    return isinstance(t, PackedWeight) and t._is_whole() and not t._source.transposed


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Any:
    if not _is_matrix(weight):
        return NotImplemented
    rounds = any(getattr(layer, "int8_activations", False) for layer in weight._source.holders())
    return weight._source.matrix.linear(input, bias, rounds)


def _embedding(
    input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, *of_gradients: Any, **more: Any
) -> Any:
    return weight._source.matrix.embedding(input) if _is_matrix(weight) and max_norm is None else NotImplemented


def _equal(input: Tensor, other: Tensor) -> Any:
    """transformers compares tied weights as it loads."""
    return True if input is other else NotImplemented


def _require_grad(weight: PackedWeight, requires_grad: bool = True) -> Any:
    if not (requires_grad and weight._is_weight):
        return NotImplemented
    return weight._source.replace(weight._read()).requires_grad_()


def _numpy(weight: PackedWeight, **options: Any) -> Any:
    array = weight.dequantize().numpy(**options)
    array.flags.writeable = False  # a write would not reach the layer
    return array


# Each may return NotImplemented, to leave the call to the dispatcher.
_OWN: dict[Any, Callable[..., Any]] = {
    F.linear: _linear,
    F.embedding: _embedding,
    torch.equal: _equal,
    Tensor.requires_grad_: _require_grad,
    Tensor.requires_grad.__set__: _require_grad,  # type: ignore[attr-defined]
    Tensor.numpy: _numpy,
    Tensor.tolist: lambda weight: weight.dequantize().tolist(),
}
