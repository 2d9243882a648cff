"""Swaps for layers that mix tokens by a recurrence: Mamba, Mamba 2, the delta rule, and short convolutions.

transformers gives each model a copy of the same few functions, which stand in for the kernels of other packages. Ours
take their place. Unlike those copies, they keep packed sequences apart.
"""

import importlib.util
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from .._runtime.library import ops
from ..compat import mamba_ssm
from ._calls import mixes_float64, suits_us
from ._packing import sequence_numbers
from ._swap import Swap, globals_used, recogniser

_ACTIVATIONS = {None: "none", "silu": "silu", "swish": "silu", "relu": "relu", "gelu": "gelu_exact"}
# Its exponential is 0 in every dtype, which empties the state.
_FORGET = -1e4


def _convolve(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **arguments: Any
) -> Tensor:
    """x may start with samples from the cache, which belong to the first sequence."""
    if (numbers := arguments.get("seq_idx")) is not None:
        numbers = torch.cat([numbers[:, :1].expand(-1, x.shape[2] - numbers.shape[1]), numbers], 1)
    dilation = arguments.get("dilation", 1)
    return ops.causal_conv1d.default(x, weight, bias, _ACTIVATIONS[activation], dilation, None, numbers)[0]


def _convolve_next(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if not (torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad or state.requires_grad)):
        return ops.causal_conv1d_update.default(x, state, weight, bias, _ACTIVATIONS[activation])
    samples = torch.cat([state, x], -1)
    state.copy_(samples[..., x.shape[-1] :])
    return _convolve(samples, weight, bias, activation)[..., state.shape[-1] :]


def _delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    if (numbers := sequence_numbers(arguments, *q.shape[:2])) is not None:
        starts = numbers.diff(prepend=numbers[:, :1]) != 0
        g = g.masked_fill(starts.view(*starts.shape, *[1] * (g.dim() - 2)), _FORGET)
    if initial_state is not None and torch.is_grad_enabled():
        initial_state = initial_state.clone()  # the cache is about to overwrite it
    out, state = ops.gated_delta_rule.default(q, k, v, g, beta, initial_state, None, None, use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


def _selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    delta_bias: Tensor | None = None,
    delta_softplus: bool = False,
    return_last_state: bool = False,
    **arguments: Any,
) -> Any:
    return mamba_ssm.selective_scan_fn(x, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


def _chunk_scan(
    *operands: Tensor,
    chunk_size: int,
    D: Tensor | None = None,
    dt_bias: Tensor | None = None,
    initial_states: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    return_final_states: bool = False,
    **arguments: Any,
) -> Any:
    if initial_states is not None and torch.is_grad_enabled():
        initial_states = initial_states.clone()  # the cache is about to overwrite it
    bounds = dt_limit[0], None if dt_limit[1] == math.inf else dt_limit[1]
    numbers = sequence_numbers(arguments, *operands[0].shape[:2])
    y, state = ops.ssd_scan.default(*operands, D, None, dt_bias, dt_softplus, *bounds, initial_states, numbers)
    return (y, state) if return_final_states else y


def _state_update(original: Any) -> Any:
    """Ours has no gradient."""

    def update(
        *operands: Tensor,
        dt_bias: Tensor | None = None,
        dt_softplus: bool = False,
        z: Tensor | None = None,
        **others: Any,
    ) -> Tensor:
        if torch.is_grad_enabled() or not suits_us(operands[1]) or mixes_float64(*operands, dt_bias) or "D" in others:
            return original(*operands, dt_bias=dt_bias, dt_softplus=dt_softplus, z=z, **others)
        return mamba_ssm.selective_state_update(*operands, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus)  # type: ignore[misc,arg-type]

    return update


def _ours_if_it_suits(ours: Any) -> Any:
    """transformers' function cannot be relied on to keep packed sequences apart."""

    def replace(original: Any) -> Any:
        def call(x: Tensor, *args: Any, **arguments: Any) -> Any:
            suits = suits_us(x) and not mixes_float64(x, *args, *arguments.values())
            if suits and arguments.get("activation") in _ACTIVATIONS:
                return ours(x, *args, **arguments)
            if arguments.get("seq_idx") is not None:
                raise ValueError(
                    f"brotensor: packed sequences cannot be kept apart in a {type(x).__name__} of {x.dtype} on "
                    f"{x.device}; pad them into a batch instead"
                )
            return original(x, *args, **arguments)

        return call

    return replace


def _numbering_by_offsets(forward: Any) -> Any:
    def numbered(self: Any, hidden_states: Tensor, *args: Any, **arguments: Any) -> Any:
        if (numbers := sequence_numbers(arguments, *hidden_states.shape[:2])) is not None:
            arguments["seq_idx"] = numbers
        return forward(self, hidden_states, *args, **arguments)

    return numbered


_DELTA_RULES = "torch_chunk_gated_delta_rule", "torch_recurrent_gated_delta_rule"
_KIMIS_DELTA_RULES = "chunk_kimi_delta_attention", "recurrent_kimi_delta_attention"
# By op, the functions that it replaces.
_FUNCTIONS: dict[str, dict[str, Any]] = {
    "causal_conv1d": {
        "causal_conv1d_fn": _ours_if_it_suits(_convolve),
        "causal_conv1d_update": _ours_if_it_suits(_convolve_next),
    },
    "gated_delta_rule": dict.fromkeys(_DELTA_RULES + _KIMIS_DELTA_RULES, _ours_if_it_suits(_delta_rule)),
    "selective_scan": {
        "mamba_selective_scan": _ours_if_it_suits(_selective_scan),
        "mamba_selective_state_update": _state_update,
    },
    "ssd_scan": {"mamba2_chunk_scan": _ours_if_it_suits(_chunk_scan), "mamba2_selective_state_update": _state_update},
}


def _obstacle(layer: Any) -> str | None:
    activation = getattr(layer, "activation", None)
    if isinstance(activation, str) and activation not in _ACTIVATIONS:
        return f"we have no {activation} convolution"
    is_mamba = hasattr(layer, "A_log") and not is_delta_layer(layer)
    if is_mamba and layer.A_log.is_cuda and importlib.util.find_spec("mamba_ssm"):
        return "mamba-ssm's GPU kernels are not known to be slower"
    return None


def is_delta_layer(layer: Module) -> bool:
    """Of Qwen3.5's kind, which hands its keyword arguments on to both its convolution and its recurrence."""
    return type(layer).__name__.endswith("GatedDeltaNet")


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    used = globals_used(kind) if kind.__module__.startswith("transformers.models.") else {}
    found = {op: {name: functions[name] for name in functions.keys() & used} for op, functions in _FUNCTIONS.items()}
    if names := [op for op, calls in found.items() if calls]:
        calls = {name: ours for each in found.values() for name, ours in each.items()}
        around = _numbering_by_offsets if used.keys() & _DELTA_RULES else lambda forward: forward
        yield Swap(" and ".join(names), calls, forward=around, obstacle=_obstacle, absorbs=("conv1d",))
