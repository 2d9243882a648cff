"""Every private name of torch's that the package uses. tests/runtime/test_torch_private.py fails when one moves.

What would be slow to import, such as Dynamo and DTensor, is imported by the function that needs it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload as OpOverload
from torch._subclasses.fake_tensor import FakeTensor as FakeTensor
from torch._subclasses.fake_tensor import FakeTensorMode as FakeTensorMode
from torch._subclasses.fake_tensor import is_fake as is_fake
from torch._subclasses.functional_tensor import FunctionalTensor as FunctionalTensor
from torch._subclasses.functional_tensor import FunctionalTensorMode as FunctionalTensorMode
from torch.autograd import forward_ad
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._python_dispatch import is_traceable_wrapper_subclass as is_traceable_wrapper_subclass
from torch.utils._pytree import tree_flatten as tree_flatten
from torch.utils._pytree import tree_leaves as tree_leaves
from torch.utils._pytree import tree_map as tree_map
from torch.utils._pytree import tree_map_only as tree_map_only
from torch.utils._pytree import tree_unflatten as tree_unflatten

# Ops and layers

assert_async = torch._assert_async
foreach_add, foreach_add_, foreach_sub = torch._foreach_add, torch._foreach_add_, torch._foreach_sub
safe_softmax = torch.ops.aten._safe_softmax
weight_int8pack_mm = torch._weight_int8pack_mm
BUILT_IN_SDPA = torch._C._nn.scaled_dot_product_attention
BatchNormBase = _BatchNorm
GLOBAL_FORWARD_HOOKS = torch.nn.modules.module._global_forward_pre_hooks, torch.nn.modules.module._global_forward_hooks

# The dispatcher

DispatchKeySet = torch._C.DispatchKeySet
parse_schema = torch._C.parse_schema
registered_op_names = torch._C._dispatch_get_all_op_names
has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
exclude_keys = torch._C._ExcludeDispatchKeyGuard
disable_autocast = torch._C._DisableAutocast
count_dispatch_modes = torch._C._len_torch_dispatch_stack
in_any_autocast = torch._C._is_any_autocast_enabled
disable_modes = _disable_current_modes
disable_torch_dispatch = torch._C._DisableTorchDispatch
disable_subclass_functions = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass


def schema_of(op: OpOverload) -> torch.FunctionSchema:
    return op._schema


def key_set(key: str) -> DispatchKeySet:
    return DispatchKeySet(getattr(torch._C.DispatchKey, key))


# Autograd

any_requires_grad = torch._C._any_requires_grad
in_functorch_transform = torch._C._are_functorch_transforms_active
jit_tracing_state = torch._C._get_tracing_state


def below_autograd(op: OpOverload) -> Callable[..., Any]:
    """The function with which an autograd kernel, given its key set, passes a call on."""
    redispatch, later_keys = op._handle.redispatch_boxed, torch._C._after_autograd_keyset

    def call(keys: DispatchKeySet, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return redispatch(keys & later_keys, *args, **kwargs)

    return call


def allow_autograd() -> AbstractContextManager[Any]:
    """Inside a kernel, where it is switched off."""
    return torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)


def in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def is_transformed(t: Tensor) -> bool:
    """Whether it is one of `torch.func`'s wrappers."""
    return torch._C._functorch.is_functorch_wrapped_tensor(t)


def layers_of(t: Tensor) -> list[Tensor]:
    """The tensor, and what each of those wrappers holds, down to a plain tensor with all of `vmap`'s samples."""
    return [t, *layers_of(torch._C._functorch.get_unwrapped(t))] if is_transformed(t) else [t]


def is_functionalizing() -> bool:
    """Under `torch.func.functionalize`."""
    functorch = torch._C._functorch
    return any(each.key() == functorch.TransformType.Functionalize for each in functorch.get_interpreter_stack() or ())


def outside_transforms() -> AbstractContextManager[Any]:
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def version_of(t: Tensor) -> int:
    return t._version


def view_base(t: Tensor) -> Tensor | None:
    return t._base


def can_hook_saved_tensors() -> bool:
    """Whether such hooks are allowed, and none are set."""
    autograd: Any = torch._C._autograd
    return autograd._saved_tensors_hooks_is_enabled() and autograd._top_saved_tensors_default_hooks(True) is None


# The compiler. A value that we read outside the traced bytecode is fixed in the graph, so it needs a guard of ours.

disable_dynamo = torch._disable_dynamo
eval_frame = torch._C._dynamo.eval_frame


def _translator() -> Any:
    """Dynamo's, of the frame that this thread is tracing, or None."""
    module = sys.modules.get("torch._dynamo.symbolic_convert")
    return module and getattr(module.tls, "current_tx", None)


def _guard(owner: Any, name: str) -> None:
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    install_guard(AttrSource(owner, name).make_guard(GuardBuilder.EQUALS_MATCH))


def guard_global(module: str, name: str) -> None:
    """If a frame is being traced, it will be compiled again when this global has another value."""
    if translator := _translator():
        _guard(translator.import_source(module), name)


def guard_attribute(variable: str, name: str) -> None:
    """The same for an attribute of a local variable of the function being traced. A property runs at each call."""
    _guard(_translator().output.current_tx.symbolic_locals[variable].source, name)


def has_seen(value: object) -> bool:
    """Whether the frame has used this object, and so works on Dynamo's copy of it."""
    return value in _translator().output.side_effects


def has_written(container: object) -> bool:
    """Whether the frame has changed a list or a dict. The real one changes only after the graph has run."""
    effects = _translator().output.side_effects
    return container in effects and effects.is_modified(effects[container])


def freeze(t: Tensor) -> Tensor:
    """While a graph is functionalised, a later write to the tensor, or to a view of it, raises."""
    if isinstance(t, FunctionalTensor):
        torch._freeze_functional_tensor(t.elem)  # type: ignore[attr-defined]
    return t


def graph_being_traced() -> Any:
    """By `make_fx`, as in export. None elsewhere, as in Dynamo's own run on fake tensors."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return None if (mode := get_proxy_mode()) is None else mode.tracer.graph


def is_packaging() -> bool:
    """Whether AOTInductor is compiling an exported program, which torch counts as exporting."""
    inductor = sys.modules.get("torch._inductor.virtualized")
    return inductor is not None and inductor.V.aot_compilation is True


def partitioner_config() -> Any:
    """It has `activation_memory_budget`."""
    from torch._functorch import config

    return config


def region_memory_budget(node: torch.fx.Node) -> float | None:
    return node.meta.get("custom", {}).get("_region_activation_memory_budget")


# DTensor


def local_tensor(dtensor: Any) -> Tensor:
    """This rank's part, outside autograd. It may still be on its way."""
    return dtensor._local_tensor


def arrived(local: Tensor) -> Tensor:
    """Waits for the collective that gives a tensor, if any does."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return local.wait() if isinstance(local, AsyncCollectiveTensor) else local


def make_dtensor(local: Tensor, mesh: Any, placements: Any, shape: torch.Size, stride: Any) -> Any:
    """Outside autograd, and with no collective."""
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    spec = DTensorSpec(mesh, placements, tensor_meta=TensorMeta(shape, stride, local.dtype))
    return DTensor(local, spec, requires_grad=False)


def replicates_implicitly() -> bool:
    """Whether a plain tensor beside DTensors counts as replicated."""
    from torch.distributed.tensor import DTensor

    return DTensor._op_dispatcher._allow_implicit_replication


def constant_when_compiled(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import Dynamo."""
    function._dynamo_marked_constant = True
    return function
