"""`load_gguf`: a transformers model on the tensors of a GGUF file."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._gguf.reader import GGUFError, PackedTensor, StoredTensor, open_gguf, refuse_more_than_memory
from .._runtime.library import ops
from ..nn import PackedLinear
from ..nn._experts import is_experts
from ..nn._half import HalfEmbedding, HalfLinear, ScaledHalfEmbedding
from ..nn._matrix import Matrix
from ..nn._packed import pack_
from ..nn._packed_experts import pack_stack_
from ._gguf_config import configuration, suppressed_tokens
from ._gguf_keys import Unsuitable
from ._gguf_layout import as_transformers_has_it, split_joined, stored_name
from ._gguf_source import locate
from ._patch import patch

# Only a tokenizer needs these, and they take tens of megabytes.
_TOKENIZERS_TABLES = "tokenizer.ggml.merges", "tokenizer.ggml.scores", "tokenizer.ggml.token_type"
_BYTES_WORTH_A_BAR = 2**29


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
        self.on_read: Callable[[int], object] = lambda size: None

    def _stored(self, name: str, shape: tuple[int, ...]) -> StoredTensor:
        if (stored := self.tensors.get(name)) is None:
            raise Unsuitable(f"the tensor {name} is missing")
        if stored.shape != shape:
            raise Unsuitable(f"the tensor {name} must have shape {list(shape)}, got {list(stored.shape)}")
        return stored

    def take_experts(self, names: list[str], shape: tuple[int, ...], interleaved: bool) -> tuple[Tensor, str | None]:
        """Values or blocks, with their type. Each expert's rows come from these tensors, in blocks or in turns."""
        parts = [self._stored(name, (shape[0], shape[1] // len(names), *shape[2:])) for name in names]
        if len({(part.qtype, part.dtype) for part in parts}) > 1:
            raise Unsuitable(f"{' and '.join(names)} must have the same type")
        if not (parts[0].dtype.is_floating_point or (parts[0].qtype and len(shape) == 3)):
            raise Unsuitable(f"the tensor {names[0]} must hold floats, got {parts[0].qtype or parts[0].dtype}")
        read = [part.read(self.mmap) for part in parts]
        t = read[0] if len(read) == 1 else torch.stack(read, 2 if interleaved else 1).flatten(1, 2)
        self.taken |= dict.fromkeys(names)
        self.on_read(sum(part.nbytes for part in parts))
        keeps_dtype = parts[0].qtype or (self.keeps_half_matrices and len(shape) == 3 and t.element_size() == 2)
        return t.to(self.device, t.dtype if keeps_dtype else self.dtype), parts[0].qtype

    def take(self, name: str, shape: tuple[int, ...]) -> Any:
        """A `PackedTensor` or a parameter. A file without a head of its own uses the embeddings."""
        name = "token_embd.weight" if name == "output.weight" and name not in self.tensors else name
        stored = self._stored(
            name, (shape[0], shape[2]) if len(shape) == 3 else shape
        )  # a filter is stored as a matrix
        if name not in self.taken:
            self.taken[name] = self._read(name, stored, shape)
            self.on_read(stored.nbytes)
        return self.taken[name]

    def _read(self, name: str, stored: StoredTensor, shape: tuple[int, ...]) -> PackedTensor | torch.nn.Parameter:
        is_matrix = len(shape) == 2
        if not (stored.dtype.is_floating_point or (stored.qtype and is_matrix)):
            raise Unsuitable(f"the tensor {name} must hold floats, got {stored.qtype or stored.dtype}")
        read = stored.read(self.mmap)
        t, qtype = as_transformers_has_it(name, read, stored.qtype, self.config)
        if t is not read and not self.mmap and (t.shape, t.dtype) == (read.shape, read.dtype):
            t = read.copy_(t)  # which frees the newer of the two, and so leaves no hole in the heap
        if qtype:
            return PackedTensor(t.to(self.device), qtype)
        t = t if t.shape == shape else t.reshape(shape)
        stays_half = self.keeps_half_matrices and is_matrix and t.element_size() == 2
        return torch.nn.Parameter(t.to(self.device, t.dtype if stays_half else self.dtype))


def _holding(layer: Any, weight: Any, dtype: torch.dtype, int8_activations: bool) -> torch.nn.Module:
    """The layer with this weight, or the kind of layer that takes its place."""
    is_linear = isinstance(layer, torch.nn.Linear)
    if isinstance(weight, PackedTensor):
        if is_linear:
            return PackedLinear.from_blocks(*weight, layer.bias, int8_activations=int8_activations).to(dtype)
        pack_(layer, Matrix(weight.blocks, None, weight.qtype, dtype), int8_activations=False)
        return layer
    if weight.dtype != dtype:
        if hasattr(layer, "embed_scale"):
            return ScaledHalfEmbedding(weight, layer.padding_idx, layer.embed_scale.to(dtype))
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


def _fill_experts(layer: Any, block: str, weights: _Weights, int8_activations: bool) -> None:
    for own, parameter in list(layer._parameters.items()):
        is_bias, is_down = own.endswith("bias"), own.startswith("down")
        role, is_turned = "bias" if is_bias else "weight", layer.is_transposed and not is_bias
        is_joined = layer.is_concatenated and f"{block}.ffn_gate_up_exps.{role}" in weights.tensors
        parts = ["down"] if is_down else ["gate_up"] if is_joined else ["gate", "up"]
        names, shape = (
            [f"{block}.ffn_{part}_exps.{role}" for part in parts],
            (parameter.mT if is_turned else parameter).shape,
        )
        t, qtype = weights.take_experts(names, shape, interleaved=not layer.is_concatenated)
        if qtype:
            pack_stack_(layer, own, Matrix(t.flatten(0, 1), None, qtype, weights.dtype), int8_activations)
        else:
            setattr(layer, own, torch.nn.Parameter(t.mT.contiguous() if is_turned else t))


def _fill_router(layer: Any, name: str, weights: _Weights) -> None:
    """It multiplies by its weight itself, so that has the activations' dtype."""
    for role, parameter in list(layer._parameters.items()):
        t = weights.take(stored_name(f"{name}.{role}", weights.config), parameter.shape)
        values = ops.gguf_dequantize.default(*t) if isinstance(t, PackedTensor) else t.detach()
        setattr(layer, role, torch.nn.Parameter(values.to(weights.dtype)))


def _fill(model: Any, weights: _Weights, int8_activations: bool) -> None:
    unsaved: list[str] = []
    holders: dict[int, Any] = {}  # the first layer that took each packed matrix
    for name, layer in list(model.named_modules()):
        if is_experts(layer):
            _fill_experts(layer, f"blk.{name.split('.')[2]}", weights, int8_activations)
            continue
        if name.endswith((".mlp.gate", ".mlp.router")):
            _fill_router(layer, name, weights)
            continue
        if "weight" not in layer._parameters:
            for role, parameter in list(layer._parameters.items()):
                setattr(layer, role, weights.take(stored_name(f"{name}.{role}", model.config), parameter.shape))
            continue
        if hasattr(layer, "embed_scale"):  # Gemma's
            layer.embed_scale = torch.tensor(layer.scalar_embed_scale, device=weights.device)
        stored, zero_bias = stored_name(f"{name}.weight", model.config).removesuffix(".weight"), False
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
    if unused := weights.tensors.keys() - weights.taken.keys():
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
    gguf_file: str | None = None,
    revision: str | None = None,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    int8_activations: bool = False,
    mmap: bool = False,
) -> Any:
    """Opens a GGUF file as a transformers model for causal language modelling, already patched.

    It may be a Llama, a Mistral or Mixtral, a Qwen2, 3, 3-MoE or 3.5, a Gemma 2 or 3, a Phi-3 or a gpt-oss. Quantised
    matrices stay packed, and are never expanded. The model owns its weights, which take about the file's size, and is
    in evaluation mode.

    Args:
        path: the file, or any shard of a split one. With `gguf_file`, a folder or a name on the Hugging Face Hub.
        gguf_file: the file's name there.
        revision: a branch, tag or commit on the Hub.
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
    path = locate("load_gguf", path, gguf_file, revision)
    from transformers import AutoConfig, AutoModelForCausalLM
    from transformers.utils.logging import tqdm

    try:
        with open_gguf(path, omit=_TOKENIZERS_TABLES) as header:
            if not mmap and torch.device(device).type == "cpu":
                refuse_more_than_memory(path, header)
            if int8_activations and not any(t.qtype for t in header.tensors.values()):
                raise Unsuitable("int8_activations needs quantised weights, and it has none")
            config = AutoConfig.for_model(**configuration(header))
            split_joined(header.tensors, config)
            suppressed = suppressed_tokens(header.metadata, config.vocab_size)
            header.metadata.clear()  # so that the weights can have the vocabulary's memory
            weights = _Weights(header.tensors, config, dtype, torch.device(device), mmap)
            # "sdpa" ignores a soft cap.
            attention = "eager" if getattr(config, "attn_logit_softcapping", None) else None
            with torch.device("meta"):
                model = AutoModelForCausalLM.from_config(config, dtype=weights.dtype, attn_implementation=attention)
            size = sum(t.nbytes for t in header.tensors.values())
            with tqdm(total=size, desc=path.name, unit="B", unit_scale=True, disable=size < _BYTES_WORTH_A_BAR) as bar:
                weights.on_read = bar.update
                _fill(model, weights, int8_activations)
    except Unsuitable as error:
        raise GGUFError(f"{path}: {error}") from None
    model.generation_config.suppress_tokens = suppressed
    patch(model.eval())
    return model
