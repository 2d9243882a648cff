"""Layers whose weights stay packed."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from .._ops.quant.formats import BLOCK_FORMATS, FORMATS
from .._runtime.library import ops
from ._half import HalfEmbedding
from ._matrix import Matrix, check_options, quantize, zeros
from ._packed_weight import PackedWeight, Tie
from ._traced_weight import read_only

# Of what a state dict holds. A change needs a migration in _load_from_state_dict.
STATE_VERSION = 1
# A saved model has a `weight` of this shape for each layer of ours, so that it cannot be loaded as a float model.
PLACEHOLDER_SHAPE = (1, 1, 1)


def drop_placeholder(state: dict[str, Any], prefix: str) -> None:
    if getattr(state.get(prefix + "weight"), "shape", None) == PLACEHOLDER_SHAPE:
        del state[prefix + "weight"]


class _Packed(Module):
    """A frozen `[rows, columns]` matrix. Its state is `packed`, `scales` for int8, and `format`: int32 (version, GGUF's
    number for the type, columns). That is a tensor so that safetensors keeps it."""

    packed: Tensor
    scales: Tensor | None
    _like: Tensor  # follows .to() and .half(), to say what expanded values are
    _float_class: type[Module]  # what the layer becomes when its weight is written
    _transposed = False  # whether `weight` is `[columns, rows]`

    def _hold(self, matrix: Matrix, tie: Tie | None = None) -> None:
        self._leave_tie()
        self.qtype, self._columns, self._tie = matrix.qtype, matrix.shape[1], tie or Tie()
        self._tie.layers.add(self)
        like = torch.empty(0, dtype=matrix.dtype, device=matrix.packed.device)
        self._buffers.update(packed=matrix.packed, scales=matrix.scales, _like=like)
        self._non_persistent_buffers_set.add("_like")
        self._set_sizes(*matrix.shape)

    def _set_sizes(self, rows: int, columns: int) -> None:
        raise NotImplementedError

    def _matrix(self) -> Matrix:
        buffers: Any = self._buffers  # Module's lookup of an attribute would show in the time of one row
        return Matrix(buffers["packed"], buffers["scales"], self.qtype, buffers["_like"].dtype)

    def _tied_layers(self) -> list["_Packed"]:
        return [other for other in self._tie.layers if other is not self and other.packed is self.packed]

    def _leave_tie(self) -> None:
        if "_tie" in vars(self):
            self._tie.layers.discard(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_tie": Tie()} | state)  # 0.1.0 had no ties
        self._tie.layers.add(self)

    @property
    def weight(self) -> Any:
        """A tensor that stands for the matrix. A write to it makes this a float layer."""
        if torch.compiler.is_compiling():
            expanded = self._matrix().expand()
            return read_only(expanded.t() if self._transposed else expanded)
        return PackedWeight.of(self)

    @weight.setter
    def weight(self, value: Any) -> None:
        """Module assigns parameters through `register_parameter`, so this gets only what is none."""
        raise TypeError(f"{type(self).__name__}: weight must be a torch.nn.Parameter, got {type(value).__name__}")

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name != "weight" or param is None:
            super().register_parameter(name, param)
        elif not isinstance(param, PackedWeight):
            self._unpack(param)
        elif param._is_whole() and param._source.transposed == self._transposed:
            self._hold(param._source.matrix, param._source.tie)
        else:
            self._unpack(param._source.parameter if param._is_replaced() else Parameter(param.dequantize(), False))

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Blocks that are assigned reach the tied layers too. Shards do not, as each layer is split in its own way."""
        tied = self._tied_layers() if name in ("packed", "scales") and type(tensor) is Tensor else []
        super().register_buffer(name, tensor, persistent)
        if name == "packed" and self._like.device != self.packed.device:
            self._like = torch.empty_like(self._like, device=self.packed.device)
        self._share_buffers(tied)

    def _share_buffers(self, tied: list["_Packed"]) -> None:
        for other in tied:
            other._buffers.update(packed=self.packed, scales=self.scales, _like=self._like)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales, tied = self.scales, self._tied_layers()
        super()._apply(fn, recurse)
        # .half() must not round the scales.
        if scales is not None and self.scales is not None and self.scales.dtype != scales.dtype:
            self._buffers["scales"] = scales.to(self.scales.device)
        self._share_buffers(tied)
        return self

    def _check_can_unpack(self) -> None:
        if "_float_class" not in vars(type(self)) or "forward" in vars(self) or hasattr(self.packed, "device_mesh"):
            raise RuntimeError(
                f"{type(self).__name__}: the weight cannot be written, since a packed layer that is sharded, offloaded "
                "or subclassed cannot become a float layer"
            )

    def _unpack(self, weight: Any) -> None:
        self._check_can_unpack()
        self._leave_tie()
        if weight.dim() == 2:
            self._set_sizes(*(weight.shape[::-1] if self._transposed else weight.shape))
        for name in ("packed", "scales", "_like", "qtype", "_columns", "_tie"):
            delattr(self, name)
        vars(self).pop("int8_activations", None)
        self._parameters = {"weight": weight} | self._parameters
        self.__class__ = self._float_class  # type: ignore[assignment]

    @property
    def format(self) -> Tensor:
        """As in the state dict. torch.distributed.checkpoint looks each key up as an attribute."""
        return torch.tensor([STATE_VERSION, FORMATS[self.qtype].code, self._columns], dtype=torch.int32, device="cpu")

    def _format_mismatch(self, stored: Tensor | None, prefix: str) -> str | None:
        """Q4_0 and Q4_K rows have the same length, as do Q5_0 and Q5_K: shapes alone cannot tell them apart."""
        if stored is not None and stored.tolist() == self.format.tolist():
            return None
        return f"{prefix}packed is {_describe(stored)}, but the layer is {_describe(self.format)}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + "format"] = self.format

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
        if prefix + "weight" in state and prefix + "packed" not in state:
            shape = getattr(state[prefix + "weight"], "shape", ())
            if shape != self.weight.shape:
                errors.append(f"{prefix}weight must have shape {list(self.weight.shape)}, got {list(shape)}")
                return
            self._unpack_for_loading()
            self._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
            return

        stored = state.pop(prefix + "format", None)
        if stored is None and prefix + "packed" not in state:
            missing.append(prefix + "format")
        elif mismatch := self._format_mismatch(stored, prefix):
            errors.append(mismatch)
            return
        if prefix + "packed" in state:
            self._tie.loaded.add(self)
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)

    def _unpack_for_loading(self) -> None:
        """Tied layers share the float weight, unless the state has blocks for them, as 0.1.0's have for a head."""
        weight = Parameter(torch.empty(self.weight.shape, dtype=self._like.dtype, device=self.packed.device), False)
        loaded = self._tie.loaded
        tied = [other for other in self._tied_layers() if other not in loaded or self in loaded]
        for layer in (self, *tied):
            layer._check_can_unpack()
        for other in tied:
            rounds = getattr(other, "int8_activations", False)
            other._unpack(weight)
            accept_packed_state(other, rounds)
        self._unpack(weight)


