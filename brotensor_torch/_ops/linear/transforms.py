"""The products keep their kernels under `torch.func`."""

from typing import Any

import torch
from torch import Tensor

from ..._runtime.func.kernels import by_rows, on_kernels
from ..._runtime.func.plain import by_its_parts
from ..._runtime.library import ops
from ..._runtime.records import Record
from ..gradients import as_matrix, bias_gradient, wide_dtype
from ..reference import ACTIVATIONS


class _Linear(torch.autograd.Function):
    """Its derivatives are products too, so it needs no second run and no reference."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return ops.linear.default(x, weight, bias)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (x, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
        wide = grad.to(torch.promote_types(grad.dtype, weight.dtype))
        return (
            ops.linear.default(grad, weight.t()) if needs[0] else None,
            ops.linear.default(as_matrix(wide).t(), as_matrix(x).t()) if needs[1] else None,
            bias_gradient(grad, bias.dtype) if needs[2] else None,
        )

    @staticmethod
    def vmap(info: Any, dims: Any, *operands: Any) -> tuple[Tensor, int]:
        x, weight, bias = (t if dim is None else t.movedim(dim, 0) for t, dim in zip(operands, dims, strict=True))
        if dims[1] is None and dims[2] is None:
            return ops.linear.default(x, weight, bias), 0
        x = x.expand(info.batch_size, *x.shape) if dims[0] is None else x
        rows = x.reshape(info.batch_size, x.shape[1:-1].numel(), x.shape[-1])
        y = ops.matmul.default(rows if bias is None else rows.to(wide_dtype(x)), weight.mT)
        y = y if bias is None else y + bias[..., None, :]
        return y.view(*x.shape[:-1], y.shape[-1]).to(x.dtype), 0


def _linear(record: Record, arguments: dict[str, Any]) -> Tensor:
    x, weight, bias, activation = arguments.values()
    if activation == "none":
        return _Linear.apply(x, weight, bias)
    return ACTIVATIONS[activation](_Linear.apply(x.to(wide_dtype(x)), weight, bias)).to(x.dtype)


def _experts(record: Record, arguments: dict[str, Any]) -> Tensor:
    """Its reference gives every token to every expert."""
    return on_kernels(record, arguments, rows=("x", "experts", "routing"), joins=True)


RULES = {
    "linear": _linear,
    "fused_linear": by_rows("x", "residual"),
    "moe_experts": _experts,
    "_grouped_linear": _experts,
}
RULES |= {"lora_linear": by_its_parts}
