"""A Llama-family decoder made of torch.ops.brotensor calls, and its loaders for checkpoints and GGUF files."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import brotensor_torch
from brotensor_torch import PackedTensor

Cache = list[tuple[Tensor, Tensor]]
Weight = Tensor | PackedTensor

# A weight and its bias.
Projection = tuple[Weight, Tensor | None]


class UnsupportedModel(Exception):
    """The checkpoint is not one that this decoder would run correctly."""


@dataclass(frozen=True)
class Config:
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    eps: float
    window: int
    positions: int
    frequencies: Tensor  # of the rotary pairs, in float32
    int8_activations: bool = False  # for packed weights

    @staticmethod
    def parse(raw: dict[str, Any]) -> "Config":
        """From a checkpoint's config.json."""
        kind = raw.get("model_type")
        if kind not in ("llama", "mistral", "qwen2"):
            raise UnsupportedModel(f"the architecture {kind!r} is not supported, only llama, mistral and qwen2")
        if raw.get("hidden_act", "silu") != "silu":
            raise UnsupportedModel(f"the activation {raw['hidden_act']!r} is not supported, only silu")
        for feature in ("quantization_config", "use_sliding_window"):
            if raw.get(feature):
                raise UnsupportedModel(f"{feature} is not supported")
        if not raw.get("is_causal", True):
            raise UnsupportedModel("attention that is not causal is not supported")
        heads = raw["num_attention_heads"]
        size = raw.get("head_dim") or raw["hidden_size"] // heads
        return Config(
            layers=raw["num_hidden_layers"],
            heads=heads,
            kv_heads=raw.get("num_key_value_heads") or heads,
            head_size=size,
            eps=raw.get("rms_norm_eps", 1e-6),
            window=raw.get("sliding_window", 4096) or 0 if kind == "mistral" else 0,
            positions=raw.get("max_position_embeddings", 2048),
            frequencies=_frequencies(raw | (raw.get("rope_scaling") or raw.get("rope_parameters") or {}), size),
        )


