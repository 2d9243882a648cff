"""Turns a GGUF file's keys into the arguments of a transformers configuration."""

from collections.abc import Callable
from typing import Any

from .._gguf.reader import Header, StoredTensor
from .._gguf.tokens import end_tokens, token_id
from ._gguf_keys import Keys, Unsuitable
from ._gguf_rope import rope_parameters

Settings = dict[str, Any]
Tensors = dict[str, StoredTensor]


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


def _biased_parts(tensors: Tensors) -> set[str]:
    """Such as "attn" and "ffn". One bias in the file turns on those of all its kind."""
    return {name.split(".")[-2].partition("_")[0] for name in tensors if name.endswith(".bias")}


def _window(keys: Keys) -> int | None:
    """One that hides a key within the context."""
    window = keys.unless_zero("attention.sliding_window")
    return window if window and window < keys.positive("context_length") else None


def _refuse_a_window(keys: Keys) -> None:
    if window := _window(keys):
        raise Unsuitable(f"a sliding window of {window} tokens is not supported for {keys.kind}")


def _experts(keys: Keys, count_name: str) -> Settings:
    count, used = keys.positive("expert_count"), keys.positive("expert_used_count")
    if used > count:
        raise Unsuitable(f"{keys.kind}.expert_used_count must be at most the {count} experts, got {used}")
    return {count_name: count, "num_experts_per_tok": used}


def _sliding_layers(keys: Keys, common: Settings, window: int | None, period: int) -> Settings:
    """Every `period`-th layer sees all keys."""
    layers, pattern = common["num_hidden_layers"], "attention.sliding_window_pattern"
    if (slides := keys.per_layer(pattern, layers)) is None:
        every = keys.unless_zero(pattern, period)
        slides = [every is None or (i + 1) % every > 0 for i in range(layers)]
    return {
        "sliding_window": window or common["max_position_embeddings"],
        "layer_types": ["sliding_attention" if window and each else "full_attention" for each in slides],
    }


def _refuse_a_second_theta(keys: Keys, common: Settings) -> None:
    theta = common["rope_parameters"]["rope_theta"]
    if (other := keys.real("rope.freq_base_swa", theta)) != theta:
        raise Unsuitable(f"{keys.kind}.rope.freq_base_swa must be the other layers' {theta}, got {other}")


# Each of these gives what an architecture adds to the settings that all have.


