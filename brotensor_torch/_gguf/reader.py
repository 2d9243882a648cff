"""Reads GGUF files. Every count and offset of a header is checked before anything of that size is allocated."""

import contextlib
import ctypes
import functools
import math
import mmap
import os
import re
import stat
import struct
import sys
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops.quant.formats import BLOCK_FORMATS
from .tokens import end_tokens

# By GGUF's numbers for them.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_PLAIN = {0: torch.float32, 1: torch.float16, 28: torch.float64, 30: torch.bfloat16}
_PLAIN |= {24: torch.int8, 25: torch.int16, 26: torch.int32, 27: torch.int64}
_PACKED = {form.code: name for name, form in BLOCK_FORMATS.items()}

# A vocabulary of 262,144 tokens, with its scores, types and merges, has under a tenth of these values and bytes.
_MAX_VALUES, _MAX_HEADER_BYTES = 2**24, 2**28
_MAX_NAME_BYTES = 2**16 - 1  # the format's own limit for a key

# Without it, Linux refuses a private mapping that is larger than memory. Python has a name for it only from 3.13.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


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

    @property
    def end_tokens(self) -> list[int]:
        """The tokens at which llama.cpp stops generating, with the file's end-of-sequence token first."""
        return end_tokens(self.metadata)

    def __repr__(self) -> str:
        return f"<GGUFFile with {len(self.metadata)} keys and {len(self.tensors)} tensors>"


class StoredTensor(NamedTuple):
    """A tensor that has not been read yet."""

    shape: torch.Size  # of its values
    dtype: torch.dtype  # uint8 if it is quantised
    qtype: str | None
    stored_shape: torch.Size  # with a quantised row counted in bytes
    shard: "_Shard"
    start: int

    @property
    def nbytes(self) -> int:
        return self.stored_shape.numel() * self.dtype.itemsize

    def rows(self, first: int, count: int) -> "StoredTensor":
        """A part of its first dimension."""
        return self._replace(
            shape=torch.Size([count, *self.shape[1:]]),
            stored_shape=torch.Size([count, *self.stored_shape[1:]]),
            start=self.start + first * self.stored_shape[1:].numel() * self.dtype.itemsize,
        )

    def read(self, mapped: bool) -> Tensor:
        """Its values or its blocks: a view of the file's pages, or else memory of its own."""
        if not (count := self.stored_shape.numel()):
            return torch.empty(self.stored_shape, dtype=self.dtype, device="cpu")
        if mapped:
            flat = torch.frombuffer(self.shard.pages, dtype=self.dtype, count=count, offset=self.start)
            return flat.view(self.stored_shape)
        t = torch.empty(self.stored_shape, dtype=self.dtype, device="cpu")
        self.shard.read_into(t, self.start)
        return t


class Header(NamedTuple):
    metadata: dict[str, Any]
    tensors: dict[str, StoredTensor]


