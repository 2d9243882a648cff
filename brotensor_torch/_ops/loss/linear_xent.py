"""A language model's head and its loss, a tile of the vocabulary at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..._runtime.autograd import Grads, Saved, differentiate_reference
from ..._runtime.check import Check
from ..._runtime.family import Family
from ..._runtime.library import defaults_of, ops
from ..._runtime.records import Backward, Call, Through, lower
from ..._runtime.torch_private import is_fake
from ..gradients import as_matrix, weight_gradient, wide_dtype
from ..linear.any_weight import AnyWeight

__all__ = ["linear_softmax_xent"]

family = Family(__name__)

# The logits of one tile. A CPU's stay in its cache, and a GPU's are worth their launches.
_TILE_ON_CPU, _TILE_ON_GPU, _NARROWEST_TILE = 2**20, 2**25, 256
_NO_CLASS = -100


def linear_softmax_xent(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float = 0.0,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    qtype: str = "float",
    scales: Tensor | None = None,
    lora_x: Tensor | None = None,
    lora_up: Tensor | None = None,
) -> Tensor:
    """`softmax_xent(linear(x, weight, bias), target)`, without ever holding the logits. Twice differentiable.

    The gradient is right for any weighting of the rows, so minus the result serves as the tokens' log-probabilities.
    Ignored rows cost nothing; finding them waits for a GPU. With a frozen head the forward and the backward take one
    product each, and with one that trains the backward computes the logits again. Sums over tiles are in float32.

    Args:
        x: `[..., in]`.
        weight: `[V, in]`, or GGUF blocks. A packed one gets no gradient.
        target: classes, int32 or int64 `[...]`.
        bias: `[V]`.
        ignore_index: a row of this class gives 0.
        label_smoothing: the share of the target that is spread evenly.
        softcap: unless it is 0, a logit z becomes `softcap * tanh(z / softcap)`.
        logit_scale: multiplies the logits, before the cap.
        z_loss: this times the square of a row's log-sum-exp is added to its loss.
        qtype: the weight's: "float", "int8" or a GGUF type.
        scales: `[V]`, for int8.
        lora_x: `[..., r]`. For an adapted head, `lora_x @ lora_up.T` is added to the product.
        lora_up: `[V, r]`.

    Returns:
        `[...]`, in float32. For `F.cross_entropy`'s mean, divide the sum by the number of rows that count.
    """
    options = ignore_index, label_smoothing, softcap, logit_scale, z_loss
    return ops.linear_softmax_xent.default(x, weight, target, bias, *options, qtype, scales, lora_x, lora_up)


def _checked(arguments: tuple[Any, ...], op: str = "linear_softmax_xent") -> tuple[Check, Call]:
    call = Call(**dict(zip(defaults_of(ops.linear_softmax_xent.default), arguments, strict=True)))
    check, x = Check(op, "x", call.x), call.x
    check.given(weight=call.weight, target=call.target)
    check.that(x.dim() > 0, "x", "must have at least one dimension, got shape ", x.shape)
    AnyWeight(call.weight, call.qtype, call.scales).check(check, x)
    check.that(
        call.target.dtype in (torch.int32, torch.int64), "target", "must be int32 or int64, got ", call.target.dtype
    )
    check.dtype("target", call.target, call.target.dtype, x.shape[:-1])
    check.floating("bias", call.bias, call.weight.shape[:1])
    check.that(0 <= call.label_smoothing <= 1, "label_smoothing", "must be from 0 to 1, got ", call.label_smoothing)
    for name in ("softcap", "z_loss"):
        check.that(
            0 <= getattr(call, name) < torch.inf, name, "must be finite and at least 0, got ", getattr(call, name)
        )
    check.that(abs(call.logit_scale) < torch.inf, "logit_scale", "must be finite, got ", call.logit_scale)
    check.that((call.lora_x is None) == (call.lora_up is None), "lora_up", "must be given with lora_x, got only one")
    if call.lora_up is not None:
        check.rank("lora_up", call.lora_up, 2, "[V, r]")
        check.floating("lora_up", call.lora_up, (call.weight.shape[0], call.lora_up.shape[1]))
        check.floating("lora_x", call.lora_x, (*x.shape[:-1], call.lora_up.shape[1]))
    return check, call


class _Head:
    """A call's rows that are not ignored. What it computes is in the arithmetic type."""

    def __init__(self, check: Check, call: Call) -> None:
        self.call, self.wide, self.classes = call, wide_dtype(call.x), call.weight.shape[0]
        self.weight = AnyWeight(call.weight, call.qtype, call.scales)
        targets = call.target.flatten().long()
        self.rows = (targets != call.ignore_index).nonzero()[:, 0]
        self.targets = targets[self.rows]
        if len(wrong := self.targets[(self.targets < 0) | (self.targets >= self.classes)]):
            check.fail(
                "target", "must be a class or ignore_index, got ", wrong[0].item(), " for ", self.classes, " classes"
            )
        # The packed products round to their input's dtype.
        self.x = self.kept(call.x).to(call.x.dtype if call.qtype == "float" else self.wide)
        self.lora_x = None if call.lora_x is None else self.kept(call.lora_x).to(self.wide)
        self.no_targets = torch.full_like(self.targets, _NO_CLASS)

    def kept(self, t: Tensor) -> Tensor:
        matrix = as_matrix(t)
        return matrix if len(self.rows) == len(matrix) else matrix[self.rows]

    def spread(self, t: Tensor, like: Tensor) -> Tensor:
        """With zeros for the ignored rows, in that tensor's shape."""
        return t.new_zeros(self.call.target.numel(), *t.shape[1:]).index_copy_(0, self.rows, t).view(like.shape)

    def tiles(self) -> Iterator[tuple[slice, Tensor]]:
        """Some classes, and their logits."""
        call, size = self.call, _TILE_ON_CPU if self.x.is_cpu else _TILE_ON_GPU
        width = max(size // max(len(self.rows), 1) // _NARROWEST_TILE, 1) * _NARROWEST_TILE
        for first in range(0, self.classes if len(self.rows) else 0, width):
            part = slice(first, min(first + width, self.classes))
            bias = None if call.bias is None else call.bias[part]
            if call.qtype == "float":
                logits = ops._linear_forward.default(self.x, call.weight[part], bias, "none", True)[0]
            else:
                logits = self.weight.rows(part).linear(self.x, bias)
            if self.lora_x is not None:
                logits += ops.linear.default(self.lora_x, call.lora_up[part])
            if call.softcap:
                logits = ops.tanh.default(logits.mul_(call.logit_scale / call.softcap)).mul_(call.softcap)
            elif call.logit_scale != 1:
                logits *= call.logit_scale
            yield part, logits

    def places_in(self, part: slice) -> tuple[Tensor, Tensor]:
        """The targets' columns in a tile, `[rows, 1]`, and whether they lie in it."""
        places = self.targets[:, None] - part.start
        inside = places.clamp(0, part.stop - part.start - 1)
        return inside, inside == places

    def through_cap(self, grad: Tensor, logits: Tensor) -> Tensor:
        """In place, from the logits' gradient to the product's, but for the scale."""
        return grad.addcmul_(grad * logits, logits, value=-(self.call.softcap**-2)) if self.call.softcap else grad

    def weighted_softmax(self, logits: Tensor, lse: Tensor, mass: Tensor, factor: Tensor, targets: Tensor) -> Tensor:
        """`factor * (mass * exp(logits - lse) - the smoothed target)`."""
        smoothing = self.call.label_smoothing
        statistics = torch.stack([lse, torch.ones_like(lse), mass, torch.full_like(lse, smoothing / self.classes)])
        found = ops._xent_backward.default(
            factor, statistics[None], False, logits, targets, None, _NO_CLASS, smoothing, None
        )
        return found[0]

    def input_gradient(self, grad: Tensor, part: slice) -> Tensor:
        if self.call.qtype != "float":
            return self.weight.rows(part).input_gradient(grad)
        return ops._linear_forward.default(grad, self.call.weight[part].t(), None, "none", True)[0]

    def narrowed(self, grad: Tensor) -> Tensor:
        return grad.to(self.x.dtype)


def _has_no_values(x: Tensor) -> bool:
    return x.is_meta or is_fake(x)


def _forward(with_gradient: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The loss, the log-sum-exp, and if it is asked for, the gradient of each row's loss by that row of x.

    That gradient's main part is the softmax's mean of the weight's rows, which is kept normalised as the tiles go by.
    The target's own row is added last, since p - 1 would lose its digits if p were rounded.
    """
    check, call = _checked(arguments)
    x, smoothing, wide = call.x, call.label_smoothing, wide_dtype(call.x)
    check.that(not (with_gradient and smoothing), "with_gradient", "needs a label_smoothing of 0, got ", smoothing)
    if _has_no_values(x):
        per_row = [x.new_empty(x.shape[:-1], dtype=wide) for _ in range(2)]
        return per_row[0], per_row[1], x.new_empty(x.shape if with_gradient else 0, dtype=wide)

    head = _Head(check, call)
    lse = x.new_full(head.rows.shape, torch.finfo(wide).min, dtype=wide)
    of_target, total, ones = torch.zeros_like(lse), torch.zeros_like(lse), torch.ones_like(lse)
    mean, any_class = x.new_zeros(head.x.shape if with_gradient else 0, dtype=wide), torch.zeros_like(head.targets)
    for part, logits in head.tiles():
        shift, z = ops._xent_forward.default(logits, any_class, None, _NO_CLASS, 0.0, None)[1][0, :2]
        before, lse = lse, torch.logaddexp(lse, shift + z.log())
        places, is_inside = head.places_in(part)
        of_target = logits.gather(1, places)[:, 0].where(is_inside[:, 0], of_target)
        if smoothing:
            total += logits.sum(1)
        if with_gradient:
            others = head.through_cap(head.weighted_softmax(logits, lse, ones, ones, head.no_targets), logits)
            others.scatter_(1, places, others.gather(1, places).masked_fill_(is_inside, 0))
            mean = head.input_gradient(head.narrowed(others), part).addcmul_(mean, (before - lse).exp()[:, None])

    loss = lse - of_target
    if smoothing:
        loss = (1 - smoothing) * loss + smoothing * (lse - total / max(head.classes, 1))
    if call.z_loss:
        loss += call.z_loss * lse.square()
    if with_gradient:
        extra = 2 * call.z_loss * lse
        at_target = head.through_cap((of_target - lse).expm1() * (1 + extra) + extra, of_target)
        mean = mean.mul_(1 + extra[:, None]).addcmul_(at_target[:, None], head.weight.lookup(head.targets))
        mean = head.spread(mean.mul_(call.logit_scale), x)
    return head.spread(loss, call.target), head.spread(lse, call.target), mean


_WITH_GRADIENTS = "x", "weight", "bias", "lora_x", "lora_up"


def _backward_by_tiles(grad: Tensor, lse: Tensor, wanted: list[bool], *arguments: Any) -> tuple[Tensor, ...]:
    """A gradient for each of `_WITH_GRADIENTS`, which is empty unless it is wanted."""
    check, call = _checked(arguments, "_linear_xent_backward")
    check.given(grad=grad, lse=lse)
    check.that(len(wanted) == len(_WITH_GRADIENTS), "wanted", "must have 5 flags, got ", wanted)
    for name, t in (("grad", grad), ("lse", lse)):
        check.dtype(name, t, wide_dtype(call.x), call.target.shape)
    inputs = {name: getattr(call, name) for name, is_wanted in zip(_WITH_GRADIENTS, wanted, strict=True) if is_wanted}
    for name, t in inputs.items():
        check.that(t is not None and t.is_floating_point(), "wanted", "must name floating tensors, got ", name)
    found = {name: t.new_empty(t.shape) for name, t in inputs.items()}
    if not _has_no_values(call.x):
        head = _Head(check, call)
        factor, lse = grad.flatten()[head.rows] * call.logit_scale, lse.flatten()[head.rows]
        sums = {name: lse.new_zeros(len(lse), inputs[name].shape[-1]) for name in inputs.keys() & {"x", "lora_x"}}
        for t in found.values() if not len(lse) else ():
            t.zero_()
        for part, logits in head.tiles():
            places, is_inside = head.places_in(part)
            targets = places.where(is_inside, _NO_CLASS)[:, 0]
            tile = head.through_cap(
                head.weighted_softmax(logits, lse, 1 + 2 * call.z_loss * lse, factor, targets), logits
            )
            narrow = head.narrowed(tile)
            if "x" in found:
                sums["x"] += head.input_gradient(narrow, part)
            if "weight" in found:
                found["weight"][part] = weight_gradient(narrow, head.x, call.weight.dtype)
            if "bias" in found:
                found["bias"][part] = tile.sum(0)
            if "lora_x" in found:
                sums["lora_x"] += ops.linear.default(tile, call.lora_up[part].t())
            if "lora_up" in found:
                found["lora_up"][part] = ops.linear.default(tile.t(), head.lora_x.t())  # type: ignore[union-attr]
        found |= {name: head.spread(t, inputs[name]).to(inputs[name].dtype) for name, t in sums.items()}
    return tuple(found[name] if name in found else call.x.new_empty(0) for name in _WITH_GRADIENTS)


def _wanting_a_gradient(**arguments: Any) -> Tensor:
    wanted = [name for name in _WITH_GRADIENTS if arguments[name] is not None and arguments[name].requires_grad]
    with_gradient = wanted == ["x"] and not arguments["label_smoothing"]
    return ops._linear_xent_forward.default(with_gradient, *arguments.values())[0]


def _backward(saved: Saved, grad: Tensor) -> Grads:
    if torch.is_grad_enabled():
        saved.with_gradient = False
        return differentiate_reference(saved, grad)
    if saved.with_gradient and saved.needed == {"x"}:
        return {"x": (grad[..., None] * saved.gradient).to(saved.x.dtype)}
    wanted = [saved.needs(name) for name in _WITH_GRADIENTS]
    found = ops._linear_xent_backward.default(grad, saved.lse, wanted, *saved.arguments()[1:])
    return dict(zip(_WITH_GRADIENTS, found, strict=True))


def _one_product(call: Call) -> int:
    """The multiply-adds of the logits, with no discount for ignored rows."""
    return (call.x.numel() + (0 if call.lora_x is None else call.lora_x.numel())) * call.weight.shape[0]


def _backward_products(call: Call) -> int:
    rows = (call.x, call.x, None, call.lora_x, call.lora_x)  # in the order of `_WITH_GRADIENTS`
    sizes = [t.numel() for t, is_wanted in zip(rows, call.wanted, strict=True) if is_wanted and t is not None]
    return _one_product(call) + sum(sizes) * call.weight.shape[0]


_ARGUMENTS = (
    "Tensor x, Tensor weight, Tensor target, Tensor? bias=None, int ignore_index=-100, float label_smoothing=0., "
    'float softcap=0., float logit_scale=1., float z_loss=0., str qtype="float", Tensor? scales=None, '
    "Tensor? lora_x=None, Tensor? lora_up=None"
)

family.compose(
    f"linear_softmax_xent({_ARGUMENTS}) -> Tensor",
    gradient=Through(_WITH_GRADIENTS, _wanting_a_gradient, twice=True),
    autocast=lower("x"),
    multiply_adds=_one_product,
)(lambda *arguments: _forward(False, *arguments)[0])
family.compose(
    f"_linear_xent_forward(bool with_gradient, {_ARGUMENTS}) -> (Tensor, Tensor, Tensor)",
    gradient=Backward(
        _WITH_GRADIENTS,
        _backward,
        saves=(*_WITH_GRADIENTS, "target", "scales", "lse", "gradient"),
        extras=("lse", "gradient"),
    ),
    multiply_adds=lambda call: _one_product(call) + call.with_gradient * call.x.numel() * call.weight.shape[0],
)(_forward)
family.compose(
    f"_linear_xent_backward(Tensor grad, Tensor lse, bool[] wanted, {_ARGUMENTS})"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    gradient=None,
    multiply_adds=_backward_products,
)(_backward_by_tiles)
