"""`patch(model, fused_loss=True)`: a causal model's loss, straight from its hidden states.

The model's own forward runs. In the place of its logits it holds a `_Logits`, which notes how they would have been
scaled and capped, until the loss is asked for. So the rest of the forward, such as a router's loss, stays as it is.
"""

import ast
import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module

from .._code.rewrite import call, member
from .._code.source import Unreadable, compiled, tree_of, undecorated
from .._runtime.library import ops
from ..nn import LoRALinear
from ..nn._plain import has_hooks
from . import _private
from ._calls import suits_us
from ._peft import LORA_LINEAR, Product, operands_of, plain_adapter, plain_product
from ._swap import Swap, name_of, recogniser
from ._transformers import causal_lm_loss, has_transformers_loss, mean_loss, next_tokens

_ENABLED = "_fuses_loss"
_MODULES_TO_SAVE = "peft.utils.other.ModulesToSaveWrapper"


def _is_sharded(head: Module) -> bool:
    """By FSDP2 and by itself, so that its weight is whole only while it is being called."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(head, fsdp.FSDPModule)


def _class_name(layer: Module) -> str:
    return next(name_of(kind) for kind in type(layer).__mro__ if "forward" in vars(kind))


def _parts(head: Any, is_called: bool = False) -> tuple[Product, tuple[Tensor, Tensor, float] | None] | None:
    """A head's product and its adapter. None if it does anything else, or has hooks that are not being run."""
    if not is_called and (has_hooks(head) or "forward" in head.__dict__):
        return None
    name = _class_name(head)
    if name == LORA_LINEAR:
        base, adapter = plain_product(head.base_layer), plain_adapter(head)
        is_bare = head.merged != head.disable_adapters
        return (base, adapter) if base and (adapter or is_bare) else None
    if isinstance(head, LoRALinear):
        base = None if head.training and head.dropout else plain_product(head.base)
        return (base, (head.down, head.up, head.alpha / head.rank)) if base else None
    if any(name_of(kind) == _MODULES_TO_SAVE for kind in type(head).__mro__):
        trained = (
            [] if head.disable_adapters else [each for each in head.active_adapters if each in head.modules_to_save]
        )
        return _parts(head.modules_to_save[trained[0]] if trained else head.original_module)
    is_linear = name in (
        "torch.nn.modules.linear.Linear",
        "brotensor_torch.nn._packed._PackedProduct",
        "brotensor_torch.nn._half.HalfLinear",
    )
    base = (operands_of(head) if is_linear else None) if is_called else plain_product(head)
    return (base, None) if base else None