class _Shard:
    """One open file."""

    def __init__(self, path: Path, file: BufferedReader) -> None:
        self.path, self.file = path, file
        self.status = os.fstat(file.fileno())
        self.at, self.values_seen, self.reading = 0, 0, "the header"

    def error(self, cause: str) -> GGUFError:
        return GGUFError(f"{self.path}: {cause}")

    @functools.cached_property
    def pages(self) -> mmap.mmap:
        """They are private: a write to a tensor never reaches the file."""
        try:
            return mmap.mmap(self.file.fileno(), self.status.st_size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        except (OSError, ValueError) as error:
            raise self.error(f"its {self.status.st_size} bytes cannot be mapped: {error}") from None

    def read_into(self, t: Tensor, start: int) -> None:
        # Tensor.numpy() would forbid resizing t's storage from then on, which FSDP does.
        target = (ctypes.c_char * t.nbytes).from_address(t.data_ptr())
        self.file.seek(start)
        if self.file.readinto(target) != t.nbytes:
            raise self.error("it changed while it was being read")

    def check_unchanged(self) -> None:
        now = os.fstat(self.file.fileno())
        if (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns):
            raise self.error("it changed while it was being read")

    def need(self, end: int) -> None:
        if end > self.status.st_size:
            raise self.error(
                f"truncated or damaged: {self.reading} needs {end} bytes, and the file has {self.status.st_size}"
            )

    def advance(self, size: int) -> None:
        self.at += size
        self.need(self.at)
        if self.at > _MAX_HEADER_BYTES:
            raise self.error(f"damaged or too large: {self.reading} takes the header past {_MAX_HEADER_BYTES} bytes")

    def take(self, size: int) -> bytes:
        self.advance(size)
        if len(data := self.file.read(size)) != size:
            raise self.error("it changed while it was being read")
        return data

    def skip(self, size: int) -> None:
        self.advance(size)
        self.file.seek(size, os.SEEK_CUR)

    def expect(self, count: int, least_bytes: int) -> None:
        """Refuses a count of values that the rest of the file, or memory, could not hold."""
        self.need(self.at + count * least_bytes)
        self.values_seen += count
        if self.values_seen > _MAX_VALUES:
            raise self.error(f"damaged or too large: {self.reading} takes the header past {_MAX_VALUES} values")

    def scalars(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"<{count}{code}", self.take(struct.calcsize("<" + code) * count))

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def text(self, size: int) -> str:
        """A token need not be whole UTF-8. This keeps its bytes."""
        return self.take(size).decode("utf-8", "surrogateescape")

    def name(self) -> str:
        if (size := self.integer(8)) > _MAX_NAME_BYTES:
            raise self.error(f"truncated or damaged: {self.reading} has a name of {size} bytes")
        return self.text(size)

    def skip_values(self, kind: int, count: int = 1, depth: int = 0) -> None:
        if kind in _SCALARS:
            self.expect(count, size := struct.calcsize("<" + _SCALARS[kind]))
            self.skip(count * size)
        elif kind == _STRING:
            self.expect(count, 8)
            for _ in range(count):
                self.skip(self.integer(8))
        elif kind != _ARRAY:
            raise self.error(f"{self.reading} has the unknown value type {kind}")
        elif depth > 16:
            raise self.error(f"{self.reading} nests arrays more than 16 deep")
        else:
            self.expect(count, 12)
            for _ in range(count):
                self.skip_values(self.integer(4), self.integer(8), depth + 1)

    def values(self, kind: int, count: int = 1) -> list[Any]:
        """Of what `skip_values` has accepted."""
        if kind in _SCALARS:
            return list(self.scalars(_SCALARS[kind], count))
        if kind == _STRING:
            return [self.text(self.integer(8)) for _ in range(count)]
        return [self.values(self.integer(4), self.integer(8)) for _ in range(count)]

    def value_at(self, place: int) -> Any:
        self.at = self.file.seek(place)
        return self.values(self.integer(4))[0]

    def tensor(self, start: int, shape: list[int], code: int) -> StoredTensor:
        if math.prod(max(size, 1) for size in shape) >= 2**60:
            raise self.error(f"{self.reading} has the impossible shape {shape}")
        dtype, qtype, stored_shape = _PLAIN.get(code, torch.uint8), None, shape
        if code not in _PLAIN:
            if not (qtype := _PACKED.get(code)):
                raise self.error(f"{self.reading} has the unknown type {code}")
            _, values, size = BLOCK_FORMATS[qtype]
            if not shape or shape[-1] % values:
                raise self.error(
                    f"{self.reading} has the shape {shape}, whose rows are not whole {qtype} blocks of {values}"
                )
            stored_shape = [*shape[:-1], shape[-1] // values * size]
        self.need(start + math.prod(stored_shape) * dtype.itemsize)
        return StoredTensor(torch.Size(shape), dtype, qtype, torch.Size(stored_shape), self, start)

    def check_signature(self) -> None:
        if not stat.S_ISREG(self.status.st_mode):
            raise self.error("it must be a regular file, not a pipe or a device")
        if (magic := self.file.read(4)) != b"GGUF":
            pointer = magic + self.file.read(19) == b"version https://git-lfs"
            found = "is a Git LFS pointer" if pointer else f"starts with {magic!r}" if magic else "is empty"
            raise self.error(f"not a GGUF file: it {found}")
        self.at = 4
        if (version := self.integer(4)) not in (2, 3):
            swapped = version and version % 2**24 == 0
            raise self.error(
                "big-endian GGUF is not supported"
                if swapped
                else f"GGUF version {version} is not supported, only 2 and 3"
            )

    def header(self, omit: Container[str]) -> Header:
        """A damaged count shows only in what follows it. So the values are skipped at first, and decoded last."""
        self.check_signature()
        tensor_count, key_count = self.scalars("Q", 2)
        self.expect(tensor_count, 24)
        self.expect(key_count, 13)

        places: dict[str, int] = {}
        for number in range(key_count):
            self.reading = f"key {number}"
            key = self.name()
            self.reading = f"the key {key[:80]!r}"
            if key in places:
                raise self.error(f"{self.reading} appears twice")
            places[key] = self.at
            self.skip_values(self.integer(4))

        listed: dict[str, tuple[list[int], int, int]] = {}
        for number in range(tensor_count):
            self.reading = f"tensor {number}"
            name, rank = self.name(), self.integer(4)
            if name in listed or rank > 8:
                raise self.error(
                    f"the tensor {name[:80]!r} " + ("appears twice" if name in listed else f"has {rank} dimensions")
                )
            listed[name] = list(self.scalars("Q", rank))[::-1], self.integer(4), self.integer(8)

        end = self.at
        alignment = self.value_at(places["general.alignment"]) if "general.alignment" in places else 32
        if type(alignment) is not int or alignment <= 0 or alignment % 8:
            raise self.error(f"general.alignment must be a positive multiple of 8, got {alignment!r:.80}")
        data_start, tensors = end + -end % alignment, {}
        for name, (shape, code, offset) in listed.items():
            self.reading = f"the tensor {name[:80]!r}"
            if offset % alignment:
                raise self.error(f"{self.reading} is at offset {offset}, which is not aligned to {alignment}")
            tensors[name] = self.tensor(data_start + offset, shape, code)
        return Header({key: self.value_at(place) for key, place in places.items() if key not in omit}, tensors)


def shard_names(name: str) -> list[str]:
    """Those of all the shards of a split file, from any one's. Another name has none."""
    parts = re.fullmatch(r"(.*)-\d{5}-of-(\d{5})\.gguf", name, re.S)
    return [f"{parts[1]}-{number + 1:05d}-of-{parts[2]}.gguf" for number in range(int(parts[2]))] if parts else []


def _join_shards(path: Path, given: Header, header_of: Callable[[Path], Header]) -> Header:
    count, names = given.metadata["split.count"], shard_names(path.name)
    if len(names) != count:
        raise GGUFError(
            f"{path}: it is one of {count!r:.80} shards, and its name must end in -NNNNN-of-NNNNN.gguf to find them"
        )
    whole = Header({}, {})
    for number, other in enumerate(map(path.with_name, names)):
        if not other.exists():
            raise GGUFError(f"{path}: shard {number + 1} of {count} is missing: {other.name}")
        shard = given if other == path else header_of(other)
        if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (number, count):
            raise GGUFError(f"{other}: its metadata does not say that it is shard {number + 1} of {count}")
        if repeated := whole.tensors.keys() & shard.tensors.keys():
            raise GGUFError(f"{other}: the tensor {min(repeated)!r} is in an earlier shard too")
        whole = Header(shard.metadata | whole.metadata, whole.tensors | shard.tensors)
    if (promised := whole.metadata.get("split.tensors.count", len(whole.tensors))) != len(whole.tensors):
        raise GGUFError(f"{path}: the shards hold {len(whole.tensors)} tensors, not {promised!r:.80}")
    return whole


@contextlib.contextmanager
def open_gguf(path: Path, omit: Container[str] = ()) -> Iterator[Header]:
    """The header of a file and its shards, whose tensors can be read within the block. It lacks the keys in `omit`."""
    shards: list[_Shard] = []
    with contextlib.ExitStack() as files:

        def header_of(path: Path) -> Header:
            shards.append(_Shard(path, files.enter_context(open(path, "rb"))))
            return shards[-1].header(omit)

        header = header_of(path)
        if header.metadata.get("split.count", 0) not in (0, 1):
            header = _join_shards(path, header, header_of)
        yield header
        for shard in shards:
            shard.check_unchanged()


def refuse_more_than_memory(path: str | os.PathLike[str], header: Header) -> None:
    """Reading it all would only end when the system killed the process."""
    size = sum(t.nbytes for t in header.tensors.values())
    if size > (memory := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise GGUFError(f"{path}: its tensors take {size} bytes, and this machine has {memory}; pass mmap=True")


def read_gguf(path: str | os.PathLike[str], *, mmap: bool = True) -> GGUFFile:
    """Opens a GGUF file, or a split one by any of its shards.

    Float and integer tensors come as tensors, and quantised ones as `PackedTensor`s.

    Args:
        mmap: map the tensors instead of reading them, so that a file of any size opens at once. The file must then not
            change while they live; writing to them leaves it alone. With False they are read into memory of their own.

    Raises:
        GGUFError: for a file that is not GGUF, is truncated or damaged, or lacks a shard.
    """
    tensors: dict[str, Tensor | PackedTensor] = {}
    with open_gguf(Path(path)) as header:
        if not mmap:
            refuse_more_than_memory(path, header)
        for name, stored in header.tensors.items():
            t = stored.read(mmap)
            tensors[name] = PackedTensor(t, stored.qtype) if stored.qtype else t
    return GGUFFile(header.metadata, tensors)
