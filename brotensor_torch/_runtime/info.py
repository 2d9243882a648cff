"""What the dispatcher and the op table know about an op."""

import difflib
from dataclasses import dataclass

import torch

from .composed import COMPOSITIONS
from .library import AUTOCAST, USER_OPS, all_ops, has_kernels, overloads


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
        kernels: what serves "cpu", "cuda" and "mps" in this build. It is "kernel", one of the pack's own; "kernel or
            vendor", where some calls go to the library behind ATen; "composition" of other ops; "reference", in plain
            PyTorch; or, for a user's op, "cpu", its CPU kernel on copies.
    """

    name: str
    schemas: tuple[str, ...]
    schema_version: int
    tags: tuple[torch.Tag, ...]
    dtypes: tuple[torch.dtype, ...]
    autocast: str
    deterministic: bool
    kernels: dict[str, str]


def op_info(name: str) -> OpInfo:
    """Describes an op of the pack, or a user's, such as `"add"` or `"brotensor::rms_norm"`, with all its overloads."""
    from .._testing.table import table

    if not isinstance(name, str):
        raise TypeError(f"brotensor::op_info: name must be a string, got {name!r}")
    known, asked, name = {op._opname for op in all_ops()} | {*USER_OPS}, name, name.removeprefix("brotensor::")
    if name not in known:
        hint = "".join(f"; did you mean {near!r}?" for near in difflib.get_close_matches(name, sorted(known), 1))
        raise ValueError(f"brotensor::op_info: name must be that of an op, got {asked!r}{hint}")

    entries = [entry for entry in table().values() if entry.function_name == name]
    built = {device: has_kernels(device.upper()) for device in ("cpu", "cuda", "mps")}
    composed = f"brotensor::{name}" in COMPOSITIONS
    if name in USER_OPS:
        dtypes, compiled_for_cuda = USER_OPS[name]
        built["cuda"] &= compiled_for_cuda
        own, otherwise = "kernel", "cpu"
    else:
        dtypes = (*entries[0].dtypes(on_gpu=False), *entries[0].integers)
        own = "composition" if composed else "kernel or vendor" if entries[0].has_vendor_route else "kernel"
        otherwise = "composition" if composed else "reference"
    return OpInfo(
        name,
        tuple(str(op._schema) for op in overloads(name)),
        max((entry.schema_version for entry in entries), default=1),
        tuple(sorted({tag for op in overloads(name) for tag in op.tags}, key=str)),
        dtypes,
        AUTOCAST.get(name, "parts" if composed else "none"),
        all(entry.deterministic for entry in entries),
        {device: own if there else otherwise for device, there in built.items()},
    )
