"""`op_info`: what an op's records say."""

import difflib
from dataclasses import dataclass

import torch

from .library import has_kernels
from .records import ATEN, OURS, RECORDS, Record, UserRecord
from .torch_private import schema_of

_KERNELS = {OURS: "kernel", ATEN: "ATen", OURS | ATEN: "kernel and ATen"}


@dataclass(frozen=True)
class OpInfo:
    """What `op_info` returns.

    Attributes:
        name: without the namespace.
        schemas: one for each overload.
        schema_version: 1, and one more for each release that added an argument or an overload.
        tags: those that any overload has.
        dtypes: those that its main operand may have. Float64 is for the CPU alone.
        autocast: "lower" casts operands to autocast's dtype, "promote" to their widest, and "none" leaves them alone.
            A composition with no rule of its own has "parts": the ops in it follow theirs.
        deterministic: whether the same arguments always give the same bits on every device, gradients included. The
            others do so on a CPU, and anywhere under `torch.use_deterministic_algorithms(True)`.
        kernels: what computes the forward on "cpu", "cuda" and "mps" in this build. It is "kernel", one of the pack's
            own; "ATen", torch's own kernels; "kernel and ATen", where each has some of the calls or a part of each;
            "composition" of other ops; "reference", in plain PyTorch; or, for a user's op, "cpu", its CPU kernel on
            copies.
    """

    name: str
    schemas: tuple[str, ...]
    schema_version: int
    tags: tuple[torch.Tag, ...]
    dtypes: tuple[torch.dtype, ...]
    autocast: str
    deterministic: bool
    kernels: dict[str, str]


def _kernels(record: Record, device: str) -> str:
    kernels = record.cpu if device == "cpu" else record.gpu
    if kernels is None:
        return "composition"
    if isinstance(record, UserRecord):
        return "kernel" if has_kernels(device.upper()) and (device != "cuda" or record.compiled_for_cuda) else "cpu"
    return _KERNELS[kernels] if has_kernels(device.upper()) else "reference"


def op_info(name: str) -> OpInfo:
    """Describes an op of the pack, or a user's, such as `"add"` or `"brotensor::rms_norm"`, with all its overloads."""
    if not isinstance(name, str):
        raise TypeError(f"brotensor::op_info: name must be a string, got {name!r}")
    bare = name.removeprefix("brotensor::")
    if not (records := [record for record in RECORDS.values() if record.function_name == bare]):
        known = sorted({record.function_name for record in RECORDS.values()})
        hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(bare, known, 1))
        raise ValueError(f"brotensor::op_info: name must be that of an op, got {name!r}{hint}")

    first = records[0]
    return OpInfo(
        bare,
        tuple(str(schema_of(record.op)) for record in records),
        max(record.schema_version for record in records),
        tuple(sorted({tag for record in records for tag in record.op.tags}, key=str)),
        first.dtypes,
        first.autocast.policy if first.autocast else "parts" if first.composition else "none",
        all(record.deterministic for record in records),
        {device: _kernels(first, device) for device in ("cpu", "cuda", "mps")},
    )
