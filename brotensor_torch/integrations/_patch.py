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
from ._encoder_step import disable_encoder_step, enable_encoder_step, is_encoder_layer
from ._fused_loss import disable_fused_loss, enable_fused_loss, fused_loss_obstacle
from ._fused_stack import disable_fused_step, enable_fused_step, is_decoder_stack, present_obstacle
from ._patch_report import PatchReport as PatchReport
from ._separator import add_separator, remove_separator
from ._stored import restore_attention
from ._swap import has_own_forward, is_patched, patched_class, swaps_of
from ._transformers import causal_lm_loss


def _as_module(function: str, model: Any) -> Module:
    """A diffusers pipeline becomes a module that holds its models, by their names."""
    if isinstance(model, Module):
        return model
    if not any(kind.__name__ == "DiffusionPipeline" for kind in type(model).__mro__):
        raise TypeError(
            f"brotensor::{function}: model must be a torch.nn.Module or a diffusers pipeline, "
            f"got {type(model).__name__}"
        )
    holder = Module()
    holder._modules.update({name: part for name, part in model.components.items() if isinstance(part, Module)})
    return holder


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
    """Whether it has a likely swap, has weights, or computes something with no children."""
    has_weights = any(t is not None for t in (*module._parameters.values(), *module._buffers.values()))
    is_leaf = not module._modules and inspect.getattr_static(module, "forward") is not Module.forward
    return has_weights or is_leaf or not all(swap.is_guess for swap in swaps_of(type(module)))


def _has_causal_loss(model: Any) -> bool:
    """transformers gives it to a model whose name says nothing of its loss, such as `GPT2LMHeadModel`."""
    kind = getattr(model, "loss_type", None)
    return kind == "ForCausalLM" or (kind is None and type(model).__name__.endswith("LMHeadModel"))


def _loss_obstacle(model: Any, device: str) -> str | None:
    has_own = _private.assigned_loss(model) not in (None, causal_lm_loss)
    return "it has a loss_function of its own" if has_own else _obstacles.loss_obstacle(device)


def _check_can_fuse_loss(model: Module, spared: set[Module]) -> None:
    causal = [inner for inner in model.modules() if is_transformers_model(inner) and _has_causal_loss(inner)]
    cause = None if causal else "it holds no causal language model of transformers"
    for inner in causal:
        device = _obstacles.device_of(inner)
        cause = cause or _loss_obstacle(inner, device) or fused_loss_obstacle(inner)
        if not cause and (inner in spared or not is_patched(type(inner))):
            cause = _obstacles.layer_obstacle(inner, device, spared)
    if cause:
        raise ValueError(f"brotensor::patch: fused_loss cannot be given to this {type(model).__name__}: {cause}")


def _patch_model(
    model: Any, prefix: str, device: str, obstacles: dict[Module, Any], fused_loss: bool, report: PatchReport
) -> None:
    """What a transformers model has beside its layers."""
    title = type(model).__name__
    skipped = _obstacles.SKIPPED if obstacles[model] == _obstacles.SKIPPED else None
    if attention_layers(model):
        obstacle = _obstacles.attention_obstacle(model, device, obstacles)
        report._note(
            f"{prefix}<attention>", f"{title}'s attention", "flash_attention", obstacle and (skipped or obstacle)
        )
    if _has_causal_loss(model):
        obstacle = skipped or _loss_obstacle(model, device)
        report._note(
            f"{prefix}<loss>", f"{title}'s loss", "linear_softmax_xent" if fused_loss else "softmax_xent", obstacle
        )
        if not obstacle:
            model.loss_function = causal_lm_loss
        if fused_loss:
            enable_fused_loss(model)
    if _by_name.is_supported():
        add_separator(model)


def _fuse_step(stack: Any, prefix: str, obstacle: str | None, spared: set[Module], report: PatchReport) -> None:
    if not obstacle and not spared.isdisjoint(stack.layers.modules()):
        obstacle = _obstacles.ABSORBS_SKIPPED
    if not obstacle:
        enable_fused_step(stack)
    title = f"{type(stack).__name__}'s inference step"
    report._note(f"{prefix}<step>", title, "fused_linear and qkv_rope_append", obstacle or present_obstacle(stack))


def _encoder_layers(model: Module, spared: set[Module]) -> list[Module]:
    """A decoder's would pass for them when they have no cache, and have a step of their own."""
    stacks = [module for module in model.modules() if is_transformers_model(module) and is_decoder_stack(type(module))]
    others = spared.union(*(stack.modules() for stack in stacks))
    return [layer for layer in model.modules() if is_encoder_layer(layer) and others.isdisjoint(layer.modules())]


