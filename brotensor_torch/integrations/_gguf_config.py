"""Turns a GGUF file's keys into the arguments of a transformers configuration.

A key under the architecture's name is read here, or is known to change nothing, or the file is refused. A list of the
keys to refuse would be out of date with each release of llama.cpp.
"""

from typing import Any

import torch
from torch import Tensor

from .._gguf.reader import Header, StoredTensor
from .._gguf.tokens import end_tokens, token_id

DIVISORS = "rope_freqs.weight"
_ARCHITECTURES = "llama", "qwen2", "qwen3"
_REQUIRED: Any = object()

# Whatever their values, these change neither hidden states nor logits.
_WITHOUT_EFFECT = {
    "vocab_size",  # the matrices' shapes say it
    "feed_forward_length",  # likewise
    "attention.layer_norm_epsilon",  # of a kind of norm that these models do not have
    "rope.scaling.finetuned",
    "pooling_type",  # how a caller would make one embedding of the hidden states
}

# Features that these models do not have, and the values that switch each off.
_OFF: dict[str, tuple[Any, ...]] = {
    "expert_used_count": (0,),
    "expert_shared_count": (0,),
    "expert_group_count": (0,),
    "expert_group_used_count": (0,),
    "nextn_predict_layers": (0,),
    "n_deepstack_layers": (0,),
    "use_parallel_residual": (False,),
    "tensor_data_layout": ("reference", "Meta AI original pth"),
    "logit_scale": (0, 1),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (0,),
    "rope.scaling.alpha": (0,),
    "rope.scaling.attn_factor": (1,),
    "rope.scaling.yarn_attn_factor": (1,),
    "rope.scaling.yarn_ext_factor": (1,),
    "rope.scaling.yarn_log_multiplier": (0,),
}


class Unsuitable(Exception):
    """Says what is wrong with a file. `load_gguf` adds its name."""