def _llama(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    """Mistral's files are Llama's with a window, and Mixtral's with experts."""
    if keys.raw("expert_count"):
        return {"model_type": "mixtral", "sliding_window": _window(keys)} | _experts(keys, "num_local_experts")
    if window := _window(keys):
        return {"model_type": "mistral", "sliding_window": window}
    biased = _biased_parts(tensors)
    return {"model_type": "llama", "attention_bias": "attn" in biased, "mlp_bias": "ffn" in biased}


def _qwen2(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    keys.raw("use_parallel_residual")  # llama.cpp's converter used to write it as true, for models that have none
    _refuse_a_window(keys)
    return {"model_type": "qwen2"}


def _qwen3(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    _refuse_a_window(keys)
    return {"model_type": "qwen3", "attention_bias": "attn" in _biased_parts(tensors)}


def _qwen3_moe(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    own = {"model_type": "qwen3_moe", "moe_intermediate_size": common["intermediate_size"], "norm_topk_prob": True}
    return _qwen3(keys, tensors, common) | own | _experts(keys, "num_experts")


def _gpt_oss(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    _refuse_a_second_theta(keys, common)
    layers = _sliding_layers(keys, common, keys.positive("attention.sliding_window"), 2)
    return {"model_type": "gpt_oss"} | layers | _experts(keys, "num_local_experts")


def _phi3(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    context = keys.unless_zero("rope.scaling.original_context_length")
    is_long = common["rope_parameters"]["rope_type"] == "longrope"
    return {
        "model_type": "phi3",
        "sliding_window": _window(keys),
        # Past this length, `generate` starts the cache anew with the long factors.
        "original_max_position_embeddings": context if is_long and context else common["max_position_embeddings"],
    }


def _gemma(keys: Keys, common: Settings, window: int | None, period: int, layers_of_27b: int) -> Settings:
    """No key holds the 27B models' own scale, so their depth stands for it."""
    is_27b = common["num_hidden_layers"] == layers_of_27b
    scalar = common["hidden_size"] // common["num_attention_heads"] if is_27b else common["head_dim"]
    return _sliding_layers(keys, common, window, period) | {"query_pre_attn_scalar": scalar}


def _gemma2(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    _refuse_a_second_theta(keys, common)
    return _gemma(keys, common, keys.unless_zero("attention.sliding_window", 4096), 2, 46) | {
        "model_type": "gemma2",
        "attn_logit_softcapping": keys.unless_zero("attn_logit_softcapping", 50.0, (float,)),
        "final_logit_softcapping": keys.unless_zero("final_logit_softcapping", 30.0, (float,)),
    }


def _gemma3(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    local = {"rope_type": "default", "rope_theta": keys.real("rope.freq_base_swa", 10000.0)}
    return _gemma(keys, common, keys.unless_zero("attention.sliding_window"), 6, 62) | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": common["rope_parameters"], "sliding_attention": local},
        "final_logit_softcapping": keys.unless_zero("final_logit_softcapping", None, (float,)),
    }


def _qwen3_5(keys: Keys, tensors: Tensors, common: Settings) -> Settings:
    _refuse_a_window(keys)
    # The last blocks may be a head that drafts tokens, which changes no result and which transformers does not have.
    blocks = common["num_hidden_layers"]
    layers = blocks - (keys.unless_zero("nextn_predict_layers") or 0)
    if layers < 1:
        raise Unsuitable(f"qwen35.nextn_predict_layers must be under the {blocks} blocks, got {blocks - layers}")
    drafting = tuple(f"blk.{i}." for i in range(layers, blocks))
    for name in [name for name in tensors if name.startswith(drafting)]:
        del tensors[name]

    every = keys.positive("full_attention_interval", 4)
    recurrent = keys.per_layer("attention.recurrent_layers", blocks) or [(i + 1) % every > 0 for i in range(blocks)]
    sections = keys.raw("rope.dimension_sections")
    if not isinstance(sections, list) or len(sections) < 3 or any(type(n) is not int or n < 0 for n in sections):
        raise Unsuitable(f"qwen35.rope.dimension_sections must list counts of pairs, got {sections!r:.80}")
    key_heads, value_heads = keys.positive("ssm.group_count"), keys.positive("ssm.time_step_rank")
    if value_heads % key_heads or keys.positive("ssm.inner_size") % value_heads:
        raise Unsuitable(f"{value_heads} value heads cannot share {key_heads} key heads, or split ssm.inner_size")
    return {
        "model_type": "qwen3_5_text",
        "num_hidden_layers": layers,
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent[:layers]],
        "rope_parameters": common["rope_parameters"] | {"mrope_section": sections[:3], "mrope_interleaved": True},
        "linear_conv_kernel_dim": keys.positive("ssm.conv_kernel"),
        "linear_key_head_dim": keys.positive("ssm.state_size"),
        "linear_value_head_dim": keys.positive("ssm.inner_size") // value_heads,
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
    }


_ARCHITECTURES: dict[str, Callable[[Keys, Tensors, Settings], Settings]] = {
    "llama": _llama,
    "mistral3": _llama,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "qwen3moe": _qwen3_moe,
    "gpt-oss": _gpt_oss,
    "qwen35": _qwen3_5,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "phi3": _phi3,
}


def configuration(header: Header) -> Settings:
    """For `AutoConfig.for_model`. It leaves in `header.tensors` only what the model's layers must take."""
    keys, tensors = Keys(header.metadata), header.tensors
    if keys.kind not in list(_ARCHITECTURES):
        raise Unsuitable(f"the architecture {keys.kind!r:.80} is not supported, only {', '.join(_ARCHITECTURES)}")
    width, heads = keys.positive("embedding_length"), keys.positive("attention.head_count")
    size, context = keys.positive("attention.key_length", width // heads), keys.positive("context_length")
    if heads % (key_heads := keys.positive("attention.head_count_kv", heads)):
        raise Unsuitable(f"{heads} heads cannot share {key_heads} key heads")
    layers = keys.positive("block_count")
    has_experts = bool(keys.values.get("expert_count"))
    table, down = "token_embd.weight", f"blk.{layers - 1}.ffn_down{'_exps' if has_experts else ''}.weight"
    for name, rank in ((table, 2), (down, 3 if has_experts else 2)):
        if name not in tensors or len(tensors[name].shape) != rank:
            raise Unsuitable(f"the matrix {name} is missing")
    found = {
        "vocab_size": tensors[table].shape[0],
        "hidden_size": width,
        "intermediate_size": tensors[down].shape[-1],
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "head_dim": size,
        "max_position_embeddings": context,
        "rms_norm_eps": keys.real("attention.layer_norm_rms_epsilon"),
        "rope_parameters": rope_parameters(keys, tensors, size),
        # transformers can tie only parameters. Packed layers share their blocks without its knowing.
        "tie_word_embeddings": "output.weight" not in tensors and not tensors[table].qtype,
        **_token_ids(header.metadata, tensors[table].shape[0]),
    }
    found |= _ARCHITECTURES[keys.kind](keys, tensors, found)
    if not keys.flag("attention.causal", True):
        # A new token changes the keys and values of all that came before, so none can be kept.
        found |= {"is_causal": False, "use_cache": False}
    keys.refuse_unread({"attention.value_length": (size,), "embedding_length_out": (0, width)})
    return found