def _describe(stored: Tensor | None) -> str:
    values = [] if stored is None else stored.flatten().tolist()
    if values and values[0] > STATE_VERSION:
        return f"in format version {values[0]}, from a newer brotensor_torch"
    qtype = _qtype_of(values)
    return f"{qtype} with rows of {values[2]}" if qtype else "of no stated format"


def _qtype_of(format: list[int]) -> str | None:
    return next((name for name, form in FORMATS.items() if len(format) == 3 and form.code == format[1]), None)


def _wrap(caller: str, blocks: Tensor, qtype: str, dtype: torch.dtype | None) -> Matrix:
    if qtype not in BLOCK_FORMATS or blocks.dim() != 2:
        raise ValueError(f"{caller}: blocks must be a matrix of a GGUF type, got {qtype!r} {list(blocks.shape)}")
    if blocks.dtype != torch.uint8 or blocks.shape[1] % BLOCK_FORMATS[qtype].bytes:
        raise ValueError(
            f"{caller}: blocks must be uint8 rows of whole {qtype} blocks, got {blocks.dtype} {list(blocks.shape)}"
        )
    return Matrix(blocks, None, qtype, dtype or torch.get_default_dtype())


class _PackedProduct(_Packed):
    int8_activations: bool
    bias: Any

    def forward(self, x: Tensor) -> Tensor:
        buffers = self._buffers
        if self.qtype == "int8":
            return ops.linear_int8w.default(x, buffers["packed"], buffers["scales"], self.bias, self.int8_activations)
        return ops.gguf_linear.default(x, buffers["packed"], self.qtype, self.bias, self.int8_activations)

    def extra_repr(self) -> str:
        shown = f"{self._columns}, {len(self.packed)}, {self.qtype!r}, bias={self.bias is not None}"
        return shown + (", int8_activations=True" if self.int8_activations else "")


