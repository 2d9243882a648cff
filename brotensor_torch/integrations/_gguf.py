"""`load_gguf`: a transformers model on the tensors of a GGUF file."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._gguf.reader import GGUFError, PackedTensor, StoredTensor, open_gguf, refuse_more_than_memory
from ..nn import PackedEmbedding, PackedLinear
from ..nn._half import HalfEmbedding, HalfLinear
from ._gguf_config import DIVISORS, Unsuitable, configuration, suppressed_tokens
from ._patch import patch

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
# Only a tokenizer needs these, and they take tens of megabytes.
_TOKENIZERS_TABLES = "tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"


def _stored_name(module: str) -> str:
    inner = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module)
    return f"blk.{inner[1]}.{_INNER[inner[2]]}" if inner else _OUTER[module]


def _in_halves(t: Tensor, size: int) -> Tensor:
    """A Llama file orders each head's rows of q and k in rotary pairs. transformers wants all first members first."""
    return t.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


class _Weights:
    """Reads a file's tensors one at a time, each straight into the form that the model keeps."""

    def __init__(
        self, tensors: dict[str, StoredTensor], config: Any, dtype: torch.dtype | None, device: torch.device, mmap: bool
    ) -> None:
        self.tensors, self.config, self.device, self.mmap = tensors, config, device, mmap
        all_bfloat16 = all(t.dtype == torch.bfloat16 for t in tensors.values() if len(t.shape) == 2)
        self.dtype = dtype or (torch.bfloat16 if all_bfloat16 else torch.float32)
        self.keeps_half_matrices = dtype is None
        self.taken: dict[str, Any] = {}

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        """A `PackedTensor` or a parameter. A file without a head of its own uses the embeddings."""
        name = "token_embd.weight" if name == "output.weight" and name not in self.tensors else name
        if (stored := self.tensors.get(name)) is None:
            raise Unsuitable(f"the tensor {name} is missing")
        if stored.shape != shape:
            raise Unsuitable(f"the tensor {name} must have shape {list(shape)}, got {list(stored.shape)}")
        if name not in self.taken:
            self.taken[name] = self._read(name, stored)
        return self.taken[name]

    def _read(self, name: str, stored: StoredTensor) -> PackedTensor | torch.nn.Parameter:
        is_matrix = len(stored.shape) == 2
        if not (stored.dtype.is_floating_point or (stored.qtype and is_matrix)):
            raise Unsuitable(f"the tensor {name} must hold floats, got {stored.qtype or stored.dtype}")
        t = stored.read(self.mmap)
        if self.config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
            # Copying back frees the newer of the two, which leaves no hole in the heap.
            reordered = _in_halves(t, self.config.head_dim)
            t = reordered if self.mmap else t.copy_(reordered)
        if stored.qtype:
            return PackedTensor(t.to(self.device), stored.qtype)
        stays_half = self.keeps_half_matrices and is_matrix and t.element_size() == 2
        return torch.nn.Parameter(t.to(self.device, t.dtype if stays_half else self.dtype))


def _holding(layer: Any, weight: Any, dtype: torch.dtype, int8_activations: bool) -> torch.nn.Module:
    """The layer with this weight, or the kind of layer that takes its place."""
    is_linear = isinstance(layer, torch.nn.Linear)
    if isinstance(weight, PackedTensor):
        if is_linear:
            return PackedLinear.from_blocks(*weight, layer.bias, int8_activations=int8_activations).to(dtype)
        table = PackedEmbedding.from_blocks(*weight, dtype=dtype)
        table.padding_idx = layer.padding_idx
        return table
    if weight.dtype != dtype:
        if not is_linear:
            return HalfEmbedding(weight, layer.padding_idx)
        layer, bias = HalfLinear(layer.in_features, layer.out_features, device="meta"), layer.bias
        layer.bias = bias
    layer.weight = weight
    return layer