def _swap(module: Module, name: str, device: str, obstacle: str | None, report: PatchReport) -> dict[str, str]:
    """Returns the ops that now do its children's work, by their names in it."""
    kind: Any = type(module)
    causes = [] if obstacle else [(swap, _obstacles.swap_obstacle(swap, module, device)) for swap in swaps_of(kind)]
    if taken := [swap for swap, cause in causes if not cause]:
        if names := " and ".join(dict.fromkeys(swap.ops for swap in taken if swap.ops)):
            report._note(name, kind.__name__, names, None)
        _become(module, patched_class(kind))
    elif _is_listed(module) or obstacle not in (None, _obstacles.NO_RULE, _obstacles.SKIPPED):
        likely = (cause for swap, cause in causes if not swap.is_guess)
        report._note(name, kind.__name__, "", obstacle or next(likely, _obstacles.NO_RULE))
    return {child: swap.ops for swap in taken for child in swap.absorbs}


def patch(model: Any, *, skip: Iterable[str] = (), skip_padding: bool = False, fused_loss: bool = False) -> PatchReport:
    """Puts one model on the pack's ops, in place, wherever they are faster than what it has.

    Its parameters, `state_dict` keys, configuration and hooks stay as they are, and no other model changes. The choices
    suit its present device and dtype, so move it first; calling this again chooses afresh. For a call that our op
    cannot serve, as under `torch.func` or after you change its forward, a layer runs the code that it had.

    Layers are recognised by what their code computes, in any library and in your own: RMS norms, gated units, rotary
    embeddings, adaptive norms, attention, experts and recurrences, beside torch's linear, convolution and norm layers.
    Whole layers of an encoder or a decoder become a few fused calls for inference. A transformers model then keeps
    packed sequences apart, or refuses them.

    Args:
        model: a module, such as a `SentenceTransformer`, or a diffusers pipeline.
        skip: the modules to leave alone, with all that they hold: names, or patterns such as `"*.q_proj"`.
        skip_padding: an encoder's layers compute only the real tokens, and their outputs at padded positions are not
            defined. Some models, such as ColBERT, read those.
        fused_loss: in training mode and with labels, a causal model takes its loss from `linear_softmax_xent`, which
            never holds the logits. Its `outputs.logits` is then None.

    Returns:
        What was swapped, and what was left and why.
    """
    model = _as_module("patch", model)
    spared = _spared(model, skip)
    if skip_padding and not _encoder_layers(model, spared):
        raise ValueError(
            f"brotensor::patch: skip_padding needs an encoder's layers, "
            f"and {type(model).__name__} has none that we fuse"
        )
    if fused_loss:
        _check_can_fuse_loss(model, spared)
    _undo(model, "patch")

    modules, home = dict(model.named_modules()), _obstacles.device_of(model)
    devices = {module: _obstacles.device_of(module, home) for module in modules.values()}
    obstacles = {module: _obstacles.layer_obstacle(module, device, spared) for module, device in devices.items()}
    for layer in _encoder_layers(model, spared):
        if not obstacles[layer] and (skip_padding or devices[layer] == "cpu"):
            enable_encoder_step(layer, skip_padding)
    report, absorbed = PatchReport(), dict[str, str]()
    for name, module in modules.items():
        kind: Any = type(module)
        prefix = f"{name}." if name else ""
        if is_transformers_model(module):
            _patch_model(module, prefix, devices[module], obstacles, fused_loss, report)
            if is_decoder_stack(kind):
                _fuse_step(module, prefix, obstacles[module], spared, report)
        if kind.__module__.startswith("brotensor_torch."):
            report._note(name, kind.__name__, "our ops already", None)
        elif name in absorbed:
            _swap(module, name, devices[module], obstacles[module], PatchReport())  # for the calls that still reach it
            if module._parameters:
                report._note(name, kind.__name__, absorbed[name], None)
        else:
            inside = _swap(module, name, devices[module], obstacles[module], report)
            absorbed |= {prefix + child: f"{ops}, in its parent" for child, ops in inside.items()}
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
        disable_encoder_step(module)
    inner: Any
    for inner in filter(is_transformers_model, model.modules()):
        restore_attention(inner)
        disable_fused_step(inner)
        disable_fused_loss(inner)
        if _private.attention_name(inner.config) != NAME:
            remove_separator(inner)
        if _private.assigned_loss(inner) is causal_lm_loss:
            _private.remove_assigned_loss(inner)


def unpatch(model: Any) -> None:
    """Undoes `patch`, in place. A model that is not patched is left as it is."""
    _undo(_as_module("unpatch", model), "unpatch")