class PackedLinear(_PackedProduct, torch.nn.Linear):
    """A `torch.nn.Linear` with a frozen, packed weight. Gradients reach the input and the bias.

    A write to `weight` turns the layer into a plain `torch.nn.Linear`.

    Args:
        qtype: a GGUF type, such as "Q4_K", or "int8".
        int8_activations: as in `gguf_linear` or `linear_int8w`. It is not part of the state.
    """

    _float_class = torch.nn.Linear

    def __init__(
        self,
        in_features: int,
        out_features: int,
        qtype: str,
        bias: bool = True,
        *,
        int8_activations: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Module.__init__(self)
        check_options("PackedLinear", qtype, in_features)
        self._hold(zeros(out_features, in_features, qtype, device, dtype))
        self.int8_activations = int8_activations
        self.register_parameter(
            "bias", Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        )

    def _set_sizes(self, rows: int, columns: int) -> None:
        self.out_features, self.in_features = rows, columns

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, qtype: str, *, int8_activations: bool = False) -> "PackedLinear":
        """Quantises a layer's weight, and shares its bias. Raises ValueError for a weight that the type cannot hold."""
        new = cls(0, 0, qtype, False, int8_activations=int8_activations, device="meta")
        new._hold(quantize("PackedLinear", layer.weight, qtype))
        new.bias = layer.bias
        return new.train(layer.training)

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, qtype: str, bias: Tensor | None = None, *, int8_activations: bool = False
    ) -> "PackedLinear":
        """Wraps GGUF blocks, such as a `PackedTensor`'s, without copying them."""
        matrix = _wrap("PackedLinear", blocks, qtype, None)
        new = cls(0, 0, qtype, False, int8_activations=int8_activations, device="meta")
        new._hold(matrix)
        new.bias = bias if bias is None or isinstance(bias, Parameter) else Parameter(bias)
        return new


_TABLE_DEFAULTS = {
    "padding_idx": None,
    "max_norm": None,
    "norm_type": 2.0,
    "scale_grad_by_freq": False,
    "sparse": False,
}


class PackedEmbedding(_Packed, torch.nn.Embedding):
    """A `torch.nn.Embedding` with a frozen, packed table. Rows come out in the module's dtype.

    A write to `weight` turns the layer into a plain `torch.nn.Embedding`.
    """

    _float_class: type[Module] = torch.nn.Embedding

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        qtype: str,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        Module.__init__(self)
        check_options("PackedEmbedding", qtype, columns=embedding_dim)
        self._hold(zeros(num_embeddings, embedding_dim, qtype, device, dtype))
        vars(self).update(_TABLE_DEFAULTS)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(_TABLE_DEFAULTS | state)  # which 0.1.0 did not have

    def _set_sizes(self, rows: int, columns: int) -> None:
        self.num_embeddings, self.embedding_dim = rows, columns

    @classmethod
    def from_float(cls, layer: torch.nn.Embedding, qtype: str) -> "PackedEmbedding":
        """Quantises a layer's table. Raises ValueError for one that the type cannot hold."""
        if layer.max_norm is not None:
            raise ValueError(f"PackedEmbedding: max_norm must be None, got {layer.max_norm}")
        new = cls(0, 0, qtype, device="meta")
        new._hold(quantize("PackedEmbedding", layer.weight, qtype))
        new.padding_idx = layer.padding_idx
        return new.train(layer.training)

    @classmethod
    def from_blocks(cls, blocks: Tensor, qtype: str, *, dtype: torch.dtype | None = None) -> "PackedEmbedding":
        """Wraps GGUF blocks, such as a `PackedTensor`'s, without copying them."""
        matrix = _wrap("PackedEmbedding", blocks, qtype, dtype)
        new = cls(0, 0, qtype, device="meta")
        new._hold(matrix)
        return new

    def forward(self, indices: Tensor) -> Tensor:
        return self._matrix().embedding(indices)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.qtype!r}"