def _default_to_zero_bias(layer: Any, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """A state dict may lack a bias that the file lacks."""
    if prefix + "weight" in state or prefix + "packed" in state:
        state.setdefault(prefix + "bias", torch.zeros_like(layer.bias))


def _fill(model: Any, weights: _Weights, int8_activations: bool) -> None:
    unsaved: list[str] = []
    holders: dict[int, Any] = {}  # the first layer that took each packed matrix
    for name, layer in list(model.named_modules()):
        if "weight" not in layer._parameters:
            continue
        stored, zero_bias = _stored_name(name), False
        weight = weights.take(f"{stored}.weight", layer.weight.shape)
        packed = isinstance(weight, PackedTensor)  # such a layer is saved with the bias that it has
        if isinstance(layer, torch.nn.Linear):
            bias: Any = None
            if f"{stored}.bias" in weights.tensors:
                bias = weights.take(f"{stored}.bias", (layer.out_features,))
                if layer.bias is None and not packed:
                    unsaved.append(f"{name}.bias")
            elif layer.bias is not None and not packed:
                # from_pretrained will look for every bias that the configuration switches on.
                bias = torch.nn.Parameter(torch.zeros_like(layer.bias, device=weights.device), requires_grad=False)
                zero_bias = True
            layer.bias = bias
        model.set_submodule(name, layer := _holding(layer, weight, weights.dtype, int8_activations))
        if packed and holders.setdefault(id(weight), layer) is not layer:
            layer.weight = holders[id(weight)].weight
        if zero_bias:
            layer.register_load_state_dict_pre_hook(_default_to_zero_bias)
    if unused := weights.tensors.keys() - weights.taken.keys() - {DIVISORS}:
        kind = model.config.model_type
        raise Unsuitable(f"it has tensors that a {kind} model would not use, such as {min(unused)!r:.80}")
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config).to(weights.device)

    if model.dtype != weights.dtype:
        # transformers takes a model's dtype, and so that of a saved one, from its first parameter.
        model.model._modules = {"norm": model.model.norm} | model.model._modules
    if unsaved:
        model.save_pretrained = functools.partial(_refuse_to_lose, unsaved[0])


def _refuse_to_lose(bias: str, /, *args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        f"save_pretrained: from_pretrained would drop {bias}, which transformers' model does not have. Keep the GGUF "
        "file, and save what you trained from the model's state_dict"
    )


def load_gguf(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    int8_activations: bool = False,
    mmap: bool = False,
) -> Any:
    """Opens a GGUF file as a transformers Llama, Qwen2 or Qwen3 for causal language modelling, already patched.

    Quantised matrices become `PackedLinear` and `PackedEmbedding` layers, and are never expanded. The model owns its
    weights, which take about the file's size, and is in evaluation mode.

    Args:
        path: the file, or any shard of a split one.
        dtype: of the activations and of the tensors that are not quantised. By default the matrices stay as they are
            stored, and the rest is float32, as in llama.cpp; or bfloat16, if every matrix is.
        device: where the model goes.
        int8_activations: as in `gguf_linear`: faster, and about as accurate as llama.cpp.
        mmap: map the weights that stay on the CPU unconverted, so that loading is quick and processes share them. The
            file must then not change while the model lives: that changes the model, or kills the process.

    Raises:
        GGUFError: for a damaged file, another architecture, an unknown type, or a key that the
            model cannot honour.
    """
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"brotensor::load_gguf: dtype must be float32, float16 or bfloat16, got {dtype!r}")
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig  # noqa: F401
    except ImportError as error:
        raise ImportError(f"brotensor::load_gguf needs transformers 5: {error}") from error

    try:
        with open_gguf(Path(path), omit=_TOKENIZERS_TABLES) as header:
            if not mmap and torch.device(device).type == "cpu":
                refuse_more_than_memory(path, header)
            if int8_activations and not any(t.qtype for t in header.tensors.values()):
                raise Unsuitable("int8_activations needs quantised weights, and it has none")
            config = AutoConfig.for_model(**configuration(header))
            suppressed = suppressed_tokens(header.metadata, config.vocab_size)
            header.metadata.clear()  # so that the weights can have the vocabulary's memory
            weights = _Weights(header.tensors, config, dtype, torch.device(device), mmap)
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=weights.dtype)
            _fill(model, weights, int8_activations)
    except Unsuitable as error:
        raise GGUFError(f"{path}: {error}") from None
    model.generation_config.suppress_tokens = suppressed
    patch(model.eval())
    return model