def _frequencies(rope: dict[str, Any], size: int) -> Tensor:
    if rope.get("partial_rotary_factor", 1) != 1:
        raise UnsupportedModel("partial_rotary_factor is not supported")
    plain = 1 / rope.get("rope_theta", 10000.0) ** (torch.arange(0, size, 2) / size)
    scaling = rope.get("rope_type") or rope.get("type") or "default"
    if scaling == "default":
        return plain
    if scaling == "linear":
        return plain / rope["factor"]
    if scaling == "llama3":
        turns = plain * rope["original_max_position_embeddings"] / (2 * math.pi)
        kept = ((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"])).clamp(0, 1)
        return torch.lerp(plain / rope["factor"], plain, kept)
    raise UnsupportedModel(f"the RoPE scaling {scaling!r} is not supported, only linear and llama3")


class Layer(NamedTuple):
    """Projections that share an input are stacked into one, unless they are packed or only some have biases."""

    attention_norm: Tensor
    qkv: list[Projection]
    out: Projection
    mlp_norm: Tensor
    gate_up: list[Projection]
    down: Projection


class Llama:
    def __init__(self, config: Config, weights: dict[str, Any], ops: Any = torch.ops.brotensor) -> None:
        """Takes the tensors out of `weights`, which are named as in transformers."""

        def take(name: str) -> Any:
            if name not in weights:
                raise UnsupportedModel(f"the checkpoint has no {name}")
            return weights.pop(name)

        def projections(*names: str) -> list[Projection]:
            parts = [(take(f"{name}.weight"), weights.pop(f"{name}.bias", None)) for name in names]
            packed = any(isinstance(weight, PackedTensor) for weight, _ in parts)
            if len(parts) == 1 or packed or len({bias is None for _, bias in parts}) > 1:
                return parts
            matrices, biases = zip(*parts, strict=True)
            return [(torch.cat(matrices), None if biases[0] is None else torch.cat(biases))]

        self.config, self.ops = config, ops
        self.embedding, self.final_norm = take("model.embed_tokens.weight"), take("model.norm.weight")
        self.head = weights.pop("lm_head.weight", self.embedding)
        self.layers = [
            Layer(
                take(f"{at}.input_layernorm.weight"),
                projections(*(f"{at}.self_attn.{part}_proj" for part in "qkv")),
                *projections(f"{at}.self_attn.o_proj"),
                take(f"{at}.post_attention_layernorm.weight"),
                projections(f"{at}.mlp.gate_proj", f"{at}.mlp.up_proj"),
                *projections(f"{at}.mlp.down_proj"),
            )
            for at in (f"model.layers.{i}" for i in range(config.layers))
        ]
        if unused := [name for name in weights if not name.endswith("inv_freq")]:
            raise UnsupportedModel(f"the checkpoint has weights that this decoder would not use, such as {unused[0]}")
        self.dtype, self.device = self.final_norm.dtype, self.final_norm.device  # of the activations
        self.frequencies = config.frequencies.to(self.device)

    def new_cache(self, capacity: int) -> Cache:
        shape = (1, capacity, self.config.kv_heads, self.config.head_size)
        return [(self.final_norm.new_empty(shape), self.final_norm.new_empty(shape)) for _ in self.layers]

    def embed(self, tokens: Tensor) -> Tensor:
        if isinstance(self.embedding, PackedTensor):
            return self.ops.gguf_embedding(*self.embedding, tokens, self.dtype)
        return self.ops.embedding_lookup(self.embedding, tokens).to(self.dtype)

    def project(self, x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
        if isinstance(weight, PackedTensor):
            return self.ops.gguf_linear(x, *weight, bias, self.config.int8_activations)
        return self.ops.linear(x, weight, bias)

    def rotated_qkv(
        self, x: Tensor, parts: list[Projection], cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        config, shape = self.config, (*x.shape[:2], -1, self.config.head_size)
        if len(parts) == 1:
            qk, v = (
                self.project(x, *parts[0])
                .view(shape)
                .split_with_sizes([config.heads + config.kv_heads, config.kv_heads], 2)
            )
            q, k = self.ops.rope_apply(qk, cos, sin).split_with_sizes([config.heads, config.kv_heads], 2)
            return q, k, v
        q, k, v = (self.project(x, *part).view(shape) for part in parts)
        return (self.ops.rope_apply(q, cos, sin), self.ops.rope_apply(k, cos, sin), v)

    def hidden(self, tokens: Tensor, start: Tensor, cache: Cache) -> Tensor:
        """Appends tokens [B, L] to the cache at rows `start` [B], and returns the last layer's normed states."""
        ops, config = self.ops, self.config
        angles = (start[:, None] + torch.arange(tokens.shape[1], device=self.device))[..., None] * self.frequencies
        cos, sin, lengths = angles.cos(), angles.sin(), start + tokens.shape[1]

        x = self.embed(tokens)
        residual = torch.zeros_like(x)
        for layer, (k_cache, v_cache) in zip(self.layers, cache, strict=True):
            x, residual = ops.add_rms_norm(x, residual, layer.attention_norm, config.eps)
            q, k, v = self.rotated_qkv(x, layer.qkv, cos, sin)
            ops.kv_cache_append(k, v, k_cache, v_cache, start)
            x = ops.flash_attention_decode(q, k_cache, v_cache, lengths, None, config.window)
            x = self.project(x.flatten(2), *layer.out)
            x, residual = ops.add_rms_norm(x, residual, layer.mlp_norm, config.eps)
            x = self.project(ops.swiglu(*[self.project(x, *part) for part in layer.gate_up]), *layer.down)
        return ops.add_rms_norm(x, residual, self.final_norm, config.eps)[0]

    def __call__(self, tokens: Tensor, start: Tensor, cache: Cache) -> Tensor:
        """The logits of the next token, [B, V]."""
        return self.project(self.hidden(tokens, start, cache)[:, -1], self.head)


@torch.inference_mode()
def generate(
    model: Llama, prompt: list[int], count: int, step: Callable[..., Tensor] | None = None, **sampling: Any
) -> Iterator[int]:
    """Yields `count` tokens. `step` stands in for the model, as its compiled form does."""
    device = model.device
    cache = model.new_cache(len(prompt) + count)
    tokens, start = torch.tensor([prompt], device=device), torch.zeros(1, dtype=torch.int64, device=device)
    for _ in range(count):
        logits = (step or model)(tokens, start, cache)
        start = start + tokens.shape[1]
        tokens = brotensor_torch.sample_logits(logits, **sampling)[:, None]
        yield int(tokens)


def load(folder: Path, dtype: torch.dtype | None, device: torch.device) -> Llama:
    """From config.json and safetensors files. Without a dtype, the weights keep the one they are stored in."""
    from safetensors.torch import load_file

    raw = json.loads((folder / "config.json").read_bytes())
    config, index = Config.parse(raw), folder / "model.safetensors.index.json"
    files = (
        sorted({*json.loads(index.read_bytes())["weight_map"].values()}) if index.exists() else ["model.safetensors"]
    )
    weights = {name: t for file in files for name, t in load_file(folder / file).items()}
    if raw.get("tie_word_embeddings"):
        weights.pop("lm_head.weight", None)
    elif "lm_head.weight" not in weights:
        raise UnsupportedModel("the checkpoint has no lm_head.weight, and its embeddings are not tied")
    dtype = dtype or max(weights.values(), key=Tensor.numel).dtype
    return Llama(config, {name: weights.pop(name).to(device, dtype) for name in list(weights)})


def load_gguf(
    path: Path, dtype: torch.dtype | None, device: torch.device, int8_activations: bool
) -> tuple[Llama, set[int]]:
    """On the packed weights of `brotensor_torch.load_gguf`'s model. Also gives the tokens that end a text."""
    model = brotensor_torch.load_gguf(path, dtype=dtype, device=device)
    if model.generation_config.suppress_tokens:
        raise UnsupportedModel("suppress_tokens is not supported")
    config = model.config.to_dict()
    if config["rope_parameters"]["rope_type"] == "longrope" and config["model_type"] != "phi3":
        config["rope_parameters"] = {}  # a divisor for each pair, which the model's own frequencies have
    parsed = replace(
        Config.parse(config), frequencies=model.model.rotary_emb.inv_freq, int8_activations=int8_activations
    )
    weights: dict[str, Any] = {name: t.detach() for name, t in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, brotensor_torch.nn.PackedLinear | brotensor_torch.nn.PackedEmbedding):
            weights[f"{name}.weight"] = PackedTensor(layer.packed, layer.qtype)
    return Llama(parsed, weights), set(model.generation_config.eos_token_id or ())
