"""Low-rank adapters."""

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import ops
from ..._runtime.records import Backward, lower
from ..._runtime.torch_private import in_functorch_transform
from ..gradients import bias_gradient, summed_to, weight_gradient, wide_dtype
from .any_weight import AnyWeight

__all__ = ["lora_linear"]

family = Family(__name__)


def lora_linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float = 1.0,
    gate: Tensor | None = None,
    qtype: str = "float",
    scales: Tensor | None = None,
    int8_activations: bool = False,
) -> Tensor:
    """`linear(x, weight, bias) + scale * ((x @ down.T) * gate) @ up.T`. Twice differentiable.

    It saves only its inputs, and its backward repeats only the product with `down`.

    Args:
        x: `[..., in]`.
        weight: `[out, in]`, or GGUF blocks. A packed one gets no gradient.
        bias: `[out]`, or None.
        down: `[r, in]`.
        up: `[out, r]`.
        scale: of the update; LoRA's `alpha / r`.
        gate: `[r]`, or with x's leading dimensions `[..., r]`, where a size of 1 broadcasts.
        qtype: the weight's: "float", "int8" or a GGUF type.
        scales: `[out]`, for int8.
        int8_activations: as in `gguf_linear` and `linear_int8w`.
    """
    return ops.lora_linear.default(x, weight, bias, down, up, scale, gate, qtype, scales, int8_activations)


def _weighted(narrow: Tensor, scale: float, gate: Tensor | None) -> Tensor:
    if gate is None:
        return narrow if scale == 1 else ops.scale.default(narrow, scale)
    return ops._monomial(narrow, gate, None, 0, scale, narrow.dtype)


def _backward(saved: Saved, grad: Tensor) -> Grads:
    x, weight, down, up, scale, gate = saved.arguments("x", "weight", "down", "up", "scale", "gate")
    found: Grads = {}
    if saved.needs("up", "gate"):
        narrow = ops.linear.default(x, down)
    if saved.needs("x", "down", "gate"):
        grad_weighted = ops.linear.default(grad, up.t())
        grad_narrow = _weighted(grad_weighted, scale, gate)

    if saved.needs("x"):
        found["x"] = AnyWeight(weight, saved.qtype, saved.scales).input_gradient(grad) + ops.linear.default(
            grad_narrow, down.t()
        )
    if saved.needs("weight"):
        found["weight"] = weight_gradient(grad, x, weight.dtype)
    if saved.needs("bias"):
        found["bias"] = bias_gradient(grad, saved.dtype_of("bias"))
    if saved.needs("down"):
        found["down"] = weight_gradient(grad_narrow, x, down.dtype)
    if saved.needs("up"):
        found["up"] = weight_gradient(grad, _weighted(narrow, scale, gate), up.dtype)
    if saved.needs("gate"):
        terms = ops._monomial(grad_weighted, narrow, None, 0, scale, wide_dtype(grad))
        found["gate"] = summed_to(terms, gate.shape, gate.dtype)
    return found


@family.compose(
    "lora_linear(Tensor x, Tensor weight, Tensor? bias, Tensor down, Tensor up, float scale=1., Tensor? gate=None, "
    'str qtype="float", Tensor? scales=None, bool int8_activations=False) -> Tensor',
    gradient=Backward(
        ("x", "weight", "bias", "down", "up", "gate"),
        _backward,
        saves=("x", "weight", "down", "up", "gate", "scales"),
        twice=True,
    ),
    autocast=lower("x", "weight", "bias", "down", "up"),
    schema_version=2,
)
def _lora(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    down: Tensor,
    up: Tensor,
    scale: float,
    gate: Tensor | None,
    qtype: str,
    scales: Tensor | None,
    int8_activations: bool,
) -> Tensor:
    check = Check("lora_linear", "x", x)
    check.given(weight=weight, down=down, up=up)
    check.that(x.dim() > 0, "x", "must have at least one dimension, got shape ", x.shape)
    (base := AnyWeight(weight, qtype, scales)).check(check, x)
    check.that(qtype != "float" or not int8_activations, "int8_activations", "needs a packed weight, got a float one")
    check.rank("down", down, 2, "[r, in]")
    check.floating("down", down, (down.shape[0], x.shape[-1]))
    check.floating("bias", bias, weight.shape[:1])
    check.floating("up", up, (weight.shape[0], down.shape[0]))
    check.that(abs(scale) < torch.inf, "scale", "must be finite, got ", scale)
    check.broadcasts("gate", gate, (*x.shape[:-1], down.shape[0]), "[..., r]")
    y = base.linear(x, bias, int8_activations)
    update = ops.linear.default(_weighted(ops.linear.default(x, down), scale, gate).contiguous(), up)
    return y + update if in_functorch_transform() else y.add_(update)
