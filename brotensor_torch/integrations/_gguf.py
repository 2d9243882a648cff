"""`load_gguf`: a transformers model on the tensors of a GGUF file."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .._gguf import GGUFError, GGUFFile, PackedTensor, open_gguf
from ..nn import PackedEmbedding, PackedLinear
from ._patch import patch

_ARCHITECTURES = "llama", "qwen2", "qwen3"
_DIVISORS = "rope_freqs.weight"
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
_WINDOW = "attention.sliding_window"
_ENDS_OF_TURNS = "<|eot_id|>", "<|im_end|>"
_REQUIRED: Any = object()


class _Unsuitable(Exception):
    """Says what is wrong with a file. `load_gguf` adds its name."""


class _Settings:
    """The keys of a file that start with its architecture's name."""

    def __init__(self, file: GGUFFile) -> None:
        self.metadata, self.kind = file.metadata, file.metadata.get("general.architecture")
        if self.kind not in _ARCHITECTURES:
            raise _Unsuitable(f"the architecture {self.kind!r:.80} is not supported, only {', '.join(_ARCHITECTURES)}")

    def raw(self, key: str, default: Any = None) -> Any:
        return self.metadata.get(f"{self.kind}.{key}", default)

    def positive(self, key: str, default: Any = _REQUIRED, kinds: tuple[type, ...] = (int,)) -> Any:
        value = self.raw(key, default)
        if value is _REQUIRED:
            raise _Unsuitable(f"the key {self.kind}.{key} is missing")
        if type(value) not in kinds or not 0 < value < 2**31:
            raise _Unsuitable(f"{self.kind}.{key} must be a positive {kinds[0].__name__}, got {value!r:.80}")
        return value

    def real(self, key: str, default: Any = _REQUIRED) -> float:
        return float(self.positive(key, default, (float, int)))


def _as_llama3(divisors: Tensor, theta: float) -> dict[str, Any]:
    """A file holds Llama 3's scaling as a divisor for each pair. LongRoPE's parameters can say any other divisors."""
    factor, context, low, high = divisors.max().item(), 8192, 1.0, 4.0
    turns = context / (2 * torch.pi) * theta ** -(torch.arange(len(divisors), device="cpu") / len(divisors))
    kept = ((turns - low) / (high - low)).clamp(0, 1)
    common = {"original_max_position_embeddings": context, "factor": factor}
    if torch.allclose(1 / divisors, (1 - kept) / factor + kept, rtol=1e-4, atol=0):
        return common | {"rope_type": "llama3", "low_freq_factor": low, "high_freq_factor": high}
    listed = dict.fromkeys(["short_factor", "long_factor"], divisors.tolist())
    return common | listed | {"rope_type": "longrope", "factor": 1.0, "attention_factor": 1.0}