class _Keys:
    """The keys of a file that start with its architecture's name. It notes which of them have been read."""

    def __init__(self, metadata: dict[str, Any]) -> None:
        self.kind: Any = metadata.get("general.architecture")
        if self.kind not in _ARCHITECTURES:
            raise Unsuitable(f"the architecture {self.kind!r:.80} is not supported, only {', '.join(_ARCHITECTURES)}")
        prefix = f"{self.kind}."
        self.values = {key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)}
        self.read = set(_WITHOUT_EFFECT)
        if self.kind == "qwen2":  # llama.cpp's converter used to write it as true, for models that have none
            self.read.add("use_parallel_residual")

    def raw(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return self.values.get(key, default)

    def positive(self, key: str, default: Any = _REQUIRED, kinds: tuple[type, ...] = (int,)) -> Any:
        value = self.raw(key, default)
        if value is _REQUIRED:
            raise Unsuitable(f"the key {self.kind}.{key} is missing")
        if type(value) not in kinds or not 0 < value < 2**31:
            raise Unsuitable(f"{self.kind}.{key} must be a positive {kinds[0].__name__}, got {value!r:.80}")
        return value

    def real(self, key: str, default: Any = _REQUIRED) -> float:
        return float(self.positive(key, default, (float, int)))

    def flag(self, key: str, default: bool) -> bool:
        if not isinstance(value := self.raw(key, default), bool):
            raise Unsuitable(f"{self.kind}.{key} must be a bool, got {value!r:.80}")
        return value

    def refuse_unread(self, harmless: dict[str, tuple[Any, ...]]) -> None:
        for key, value in self.values.items():
            if key not in self.read and value not in harmless.get(key, ()):
                raise Unsuitable(f"{self.kind}.{key:.80} is not supported, got {value!r:.80}")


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


def _rope(keys: _Keys, stored_divisors: StoredTensor | None, size: int) -> dict[str, Any]:
    if (rotated := keys.raw("rope.dimension_count", size)) != size or size % 2:
        raise Unsuitable(f"rotating {rotated!r:.80} of a head's {size} features is not supported")
    theta, scaling = keys.real("rope.freq_base", 10000.0), keys.raw("rope.scaling.type", "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise Unsuitable(f"the RoPE scaling {scaling!r:.80} is not supported, only linear, yarn and Llama 3's")
    factors = [keys.real(key) for key in ("rope.scaling.factor", "rope.scale_linear") if keys.raw(key)]
    factor = factors[0] if factors and scaling != "none" else 1.0
    context_key = "rope.scaling.original_context_length"
    yarn = {
        "original_max_position_embeddings": keys.positive(context_key if keys.raw(context_key) else "context_length"),
        "beta_fast": keys.real("rope.scaling.yarn_beta_fast", 32.0),
        "beta_slow": keys.real("rope.scaling.yarn_beta_slow", 1.0),
        "truncate": keys.flag("rope.scaling.yarn_truncate", True),
    }
    if stored_divisors is not None:
        fits = not stored_divisors.qtype and stored_divisors.shape == (size // 2,)
        if not fits or not ((divisors := stored_divisors.read(mapped=False)) > 0).all():
            raise Unsuitable(f"{DIVISORS} must hold {size // 2} positive numbers")
        if factor != 1:
            raise Unsuitable(f"{DIVISORS} together with a scaling factor of {factor} is not supported")
        return {"rope_theta": theta} | _as_llama3(divisors.float(), theta)
    if factor == 1:
        return {"rope_theta": theta, "rope_type": "default"}
    return {"rope_theta": theta, "rope_type": scaling, "factor": factor} | (yarn if scaling == "yarn" else {})


def _token_ids(metadata: dict[str, Any], vocabulary: int) -> dict[str, Any]:
    found: dict[str, Any] = {"eos_token_id": [i for i in end_tokens(metadata) if i < vocabulary] or None}
    for name, role in (("bos_token_id", "bos"), ("pad_token_id", "padding")):
        i = token_id(metadata, role)
        found[name] = i if i is not None and i < vocabulary else None
    return found


def suppressed_tokens(metadata: dict[str, Any], vocabulary: int) -> list[int] | None:
    """Those that must never be generated."""
    listed = metadata.get("tokenizer.ggml.suppress_tokens", [])
    if not isinstance(listed, list) or any(type(i) is not int for i in listed):
        raise Unsuitable(f"tokenizer.ggml.suppress_tokens must list integers, got {listed!r:.80}")
    return [i for i in listed if 0 <= i < vocabulary] or None


def _biases(kind: str, tensors: dict[str, StoredTensor]) -> dict[str, bool]:
    """The switches that the architecture has. One bias in the file turns on those of all its kind."""
    parts = {name.split(".")[-2].partition("_")[0] for name in tensors if name.endswith(".bias")}
    if kind == "llama":
        return {"attention_bias": "attn" in parts, "mlp_bias": "ffn" in parts}
    return {"attention_bias": "attn" in parts} if kind == "qwen3" else {}


def configuration(header: Header) -> dict[str, Any]:
    """For `AutoConfig.for_model`."""
    keys, tensors = _Keys(header.metadata), header.tensors
    if keys.raw("expert_count"):
        raise Unsuitable("a mixture of experts is not supported")
    width, heads = keys.positive("embedding_length"), keys.positive("attention.head_count")
    size, context = keys.positive("attention.key_length", width // heads), keys.positive("context_length")
    if keys.raw("attention.sliding_window") and (window := keys.positive("attention.sliding_window")) < context:
        raise Unsuitable(f"a sliding window of {window} tokens is not supported")
    if heads % (key_heads := keys.positive("attention.head_count_kv", heads)):
        raise Unsuitable(f"{heads} heads cannot share {key_heads} key heads")
    layers = keys.positive("block_count")
    table, down = "token_embd.weight", f"blk.{layers - 1}.ffn_down.weight"
    for name in (table, down):
        if name not in tensors or len(tensors[name].shape) != 2:
            raise Unsuitable(f"the matrix {name} is missing")
    found = {
        "model_type": keys.kind,
        "vocab_size": tensors[table].shape[0],
        "hidden_size": width,
        "intermediate_size": tensors[down].shape[1],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys, tensors.get(DIVISORS), size),
        # transformers can tie only parameters. Packed layers share their blocks without its knowing.
        "tie_word_embeddings": "output.weight" not in tensors and not tensors[table].qtype,
        **_biases(keys.kind, tensors),
        **_token_ids(header.metadata, tensors[table].shape[0]),
    }
    if not keys.flag("attention.causal", True):
        # A new token changes the keys and values of all that came before, so none can be kept.
        found |= {"is_causal": False, "use_cache": False}
    keys.refuse_unread(_OFF | {"attention.value_length": (size,), "embedding_length_out": (0, width)})
    return found
