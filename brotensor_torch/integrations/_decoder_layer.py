"""A decoder's layer as six fused calls, and reading one out of a transformers layer."""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from .._ops.attention.projection import LARGEST_HEAD
from .._runtime.library import ops
from ..nn import PackedLinear
from ..nn._half import HalfLinear
from ..nn._plain import is_defined_in
from . import _private
from ._calls import ORDINARY
from ._changes import bindings_of, changed_function
from ._guards import Guards
from ._rebind import names_in
from ._swap import has_own_forward, helper_methods, is_patched, name_of

_FUSED_LINEAR, _ROPE_APPEND = ops.fused_linear.default, ops.qkv_rope_append.default
_ATTEND = ops.flash_attention_decode.default


class Norm(NamedTuple):
    weight: Tensor | None = None
    eps: float = 0.0
    offset: float = 0.0


_NO_NORM = Norm()


class Products(NamedTuple):
    """Linear layers that share an input, as `fused_linear` takes them."""

    weights: list[Tensor]
    qtypes: str
    scales: list[Tensor | None]
    biases: list[Tensor | None]
    int8_activations: bool

    def __call__(self, x: Tensor, norm: Norm = _NO_NORM, gate: str = "none", residual: Tensor | None = None) -> Tensor:
        weights = self.weights, self.qtypes, self.scales, self.biases
        return _FUSED_LINEAR(x, *weights, *norm, gate, gate != "none", residual, self.int8_activations)

    def added_to(self, residual: Tensor, x: Tensor, norm: Norm | None) -> Tensor:
        """Gemma norms the product before it adds it."""
        if norm is None:
            return self(x, residual=residual)
        return ops.add.Tensor(residual, ops.rms_norm.default(self(x), *norm))


class Positions(NamedTuple):
    """Where a step's tokens stand, and which keys they see."""

    cos: Tensor
    sin: Tensor
    start: Tensor
    end: Tensor
    key_mask: Tensor | None
    window: int


class FusedLayer(NamedTuple):
    attention_norm: Norm
    qkv: Products
    q_norm: Norm
    k_norm: Norm
    kv_heads: int
    head_size: int
    scale: float
    softcap: float
    out: Products
    out_norm: Norm | None
    mlp_norm: Norm
    gate_up: Products
    activation: str
    down: Products
    down_norm: Norm | None
    cache_index: int

    def __call__(self, x: Tensor, at: Positions, keys: Tensor, values: Tensor) -> Tensor:
        qkv = self.qkv(x, self.attention_norm).unflatten(2, (-1, self.head_size))
        q = _ROPE_APPEND(qkv, at.cos, at.sin, keys, values, at.start, self.q_norm.weight, *self.k_norm)
        mixed = _ATTEND(q, keys, values, at.end, at.key_mask, at.window, self.scale, self.softcap)
        x = self.out.added_to(x, mixed.flatten(2), self.out_norm)
        return self.down.added_to(x, self.gate_up(x, self.mlp_norm, self.activation), self.down_norm)


class Unfusable(Exception):
    """Says why a model's step runs layer by layer."""


class _Shape(NamedTuple):
    """What sets a family's layers apart from Llama's."""

    joined_products: bool = False  # qkv_proj and gate_up_proj, and dropouts before the sums
    qk_norm: bool = False
    softcap: bool = False
    four_norms: bool = False  # which also add 1 to their weights


SHAPES = {
    "Llama": _Shape(),
    "Mistral": _Shape(),
    "Qwen2": _Shape(),
    "Qwen3": _Shape(qk_norm=True),
    "Phi3": _Shape(joined_products=True),
    "Gemma2": _Shape(softcap=True, four_norms=True),
    "Gemma3": _Shape(qk_norm=True, four_norms=True),
}

_ACTIVATION_MODULES = "torch.nn.modules.activation", "transformers.activations"
# By the name of a class there.
ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "GELUActivation": "gelu_exact"}
ACTIVATIONS |= {"GELUTanh": "gelu", "NewGELUActivation": "gelu"}

# A forward may use these without our reading them: the masks hold the window, and the shapes say the rest.
_IMPLIED = {"sliding_window", "num_key_value_groups"}