def _rope(settings: _Settings, divisors: Any, size: int) -> dict[str, Any]:
    if (rotated := settings.raw("rope.dimension_count", size)) != size or size % 2:
        raise _Unsuitable(f"rotating {rotated!r:.80} of a head's {size} features is not supported")
    theta, scaling = settings.real("rope.freq_base", 10000.0), settings.raw("rope.scaling.type", "linear")
    key = "rope.scaling.factor" if settings.raw("rope.scaling.factor") else "rope.scale_linear"
    factor = settings.real(key) if settings.raw(key) and scaling != "none" else 1.0
    if scaling not in ("none", "linear", "yarn"):
        raise _Unsuitable(f"the RoPE scaling {scaling!r:.80} is not supported, only linear, yarn and Llama 3's")
    for key in ("attn_factor", "yarn_ext_factor", "yarn_attn_factor", "yarn_log_multiplier"):
        if settings.raw(f"rope.scaling.{key}", 1) != 1:
            raise _Unsuitable(f"{settings.kind}.rope.scaling.{key} is not supported")
    if divisors is not None:
        if isinstance(divisors, PackedTensor) or divisors.shape != (size // 2,) or not (divisors > 0).all():
            raise _Unsuitable(f"{_DIVISORS} must hold {size // 2} positive numbers")
        if factor != 1:
            raise _Unsuitable(f"{_DIVISORS} together with a scaling factor of {factor} is not supported")
        return {"rope_theta": theta} | _as_llama3(divisors.float(), theta)
    if factor == 1:
        return {"rope_theta": theta, "rope_type": "default"}
    found = {"rope_theta": theta, "rope_type": scaling, "factor": factor}
    if scaling == "yarn":
        context = settings.positive("rope.scaling.original_context_length", settings.positive("context_length"))
        found |= {"original_max_position_embeddings": context}
        for name, usual in (("beta_fast", 32.0), ("beta_slow", 1.0)):
            found[name] = settings.real(f"rope.scaling.yarn_{name}", usual)
    return found


def _token_ids(metadata: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    def of(role: str) -> int | None:
        value = metadata.get(f"tokenizer.ggml.{role}_token_id")
        return value if type(value) is int and 0 <= value < vocabulary else None

    # A chat model's file may name only one of the tokens that end its turn.
    tokens = metadata.get("tokenizer.ggml.tokens")
    turns = [i for i, token in enumerate(tokens if isinstance(tokens, list) else []) if token in _ENDS_OF_TURNS]
    stops = [i for i in dict.fromkeys([of("eos"), of("eot"), of("eom"), *turns]) if i is not None]
    return {"bos_token_id": of("bos"), "pad_token_id": of("padding"), "eos_token_id": stops or None}


def _configuration(file: GGUFFile, settings: _Settings) -> dict[str, Any]:
    if settings.raw("expert_count"):
        raise _Unsuitable("a mixture of experts is not supported")
    width, heads = settings.positive("embedding_length"), settings.positive("attention.head_count")
    size, context = settings.positive("attention.key_length", width // heads), settings.positive("context_length")
    if 0 < (window := settings.positive("attention.sliding_window") if settings.raw(_WINDOW) else 0) < context:
        raise _Unsuitable(f"a sliding window of {window} tokens is not supported")
    table, layers = file.tensors.get("token_embd.weight"), settings.positive("block_count")
    for name in ("token_embd.weight", f"blk.{layers - 1}.ffn_down.weight"):
        if name not in file.tensors or len(file.tensors[name].shape) != 2:
            raise _Unsuitable(f"the matrix {name} is missing")
    assert table is not None
    if heads % (key_heads := settings.positive("attention.head_count_kv", heads)):
        raise _Unsuitable(f"{heads} heads cannot share {key_heads} key heads")
    return {
        "vocab_size": table.shape[0],
        "hidden_size": width,
        "intermediate_size": file.tensors[name].shape[1],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "max_position_embeddings": context,
        "rms_norm_eps": settings.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings, file.tensors.get(_DIVISORS), size),
        # transformers can tie only parameters. Packed layers share their blocks without its knowing.
        "tie_word_embeddings": "output.weight" not in file.tensors and not isinstance(table, PackedTensor),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        **_token_ids(file.metadata, table.shape[0]),
    }


def _stored_name(module: str) -> str:
    inner = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module)
    return f"blk.{inner[1]}.{_INNER[inner[2]]}" if inner else _OUTER[module]


def _in_halves(t: Tensor, size: int) -> Tensor:
    """A Llama file orders each head's rows of q and k in rotary pairs. transformers wants all first members first."""
    return t.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _fill(model: Any, file: GGUFFile, dtype: torch.dtype, device: torch.device, int8_activations: bool) -> None:
    config, unused = model.config, file.tensors.keys() - {_DIVISORS}
    placed: dict[str, Any] = {}

    def take(name: str, shape: tuple[int, ...]) -> Any:
        name = "token_embd.weight" if name == "output.weight" and name not in file.tensors else name
        if (stored := file.tensors.get(name)) is None:
            raise _Unsuitable(f"the tensor {name} is missing")
        if stored.shape != shape:
            raise _Unsuitable(f"the tensor {name} must have shape {list(shape)}, got {list(stored.shape)}")
        if name not in placed:
            unused.remove(name)
            t = stored.blocks if isinstance(stored, PackedTensor) else stored
            if config.model_type == "llama" and name.split(".")[-2] in ("attn_q", "attn_k"):
                t = _in_halves(t, config.head_dim)
            if isinstance(stored, PackedTensor) and len(shape) == 2:
                placed[name] = PackedTensor(t.to(device), stored.qtype)
            elif t.is_floating_point():
                placed[name] = torch.nn.Parameter(t.to(device, dtype))
            else:
                raise _Unsuitable(f"the tensor {name} must hold floats, got {getattr(stored, 'qtype', t.dtype)}")
        return placed[name]

    for name, layer in list(model.named_modules()):
        if "weight" not in layer._parameters:
            continue
        stored = _stored_name(name)
        weight = take(f"{stored}.weight", layer.weight.shape)
        if isinstance(layer, torch.nn.Linear):
            bias: Any = take(f"{stored}.bias", layer.weight.shape[:1]) if f"{stored}.bias" in file.tensors else None
            layer.bias = bias
        if not isinstance(weight, PackedTensor):
            layer.weight = weight
        elif isinstance(layer, torch.nn.Linear):
            model.set_submodule(name, PackedLinear.from_blocks(*weight, bias, int8_activations=int8_activations))
        else:
            model.set_submodule(name, PackedEmbedding.from_blocks(*weight))
    if unused:
        raise _Unsuitable(f"it has tensors that a {config.model_type} model would not use, such as {min(unused)!r:.80}")
    model.to(dtype)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(device)


def _refuse_to_save(*args: Any, **kwargs: Any) -> None:
    raise NotImplementedError(
        "save_pretrained: from_pretrained could not read packed weights back. Keep the GGUF file, and save what you "
        "trained from the model's state_dict"
    )


def load_gguf(
    path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    int8_activations: bool = False,
) -> Any:
    """Opens a GGUF file as a transformers Llama, Qwen2 or Qwen3 for causal language modelling, already patched.

    Quantised matrices become `PackedLinear` and `PackedEmbedding` layers, and are never expanded. On a CPU they are
    mapped from the file, which must not change while the model lives. The model is in evaluation mode.

    Args:
        path: the file, or any shard of a split one.
        dtype: of the activations and of the tensors that are not quantised. By default it is float32, or for a file
            with nothing quantised, that of its embeddings.
        device: where the model goes.
        int8_activations: as in `gguf_linear`: faster, and about as accurate as llama.cpp.

    Raises:
        GGUFError: for a damaged file, another architecture, or a quantised type that has no kernel.
    """
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"brotensor::load_gguf: dtype must be float32, float16 or bfloat16, got {dtype!r}")
    try:
        from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig  # noqa: F401
    except ImportError as error:
        raise ImportError(f"brotensor::load_gguf needs transformers 5: {error}") from error

    file = open_gguf(Path(path), expanded=None)
    packed = any(isinstance(t, PackedTensor) for t in file.tensors.values())
    try:
        if int8_activations and not packed:
            raise _Unsuitable("int8_activations needs quantised weights, and it has none")
        settings = _Settings(file)
        config = AutoConfig.for_model(settings.kind, **_configuration(file, settings))
        stored = getattr(file.tensors["token_embd.weight"], "dtype", None)
        dtype = dtype or (stored if not packed and stored in (torch.float16, torch.bfloat16) else torch.float32)
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(config, dtype=dtype)
        _fill(model, file, dtype, torch.device(device), int8_activations)
    except _Unsuitable as error:
        raise GGUFError(f"{path}: {error}") from None
    if packed:
        model.save_pretrained = _refuse_to_save
    patch(model.eval())
    return model
