"""Layers whose weights stay packed."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._formats import BLOCK_FORMATS, FORMATS
from .._library import ops

# Of what a state dict holds. A change needs a migration in _load_from_state_dict.
STATE_VERSION = 1

_Layer = TypeVar("_Layer", bound="_Packed")


class _Packed(torch.nn.Module):
    """A frozen `[rows, columns]` matrix. Its state is `packed`, `scales` for int8, and `format`: int32 (version, GGUF's
    number for the type, columns). That is a tensor so that safetensors keeps it."""

    packed: Tensor
    scales: Tensor | None
    _like: Tensor

    def __init__(self, rows: int, columns: int, qtype: str, device: Any, dtype: torch.dtype | None) -> None:
        super().__init__()
        name, form = type(self).__name__, FORMATS.get(qtype)
        if form is None:
            raise ValueError(f"{name}: qtype must be one of {', '.join(FORMATS)}, got {qtype!r}")
        if columns % form.values:
            raise ValueError(f"{name}: {qtype} needs rows of a multiple of {form.values} values, got {columns}")
        self.qtype, self._columns, is_int8 = qtype, columns, qtype == "int8"
        shape = rows, columns // form.values * form.bytes
        self.register_buffer("packed", torch.zeros(shape, dtype=torch.int8 if is_int8 else torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(rows, dtype=torch.float32, device=device) if is_int8 else None)
        # Follows .to() and .half(), to say what expanded values are.
        self.register_buffer("_like", torch.empty(0, dtype=dtype, device=device), persistent=False)

    @property
    def weight(self) -> Tensor:
        """A new, expanded copy, for code that reads a layer's weight instead of calling it."""
        if self.scales is not None:
            return (self.packed * self.scales[:, None]).to(self._like.dtype)
        return ops.gguf_dequantize(self.packed, self.qtype, self._like.dtype)

    def _adopt(self: _Layer, packed: Tensor, scales: Tensor | None = None) -> _Layer:
        if packed.dtype != self.packed.dtype or packed.shape != self.packed.shape:
            raise ValueError(
                f"{type(self).__name__}: blocks must be uint8 rows of whole {self.qtype} blocks, "
                f"got {packed.dtype} {list(packed.shape)}"
            )
        self.packed, self.scales, self._like = packed, scales, torch.empty_like(self._like, device=packed.device)
        return self

    def _quantize(self: _Layer, weight: Tensor) -> _Layer:
        weight = weight.detach()
        if not weight.is_meta and not weight.isfinite().all():
            raise ValueError(
                f"{type(self).__name__}: the weight must be finite, got {weight[~weight.isfinite()][0].item()}"
            )
        return (
            self._adopt(*ops.quantize_int8(weight))
            if self.qtype == "int8"
            else self._adopt(ops.gguf_quantize(weight, self.qtype))
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        scales = self.scales
        super()._apply(fn, recurse)
        # .half() must not round the scales.
        if scales is not None and self.scales is not None and self.scales.dtype != scales.dtype:
            self.scales = scales.to(self.scales.device)
        return self

    def _format(self) -> list[int]:
        return [STATE_VERSION, FORMATS[self.qtype].code, self._columns]

    @property
    def format(self) -> Tensor:
        """As in the state dict. torch.distributed.checkpoint looks each key up as an attribute."""
        return torch.tensor(self._format(), dtype=torch.int32, device="cpu")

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
        # Q4_0 and Q4_K rows have the same length, as do Q5_0 and Q5_K: shapes alone cannot tell them apart.
        stored = state.pop(prefix + "format", None)
        if stored is None and prefix + "packed" not in state:
            missing.append(prefix + "format")
        elif stored is None or stored.tolist() != self._format():
            errors.append(f"{prefix}packed is {_describe(stored)}, but the layer is {_describe(self.format)}")
            return
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, unexpected, errors)
        if self._like.device != self.packed.device:  # after assign=True
            self._like = torch.empty_like(self._like, device=self.packed.device)


def _describe(stored: Tensor | None) -> str:
    values = [] if stored is None else stored.flatten().tolist()
    if values and values[0] > STATE_VERSION:
        return f"in format version {values[0]}, from a newer brotensor_torch"
    names = [name for name, form in FORMATS.items() if len(values) == 3 and form.code == values[1]]
    return f"{names[0]} with rows of {values[2]}" if names else "of no stated format"


