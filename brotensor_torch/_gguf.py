"""Reads GGUF files. Tensors are mapped, not copied, and each count and offset is checked against the file's size."""

import math
import mmap
import os
import re
import struct
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ._formats import BLOCK_FORMATS

# By GGUF's numbers for them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {0: torch.float32, 1: torch.float16, 28: torch.float64, 30: torch.bfloat16}
_PLAIN |= {24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64}
_PACKED = {form.code: name for name, form in BLOCK_FORMATS.items()}


class GGUFError(ValueError):
    """A file cannot be read as GGUF. The message names it, and the cause."""


class PackedTensor(NamedTuple):
    """A quantised tensor as the `gguf_` ops take it: uint8 `[..., bytes per row]`, and its type."""

    blocks: Tensor
    qtype: str

    @property
    def shape(self) -> torch.Size:
        """Of the values that it holds."""
        form = BLOCK_FORMATS[self.qtype]
        return torch.Size([*self.blocks.shape[:-1], self.blocks.shape[-1] // form.bytes * form.values])


@dataclass(frozen=True, repr=False)
class GGUFFile:
    """A file's metadata, and its tensors by name, with their dimensions in PyTorch's order."""

    metadata: dict[str, Any]
    tensors: dict[str, Tensor | PackedTensor]

    def __repr__(self) -> str:
        return f"<GGUFFile with {len(self.metadata)} keys and {len(self.tensors)} tensors>"


def _name_of(code: int) -> str:
    try:
        from gguf import GGMLQuantizationType

        return str(GGMLQuantizationType(code).name)
    except (ImportError, ValueError):
        return str(code)


class _Reader:
    """`expanded` collects the names of the types that have no kernel. If it is None, they are refused."""

    def __init__(self, path: Path, expanded: set[str] | None) -> None:
        self.path, self.expanded, self.at, self.reading = path, expanded, 0, "the header"
        with open(path, "rb") as file:
            if (magic := file.read(4)) != b"GGUF":
                pointer = magic + file.read(19) == b"version https://git-lfs"
                found = "is a Git LFS pointer" if pointer else f"starts with {magic!r}" if magic else "is empty"
                raise self.error(f"not a GGUF file: it {found}")
            # Private pages: a write to a tensor never reaches the file.
            self.data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.path}: {cause}")

    def need(self, start: int, size: int) -> None:
        if start + size > len(self.data):
            raise self.error(
                f"truncated or damaged: {self.reading} needs {start + size} bytes, and the file has {len(self.data)}"
            )

    def scalars(self, code: str, count: int = 1) -> tuple[Any, ...]:
        size = struct.calcsize("<" + code) * count
        self.need(self.at, size)
        self.at += size
        return struct.unpack_from(f"<{count}{code}", self.data, self.at - size)

    def strings(self, count: int = 1) -> list[str]:
        self.need(self.at, 8 * count)
        data, found = self.data, []
        for _ in range(count):
            start = self.at + 8
            self.at = start + int.from_bytes(data[self.at : start], "little")
            self.need(self.at, 0)
            # A token need not be whole UTF-8. This keeps its bytes.
            found.append(data[start : self.at].decode("utf-8", "surrogateescape"))
        return found

    def values(self, kind: int, count: int = 1, depth: int = 0) -> list[Any]:
        if kind in _SCALARS:
            return list(self.scalars(_SCALARS[kind], count))
        if kind == _STRING:
            return self.strings(count)
        if kind != _ARRAY:
            raise self.error(f"{self.reading} has the unknown value type {kind}")
        if depth > 16:
            raise self.error(f"{self.reading} nests arrays more than 16 deep")
        self.need(self.at, 12 * count)
        return [self.values(self.scalars("I")[0], self.scalars("Q")[0], depth + 1) for _ in range(count)]

    def view(self, start: int, shape: list[int], dtype: torch.dtype) -> Tensor:
        count = math.prod(shape)
        self.need(start, count * dtype.itemsize)
        if count == 0:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self.data, dtype=dtype, count=count, offset=start).view(shape)

    def blocks(self, start: int, shape: list[int], name: str, values: int, size: int) -> Tensor:
        if not shape or shape[-1] % values:
            raise self.error(
                f"{self.reading} has the shape {shape}, whose rows are not whole {name} blocks of {values}"
            )
        return self.view(start, [*shape[:-1], shape[-1] // values * size], torch.uint8)

    def tensor(self, start: int, shape: list[int], code: int) -> Tensor | PackedTensor:
        if math.prod(max(size, 1) for size in shape) >= 2**60:
            raise self.error(f"{self.reading} has the impossible shape {shape}")
        if code in _PLAIN:
            return self.view(start, shape, _PLAIN[code])
        if qtype := _PACKED.get(code):
            return PackedTensor(self.blocks(start, shape, qtype, *BLOCK_FORMATS[qtype][1:]), qtype)
        if self.expanded is None:
            raise self.error(
                f"{self.reading} has type {_name_of(code)}, which cannot stay packed; "
                f"use a file whose types are among {', '.join(BLOCK_FORMATS)}, such as Q4_K_M"
            )
        try:
            import gguf
        except ImportError:
            raise self.error(
                f"{self.reading} has type {code}, which has no kernel: `pip install gguf` to expand it"
            ) from None
        if code not in set(gguf.GGMLQuantizationType):
            raise self.error(f"{self.reading} has the unknown type {code}")
        kind = gguf.GGMLQuantizationType(code)
        blocks = self.blocks(start, shape, kind.name, *gguf.GGML_QUANT_SIZES[kind])
        self.expanded.add(kind.name)
        try:
            return torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)) if blocks.numel() else torch.empty(shape)
        except NotImplementedError:
            raise self.error(f"{self.reading} has type {kind.name}, which the gguf package cannot expand") from None

    def read(self) -> GGUFFile:
        _, version = self.scalars("I", 2)
        if version not in (2, 3):
            swapped = version and version % 2**24 == 0
            raise self.error(
                "big-endian GGUF is not supported"
                if swapped
                else f"GGUF version {version} is not supported, only 2 and 3"
            )
        tensor_count, key_count = self.scalars("Q", 2)
        self.need(self.at, 24 * tensor_count + 13 * key_count)

        metadata: dict[str, Any] = {}
        for number in range(key_count):
            self.reading = f"key {number}"
            (key,) = self.strings()
            self.reading = f"the key {key[:80]!r}"
            if key in metadata:
                raise self.error(f"{self.reading} appears twice")
            (metadata[key],) = self.values(self.scalars("I")[0])
        alignment = metadata.get("general.alignment", 32)
        if type(alignment) is not int or alignment <= 0 or alignment % 8:
            raise self.error(f"general.alignment must be a positive multiple of 8, got {alignment!r:.80}")

        listed: dict[str, tuple[list[int], int, int]] = {}
        for number in range(tensor_count):
            self.reading = f"tensor {number}"
            (name,), (rank,) = self.strings(), self.scalars("I")
            if name in listed or rank > 8:
                raise self.error(
                    f"the tensor {name[:80]!r} " + ("appears twice" if name in listed else f"has {rank} dimensions")
                )
            listed[name] = list(self.scalars("Q", rank))[::-1], self.scalars("I")[0], self.scalars("Q")[0]

        data_start, tensors = self.at + -self.at % alignment, {}
        for name, (shape, code, offset) in listed.items():
            self.reading = f"the tensor {name[:80]!r}"
            if offset % alignment:
                raise self.error(f"{self.reading} is at offset {offset}, which is not aligned to {alignment}")
            tensors[name] = self.tensor(data_start + offset, shape, code)
        return GGUFFile(metadata, tensors)


