"""Binary ops that users define by a C++ expression. They run on the engines that the built-in ones do."""

import contextlib
import keyword
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

import torch
from torch import Tensor

from ..._build import cache, jit
from ..._build.user_source import ARITHMETIC, Expression, UserSource
from ..._runtime import dtensor
from ..._runtime.fallback import fallback
from ..._runtime.func.dispatch import register_user_op
from ..._runtime.library import has_kernels, install_gate, ops
from ..._runtime.records import OURS, RECORDS, UserRecord
from ..._runtime.torch_private import FakeTensorMode, parse_schema
from ..._runtime.tracing import watch
from ..arguments import as_operands
from .user_backward import SAVED, UserGradient

_SCHEMA = "(Tensor a, Tensor b) -> Tensor"

_lock = threading.Lock()
_definitions: list[Any] = []  # torch holds a custom op only weakly


@dataclass(frozen=True)
class BinaryOpConfig:
    """An op for `register_binary_op`. An expression is code: it is compiled and run, as trusted as the program.

    Attributes:
        op: the name, an identifier that `torch.ops.brotensor` does not have yet.
        cpu: a C++ expression in `a` and `b`, such as `"sqrt(a * a + b * b)"`. Both have the type that the result is
            computed in, which for the half dtypes is float.
        cpu_int32: the expression for integer results, on every device; the default is `cpu`, or on a GPU `gpu`.
        gpu: the expression for CUDA and Metal; the default is `cpu`.
        dtypes: those that the operands may promote to, among the floating ones, int32 and int64.
        backward: `(ctx, grad) -> (grad_a, grad_b)`, each None or of the result's shape; they are summed to the inputs'
            shapes afterwards. Without it, a call that wants a gradient raises.
        save_for_backward: what `ctx.saved_tensors` holds.
        setup_context: `(ctx, inputs, output)`, which saves what it likes instead.
        tensor_method: the name of the `torch.Tensor` method to add, or False for none; the default is `op`. An
            attribute that exists is never replaced: the default then warns, and a name that was given is refused.
    """

    op: str
    cpu: str
    cpu_int32: str | None = None
    gpu: str | None = None
    dtypes: Sequence[torch.dtype] = (torch.float32, torch.int32)
    backward: Callable[[Any, Tensor], tuple[Tensor | None, Tensor | None]] | None = None
    save_for_backward: Literal["inputs", "output", "none", "a", "b"] = "inputs"
    setup_context: Callable[[Any, tuple[Tensor, Tensor], Tensor], None] | None = None
    tensor_method: str | bool | None = None


def _is_name(name: Any) -> bool:
    return isinstance(name, str) and name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


def _fits_a_schema(name: str) -> bool:
    with contextlib.suppress(RuntimeError):
        return parse_schema(f"brotensor::{name}{_SCHEMA}").name == f"brotensor::{name}"
    return False


def _check(config: BinaryOpConfig) -> None:
    def refuse(field: str, wish: str) -> NoReturn:
        raise ValueError(f"brotensor::register_binary_op: {field} must {wish}, got {getattr(config, field)!r}")

    if not (_is_name(config.op) and _fits_a_schema(config.op)):
        refuse("op", "be an ASCII identifier that is no keyword")
    if hasattr(ops, config.op):
        refuse("op", "be a name that is not taken")
    for field in ("cpu", "cpu_int32", "gpu"):
        text = getattr(config, field)
        if (text is not None or field == "cpu") and not (isinstance(text, str) and text.strip() and text.isascii()):
            refuse(field, "be a C++ expression in ASCII")
        if text is not None and "//" in text:
            refuse(field, "not hold //, which in C++ starts a comment; for floor division write floor(a / b) of floats")
    dtypes = config.dtypes
    if not (isinstance(dtypes, Sequence | set | frozenset) and dtypes and all(t in [*ARITHMETIC] for t in dtypes)):
        refuse("dtypes", "list some of float32, float16, bfloat16, float64, int32 and int64")
    if config.cpu_int32 is not None and all(dtype.is_floating_point for dtype in dtypes):
        refuse("cpu_int32", "be None when dtypes has no integer")
    for field in ("backward", "setup_context"):
        if getattr(config, field) is not None and not callable(getattr(config, field)):
            refuse(field, "be a function or None")
    if config.setup_context is not None and config.backward is None:
        refuse("setup_context", "be None when there is no backward")
    if config.save_for_backward not in [*SAVED]:
        refuse("save_for_backward", "be inputs, output, none, a or b")
    if not isinstance(config.tensor_method, bool | None):
        if not _is_name(config.tensor_method):
            refuse("tensor_method", "be an ASCII identifier that is no keyword, or False")
        if hasattr(Tensor, config.tensor_method):
            refuse("tensor_method", "be a name that torch.Tensor does not have")


