"""Swaps for Qwen3.5's linear attention. Unlike transformers' own functions, these keep packed sequences apart."""

from typing import Any

import torch
from torch import Tensor

from .._runtime.library import ops
from ._calls import parameter, suits_us
from ._packing import sequence_numbers
from ._swap import redirects, replaces
from ._transformers import classes, in_dtype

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
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    if (numbers := sequence_numbers(arguments, *q.shape[:2])) is not None:
        g = g.masked_fill((numbers.diff(prepend=numbers[:, :1]) != 0)[..., None], _FORGET)
    if initial_state is not None and torch.is_grad_enabled():
        initial_state = initial_state.clone()  # the cache is about to overwrite it
    out, state = ops.gated_delta_rule.default(q, k, v, g, beta, initial_state, None, None, use_qk_l2norm_in_kernel)
    return out, state if output_final_state else None


def _ours_if_it_suits(ours: Any) -> Any:
    """For `redirects`. transformers' function cannot be relied on to keep packed sequences apart."""

    def replace(original: Any) -> Any:
        def call(x: Tensor, *args: Any, **arguments: Any) -> Any:
            if suits_us(x):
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


redirects(
    *classes("GatedDeltaNet", "Qwen3_5"),
    calls={
        "causal_conv1d_fn": _ours_if_it_suits(_convolve),
        "causal_conv1d_update": _ours_if_it_suits(_convolve_next),
        "torch_chunk_gated_delta_rule": _ours_if_it_suits(_delta_rule),
        "torch_recurrent_gated_delta_rule": _ours_if_it_suits(_delta_rule),
    },
    around=_numbering_by_offsets,
    ops="causal_conv1d and gated_delta_rule",
    obstacle=lambda layer: None if layer.activation in _ACTIVATIONS else f"we have no {layer.activation} convolution",
    absorbs=("conv1d",),
)


@replaces(
    *classes("RMSNormGated", "Qwen3_5"),
    reads="weight variance_epsilon activation",
    ops="rms_norm and swiglu",
    obstacle=lambda layer: None if getattr(layer, "activation", "silu") == "silu" else "its gate is not SiLU",
)
def _gated_norm(self: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    weight = parameter(self, "weight")
    if not suits_us(hidden_states, weight):
        return self._unpatched_forward(hidden_states, gate)
    normed = ops.rms_norm.default(hidden_states, weight, self.variance_epsilon)
    return in_dtype(ops.swiglu.default(gate, normed), normed.dtype)
