"""Layers of experts and of Mamba, patched beside transformers' own."""

import copy
import functools
import itertools
from collections.abc import Callable

import torch
from torch import Tensor

import brotensor_torch as bt

from .memory import peak_bytes
from .patched import in_turns, quiet_transformers
from .timing import OURS, Result, interleave, summarise


def _sharing_weights(layer: torch.nn.Module) -> torch.nn.Module:
    return copy.deepcopy(layer, {id(p): p for p in layer.parameters()})


def experts(tokens: int, device: torch.device, rounds: int) -> Result:
    """Each call has other tokens, so the experts that it chooses are not in the processor's cache."""
    transformers, dtype = quiet_transformers(), torch.bfloat16
    kind, layers = transformers.models.qwen3_moe.modeling_qwen3_moe.Qwen3MoeSparseMoeBlock, {}
    sizes = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 64, "num_experts_per_tok": 8}
    torch.manual_seed(0)
    first = kind(transformers.Qwen3MoeConfig(**sizes, norm_topk_prob=True)).to(device, dtype).requires_grad_(False)
    for weight in first.parameters():
        weight.normal_(std=0.02)
    for name in (OURS, "eager", "grouped_mm"):
        layers[name] = _sharing_weights(first)
        layers[name].experts.config = transformers.Qwen3MoeConfig(
            experts_implementation=name if name != OURS else "eager"
        )
    bt.patch(layers[OURS])
    inputs = torch.randn(16, 1, tokens, 2048, dtype=dtype, device=device).unbind()
    ours, theirs = (layers[name](inputs[0]).float() for name in (OURS, "eager"))
    if not (error := (ours - theirs).norm() / theirs.norm()) < 0.02:
        raise AssertionError(f"eager disagrees with ours by {error:.2g}")
    turns = itertools.cycle(inputs)
    calls = {name: lambda layer=layer: layer(next(turns)) for name, layer in layers.items()}
    case = f"a block of 64 experts, 8 chosen, {tokens} tokens"
    return summarise("patch", case, "Qwen3-30B-A3B", dtype, interleave(calls, device, rounds, patience=20), 0)


def state_space(name: str, trains: bool, device: torch.device, rounds: int) -> Result:
    transformers = quiet_transformers()
    torch.manual_seed(0)
    if name == "Mamba-130M":
        config = transformers.MambaConfig(hidden_size=768, num_hidden_layers=1)
    else:
        config = transformers.Mamba2Config(hidden_size=768, num_heads=24, n_groups=1, num_hidden_layers=1)
    theirs = transformers.AutoModel.from_config(config).layers[0].mixer.to(device).train(trains)
    bt.patch(ours := _sharing_weights(theirs))
    x = torch.randn(1, 1024, 768, device=device, requires_grad=trains)

    def run(layer: torch.nn.Module) -> Tensor:
        with torch.set_grad_enabled(trains):
            y = layer(x)
        return torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])[0] if trains else y

    calls = {OURS: functools.partial(run, ours), "unpatched": functools.partial(run, theirs)}
    times, case = (
        in_turns(calls, 1e-3, device, rounds),
        f"a layer's {'training step' if trains else 'forward'}, 1024 tokens",
    )
    if device.type == "cpu":
        case += "; peak of {:.0f} MB for {:.0f}".format(
            *(peak_bytes(call, warm=False) / 1e6 for call in calls.values())
        )
    return summarise("patch", case, name, torch.float32, times, 0)


CASES: dict[str, Callable[[torch.device, int], Result]] = {
    f"patch Qwen3-30B-A3B experts {tokens} tokens": functools.partial(experts, tokens) for tokens in (1, 16, 256)
}
CASES |= {
    f"patch {name} {'training' if trains else 'forward'}": functools.partial(state_space, name, trains)
    for name in ("Mamba-130M", "Mamba2-130M")
    for trains in (False, True)
}
