"""Builds the decoder of llama.py, and a tokenizer, from a GGUF file. Quantised weights stay packed."""

import dataclasses
import re
from typing import Any

import llama
import torch
from llama import UnsupportedModel

from brotensor_torch import GGUFFile, PackedTensor

NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}

# Of the keys under the architecture's name: those that are read or change nothing, and those that may have one value.
KEYS = {
    *("block_count", "context_length", "embedding_length", "feed_forward_length", "vocab_size", "pooling_type"),
    *("attention.head_count", "attention.head_count_kv", "attention.key_length", "attention.sliding_window"),
    *("attention.layer_norm_rms_epsilon", "attention.layer_norm_epsilon"),
    *("rope.freq_base", "rope.dimension_count", "rope.scale_linear", "rope.scaling.type", "rope.scaling.factor"),
    *("rope.scaling.original_context_length", "rope.scaling.finetuned"),
}
FIXED_KEYS = {
    "expert_count": 0,
    "expert_used_count": 0,
    "attention.causal": True,
    "rope.scaling.attn_factor": 1,
    "tensor_data_layout": "Meta AI original pth",
}

# How Llama 3 and Qwen2 cut text into words. They differ in how many digits stay together.
WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,%d}"
WORDS += r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
NORMAL, UNKNOWN, CONTROL, USER_DEFINED = 1, 2, 3, 4


def _config(file: GGUFFile) -> llama.Config:
    kind = file.metadata.get("general.architecture")
    if kind not in ("llama", "qwen2"):
        raise UnsupportedModel(f"the architecture {kind!r} is not supported, only llama and qwen2")
    own = {key.removeprefix(f"{kind}."): value for key, value in file.metadata.items() if key.startswith(f"{kind}.")}
    if own.get("expert_count"):
        raise UnsupportedModel("a mixture of experts is not supported")
    size = own.get("attention.key_length") or own["embedding_length"] // own["attention.head_count"]
    factor = own.get("rope.scaling.factor") or own.get("rope.scale_linear") or 1.0
    scaling = own.get("rope.scaling.type", "linear")
    config = llama.Config.parse(
        {
            "model_type": "mistral",  # a Llama that may have a window
            "sliding_window": own.get("attention.sliding_window"),
            "num_hidden_layers": own["block_count"],
            "num_attention_heads": own["attention.head_count"],
            "num_key_value_heads": own.get("attention.head_count_kv"),
            "head_dim": size,
            "rms_norm_eps": own["attention.layer_norm_rms_epsilon"],
            "max_position_embeddings": own["context_length"],
            "rope_theta": own.get("rope.freq_base", 10000.0),
            "partial_rotary_factor": own.get("rope.dimension_count", size) / size,
            "rope_scaling": {"type": "default" if scaling == "none" else scaling, "factor": factor},
        }
    )
    # Old Qwen2 files claim a parallel residual, which their models do not have.
    fixed = FIXED_KEYS | {"attention.value_length": size, "use_parallel_residual": kind == "qwen2"}
    for key, value in own.items():
        if key not in KEYS and value != fixed.get(key):
            raise UnsupportedModel(f"{kind}.{key} is not supported, got {value!r}")
    if file.metadata.get("tokenizer.ggml.suppress_tokens"):
        raise UnsupportedModel("tokenizer.ggml.suppress_tokens is not supported")
    # Llama 3's scaling comes as a divisor for each pair. Llama files order q's and k's rows for interleaved pairs.
    frequencies = config.frequencies / file.tensors.get("rope_freqs.weight", 1)
    return dataclasses.replace(config, frequencies=frequencies, interleaved=kind == "llama")


def load(file: GGUFFile, dtype: torch.dtype, device: torch.device, int8_activations: bool) -> llama.Llama:
    config, weights = dataclasses.replace(_config(file), int8_activations=int8_activations), {}
    for name, t in file.tensors.items():
        if name == "rope_freqs.weight":
            continue
        parts = re.fullmatch(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)", name)
        if parts and parts[2] in NAMES:
            name = f"model.layers.{parts[1]}." * bool(parts[1]) + f"{NAMES[parts[2]]}.{parts[3]}"
        if isinstance(t, PackedTensor):
            weights[name] = t._replace(blocks=t.blocks.to(device))
        else:
            # Float32 activations read a matrix as it is stored.
            weights[name] = t.to(device, t.dtype if t.dim() > 1 and dtype == torch.float32 else dtype)
    return llama.Llama(config, weights)