class _PackedConv1D(_PackedProduct):
    """Stored as a `PackedLinear` is. Its `weight` is still `[in, out]`, as peft and float checkpoints expect."""

    _transposed = True
    __repr__ = Module.__repr__

    def _set_sizes(self, rows: int, columns: int) -> None:
        self.nf, self.nx = rows, columns


@functools.cache
def _packed_class(kind: Any) -> Any:
    """For transformers' `Conv1D`; or for a subclass of `torch.nn.Embedding`, such as one that scales its rows, whose
    `super().forward` is then ours."""

    def reduce(layer: Module, protocol: Any) -> Any:
        return _new_packed, (kind,), layer.__getstate__()

    bases = (kind, PackedEmbedding) if issubclass(kind, torch.nn.Embedding) else (_PackedConv1D, kind)
    return type(
        f"Packed{kind.__name__}", bases, {"_float_class": kind, "__reduce_ex__": reduce, "__module__": __name__}
    )


def _new_packed(kind: Any) -> Module:
    """Pickles name this function."""
    return object.__new__(_packed_class(kind))


def is_conv1d(layer: Module) -> bool:
    """Whether it is GPT-2's linear layer, whose weight is `[in, out]`."""
    kinds = type(layer).__mro__
    return any((kind.__module__, kind.__name__) == ("transformers.pytorch_utils", "Conv1D") for kind in kinds)


def pack_(layer: Any, matrix: Matrix, int8_activations: bool, tie: Tie | None = None) -> None:
    """Turns a linear layer, a `Conv1D` or a table into the packed layer that holds this matrix."""
    if isinstance(layer, torch.nn.Embedding):
        kind: Any = type(layer)
        is_torchs = kind in (torch.nn.Embedding, HalfEmbedding)
        layer.__class__ = PackedEmbedding if is_torchs else _packed_class(kind)
    elif is_conv1d(layer):
        layer.__class__, layer.int8_activations = _packed_class(layer.__class__), int8_activations
    else:
        layer.__class__, layer.int8_activations = PackedLinear, int8_activations
    del layer._parameters["weight"]
    layer._hold(matrix, tie)


def accept_packed_state(layer: Module, int8_activations: bool) -> None:
    """Lets a float linear layer load blocks. 0.1.0's `quantize_` packed some layers that now stay as they are."""
    if isinstance(layer, torch.nn.Linear):
        layer.register_load_state_dict_pre_hook(functools.partial(_pack_for_loading, int8_activations))


def _pack_for_loading(int8_activations: bool, layer: Any, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Pickles name this function."""
    if isinstance(layer, _Packed) or prefix + "packed" not in state or prefix + "format" not in state:
        return
    qtype, weight = _qtype_of(state[prefix + "format"].tolist()), layer.weight
    if qtype:
        matrix = zeros(layer.out_features, layer.in_features, qtype, weight.device, weight.dtype)
        if state[prefix + "packed"].shape == matrix.packed.shape and state[prefix + "format"][0] == STATE_VERSION:
            pack_(layer, matrix, int8_activations)
            del state[prefix + "format"]  # the float layer's loading is under way, and knows only buffers
