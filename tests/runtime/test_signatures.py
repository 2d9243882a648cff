"""`help`, editors and argument parsers see what every public callable takes."""

import importlib
import inspect
import pkgutil

import pytest
import torch

import brotensor_torch as bt
from brotensor_torch import compat

# flash-linear-attention's own signatures end so.
ENDING_IN_KWARGS = {"compat.fla.chunk_gated_delta_rule", "compat.fla.fused_recurrent_gated_delta_rule"}


def is_ours(thing):
    return (getattr(thing, "__module__", None) or "").startswith(bt.__name__)


def public_callables():
    names = [module.name for module in pkgutil.walk_packages(compat.__path__, ".compat.") if "._" not in module.name]
    for prefix in ["", ".nn", ".optim", ".distributed", *names]:
        module = importlib.import_module(bt.__name__ + prefix)
        for name in getattr(module, "__all__", dir(module)):
            if name[0] == "_" or not is_ours(thing := getattr(module, name)) or not callable(thing):
                continue
            if not (inspect.isclass(thing) and issubclass(thing, Exception)):
                yield f"{prefix}.{name}"[1:], thing
            for member, method in inspect.getmembers(thing, inspect.isroutine) if inspect.isclass(thing) else ():
                if member[0] != "_" and is_ours(method):
                    yield f"{prefix}.{name}.{member}"[1:], method


def test_no_signature_hides_behind_stars():
    starred = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD
    signatures = {name: inspect.signature(thing).parameters for name, thing in public_callables()}
    assert {"optim.AdamW", "nn.GroupNorm.forward", "compat.causal_conv1d.causal_conv1d_fn"} < signatures.keys()
    assert {
        name for name, found in signatures.items() if any(p.kind in starred for p in found.values())
    } == ENDING_IN_KWARGS


@pytest.mark.parametrize(
    "name", ["optim.SGD", "optim.Adam", "optim.AdamW", "nn.GroupNorm", "nn.LayerNorm", "nn.RMSNorm", "nn.BatchNorm2d"]
)
def test_a_subclass_of_torchs_takes_torchs_arguments(name):
    module, _, kind = name.partition(".")
    ours, theirs = (inspect.signature(getattr(getattr(package, module), kind)).parameters for package in (bt, torch))
    assert [(p.name, p.kind, p.default) for p in ours.values()][: len(theirs)] == [
        (p.name, p.kind, p.default) for p in theirs.values()
    ]
