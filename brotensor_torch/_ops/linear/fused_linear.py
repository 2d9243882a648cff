"""Products with the norm before them, and the gate or the residual after them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._runtime.fallback import check_arguments
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import ATEN, GPU_DTYPES, OURS, Call, Through, lower
from .any_weight import AnyWeight

__all__ = ["fused_linear"]

family = Family(__name__)


def fused_linear(
    x: Tensor,
    weights: Sequence[Tensor],
    qtypes: str | None = None,
    scales: Sequence[Tensor | None] | None = None,
    biases: Sequence[Tensor | None] | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    activation: str = "none",
    gated: bool = False,
    residual: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    """`activation(rms_norm(x) @ cat(weights).T + cat(biases)) + residual`, with the weights read where they are.

    Four calls make all the products of a decoder's layer: the norm with q, k and v; the output with the residual; the
    norm with the gated unit; and the down product with the residual. On a CPU, up to 24 rows take one kernel. More
    rows, a GPU, and a call that wants a gradient take one for each stage, and round to x's dtype between them.
    Packed weights get no gradient.

    Args:
        x: `[..., in]`.
        weights: each `[out, in]`, in floats or int8, or GGUF blocks, `[out, bytes per row]`.
        qtypes: their types, with spaces between, as in "Q4_K int8 float". By default all are "float".
        scales: for each weight, `[out]` if it is int8, and else None.
        biases: `[out]` or None, for each weight.
        norm_weight: `[in]`. Without it, x is not normed.
        eps: as in `rms_norm`.
        weight_offset: likewise.
        activation: as in `linear`.
        gated: only the first half of the columns is activated, and then multiplied by the second.
        residual: of the result's shape.
        int8_activations: as in `gguf_linear` and `linear_int8w`, for the packed weights. The gradient is that of
            the exact function, so a call that wants one through a gate or an activation does not round.

    Returns:
        `[..., the sum of out]`, or half as wide if it is gated.
    """
    if isinstance(weights, Tensor):
        raise TypeError(f"brotensor::fused_linear: weights must be a list, got a tensor of shape {list(weights.shape)}")
    nothing = [None] * len(weights)
    return ops.fused_linear.default(
        x,
        weights,
        " ".join(["float"] * len(weights)) if qtypes is None else qtypes,
        nothing if scales is None else scales,
        nothing if biases is None else biases,
        norm_weight,
        eps,
        weight_offset,
        activation,
        gated,
        residual,
        int8_activations,
    )


GATED_UNITS = {"silu": "swiglu", "gelu": "geglu", "gelu_exact": "geglu_exact"}


def activate(z: Tensor, activation: str, gated: bool) -> Tensor:
    if not gated:
        return z if activation == "none" else getattr(ops, activation).default(z)
    gate, up = z.tensor_split(2, -1)
    if activation in GATED_UNITS:
        return getattr(ops, GATED_UNITS[activation]).default(gate, up)
    return activate(gate, activation, False) * up


def _in_stages(**arguments: Any) -> Tensor:
    call = Call(**arguments)
    x = call.x
    check_arguments(ops.fused_linear.default, arguments)
    if call.norm_weight is not None:
        x = ops.rms_norm.default(x, call.norm_weight, call.eps, call.weight_offset)
    parts = zip(call.weights, call.qtypes.split(" "), call.scales, call.biases, strict=True)
    rounds = call.int8_activations and call.activation == "none" and not call.gated
    products = [AnyWeight(*weight).linear(x, bias, rounds) for *weight, bias in parts]
    y = activate(products[0] if len(products) == 1 else torch.cat(products, -1), call.activation, call.gated)
    return y if call.residual is None else (y + call.residual).to(y.dtype)


family.declare(
    "fused_linear",
    cpu=OURS | ATEN,
    gpu=OURS | ATEN,
    gradient=Through(("x", "weights", "biases", "norm_weight", "residual"), _in_stages),
    autocast=lower("x"),
    dtypes=GPU_DTYPES,
    multiply_adds=lambda call: call.x.numel() * sum(weight.shape[0] for weight in call.weights),
)
