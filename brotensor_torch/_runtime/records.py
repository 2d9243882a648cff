"""An op's record: all that is known of it besides its schema and its kernels.

A family states each record once, beside the op's function. The dispatcher's Python kernels, `op_info`, the support
matrix and the tests all read it from here.
"""

import enum
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from types import SimpleNamespace
from typing import Any, Literal

import torch

from .library import defaults_of, op_named
from .torch_private import OpOverload

GPU_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FLOATS = (*GPU_DTYPES, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool)


class Kernels(enum.Flag):
    """Whose kernels compute an op's forward. With `OURS | ATEN`, each has some of the calls, or a part of each."""

    OURS = enum.auto()
    ATEN = enum.auto()


OURS, ATEN = Kernels.OURS, Kernels.ATEN


class Call(SimpleNamespace):
    """A call's arguments, as attributes with the names that the schema gives them."""

    op: OpOverload

    def arguments(self, *names: str) -> list[Any]:
        """These, or all of them in the schema's order."""
        return [getattr(self, name) for name in names or defaults_of(self.op)]


@dataclass(frozen=True)
class Gradient:
    """Of a composition that autograd sees through. The subclasses are the other ways to have one.

    Attributes:
        of: the arguments that get a gradient. A call in which any other requires one is refused.
        twice: whether the gradient can be differentiated again.
    """

    of: tuple[str, ...]
    _: KW_ONLY
    twice: bool = False


@dataclass(frozen=True)
class Backward(Gradient):
    """A backward that is written out. It calls ops, so it can be traced.

    Attributes:
        function: `(saved, *gradients of the results)`, where `saved` is an `autograd.Saved`. It returns a dict with the
            gradient of each argument that needs one; or if `of` has a single name, just that gradient.
        saves: the names of the tensors that it reads, among the arguments and the results; or a function that chooses
            them from the call; or "inputs", for all the arguments.
        results: names for the results that pass on a gradient. That of an unused one is None.
        extras: names for the results after those, which pass on none.
        materialize_grads: makes the gradient of an unused result zeros instead.
    """

    function: Callable[..., Any]
    _: KW_ONLY
    saves: tuple[str, ...] | Callable[[Any], Sequence[str]] | Literal["inputs"] = ()
    results: tuple[str, ...] = ("result",)
    extras: tuple[str, ...] = ()
    materialize_grads: bool = False


@dataclass(frozen=True)
class Through(Gradient):
    """When a gradient is wanted, `forward` runs in the op's place, with all its arguments by keyword.

    It calls a private op that has the `Backward`, and that also returns what that needs.
    """

    forward: Callable[..., Any]


@dataclass(frozen=True)
class Autocast:
    policy: Literal["lower", "promote"]
    arguments: tuple[str, ...]


def lower(*arguments: str) -> Autocast:
    """Under autocast, these arguments are cast to its dtype."""
    return Autocast("lower", arguments)


def promote(*arguments: str) -> Autocast:
    """Under autocast, these are cast to the widest of their dtypes. An op that promotes by itself names none."""
    return Autocast("promote", arguments)


@dataclass(frozen=True)
class Record:
    """Of one overload.

    Attributes:
        name: such as "rms_norm" or "add.Tensor". A private op's starts with an underscore.
        package: its family's, which has its reference and its sharding rules.
        cpu: like `gpu`, whose kernels serve it there; None for a composition.
        composition: the function of all its arguments that computes it from other ops.
        fusible: under `torch.compile` it gives way to its reference, which Inductor can fuse with its neighbours. That
            is for ops that make a single pass, and their backward ops, whose references must not use autograd.
        dtypes: those that its main operand may have. Float64 is for the CPU alone.
        deterministic: whether the same arguments give the same bits on every GPU too, gradients included.
        schema_version: one more for each release that adds an argument or an overload.
        multiply_adds: counts them for `FlopCounterMode`, from a `Call` that also has the first result, as `result`.
    """

    name: str
    package: str
    cpu: Kernels | None = None
    gpu: Kernels | None = None
    composition: Callable[..., Any] | None = None
    gradient: Gradient | None = None
    autocast: Autocast | None = None
    fusible: bool = False
    dtypes: tuple[torch.dtype, ...] = FLOATS
    deterministic: bool = True
    schema_version: int = 1
    multiply_adds: Callable[[Call], int] | None = None

    @property
    def op(self) -> OpOverload:
        return op_named(self.name)

    @property
    def function_name(self) -> str:
        """Without the overload."""
        return self.name.partition(".")[0]

    @property
    def family(self) -> str:
        return self.package.rpartition(".")[2]


@dataclass(frozen=True)
class UserRecord(Record):
    """Of an op from `register_binary_op`."""

    compiled_for_cuda: bool = False


RECORDS: dict[str, Record] = {}


def record_of(op: OpOverload) -> Record:
    return RECORDS[op.name().removeprefix("brotensor::")]


def composition_of(op: OpOverload) -> Callable[..., Any]:
    composition = record_of(op).composition
    assert composition, f"{op.name()} is no composition"
    return composition