def _shape_of(layer: type, blocks: Tensor, qtype: str) -> tuple[int, int]:
    if qtype not in BLOCK_FORMATS or blocks.dim() != 2:
        raise ValueError(
            f"{layer.__name__}: blocks must be a matrix of a GGUF type, got {qtype!r} {list(blocks.shape)}"
        )
    return len(blocks), blocks.shape[1] // BLOCK_FORMATS[qtype].bytes * BLOCK_FORMATS[qtype].values


class PackedLinear(_Packed):
    """`torch.nn.Linear` with a frozen, packed weight. Gradients reach the input and the bias.

    Args:
        qtype: a GGUF type, such as "Q4_K", or "int8".
        int8_activations: as in `gguf_linear`, for the GGUF types. It is not part of the state.
    """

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
        super().__init__(out_features, in_features, qtype, device, dtype)
        if int8_activations and qtype == "int8":
            raise ValueError("PackedLinear: int8_activations needs a GGUF type, such as Q8_0, got 'int8'")
        self.in_features, self.out_features, self.int8_activations = in_features, out_features, int8_activations
        self.bias = torch.nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None

    @classmethod
    def from_float(cls, layer: torch.nn.Linear, qtype: str, *, int8_activations: bool = False) -> "PackedLinear":
        """Quantises a layer's weight, and shares its bias."""
        weight = layer.weight
        new = cls(
            weight.shape[1],
            len(weight),
            qtype,
            False,
            int8_activations=int8_activations,
            device="meta",
            dtype=weight.dtype,
        )
        new.bias = layer.bias
        return new._quantize(weight).train(layer.training)

    @classmethod
    def from_blocks(
        cls, blocks: Tensor, qtype: str, bias: Tensor | None = None, *, int8_activations: bool = False
    ) -> "PackedLinear":
        """Wraps GGUF blocks, such as a `PackedTensor`'s, without copying them."""
        rows, columns = _shape_of(cls, blocks, qtype)
        new = cls(columns, rows, qtype, False, int8_activations=int8_activations, device="meta")
        new.bias = bias if bias is None or isinstance(bias, torch.nn.Parameter) else torch.nn.Parameter(bias)
        return new._adopt(blocks)

    def forward(self, x: Tensor) -> Tensor:
        if self.qtype == "int8":
            return ops.linear_int8w.default(x, self.packed, self.scales, self.bias)
        return ops.gguf_linear.default(x, self.packed, self.qtype, self.bias, self.int8_activations)

    def extra_repr(self) -> str:
        shown = f"{self.in_features}, {self.out_features}, {self.qtype!r}, bias={self.bias is not None}"
        return shown + ", int8_activations=True" * self.int8_activations


class PackedEmbedding(_Packed):
    """`torch.nn.Embedding` with a frozen table of a GGUF type. Rows come out in the module's dtype."""

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        qtype: str,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        if qtype == "int8":
            raise ValueError("PackedEmbedding: qtype must be a GGUF type, such as Q8_0, got 'int8'")
        super().__init__(num_embeddings, embedding_dim, qtype, device, dtype)
        self.num_embeddings, self.embedding_dim = num_embeddings, embedding_dim

    @classmethod
    def from_float(cls, layer: torch.nn.Embedding, qtype: str) -> "PackedEmbedding":
        """Quantises a layer's table."""
        if layer.max_norm is not None:
            raise ValueError(f"PackedEmbedding: max_norm must be None, got {layer.max_norm}")
        weight = layer.weight
        return (
            cls(len(weight), weight.shape[1], qtype, device="meta", dtype=weight.dtype)
            ._quantize(weight)
            .train(layer.training)
        )

    @classmethod
    def from_blocks(cls, blocks: Tensor, qtype: str, *, dtype: torch.dtype | None = None) -> "PackedEmbedding":
        """Wraps GGUF blocks, such as a `PackedTensor`'s, without copying them."""
        return cls(*_shape_of(cls, blocks, qtype), qtype, device="meta", dtype=dtype)._adopt(blocks)

    def forward(self, indices: Tensor) -> Tensor:
        return ops.gguf_embedding.default(self.packed, self.qtype, indices, self._like.dtype)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self.qtype!r}"
