"""Runs an encoder's layers as fused calls, on all their tokens or only on those that are not padding."""

import inspect
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Module
from torch.utils.weak import WeakIdKeyDictionary

from .._runtime.library import ops
from .._runtime.torch_private import GLOBAL_FORWARD_HOOKS, in_any_autocast
from . import _private
from ._attention import NAME, bias_for
from ._attention_layers import choice_obstacle, chooser_for, interface_obstacle, own_class, uses_interface
from ._calls import GPU_DTYPES, suits_us
from ._eager_attention import MODIFIERS
from ._encoder_layer import EncoderLayer, Mixing, read_encoder_layer
from ._layer_graph import read, resolve
from ._lazy_mask import is_intact
from ._swap import Swap, recogniser

# On a layer that takes the step: whether it skips padding.
_ENABLED = "_skips_padding"
_FLASH_ATTENTION = ops.flash_attention.default
# With any of these, a call needs all that our attention function does.
_UNUSUAL = *MODIFIERS, "seq_idx", "cu_seq_lens_q", "output_attentions"


class _RealTokens(NamedTuple):
    """
    Attributes:
        rows: their places, counting all rows together.
        offsets: where each sequence starts among them, or None if the mask is more than padding and a window.
    """

    rows: Tensor
    offsets: Tensor | None
    longest: int


_REAL_TOKENS = WeakIdKeyDictionary()


def _find_real_tokens(mask: Any, batch: int) -> _RealTokens | None:
    """Those that may see themselves. None if all do."""
    is_lazy = is_intact(mask)
    if is_lazy:
        real = mask.kept
    else:
        own = mask[:, :, 0] if mask.shape[2] == 1 else mask.diagonal(0, 2, 3)
        real = (own if own.dtype == torch.bool else own > -1e4).any(1).expand(batch, -1)
    rows = real.flatten().nonzero()[:, 0]
    if len(rows) == real.numel():
        return None
    has_gaps = is_lazy and max(mask.left, mask.right) > 0 and (F.pad(real, (1, 1)).diff().sum(1) > 2).any()
    lengths = real.sum(1)
    offsets = F.pad(lengths.cumsum(0), (1, 0)).int() if is_lazy and mask.offsets is None and not has_gaps else None
    return _RealTokens(rows, offsets, int(lengths.max()))


def _real_tokens(mask: Any, x: Tensor) -> _RealTokens | None:
    batch, length, _ = x.shape
    if not isinstance(mask, Tensor) or mask.dim() != 4 or mask.shape[3] != length or len(mask) not in (1, batch):
        return None
    if not is_intact(mask):  # it may have been written since the last call
        return _find_real_tokens(mask, batch)
    if mask not in _REAL_TOKENS:
        _REAL_TOKENS[mask] = _find_real_tokens(mask, batch)
    return _REAL_TOKENS[mask]


def _gathered(t: Tensor, real: _RealTokens) -> Tensor:
    return t.flatten(0, 1).index_select(0, real.rows)[None]


def _scattered(t: Tensor, real: _RealTokens, like: Tensor) -> Tensor:
    padded = t.new_zeros(like.shape[0] * like.shape[1], *t.shape[2:]).index_copy_(0, real.rows, t[0])
    return padded.unflatten(0, like.shape[:2])


def _runs_ours(mixing: Mixing, module: Any, options: dict[str, Any]) -> bool:
    """Whether the layer's attention function would only call our kernel, with a scale and the mask."""
    if module is None or any(options.get(name) is not None and options[name] is not False for name in _UNUSUAL):
        return False
    is_ours = mixing.name == NAME or choice_obstacle(mixing.name, on_cpu=True) is None
    is_usual = "scaling" in options and not hasattr(module, "sinks")
    return is_ours and is_usual and (mixing.name != "eager" or interface_obstacle(module, "eager") is None)


def _attend(mixing: Mixing, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: dict[str, Any]) -> Tensor:
    """On `[B, L, H, D]`."""
    if module is None:
        bias = options["bias"] if mask is None else mask if options["bias"] is None else mask + options["bias"]
        return _FLASH_ATTENTION(q, k, v, None, bias_for(q, bias), scale=options["scaling"])
    if mask is None and q.is_cpu and _runs_ours(mixing, module, options):
        is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        return _FLASH_ATTENTION(q, k, v, causal=is_causal and mixing.name != "eager", scale=options["scaling"])
    functions = sys.modules["transformers.modeling_utils"].ALL_ATTENTION_FUNCTIONS
    function = chooser_for(own_class(module), functions).get_interface(mixing.name, mixing.eager)
    return function(module, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, **options)[0]