def _join_shards(path: Path, given: GGUFFile, expanded: set[str] | None) -> GGUFFile:
    count, name = given.metadata["split.count"], re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", path.name, re.S)
    if not name or int(name[2]) != count:
        raise GGUFError(
            f"{path}: it is one of {count!r:.80} shards, and its name must end in -NNNNN-of-NNNNN.gguf to find them"
        )
    whole = GGUFFile({}, {})
    for number in range(int(name[2])):
        other = path.with_name(f"{name[1]}-{number + 1:05d}-of-{name[2]}.gguf")
        if not other.exists():
            raise GGUFError(f"{path}: shard {number + 1} of {count} is missing: {other.name}")
        shard = given if other == path else _Reader(other, expanded).read()
        if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (number, count):
            raise GGUFError(f"{other}: its metadata does not say that it is shard {number + 1} of {count}")
        if repeated := whole.tensors.keys() & shard.tensors.keys():
            raise GGUFError(f"{other}: the tensor {min(repeated)!r} is in an earlier shard too")
        whole = GGUFFile(shard.metadata | whole.metadata, whole.tensors | shard.tensors)
    if (promised := whole.metadata.get("split.tensors.count", len(whole.tensors))) != len(whole.tensors):
        raise GGUFError(f"{path}: the shards hold {len(whole.tensors)} tensors, not {promised!r:.80}")
    return whole


def open_gguf(path: Path, expanded: set[str] | None) -> GGUFFile:
    file = _Reader(path, expanded).read()
    return file if file.metadata.get("split.count", 0) in (0, 1) else _join_shards(path, file, expanded)


def read_gguf(path: str | os.PathLike[str]) -> GGUFFile:
    """Opens a GGUF file, or a split one by any of its shards, without reading the weights.

    Float and integer tensors come as tensors, and the eight types that have kernels as `PackedTensor`s. Both are mapped
    from the file, which must not change while they live; writing to them leaves it alone. Any other type is expanded
    to float32 by the `gguf` package, with a warning.

    Raises:
        GGUFError: for a file that is not GGUF, is truncated or damaged, or lacks a shard.
    """
    expanded: set[str] = set()
    file = open_gguf(Path(path), expanded)
    if expanded:
        warnings.warn(
            f"{path}: there is no kernel for {', '.join(sorted(expanded))}, so those tensors were expanded to float32",
            stacklevel=2,
        )
    return file