def _byte_pairs(metadata: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

    def words(digits: int) -> list[Any]:
        return [
            pre_tokenizers.Split(Regex(WORDS % digits), "isolated"),
            pre_tokenizers.ByteLevel(False, use_regex=False),
        ]

    gpt2, name = pre_tokenizers.ByteLevel(False), metadata.get("tokenizer.ggml.pre")
    known = {"gpt-2": [gpt2], "smollm": [pre_tokenizers.Digits(True), gpt2], "llama-bpe": words(3), "qwen2": words(1)}
    if name not in known:
        raise UnsupportedModel(f"the pre-tokenizer {name!r} is not supported, only {', '.join(known)}")
    merges = [tuple(merge.split(" ")) for merge in metadata["tokenizer.ggml.merges"]]
    core = Tokenizer(models.BPE(vocabulary, merges, ignore_merges=name == "llama-bpe"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Sequence(known[name]), decoders.ByteLevel()
    if name == "qwen2":
        core.normalizer = normalizers.NFC()
    return core


def _sentence_pieces(metadata: dict[str, Any], vocabulary: dict[str, int]) -> Any:
    """SentencePiece joins the two neighbours that make the best-scored piece, which is a list of merges."""
    from tokenizers import Tokenizer, decoders, models, normalizers

    scores, kinds = metadata["tokenizer.ggml.scores"], metadata["tokenizer.ggml.token_type"]
    pieces = sorted(
        (piece for piece, i in vocabulary.items() if kinds[i] == NORMAL), key=lambda piece: -scores[vocabulary[piece]]
    )
    cuts = ((piece[:i], piece[i:]) for piece in pieces for i in range(1, len(piece)))
    core = Tokenizer(
        models.BPE(vocabulary, [(a, b) for a, b in cuts if a in vocabulary and b in vocabulary], byte_fallback=True)
    )
    space, prefixed = "\N{LOWER ONE EIGHTH BLOCK}", metadata.get("tokenizer.ggml.add_space_prefix", True)
    core.normalizer = normalizers.Sequence([normalizers.Prepend(space)] * prefixed + [normalizers.Replace(" ", space)])
    core.decoder = decoders.Sequence(
        [decoders.Replace(space, " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", int(prefixed))]
    )
    return core


def tokenizer(metadata: dict[str, Any]) -> Any:
    from tokenizers import AddedToken, processors
    from transformers import PreTrainedTokenizerFast

    model = metadata.get("tokenizer.ggml.model")
    if model not in ("gpt2", "llama"):
        raise UnsupportedModel(f"the tokenizer {model!r} is not supported, only gpt2 and llama")
    if metadata.get("tokenizer.ggml.add_eos_token"):
        raise UnsupportedModel("tokenizer.ggml.add_eos_token is not supported: it would end the prompt's text")
    tokens = [
        token.encode(errors="surrogateescape").decode(errors="replace") for token in metadata["tokenizer.ggml.tokens"]
    ]
    core = (_byte_pairs if model == "gpt2" else _sentence_pieces)(
        metadata, {token: i for i, token in enumerate(tokens)}
    )
    kinds = zip(tokens, metadata.get("tokenizer.ggml.token_type", []), strict=False)
    core.add_tokens(
        [
            AddedToken(t, special=k != USER_DEFINED, normalized=False)
            for t, k in kinds
            if k in (UNKNOWN, CONTROL, USER_DEFINED)
        ]
    )

    ids = {role: metadata.get(f"tokenizer.ggml.{role}_token_id") for role in ("bos", "eos")}
    usual = model == "llama" or metadata["tokenizer.ggml.pre"] == "llama-bpe"
    if ids["bos"] is not None and metadata.get("tokenizer.ggml.add_bos_token", usual):
        core.post_processor = processors.TemplateProcessing(
            "B $A", special_tokens=[{"id": "B", "ids": [ids["bos"]], "tokens": [tokens[ids["bos"]]]}]
        )
    special = {f"{role}_token": tokens[i] for role, i in ids.items() if i is not None}
    return PreTrainedTokenizerFast(
        tokenizer_object=core, chat_template=metadata.get("tokenizer.chat_template"), **special
    )
