import warnings
from collections.abc import Iterable
from typing import TypeVar

import torch

from .._formats import FORMATS
from ._half import HalfLinear
from ._packed import PackedLinear
from ._plain import has_hooks, is_plain

_Model = TypeVar("_Model", bound=torch.nn.Module)


def _obstacle(layer: torch.nn.Linear, qtype: str) -> str | None:
    if not (is_plain(layer) or is_plain(layer, HalfLinear)):
        return "hooks" if has_hooks(layer) else "a forward of its own"
    if layer.weight.dtype == torch.float64:
        return "float64 weights"
    if layer.in_features % FORMATS[qtype].values:
        return f"rows that are not a multiple of {FORMATS[qtype].values} values"
    return None


def quantize_(model: _Model, qtype: str, *, int8_activations: bool = False, skip: Iterable[str] = ()) -> _Model:
    """Replaces a model's `torch.nn.Linear` layers with `PackedLinear`s, in place, and returns it.

    A layer that cannot be replaced, as when its rows are not whole blocks, stays as it is, and a warning names it.
    After an error, nothing has changed.

    Args:
        qtype: a GGUF type, such as "Q4_K", or "int8".
        int8_activations: as in `gguf_linear`.
        skip: the names of modules to leave alone, with all that they hold.
    """
    PackedLinear(0, 0, qtype, int8_activations=int8_activations)  # checks both
    if isinstance(model, torch.nn.Linear):
        raise ValueError("quantize_: model must hold its layers, got a Linear itself; use PackedLinear.from_float")
    modules, skipped = (
        dict(model.named_modules(remove_duplicate=False)),
        [skip] if isinstance(skip, str) else list(skip),
    )
    if unknown := [name for name in skipped if not name or name not in modules]:
        raise ValueError(f"quantize_: skip must name modules of the model, got {unknown[0]!r}")

    packed: dict[torch.nn.Module, PackedLinear] = {}  # a layer that appears twice stays one
    places, left = [], dict[str, list[str]]()
    for name, layer in modules.items():
        if not isinstance(layer, torch.nn.Linear) or any(f"{name}.".startswith(f"{other}.") for other in skipped):
            continue
        if reason := _obstacle(layer, qtype):
            left.setdefault(reason, []).append(name)
            continue
        if layer not in packed:
            try:
                packed[layer] = PackedLinear.from_float(layer, qtype, int8_activations=int8_activations)
            except ValueError as error:
                raise ValueError(f"quantize_: {name}: {error}") from None
        places.append(name)

    for reason, names in left.items():
        shown = ", ".join(names[:5]) + ", ..." * (len(names) > 5)
        warnings.warn(
            f"quantize_: {len(names)} layers were not packed as {qtype}, for having {reason}: {shown}", stacklevel=2
        )
    if not places and not left:
        warnings.warn("quantize_: the model has no torch.nn.Linear layer to pack", stacklevel=2)
    for name in places:
        parent, _, child = name.rpartition(".")
        setattr(modules[parent], child, packed[modules[name]])
    return model
