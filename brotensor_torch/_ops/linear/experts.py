"""Mixtures of experts."""

from typing import Any

from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.fallback import check_arguments
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import GPU_DTYPES, OURS, Backward, Call, Through, lower
from ..reference import bounded
from .fused_linear import GATED_UNITS, activate

__all__ = ["moe_experts"]

family = Family(__name__)


def moe_experts(
    x: Tensor,
    experts: Tensor,
    routing: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    activation: str = "silu",
    gating: str = "halves",
    limit: float | None = None,
    up_offset: float = 0.0,
    up_qtype: str = "float",
    down_qtype: str = "float",
    up_scales: Tensor | None = None,
    down_scales: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    """A layer of experts: for each token, the sum of its chosen experts' MLPs, times their routing weights.

    Gated, an MLP's first product gives g and u, and its second takes
    `activation(min(g, limit)) * (clamp(u, -limit, limit) + up_offset)`. That is SwiGLU by default, and gpt-oss's gate
    with `activation="quick_gelu", gating="interleaved", limit=7, up_offset=1`. Each stage is rounded to x's dtype.

    Only the chosen experts are read, and nothing is read back from the device. x, `routing`, the biases and float
    experts get gradients, with the same bits on every run. Twice differentiable.

    Args:
        x: `[T, in]`.
        experts: `[T, K]`, each token's choices. E means none, whose routing weight must still be finite.
        routing: `[T, K]`.
        up: `[E, 2 I, in]`, or without a gate `[E, I, in]`. For a stack of `[E, in, out]`, pass its `mT`, which is read
            in place. GGUF blocks are `[E, rows, bytes per row]`.
        down: `[E, out, I]`, likewise.
        up_bias: `[E, rows of up]`.
        down_bias: `[E, out]`.
        activation: as in `linear`; or without a gate "relu2", the square of ReLU.
        gating: "halves" if g is the first half of up's rows, "interleaved" if it is the even ones, or "none".
        limit: None for no clamping.
        up_offset: see above.
        up_qtype: "float", "int8" or a GGUF type.
        down_qtype: likewise.
        up_scales: `[E, rows of up]`, for int8.
        down_scales: `[E, out]`, for int8.
        int8_activations: as in `gguf_linear` and `linear_int8w`. A call that wants a gradient does not round.

    Returns:
        `[T, out]`.
    """
    gate = activation, gating, limit, up_offset
    packing = up_qtype, down_qtype, up_scales, down_scales, int8_activations
    return ops.moe_experts.default(x, experts, routing, up, down, up_bias, down_bias, *gate, *packing)


def _between_products(z: Tensor, call: Call) -> Tensor:
    if call.gating == "none":
        return ops.relu.default(z) * z if call.activation == "relu2" else activate(z, call.activation, False)
    if call.gating == "halves" and call.limit is None and call.up_offset == 0:
        return activate(z, call.activation, True)
    gate, up = z.tensor_split(2, -1) if call.gating == "halves" else (z[..., ::2], z[..., 1::2])
    # A half type may not hold the bounds.
    gate, up = gate.float(), up.float()
    if call.limit is not None:
        gate, up = bounded(gate, None, call.limit), bounded(up, -call.limit, call.limit)
    if call.activation in GATED_UNITS:
        return getattr(ops, GATED_UNITS[call.activation]).default(gate, up + call.up_offset).to(z.dtype)
    return (activate(gate, call.activation, False) * (up + call.up_offset)).to(z.dtype)


def _in_stages(**arguments: Any) -> Tensor:
    check_arguments(ops.moe_experts.default, arguments)
    call, multiply = Call(**arguments), ops._grouped_linear.default
    rows = call.x[:, None].expand(-1, call.experts.shape[1], -1)
    inner = _between_products(multiply(rows, call.experts, call.up, call.up_qtype, call.up_scales, call.up_bias), call)
    results = multiply(inner, call.experts, call.down, call.down_qtype, call.down_scales, call.down_bias)
    routing = call.routing if call.routing.dtype == results.dtype else call.routing.float()
    return ops.matmul.default(routing[:, None], results).squeeze(1).to(call.x.dtype)


def _linear_saves(call: Saved) -> list[str]:
    return ["experts", "weight", "scales", *(["x"] if call.needs("weight") else [])]


def _linear_backward(saved: Saved, grad: Tensor) -> Grads:
    experts, weight = saved.experts, saved.weight

    def summed_by_expert(other: Tensor, name: str) -> Tensor:
        return ops._grouped_outer.default(grad, other, experts, weight.shape[0], saved.dtype_of(name) != grad.dtype)

    found: Grads = {}
    if saved.needs("x") and saved.qtype == "float":
        found["x"] = ops._grouped_linear.default(grad, experts, weight.mT)
    elif saved.needs("x"):
        found["x"] = ops._grouped_linear.default(
            grad, experts, weight, saved.qtype, saved.scales, None, not saved.transposed
        )
    if saved.needs("weight"):
        found["weight"] = summed_by_expert(saved.x, "weight")
    if saved.needs("bias"):
        found["bias"] = summed_by_expert(grad.new_ones(()).expand(*experts.shape, 1), "bias").squeeze(2)
    return found


def _outer_backward(saved: Saved, grad: Tensor) -> Grads:
    return {
        "a": ops._grouped_linear.default(saved.b, saved.experts, grad) if saved.needs("a") else None,
        "b": ops._grouped_linear.default(saved.a, saved.experts, grad.mT) if saved.needs("b") else None,
    }


def _multiply_adds(call: Call) -> int:
    inner = call.up.shape[1] // (1 if call.gating == "none" else 2)
    return call.experts.numel() * (call.up.shape[1] * call.x.shape[1] + call.down.shape[1] * inner)


def _declare(name: str, **facts: Any) -> None:
    family.declare(name, cpu=OURS, gpu=OURS, dtypes=GPU_DTYPES, **facts)


_declare(
    "moe_experts",
    gradient=Through(("x", "routing", "up", "down", "up_bias", "down_bias"), _in_stages, twice=True),
    autocast=lower("x"),
    multiply_adds=_multiply_adds,
)
_declare(
    "_grouped_linear",
    gradient=Backward(("x", "weight", "bias"), _linear_backward, saves=_linear_saves),
    multiply_adds=lambda call: call.result.numel() * call.x.shape[2],
)
_declare(
    "_grouped_outer",
    gradient=Backward(("a", "b"), _outer_backward, saves="inputs"),
    multiply_adds=lambda call: call.a.numel() * call.b.shape[2],
)
