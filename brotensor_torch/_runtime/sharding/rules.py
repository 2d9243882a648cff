"""Which axes of each op may be split. `Rule` explains the notation."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ..._ops.arguments import as_count
from ..._ops.attention import sharding as _attention
from ..._ops.pointwise import activation, binary, elementwise
from ..._ops.quant.formats import FORMATS
from ..library import USER_OPS
from .plan import Rule, Rules, composed, multiples_of

_RULES: dict[str, Rules] = dict(_attention.RULES)


def rules_of(op: OpOverload) -> Any:
    """None if the op has no rule."""
    return _pointwise(op) if op._opname in _POINTWISE or op._opname in USER_OPS else _RULES.get(op._opname)


def _rule(*names: str) -> Callable[[Rules], Rules]:
    def register(rules: Rules) -> Rules:
        _RULES.update(dict.fromkeys(names, rules))
        return rules

    return register


def _fixed(names: str, *results: str, constants: tuple[str, ...] = (), **forms: str) -> None:
    _rule(*names.split())(lambda a: [Rule(forms, results, constants)])


_NOT_EMPTY = multiples_of(1)


# Pointwise ops

_GATED = ("swiglu", "geglu", "geglu_exact")
_POINTWISE = {*activation.__all__, *binary.__all__, *elementwise.__all__, "_monomial"} - {*_GATED}
_LINEAR_IN = {"scale": ("x",), "axpby": ("x", "y"), "add": ("self", "other"), "sub": ("self", "other")}


def _pointwise(op: OpOverload) -> Rules:
    def rules(a: Any) -> Iterator[Rule]:
        tensors = {name: t for name, t in vars(a).items() if isinstance(t, Tensor)}
        linear = _LINEAR_IN.get(op._opname.removesuffix("_"), ())
        # A number would be added once for each rank, and integers are promoted after they wrap.
        is_linear = tensors.keys() == {*linear} and all(t.is_floating_point() for t in tensors.values())
        yield Rule(dict.fromkeys(tensors, "*"), ("*",) * len(op._schema.returns), linear=linear if is_linear else ())

    return rules


@_rule(*_GATED)
def _gated(a: Any) -> Iterator[Rule]:
    """One tensor has a half for each factor, so a shard of its last dimension holds no pairs."""
    yield Rule({"x": "*_"}, ("*_",)) if a.other is None else Rule({"x": "*", "other": "*"}, ("*",))


_fixed("modulate", "bld", x="bld", scale="bd", shift="bd")
_fixed("broadcast_mul", "bld", x="bld", gate="bd")

# Norms and losses

_fixed("rms_norm layer_norm l2_norm pixel_norm", "*_", x="*_")
_fixed("add_rms_norm", "*_", "*_", x="*_", residual="*_")
_fixed("group_norm l2_normalize_nchw", "n~", x="n~")
_fixed("batch_norm", "_c~", "c", "c", x="_c~", weight="c", bias="c")
_fixed("batch_norm_inference", "nc~", x="nc~", mean="c", var="c", weight="c", bias="c")
_fixed("softmax", "*_", x="*_", mask="*_", constants=("mask",))
_fixed("bce_with_logits softmax_xent_segments", "*", logits="*_", target="*_", mask="*_", constants=("mask",))


@_rule("softmax_xent")
def _cross_entropy(a: Any) -> Iterator[Rule]:
    target = "*_" if a.target.is_floating_point() else "*"
    yield Rule({"logits": "*_", "target": target, "mask": "*_"}, ("*",), ("mask",))


# Products: `o` is the output features, and `i` the input features, which are summed over.


@_rule("linear")
def _linear(a: Any) -> Iterator[Rule]:
    if a.activation == "none":
        yield Rule({"x": "*i", "weight": "oi", "bias": "o"}, ("*o",), linear=("x",), addend="bias")
    else:  # an activation needs the whole sum
        yield Rule({"x": "*_", "weight": "o_", "bias": "o"}, ("*o",))


_PRODUCT = {"x": "*i", "weight": "oi", "bias": "o"}
_rule("linear_int8w")(lambda a: [Rule(_PRODUCT | {"scales": "o"}, ("*o",), addend="bias")])
_rule("lora_linear")(lambda a: [Rule(_PRODUCT | {"down": "_i", "up": "o_", "gate": "*_"}, ("*o",), addend="bias")])
_fixed("matmul_int8w", "on", weight="oi", scales="o", x="in")
_fixed("quantize_int8", "o~", "o", weight="o~")
_fixed("gguf_quantize", "*_", weight="*_")


@_rule("gguf_linear")
def _gguf_linear(a: Any) -> Iterator[Rule]:
    whole_blocks = {"i": multiples_of(FORMATS[a.qtype].values)}
    yield Rule({"x": "*i", "blocks": "oi", "bias": "o"}, ("*o",), addend="bias", fits=whole_blocks)


@_rule("matmul")
def _matmul(a: Any) -> Iterator[Rule]:
    rows, columns = "m" * (a.a.dim() > 1), "n" * (a.b.dim() > 1)
    yield Rule({"a": f"*{rows}i", "b": f"*i{columns}"}, (f"*{rows}{columns}",))


@_rule("conv1d", "conv2d", "conv3d", "conv1d_int8w", "conv2d_int8w", "conv3d_int8w")
def _convolution(a: Any) -> Iterator[Rule]:
    if a.groups == 1:
        forms = {"x": "ni~", "weight": "oi~", "scales": "o", "bias": "o"}
        yield Rule(forms, ("no~",), addend="bias", fits={"i": _NOT_EMPTY, "o": _NOT_EMPTY})
    else:
        yield Rule({"x": "n~"}, ("n~",))


_fixed("conv_transpose1d conv_transpose2d", "n~", x="n~")
_rule("resblock")(lambda a: [Rule({"x": "n~", "time_shift": "n_"}, ("n~",), local=composed)])

# Tables: `v` is the entries, and `w` their width.


def _look_up(op: OpOverload, local: dict[str, Any], share: Any) -> Tensor:
    """A rank gives zeros for the entries of the others."""
    (start, stop), entries = share["v"], share.plan.sizes["v"]
    if stop - start == entries:
        return op(**local)
    indices = local["indices"]
    foreign = ((indices >= 0) & (indices < start)) | ((indices >= stop) & (indices < entries))
    # An index outside the whole table stays outside every shard.
    local["indices"] = torch.where((indices >= start) & (indices < stop), indices - start, indices).masked_fill(
        foreign, 0
    )
    return op(**local).masked_fill(foreign[..., None], 0)


def _even_blocks(a: Any) -> dict[str, Callable[[int, int], bool]]:
    """The width is in bytes here and in values in the result, and both must be cut in the same places."""
    width, whole_blocks = a.blocks.shape[-1], multiples_of(FORMATS[a.qtype].bytes)
    return {
        "w": lambda start, stop: whole_blocks(start, stop) and width % (stop - start) == start % (stop - start) == 0
    }


@_rule("embedding_lookup")
def _embedding(a: Any) -> Iterator[Rule]:
    yield Rule({"table": "vw", "indices": "*"}, ("*w",), fits={"v": _NOT_EMPTY}, local=_look_up)


@_rule("gguf_embedding")
def _gguf_embedding(a: Any) -> Iterator[Rule]:
    yield Rule({"blocks": "vw", "indices": "*"}, ("*w",), fits={"v": _NOT_EMPTY} | _even_blocks(a), local=_look_up)


_rule("gguf_dequantize")(lambda a: [Rule({"blocks": "*w"}, ("*w",), fits=_even_blocks(a))])

# RoPE and caches: batch, length and heads.

_TABLES = ("cos", "sin")
_fixed("rope_apply", "blh_", x="blh_", cos="bl_", sin="bl_", constants=_TABLES)
_fixed("rope_apply_perhead", "blh_", x="blh_", cos="blh_", sin="blh_", constants=_TABLES)
_fixed("rope_apply_mrope", "blh_", x="blh_", positions="_bl", constants=(*_TABLES, "positions"))
_fixed("kv_cache_append", k="b_h_", v="b_h_", k_cache="b_h_", v_cache="b_h_", start="b", constants=("start",))


def _rope_from_own_start(op: OpOverload, local: dict[str, Any], share: Any) -> Tensor:
    if "l" in share.plan.split:
        start = share["l"][0]
        local["offset"] = as_count(start) if local["offset"] is None else local["offset"].long() + start
    return op(**local)


_rule("rope")(lambda a: [Rule({"x": "blh_", "offset": "b"}, ("blh_",), ("offset",), local=_rope_from_own_start)])