def _run(layer: EncoderLayer, modules: list[Module], arguments: dict[Any, Any], skips_padding: bool) -> Tensor | None:
    """None, with nothing done, if it cannot take these rotary tables."""
    qkv, heads, kv_heads, size, q_norm, k_norm, rotary = layer.projections
    mixing, padded = layer.mixing, arguments[0]
    module, mask = mixing.module and modules[mixing.module.number], resolve(mixing.mask, arguments)
    options = {name: resolve(value, arguments) for name, value in mixing.options.items()}
    if module is None:
        options["bias"] = resolve(mixing.bias, arguments)
    real = _real_tokens(mask, padded) if skips_padding else None
    if rotary:
        form, cos, sin = (resolve(each, arguments) for each in rotary)
        if cos.dim() != 3 or cos.shape[1] != padded.shape[1] or (tables := form.tables(cos, sin, size)) is None:
            return None
        tables = [_gathered(t.expand(len(padded), -1, -1), real) for t in tables] if real else tables

    x = _gathered(padded, real) if real else padded
    q, k, v = qkv(layer.attention.before(x)).unflatten(2, (-1, size)).split_with_sizes((heads, kv_heads, kv_heads), 2)
    q = q if q_norm.weight is None else ops.rms_norm.default(q, *q_norm)
    k = k if k_norm.weight is None else ops.rms_norm.default(k, *k_norm)
    if rotary:
        q, k = (ops.rope_apply.default(t, *tables, form.interleaved) for t in (q, k))
    if real is None:
        mixed = _attend(mixing, module, q, k, v, mask, options)
    elif real.offsets is not None and _runs_ours(mixing, module, options):
        lengths = real.offsets, real.offsets, real.longest, real.longest
        band = False, mask.left, mask.right
        mixed = ops.flash_attention_varlen.default(q[0], k[0], v[0], *lengths, *band, options["scaling"])[None]
    else:
        q, k, v = (_scattered(t, real, padded) for t in (q, k, v))
        mixed = _gathered(_attend(mixing, module, q, k, v, mask, options), real)
    x = layer.attention.finish(x, mixed.flatten(2))
    x = layer.mlp.finish(x, layer.up(layer.mlp.before(x)))
    return _scattered(x, real, padded) if real else x


def _may_fuse(x: Any, skips_padding: bool) -> bool:
    """With a gradient, and on a GPU, the fused calls are not known to be faster unless they have fewer tokens."""
    if type(x) is not Tensor or x.dim() != 3 or x.dtype not in GPU_DTYPES or not suits_us(x) or x.is_meta:
        return False
    if in_any_autocast() or any(GLOBAL_FORWARD_HOOKS):
        return False
    return skips_padding or (x.is_cpu and not torch.is_grad_enabled())


def _with_encoder_step(forward: Any) -> Any:
    def fused(self: Any, *args: Any, **kwargs: Any) -> Any:
        skips_padding = None if torch.compiler.is_compiling() or not args else self.__dict__.get(_ENABLED)
        if skips_padding is not None and _may_fuse(args[0], skips_padding):
            arguments = dict(enumerate(args)) | kwargs
            reading, modules, tensors = read(self, arguments, read_encoder_layer, is_bypassed=False)
            if reading.result is not None and not (reading.has_recorders and _private.is_recording()):
                layer = reading.filled(tensors)
                if layer.keeps(args[0].dtype) and (y := _run(layer, modules, arguments, skips_padding)) is not None:
                    return (y,) if layer.returns_tuple else y
        return forward(self, *args, **kwargs)

    return fused


def _could_be_a_layer(kind: Any) -> bool:
    if not inspect.isfunction(kind.forward):
        return False
    parameters = list(inspect.signature(kind.forward).parameters)
    return "attention_mask" in parameters[2:] and parameters[1] == "hidden_states" and not uses_interface(kind)


def is_encoder_layer(layer: Module) -> bool:
    """Whether it has that shape in evaluation mode, with the arguments that it needs and a mask."""
    if not layer._modules or not _could_be_a_layer(own_class(layer)):
        return False
    parameters = inspect.signature(type(layer).forward).parameters
    arguments: dict[Any, Any] = {0: ..., "attention_mask": ...}
    if "position_embeddings" in parameters:
        arguments["position_embeddings"] = ..., ...
    modes = {module: module.training for module in layer.modules()}
    try:
        for module in modes:
            module.training = False
        return read(layer, arguments, read_encoder_layer, is_bypassed=False)[0].result is not None
    finally:
        for module, mode in modes.items():
            module.training = mode


@recogniser
def _recognise(kind: Any) -> Iterator[Swap]:
    if _could_be_a_layer(kind):
        yield Swap("a fused encoder layer", forward=_with_encoder_step, obstacle=_unless_enabled, is_guess=True)


def _unless_enabled(layer: Module) -> str | None:
    return None if _ENABLED in vars(layer) else "it takes no fused step"


def enable_encoder_step(layer: Module, skips_padding: bool) -> None:
    vars(layer)[_ENABLED] = skips_padding


def disable_encoder_step(layer: Module) -> None:
    vars(layer).pop(_ENABLED, None)
