"""`patch` and `unpatch`."""

import fnmatch
import inspect
from collections.abc import Iterable
from typing import Any

from torch.nn import Module

from . import _batching as _batching  # admits it to continuous batching
from . import _by_name as _by_name  # registers attn_implementation="brotensor"
from . import _obstacles, _private, _rules  # noqa: F401
from ._architecture import is_transformers_model
from ._attention import NAME
from ._attention_layers import attention_layers
from ._fused_stack import disable_fused_step, enable_fused_step, lasting_obstacle, present_obstacle
from ._patch_report import PatchReport as PatchReport
from ._separator import add_separator, remove_separator
from ._stored import restore_attention
from ._swap import SWAPS, has_own_forward, is_patched, name_of, patched_class
from ._transformers import FUSED_STACKS, causal_lm_loss, is_covered


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, Module):
        hint = "; pass a pipeline's models one by one" if "Pipeline" in type(model).__name__ else ""
        raise TypeError(f"brotensor::{function}: model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def _spared(model: Module, skip: Iterable[str]) -> set[Module]:
    """The modules that `skip` names or matches, with all that they hold."""
    named = {name: module for name, module in model.named_modules(remove_duplicate=False) if name}
    spared: set[Module] = set()
    for pattern in [skip] if isinstance(skip, str) else skip:
        if not isinstance(pattern, str):
            raise TypeError(f"brotensor::patch: skip must hold names or patterns, got a {type(pattern).__name__}")
        matches = [pattern] if pattern in named else [name for name in named if fnmatch.fnmatchcase(name, pattern)]
        if not matches:
            raise ValueError(f"brotensor::patch: skip must name modules of the model, got {pattern!r}")
        spared.update(inner for name in matches for inner in named[name].modules())
    return spared


def _become(module: Module, kind: type[Module]) -> None:
    vars(module).pop("forward", None)
    module.__class__ = kind


def _is_listed(module: Module) -> bool:
    """Whether it has a swap, has weights, or computes something with no children."""
    has_weights = any(t is not None for t in (*module._parameters.values(), *module._buffers.values()))
    is_leaf = not module._modules and inspect.getattr_static(module, "forward") is not Module.forward
    return has_weights or is_leaf or name_of(type(module)) in SWAPS


def _patch_model(model: Any, prefix: str, device: str, obstacles: dict[Module, Any], report: PatchReport) -> None:
    """What a transformers model has beside its layers."""
    title = type(model).__name__
    skipped = _obstacles.SKIPPED if obstacles[model] == _obstacles.SKIPPED else None
    if attention_layers(model):
        obstacle = _obstacles.attention_obstacle(model, device, obstacles)
        report._note(
            f"{prefix}<attention>", f"{title}'s attention", "flash_attention", obstacle and (skipped or obstacle)
        )
    if getattr(model, "loss_type", None) == "ForCausalLM" and is_covered(model):
        own = "it has a loss_function of its own" if _private.assigned_loss(model) is not None else None
        obstacle = skipped or own or _obstacles.loss_obstacle(device)
        report._note(f"{prefix}<loss>", f"{title}'s loss", "softmax_xent", obstacle)
        if not obstacle:
            model.loss_function = causal_lm_loss
    if _by_name.is_supported():
        add_separator(model)


def _fuse_step(stack: Any, prefix: str, obstacle: str | None, spared: set[Module], report: PatchReport) -> None:
    obstacle = obstacle or lasting_obstacle(stack, spared)
    if not obstacle:
        enable_fused_step(stack)
    title = f"{type(stack).__name__}'s inference step"
    report._note(f"{prefix}<step>", title, "fused_linear and qkv_rope_append", obstacle or present_obstacle(stack))


def patch(model: Module, *, skip: Iterable[str] = ()) -> PatchReport:
    """Puts one model on the pack's ops, in place, wherever they are faster than what it has.

    Its parameters, `state_dict` keys, configuration and hooks stay as they are, and no other model changes. The choices
    suit its present device and dtype, so move it first; calling this again chooses afresh. For a call that our op
    cannot serve, as under `torch.func` or after you change its forward, a layer runs the code that it had.

    Torch's linear, convolution and norm layers are swapped in any model. Attention, RMS norms, gated units, rotary
    embeddings and the delta rule are swapped in transformers' Llama, Mistral, Qwen2, Qwen3, Qwen3.5, Gemma 2 and 3,
    Phi-3, Whisper, T5 and SAM, and in diffusers' U-Nets. Those decoders, but for Qwen3.5, also get a fused inference
    step. Any transformers model then keeps packed sequences apart, or refuses them.

    Args:
        skip: the modules to leave alone, with all that they hold: names, or patterns such as `"*.q_proj"`.

    Returns:
        What was swapped, and what was left and why.
    """
    _check_model("patch", model)
    spared = _spared(model, skip)
    _undo(model, "patch")

    modules, home = dict(model.named_modules()), _obstacles.device_of(model)
    devices = {module: _obstacles.device_of(module, home) for module in modules.values()}
    obstacles = {module: _obstacles.layer_obstacle(module, device, spared) for module, device in devices.items()}
    report, absorbed = PatchReport(), dict[str, str]()
    for name, module in modules.items():
        kind: Any = type(module)
        prefix = f"{name}." if name else ""
        if is_transformers_model(module):
            _patch_model(module, prefix, devices[module], obstacles, report)
        if name_of(kind) in FUSED_STACKS:
            _fuse_step(module, prefix, obstacles[module], spared, report)
        if name in absorbed:
            if module._parameters:
                report._note(name, kind.__name__, absorbed[name], None)
        elif kind.__module__.startswith("brotensor_torch."):
            report._note(name, kind.__name__, "our ops already", None)
        elif obstacles[module] is None:
            swap = SWAPS[name_of(kind)]
            report._note(name, kind.__name__, swap.ops, None)
            absorbed |= {prefix + child: f"{swap.ops}, in its parent" for child in swap.absorbs}
            _become(module, patched_class(kind))
        elif _is_listed(module):
            report._note(name, kind.__name__, "", obstacles[module])
    return report


def _undo(model: Module, function: str) -> None:
    patched = {name: module for name, module in model.named_modules() if hasattr(type(module), "_unpatched_forward")}
    for name, module in patched.items():
        if not is_patched(type(module)) or has_own_forward(module):
            raise RuntimeError(
                f"brotensor::{function}: {name or 'the model'} was wrapped after it was patched, as by sharding, "
                "offloading or a parametrisation; undo that first"
            )
    for module in patched.values():
        _become(module, type(module).__bases__[0])
    inner: Any
    for inner in filter(is_transformers_model, model.modules()):
        restore_attention(inner)
        disable_fused_step(inner)
        if _private.attention_name(inner.config) != NAME:
            remove_separator(inner)
        if _private.assigned_loss(inner) is causal_lm_loss:
            _private.remove_assigned_loss(inner)


def unpatch(model: Module) -> None:
    """Undoes `patch`, in place. A model that is not patched is left as it is."""
    _check_model("unpatch", model)
    _undo(model, "unpatch")