class _Logits:
    """Stands for `outer * tanh(scale * head(hidden))`, or without an `outer` for `scale * head(hidden)`."""

    def __init__(self, head: Module, hidden: Tensor, scale: float = 1.0, outer: float | None = None) -> None:
        self.head, self.hidden, self.scale, self.outer = head, hidden, scale, outer
        self.device = hidden.device

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, int | float) or factor <= 0:
            return self.computed() * factor
        if self.outer is None:
            return _Logits(self.head, self.hidden, self.scale * factor)
        return _Logits(self.head, self.hidden, self.scale, self.outer * factor)

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        return _Logits(self.head, self.hidden, self.scale, 1.0) if self.outer is None else self.computed().tanh()

    def float(self) -> "_Logits":
        return self

    def computed(self) -> Tensor:
        logits = self.head(self.hidden) * self.scale
        return logits if self.outer is None else logits.tanh() * self.outer

    def _losses(self, parts: Any, hidden: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
        (weight, bias, qtype, scales, _), adapter = parts
        lora = (
            (None, None)
            if adapter is None
            else (F.linear(hidden.to(adapter[0].dtype), adapter[0]) * adapter[2], adapter[1])
        )
        cap, scale = self.outer or 0.0, self.scale * (self.outer or 1.0)
        options = ignore_index, 0.0, cap, scale, 0.0
        return ops.linear_softmax_xent.default(hidden, weight, targets, bias, *options, qtype, scales, *lora)

    def losses(self, targets: Tensor, ignore_index: int) -> Tensor:
        head, targets = self.head, targets.to(self.device).reshape(self.hidden.shape[:-1])
        if not _is_sharded(head):
            return self._losses(_parts(head), self.hidden, targets, ignore_index)

        def forward(hidden: Tensor) -> Tensor:
            if (parts := _parts(head, is_called=True)) is None:
                raise NotImplementedError(
                    f"brotensor: fused_loss cannot read the head, a {type(head).__name__}, even unsharded"
                )
            return self._losses(parts, hidden, targets, ignore_index)

        head.forward = forward
        try:
            return head(self.hidden)
        finally:
            del head.forward


def _logits(model: Any, labels: Tensor | None, head: Module, hidden: Tensor) -> Any:
    """`head(hidden)`."""
    if labels is not None and model.training and _ENABLED in model.__dict__ and suits_us(hidden):
        has_only_fsdps_hooks = _is_sharded(head) and len(head._forward_pre_hooks) == len(head._forward_hooks) == 1
        is_usual = _private.assigned_loss(model) is causal_lm_loss and has_transformers_loss()
        if is_usual and (has_only_fsdps_hooks or _parts(head) is not None):
            return _Logits(head, hidden)
    return head(hidden)


def _loss(function: Any, *args: Any, **kwargs: Any) -> Tensor:
    """`function(logits, labels, ...)`."""
    given = dict(zip(("logits", "labels", "vocab_size"), args, strict=False)) | kwargs
    if not isinstance(given["logits"], _Logits):
        return function(*args, **kwargs)
    ignore_index = given.get("ignore_index", -100)
    targets = next_tokens(given["labels"], given.get("shift_labels"), ignore_index)
    return mean_loss(
        given["logits"].losses(targets, ignore_index), targets, ignore_index, given.get("num_items_in_batch")
    )


def _returned(logits: Any) -> Tensor | None:
    return None if isinstance(logits, _Logits) else logits


_CALLS = {f"brotensor{each.__name__}": lambda _, ours=each: ours for each in (_logits, _loss, _returned)}


class _Rewriter(ast.NodeTransformer):
    """Of a forward in which `logits` goes from the head to the loss and the result. Others raise `Unreadable`."""

    def __init__(self) -> None:
        self.heads: list[str] = []
        self.losses = 0

    def _is_logits(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id == "logits"

    def _scaled(self, node: ast.expr) -> ast.expr:
        match node:
            case ast.Name("logits"):
                return node
            case ast.BinOp(left, ast.Mult() | ast.Div(), right):
                return ast.BinOp(self._scaled(left), node.op, self.visit(right))
            case ast.Call(ast.Attribute(ast.Name("torch"), "tanh" as name), [inner], []) | ast.Call(
                ast.Attribute(inner, "float" | "tanh" as name), [], []
            ):
                return ast.Call(ast.Attribute(self._scaled(inner), name, ast.Load()), [], [])
            case ast.Call(head, [hidden], []) if member(head):
                self.heads.append(member(head) or "")
                return call(
                    "brotensor_logits",
                    ast.Name("self", ast.Load()),
                    ast.Name("labels", ast.Load()),
                    head,
                    self.visit(hidden),
                )
        raise Unreadable(f"its logits are `{ast.unparse(node):.60}`")

    def visit_Assign(self, node: ast.Assign) -> Any:
        if len(node.targets) == 1 and self._is_logits(node.targets[0]):
            node.value = ast.copy_location(self._scaled(node.value), node.value)
            return node
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> Any:
        if member(node.func) == "loss_function":
            named = [each.value for each in node.keywords if each.arg == "logits"]
            if sum(map(self._is_logits, node.args[:1] + named)) == 1 and ast.unparse(node).count("logits") == 1 + len(
                named
            ):
                self.losses += 1
                return ast.copy_location(
                    ast.Call(call("brotensor_loss").func, [node.func, *node.args], node.keywords), node
                )
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        return node if self._is_logits(node.value) and node.attr == "device" else self.generic_visit(node)

    def visit_keyword(self, node: ast.keyword) -> Any:
        if node.arg == "logits" and self._is_logits(node.value):
            return ast.copy_location(ast.keyword("logits", call("brotensor_returned", node.value)), node)
        return self.generic_visit(node)

    def visit_Tuple(self, node: ast.Tuple) -> Any:
        node.elts = [
            call("brotensor_returned", each)
            if self._is_logits(each) and isinstance(node.ctx, ast.Load)
            else self.visit(each)
            for each in node.elts
        ]
        return node

    def visit_Name(self, node: ast.Name) -> Any:
        if self._is_logits(node):
            raise Unreadable("it does more with its logits than scale, cap and return them")
        return node


def _rewritten(kind: Any) -> tuple[Any, Any, str]:
    """The forward's old and new code, and the name of the head. It raises `Unreadable`."""
    forward = undecorated(kind.forward)
    if "labels" not in inspect.signature(forward).parameters:
        raise Unreadable("it takes no labels")
    tree = (rewriter := _Rewriter()).visit(copy.deepcopy(tree_of(forward)))
    if len(rewriter.heads) != 1 or rewriter.losses != 1:
        raise Unreadable("it does not give the logits of one head to its loss_function")
    return forward.__code__, compiled(tree, forward.__code__), rewriter.heads[0]


def fused_loss_obstacle(model: Any) -> str | None:
    """Of a transformers model whose loss is the causal one."""
    try:
        head = model.get_submodule(
            _rewritten(next(kind for kind in type(model).__mro__ if "_unpatched_forward" not in vars(kind)))[2]
        )
    except (Unreadable, AttributeError) as cause:
        return str(cause)
    modes = {module: module.training for module in head.modules()}
    try:
        head.eval()
        return (
            None
            if _is_sharded(head) or _parts(head)
            else f"its head, a {type(head).__name__}, is not a plain linear layer"
        )
    finally:
        for module, mode in modes.items():
            module.training = mode


def _unless_enabled(model: Module) -> str | None:
    return None if _ENABLED in vars(model) else "its loss is not fused"


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    try:
        old, new, _ = _rewritten(kind)
    except Unreadable:
        return
    yield Swap("", _CALLS, {old: new}, obstacle=_unless_enabled, is_guess=True)


def enable_fused_loss(model: Module) -> None:
    vars(model)[_ENABLED] = True


def disable_fused_loss(model: Module) -> None:
    vars(model).pop(_ENABLED, None)
