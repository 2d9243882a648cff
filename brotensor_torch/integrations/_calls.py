"""Which calls our ops can serve. A patched layer runs its original forward for the others.

These run at every call of every layer, so they are written for speed.
"""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_exporting

from .._runtime import records
from .._runtime.library import has_kernels
from .._runtime.torch_private import FakeTensor, in_forward_mode, in_functorch_transform, jit_tracing_state

# A subclass, such as a quantised or a distributed tensor, knows torch's functions and may not know ours.
ORDINARY = (Tensor, torch.nn.Parameter, FakeTensor)
GPU_DTYPES, CPU_DTYPES = frozenset(records.GPU_DTYPES), frozenset(records.FLOATS)
_OTHER_DEVICES = ("meta", *(device for device in ("cuda", "mps") if has_kernels(device.upper())))
_DENSE = torch.strided


def is_exporting_to_onnx() -> bool:
    return is_exporting() and torch.onnx.is_in_onnx_export()


def is_for_another_runtime() -> bool:
    """Under TorchScript's tracer or an ONNX export."""
    return jit_tracing_state() is not None or (is_exporting() and torch.onnx.is_in_onnx_export())


def needs_torchs_ops() -> bool:
    """Also under `torch.func` and forward mode, where our ops gain nothing on a layer's own code."""
    return in_functorch_transform() or in_forward_mode() or is_for_another_runtime()


def suits_cpu(x: Tensor, weight: Tensor | None = None) -> bool:
    """Whether these are dense, real and ordinary tensors, on a CPU."""
    if not (type(x) in ORDINARY and x.is_cpu and x.dtype in CPU_DTYPES and x.layout == _DENSE and not x.is_nested):
        return False
    return weight is None or (type(weight) in ORDINARY and weight.dtype in CPU_DTYPES and weight.layout == _DENSE)


def _suits_gpu(t: Tensor) -> bool:
    is_dense = type(t) in ORDINARY and t.layout == _DENSE and not t.is_nested
    return is_dense and t.dtype in GPU_DTYPES and t.device.type in _OTHER_DEVICES


def suits_us(x: Tensor, weight: Tensor | None = None) -> bool:
    """`suits_cpu`, or the same on a device that this build has kernels for."""
    return suits_cpu(x, weight) or (_suits_gpu(x) and (weight is None or _suits_gpu(weight)))


def mixes_float64(x: Tensor, *others: Any) -> bool:
    """Our ops take it for all their operands or for none, and a float64 model may keep some in float32."""
    is_double = x.dtype == torch.float64
    return any(
        isinstance(t, Tensor) and t.is_floating_point() and (t.dtype == torch.float64) != is_double for t in others
    )


def parameter(layer: Any, name: str) -> Any:
    """`getattr`, which for a module's parameter takes longer than all the checks above."""
    parameters = layer._parameters
    return parameters[name] if name in parameters else getattr(layer, name)


def child(layer: Any, name: str) -> Any:
    """The same for a child."""
    children = layer._modules
    return children[name] if name in children else getattr(layer, name)


def in_dtype(x: Tensor, dtype: torch.dtype) -> Tensor:
    return x if x.dtype == dtype else x.to(dtype)


def has_values(t: Tensor) -> bool:
    """Whether they can be read now."""
    if torch.compiler.is_compiling() or t.is_meta or isinstance(t, FakeTensor):
        return False
    return not (t.is_cuda and torch.cuda.is_current_stream_capturing())
