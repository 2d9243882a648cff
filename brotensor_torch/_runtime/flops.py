"""What `torch.utils.flop_counter.FlopCounterMode` counts for our ops.

As for torch's own, that is two for each multiply-add of a matrix product, a convolution or attention, with no discount
for a mask. Pointwise ops and norms count nothing.
"""

import math
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only

from .composed import COMPOSITIONS
from .fallback import laid_like
from .imports import after_import
from .library import ops

_COUNTER = "torch.utils.flop_counter"

# Each function takes the op's arguments as attributes, with its first result as `result`, and counts multiply-adds.
Call = SimpleNamespace


def _linear(call: Call) -> int:
    return call.result.numel() * call.x.shape[-1]


def _convolution(weight: Tensor, image: Tensor) -> int:
    """`image` has a channel for each row of the weight: it is the result, or the input of a transposed one."""
    return image.numel() * math.prod(weight.shape[1:])


def _convolution_backward(call: Call) -> int:
    image = call.x if call.output_padding else call.grad
    return _convolution(call.weight, image) * (call.wants_x + call.wants_weight)


def _pairs(call: Call) -> int:
    """Of a query and a key, over all heads."""
    q, k, offsets = call.q, call.k, getattr(call, "cu_seqlens_q", None)
    if offsets is None:
        return math.prod(q.shape[:-1]) * k.shape[1]
    if offsets.is_meta or type(offsets) is not Tensor:  # it has no values
        return math.prod(q.shape[:-1]) * call.max_seqlen_k
    with _disable_current_modes():
        return q.shape[1] * int((offsets.diff().long() * call.cu_seqlens_k.diff()).sum())


def _relative_positions(call: Call) -> int:
    """Each query meets a row of a table for each line and each column of the grid."""
    return 0 if getattr(call, "rel_pos_h", None) is None else call.q.numel() * (call.grid_h + call.grid_w)


def _attention(call: Call) -> int:
    return _pairs(call) * (call.q.shape[-1] + call.v.shape[-1]) + _relative_positions(call)


def _attention_backward(call: Call) -> int:
    """The scores are computed again."""
    return _pairs(call) * (3 * call.q.shape[-1] + 2 * call.v.shape[-1]) + 3 * _relative_positions(call)


def _decode(call: Call) -> int:
    """The whole cache counts, as it does under a mask."""
    return math.prod(call.q.shape[:-1]) * call.k_cache.shape[1] * (call.q.shape[-1] + call.v_cache.shape[-1])


def _delta_rule(call: Call) -> int:
    """Each token reads the state with its key, adds to it, and reads it with its query."""
    return 3 * call.v.numel() * call.k.shape[-1]


_MULTIPLY_ADDS: dict[str, Callable[[Call], int]] = {
    "linear _linear_forward linear_int8w gguf_linear": _linear,
    "matmul": lambda call: call.result.numel() * call.a.shape[-1],
    "matmul_int8w": lambda call: call.result.numel() * call.weight.shape[1],
    "_packed_backward": lambda call: call.result.numel() * call.grad.shape[-1],
    "vq_encode": lambda call: call.x.numel() * call.codebook.shape[0],
    "conv1d conv2d conv3d conv1d_int8w conv2d_int8w conv3d_int8w deform_conv2d causal_conv1d causal_conv1d_update": (
        lambda call: _convolution(call.weight, call.result)
    ),
    "conv_transpose1d conv_transpose2d": lambda call: _convolution(call.weight, call.x),
    "_conv_backward": _convolution_backward,
    "_deform_conv2d_backward": lambda call: _convolution(call.weight, call.grad) * (1 + call.wants_weight),
    "_causal_conv1d_backward": lambda call: _convolution(call.weight, call.grad) * (1 + call.filter_grads),
    "flash_attention flash_attention_varlen rel_pos_attention _attention_forward": _attention,
    "_attention_backward": _attention_backward,
    "flash_attention_decode": _decode,
    "gated_delta_rule gated_delta_rule_step": _delta_rule,
    "_gated_delta_rule_backward": lambda call: 2 * _delta_rule(call),
    "lstm _lstm_forward": lambda call: math.prod(call.x.shape[:2]) * (call.w_ih.numel() + call.w_hh.numel()),
    "_lstm_backward": lambda call: math.prod(call.gates.shape[:2]) * call.w_hh.numel(),
}


def _formula(op: OpOverload, multiply_adds: Callable[[Call], int]) -> Callable[..., int]:
    defaults = {argument.name: argument.default_value for argument in op._schema.arguments}

    def flops(*args: Any, out_val: Any, **kwargs: Any) -> int:
        given = defaults | dict(zip(defaults, args, strict=False)) | kwargs
        return 2 * multiply_adds(Call(**given, result=out_val if isinstance(out_val, Tensor) else out_val[0]))

    return flops


def _sum_of_parts(composition: Callable[..., Any]) -> Callable[..., int]:
    """For a composition that the counter cannot see into: it is run again, on tensors without values."""

    def flops(*args: Any, out_val: Any) -> int:
        counter = sys.modules[_COUNTER].FlopCounterMode(display=False)
        with _disable_current_modes(), torch.no_grad(), counter:
            composition(*tree_map_only(Tensor, laid_like, args))
        return counter.get_total_flops()

    return flops


def _as_its_reference(name: str) -> Callable[..., int]:
    def flops(*args: Any, out_val: Any) -> int:
        from .reference import reference_of

        return _sum_of_parts(reference_of(name))(*args, out_val=out_val)

    return flops


def _register() -> None:
    register = sys.modules[_COUNTER].register_flop_formula
    for names, multiply_adds in _MULTIPLY_ADDS.items():
        for name in names.split():
            packet = getattr(ops, name)
            register(packet, get_raw=True)(_formula(packet.default, multiply_adds))
    for name in ("upfirdn2d", "_upfirdn2d_transposed", "filtered_lrelu", "_filtered_lrelu_derivative"):
        register(getattr(ops, name), get_raw=True)(_as_its_reference(name))
    for name, composition in COMPOSITIONS.items():
        if not torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd"):
            register(getattr(ops, name.removeprefix("brotensor::")), get_raw=True)(_sum_of_parts(composition))


def enrol() -> None:
    """Call it once all ops are declared."""
    after_import(_COUNTER, _register)