@functools.cache
def _names_used(forward: Any) -> set[str]:
    return names_in(inspect.unwrap(forward))


class LayerReader:
    """Reads layers, with a guard on each thing that the result depends on. It raises `Unfusable`."""

    def __init__(self, config: Any, guards: Guards) -> None:
        self.config, self.guards = config, guards
        self.tensors: list[Tensor] = []
        self.norm_weights: list[Tensor] = []
        self._read: dict[Module, set[str]] = {}
        self._checked: set[type] = set()

    def layer(self, layer: Module) -> FusedLayer:
        self._read.clear()
        kind = self._plain(layer)
        family = kind.__name__.removesuffix("DecoderLayer")
        if family not in SHAPES or not kind.__module__.startswith("transformers.models."):
            raise Unfusable(f"we have no fused step for a {kind.__name__}")
        shape, prefix = SHAPES[family], f"{kind.__module__}.{family}"
        attention = self._child(layer, "self_attn", f"{prefix}Attention")
        mlp = self._child(layer, "mlp", f"{prefix}MLP")

        def norm(parent: Module, name: str) -> Norm:
            return self._norm(self._child(parent, name, f"{prefix}RMSNorm"), shape.four_norms)

        size = self._member(attention, "head_dim")
        if shape.joined_products:
            qkv, gate_up = self._products(attention, "qkv_proj"), self._products(mlp, "gate_up_proj")
            kv_heads = self._member(attention, "num_key_value_heads")
            for name in ("resid_attn_dropout", "resid_mlp_dropout"):
                self._refuse_dropout(self._child(layer, name, name_of(torch.nn.Dropout)), "p")
        else:
            qkv = self._products(attention, "q_proj", "k_proj", "v_proj")
            gate_up, kv_heads = self._products(mlp, "gate_proj", "up_proj"), len(qkv.weights[1]) // size
        self._refuse_dropout(attention, "attention_dropout")
        if not self._member(attention, "is_causal") or self._member(attention, "config") is not self.config:
            raise Unfusable("its attention is not causal, or has a configuration of its own")
        if size > LARGEST_HEAD:
            raise Unfusable(f"its heads have over {LARGEST_HEAD} features")

        fused = FusedLayer(
            attention_norm=norm(layer, "input_layernorm"),
            qkv=qkv,
            q_norm=norm(attention, "q_norm") if shape.qk_norm else _NO_NORM,
            k_norm=norm(attention, "k_norm") if shape.qk_norm else _NO_NORM,
            kv_heads=kv_heads,
            head_size=size,
            scale=self._member(attention, "scaling"),
            softcap=(self._member(attention, "attn_logit_softcapping") or 0.0) if shape.softcap else 0.0,
            out=self._products(attention, "o_proj"),
            out_norm=norm(layer, "post_attention_layernorm") if shape.four_norms else None,
            mlp_norm=norm(layer, "pre_feedforward_layernorm" if shape.four_norms else "post_attention_layernorm"),
            gate_up=gate_up,
            activation=self._activation(self._member(mlp, "activation_fn" if shape.joined_products else "act_fn")),
            down=self._products(mlp, "down_proj"),
            down_norm=norm(layer, "post_feedforward_layernorm") if shape.four_norms else None,
            cache_index=self._member(attention, "layer_idx"),
        )
        if fused.q_norm.eps != fused.k_norm.eps:
            raise Unfusable("its q and k have norms with different eps")
        for module in (layer, attention, mlp):
            self._refuse_unread(module)
        return fused

    def watch_class(self, kind: type, method: str = "forward") -> None:
        """Nobody may have replaced the method, or a function that it runs."""
        if changed := changed_function(kind, method):
            raise Unfusable(f"the {changed} that {kind.__name__} runs was replaced")
        for owner, name, _ in bindings_of(kind, method):
            self.guards.attribute(owner, name)

    def _plain(self, module: Module) -> type:
        """The class whose code a call of the module runs, with nothing around it."""
        own: Any = self.guards.type_of(module)
        kind = own.__base__ if is_patched(own) else own
        if own not in self._checked or kind not in self._checked:
            forward = self.guards.attribute(own, "forward")
            if is_patched(own) and forward is not own._choosing_forward:
                raise Unfusable(f"the forward of {kind.__name__} was replaced")
            if kind.__module__ not in _ACTIVATION_MODULES:
                self.watch_class(next(base for base in kind.__mro__ if "forward" in vars(base)))
            elif not is_defined_in(self.guards.attribute(kind, "forward"), kind.__module__):
                raise Unfusable(f"the forward of {kind.__name__} was replaced")
            self._checked |= {own, kind}
        hooks = module._forward_pre_hooks, module._forward_hooks
        self.guards.size(vars(module), *hooks)
        if hooks[0] or not all(map(_private.is_output_recorder, hooks[1].values())):
            raise Unfusable(f"a {kind.__name__} has hooks")
        if "forward" in vars(module):
            self.guards.item(vars(module), "forward")
        if has_own_forward(module) or not vars(module).keys().isdisjoint(helper_methods(kind)):
            raise Unfusable(f"a {kind.__name__} has a method of its own")
        return kind

    def _member(self, module: Module, name: str) -> Any:
        self._read.setdefault(module, set()).add(name)
        for place in (module._modules, module._parameters, module._buffers):
            if name in place and name not in vars(module):
                return self.guards.item(place, name)
        if name not in vars(module):
            raise Unfusable(f"this version of {type(module).__name__} has no {name}")
        return self.guards.item(vars(module), name)

    def _refuse_unread(self, module: Module) -> None:
        own = {*vars(module), *module._modules, *module._parameters, *module._buffers}
        if unread := _names_used(type(module).forward) & own - self._read[module] - _IMPLIED:
            raise Unfusable(f"this version of {type(module).__name__} uses {min(unread)}, which ours would ignore")

    def _refuse_dropout(self, module: Module, rate: str) -> None:
        self._read.setdefault(module, set()).add("training")
        if self._member(module, rate) and self._member(module, "training"):
            raise Unfusable("it is in training mode, with dropout")

    def _child(self, parent: Module, name: str, kind: str) -> Module:
        if name_of(self._plain(child := self._member(parent, name))) != kind:
            raise Unfusable(f"its {name} is a {name_of(type(child))}")
        return child

    def _tensor(self, module: Module, name: str) -> Any:
        if (t := self._member(module, name)) is not None:
            if type(t) not in ORDINARY or t.layout != torch.strided:
                raise Unfusable(f"a {type(module).__name__}'s {name} is a {type(t).__name__} of {t.layout}")
            self.tensors.append(t)
        return t

    def _norm(self, module: Module, zero_centred: bool) -> Norm:
        self.norm_weights.append(weight := self._tensor(module, "weight"))
        return Norm(weight, self._member(module, "eps" if zero_centred else "variance_epsilon"), float(zero_centred))

    def _activation(self, module: Module) -> str:
        kind = self._plain(module) if isinstance(module, Module) else type(module)
        if kind.__module__ not in _ACTIVATION_MODULES or kind.__name__ not in ACTIVATIONS:
            raise Unfusable(f"we have no gated unit for {kind.__name__}")
        return ACTIVATIONS[kind.__name__]

    def _products(self, parent: Module, *names: str) -> Products:
        weights, qtypes, scales, biases, rounds = [], [], [], [], set()
        for name in names:
            kind = self._plain(linear := self._member(parent, name))
            if kind not in (torch.nn.Linear, HalfLinear, PackedLinear):
                raise Unfusable(f"its {name} is a {name_of(kind)}")
            is_packed = kind is PackedLinear
            weights.append(self._tensor(linear, "packed" if is_packed else "weight"))
            qtypes.append(self._member(linear, "qtype") if is_packed else "float")
            scales.append(self._tensor(linear, "scales") if qtypes[-1] == "int8" else None)
            biases.append(self._tensor(linear, "bias"))
            if is_packed:
                rounds.add(self._member(linear, "int8_activations"))
        if len(rounds) > 1:
            raise Unfusable(f"only some of {', '.join(names)} have int8 activations")
        return Products(weights, " ".join(qtypes), scales, biases, any(rounds))