def _formulas(config: BinaryOpConfig) -> UserSource:
    cpu = Expression("cpu", config.cpu)
    gpu = Expression("gpu", config.gpu) if config.gpu else cpu
    integer = Expression("cpu_int32", config.cpu_int32) if config.cpu_int32 else None
    dtypes = tuple(dtype for dtype in ARITHMETIC if dtype in config.dtypes)
    return UserSource(config.op, dtypes, cpu, integer or cpu, gpu, integer or gpu)


def _load(config: BinaryOpConfig, unit: jit.Unit, load: Callable[[str], None]) -> None:
    """A library that is missing from the cache, or damaged, is built."""
    try:
        cache.refuse_if_exposed(unit.path)
    except cache.UnsafeCache as error:
        raise RuntimeError(f"brotensor::{config.op}: its compiled expression cannot be cached: {error}") from None
    with contextlib.suppress(RuntimeError):
        return load(str(unit.path))
    try:
        unit.build()
    except jit.CompileError as error:
        given = ", ".join(f"{f}={text!r}" for f in ("cpu", "cpu_int32", "gpu") if (text := getattr(config, f)))
        raise RuntimeError(f"brotensor::{config.op}: an expression does not compile, got {given}\n{error}") from None
    except jit.NoCompiler as error:
        raise jit.NoCompiler(f"brotensor::{config.op}: its expression cannot be compiled: {error}") from None
    except OSError as error:
        raise RuntimeError(
            f"brotensor::{config.op}: its expression cannot be compiled: {error}. "
            "Set BROTENSOR_CACHE to a writable folder."
        ) from error
    load(str(unit.path))


def _declare(config: BinaryOpConfig, dtypes: tuple[torch.dtype, ...]) -> None:
    name = config.op
    definition = torch.library.custom_op(
        f"brotensor::{name}",
        lambda a, b: fallback(getattr(ops, name).default, on_cpu=True)(a, b),
        mutates_args=(),
        schema=_SCHEMA,
        tags=(torch.Tag.pointwise,),
    )
    definition.register_fake(lambda a, b: torch.ops._brotensor.fake_user_op(a, b, name, dtypes))
    UserGradient(name, config.backward, config.save_for_backward, config.setup_context).register(definition)
    _definitions.append(definition)
    install_gate(getattr(ops, name).default)
    definition.register_torch_dispatch(FakeTensorMode, watch)
    dtensor.register(getattr(ops, name).default)
    register_user_op(name)


def _function(config: BinaryOpConfig) -> Callable[[Tensor | float, Tensor | float], Tensor]:
    name, op = config.op, getattr(ops, config.op).default

    def function(a: Tensor | float, b: Tensor | float) -> Tensor:
        return op(*as_operands(name, a, b, ("a", "b")))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"`{config.cpu}`, with broadcasting and type promotion."
    return function


def register_binary_op(config: BinaryOpConfig) -> Callable[[Tensor | float, Tensor | float], Tensor]:
    """Creates `torch.ops.brotensor.<config.op>`, and returns a function of two tensors, or of a tensor and a number.

    The op broadcasts and promotes as `add` does. Its expressions are compiled once, and then come from a cache on disk.
    If one does not compile, this raises with the compiler's message, and nothing is registered.
    """
    if not isinstance(config, BinaryOpConfig):
        raise TypeError(f"brotensor::register_binary_op: config must be a BinaryOpConfig, got {config!r}")
    internal = torch.ops._brotensor
    with _lock:
        _check(config)
        formulas = _formulas(config)
        cpu, no_cuda = jit.for_cpu(formulas.cpu_unit(), internal.instruction_set()), ""
        _load(config, cpu, internal.load_user_loops)
        if has_kernels("CUDA"):
            try:
                _load(config, jit.for_cuda(formulas.gpu_unit()), internal.adopt_for_cuda)
            except jit.NoCompiler as error:
                no_cuda = str(error).partition(": ")[2]
        if hasattr(internal, "adopt_emulated"):
            _load(config, jit.for_emulator(formulas.gpu_unit()), internal.adopt_emulated)

        _declare(config, formulas.dtypes)
        internal.serve_user_op(config.op, formulas.dtypes, str(cpu.path), formulas.gpu_header(), no_cuda)
        RECORDS[config.op] = UserRecord(
            config.op, __name__.rpartition(".")[0], OURS, OURS, dtypes=formulas.dtypes, compiled_for_cuda=not no_cuda
        )
        function = _function(config)
        method = config.tensor_method if isinstance(config.tensor_method, str) else config.op
        if config.tensor_method is not False and hasattr(Tensor, method):
            warnings.warn(
                f"brotensor::{config.op}: torch.Tensor.{method} exists, and stays as it is. "
                "Give tensor_method another name, or False.",
                stacklevel=2,
            )
        elif config.tensor_method is not False:
            setattr(Tensor, method, function)
    return function
