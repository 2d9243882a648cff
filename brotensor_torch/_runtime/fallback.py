"""Runs an op's reference on a device that has no kernel for it."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .library import defaults_of, qualified_name
from .reference import reference_of
from .torch_private import OpOverload, disable_modes, tree_leaves, tree_map, tree_map_only

_warned: set[str] = set()


def _explain(device: torch.device) -> str:
    if cause := torch.ops._brotensor.take_fallback_cause():
        # Only a user's op lacks a kernel on CUDA in this way, and its cause names the cure.
        if device.type == "cuda":
            return cause
        return cause + "\nPlease report this, with the output of `python -m brotensor_torch`"
    if device.type == "cuda" and not torch.version.hip:
        return (
            "this build has no CUDA kernels. To get them, install the CUDA toolkit and reinstall the package with "
            "`BROTENSOR_CUDA=1 pip install --no-build-isolation --force-reinstall --no-deps .`"
        )
    kind = "ROCm" if device.type == "cuda" else device.type
    return f"there are no kernels for {kind} devices; move the tensors to a CPU, CUDA or MPS device to get them"


def empty_with_strides(t: torch.Tensor, device: str | torch.device = "meta") -> torch.Tensor:
    if device != "meta" and t.is_contiguous():
        return torch.empty(t.shape, dtype=t.dtype, device=device)  # not every device has strides
    return torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device)


def promised_results(op: OpOverload, args: Any, kwargs: Any) -> Any:
    """The fake kernel checks the arguments, and says what the results must be like."""
    fake_args, fake_kwargs = tree_map_only(torch.Tensor, empty_with_strides, (args, kwargs))
    return op(*fake_args, **fake_kwargs)


def check_arguments(op: OpOverload, arguments: dict[str, Any]) -> None:
    """For a call that other ops will compute, so that an error names this one."""
    with disable_modes():
        promised_results(op, (), arguments)


def fallback(op: OpOverload, on_cpu: bool = False) -> Callable[..., Any]:
    """The kernel of last resort. Backward ops have references too, so gradients need nothing more.

    A user's op has no reference: `on_cpu` runs its CPU kernel on copies instead.
    """
    name = qualified_name(op)
    doing, does = ("running it on the CPU", "on the CPU") if on_cpu else ("running the reference", "as plain PyTorch")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        if not tensors:  # so the dispatcher had no device to go by
            raise RuntimeError(f"{name}: {next(iter(defaults_of(op)))} must hold a tensor, got {args[0]}")
        device = next((t.device for t in tensors if t.device.type != "cpu"), tensors[0].device)
        for argument, value in zip(defaults_of(op), args, strict=False):
            for t in tree_leaves(value):
                if isinstance(t, torch.Tensor) and t.layout != torch.strided:
                    raise RuntimeError(f"{name}: {argument} must be a dense tensor, got {t.layout}")
        reason = _explain(device)
        if os.environ.get("BROTENSOR_STRICT") == "1":
            raise RuntimeError(f"{name}: BROTENSOR_STRICT=1 forbids {doing}, and {reason}.")
        if reason + does not in _warned:
            _warned.add(reason + does)
            warnings.warn(f"{name} runs {does}, which is slower: {reason}.", RuntimeWarning, stacklevel=2)

        promised = promised_results(op, args, kwargs)
        results = op(*(t.cpu() for t in args)) if on_cpu else reference_of(op.name())(*args, **kwargs)
        if promised is None:
            return None
        return tree_map(lambda like, t: empty_with_strides(like, device).copy_(t), promised, results)

    return kernel
