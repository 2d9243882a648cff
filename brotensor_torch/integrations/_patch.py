"""`patch` and `unpatch`."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from .._library import has_kernels
from . import _attention as _attention  # registers attn_implementation="brotensor"


@dataclass(frozen=True, repr=False)
class PatchReport:
    """What `patch` did. Printed, it has a line for each class of module.

    Attributes:
        swapped: by a module's name, the ops that it now runs on. A transformers model's attention and loss are listed
            as if they were its children `<attention>` and `<loss>`.
        left: by a module's name, why it is as it was. Containers are not listed.
    """

    swapped: dict[str, str] = field(default_factory=dict)
    left: dict[str, str] = field(default_factory=dict)
    _kinds: dict[str, str] = field(default_factory=dict, compare=False)

    def __repr__(self) -> str:
        lines, width = [], max(map(len, self._kinds.values()), default=0)
        for title, entries in (("swapped", self.swapped), ("left", self.left)):
            counts = Counter((self._kinds[name], text) for name, text in entries.items())
            lines.append(f"{title}:" if counts else f"{title}: nothing")
            lines += [f"{count:6} {kind:{width}}  {text}" for (kind, text), count in counts.items()]
        return "\n".join(lines)

    def _note(self, name: str, kind: str, ops: str, obstacle: str | None) -> None:
        self._kinds[name] = kind
        (self.left if obstacle else self.swapped)[name] = obstacle or ops


def _check_model(function: str, model: Any) -> None:
    if not isinstance(model, Module):
        hint = "; pass a pipeline's models one by one" * ("Pipeline" in type(model).__name__)
        raise TypeError(f"brotensor::{function}: model must be a torch.nn.Module, got {type(model).__name__}{hint}")


def _is_wrapped(module: Module) -> bool:
    """Whether it has a forward of its own. accelerate leaves the class's there when it removes its hooks."""
    own = vars(module).get("forward")
    return own is not None and getattr(own, "__func__", None) is not type(module).forward


def _become(module: Module, kind: type[Module]) -> None:
    vars(module).pop("forward", None)
    module.__class__ = kind


def _placement(module: Module, default: torch.device) -> tuple[bool, str | None]:
    """Whether it is on a CPU, and why none of our kernels can serve it, if so."""
    from ._layers import ORDINARY

    weights = list(module.parameters())
    if odd := [t for t in module.parameters(recurse=False) if type(t) not in ORDINARY]:
        return False, f"its weight is a {type(odd[0]).__name__}"
    device = (weights[0].device if weights else default).type
    if device in ("cpu", "meta"):
        return True, None
    served = device in ("cuda", "mps") and has_kernels(device.upper())
    return False, None if served else f"this build has no kernels for {device}"


def patch(model: Module, *, skip: Iterable[str] = ()) -> PatchReport:
    """Puts one model on the pack's ops, in place, wherever they are faster than what it has.

    Its parameters, `state_dict` keys and hooks stay as they are, and no other model changes. The choices suit its
    present device and dtype, so move it first; calling this again chooses afresh.

    Torch's linear, convolution and norm layers are swapped in any model. Attention, RMS norms, gated units, rotary
    embeddings and the delta rule are swapped in transformers' Llama, Qwen2, Qwen3, Qwen3.5, Gemma 2, Whisper, T5 and
    SAM, and in diffusers' U-Nets.

    Args:
        skip: the names of modules to leave alone, with all that they hold.

    Returns:
        What was swapped, and what was left and why.
    """
    from . import _rules, _settings  # noqa: F401
    from ._swap import SWAPS, name_of, patched_class

    _check_model("patch", model)
    modules, skipped = dict(model.named_modules()), [skip] if isinstance(skip, str) else list(skip)
    every_name = dict(model.named_modules(remove_duplicate=False))
    if unknown := [name for name in skipped if not name or name not in every_name]:
        raise ValueError(f"brotensor::patch: skip must name modules of the model, got {unknown[0]!r}")
    spared = {inner for name in skipped for inner in every_name[name].modules()}
    _undo(model, "patch")

    report, absorbed, attending = PatchReport(), set[str](), []
    home = next((t.device for t in model.parameters()), torch.device("cpu"))
    for name, module in modules.items():
        kind: Any = type(module)
        prefix = f"{name}." * bool(name)
        if name in absorbed or kind.__module__.startswith("brotensor_torch."):
            continue
        on_cpu, obstacle = _placement(module, home)
        obstacle = "it is in skip" if module in spared else obstacle
        if _settings.is_transformers_model(module):
            reason = obstacle or _settings.attention_obstacle(module, on_cpu)
            reason = reason or ("skip holds one of its attention layers" if _spares_attention(module, spared) else None)
            report._note(f"{prefix}<attention>", f"{kind.__name__}'s attention", "flash_attention", reason)
            attending += [module] * (not reason)
            if _settings.has_causal_loss(module):
                report._note(f"{prefix}<loss>", f"{kind.__name__}'s loss", "softmax_xent", obstacle)
                if not obstacle:
                    _settings.switch_loss(module)

        swap = SWAPS.get(name_of(kind))
        if swap is None:
            if not module._modules and kind.forward is not Module.forward:
                report._note(name, kind.__name__, "", obstacle or "we have no faster op for it")
            continue
        if not obstacle and _is_wrapped(module):
            obstacle = "it has a forward of its own, as offloading gives it"
        if not obstacle and swap.cpu_only and not on_cpu:
            obstacle = _settings.UNTIMED
        if not obstacle and any(module._modules.get(child) in spared for child in swap.absorbs):
            obstacle = "skip holds a module whose work it would take over"
        obstacle = obstacle or swap.mismatch(module) or swap.obstacle(module)
        report._note(name, kind.__name__, swap.ops, obstacle)
        if not obstacle:
            absorbed.update(prefix + child for child in swap.absorbs)
            _become(module, patched_class(kind))
    _settings.switch_attention(model, attending)
    return report


def _spares_attention(model: Module, spared: set[Module]) -> bool:
    """The layers of a transformers model share one choice of attention."""
    return any(type(module).__name__.endswith("Attention") for module in spared & {*model.modules()})


def _undo(model: Module, function: str) -> None:
    from . import _settings
    from ._swap import is_patched

    patched = {name: module for name, module in model.named_modules() if hasattr(type(module), "_unpatched_forward")}
    for name, module in patched.items():
        if not is_patched(type(module)) or _is_wrapped(module):
            raise RuntimeError(
                f"brotensor::{function}: {name or 'the model'} was wrapped after it was patched, as by sharding, "
                "offloading or a parametrisation; undo that first"
            )
    for module in patched.values():
        _become(module, type(module).__bases__[0])
    for module in model.modules():
        _settings.restore(module)


def unpatch(model: Module) -> None:
    """Undoes `patch`, in place. A model that is not patched is left as it is."""
    _check_model("unpatch", model)
    _undo(model, "unpatch")
