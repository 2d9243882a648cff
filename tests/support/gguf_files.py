"""Writes GGUF files with the gguf package."""

import json

import gguf
import torch

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import BLOCK_FORMATS, TUNED_FORMATS
from brotensor_torch._ops.quant.quant_cases import random_blocks
from brotensor_torch._testing.entry import Make

Type = gguf.GGMLQuantizationType


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def add_floats(writer, name, t):
    if t.dtype == torch.bfloat16:  # which numpy lacks
        writer.add_tensor(name, t.view(torch.uint8).numpy(), raw_dtype=Type.BF16)
    else:
        writer.add_tensor(name, t.numpy())


def write_model(path, model, qtype_of, tokenizer_folder=None):
    """Packs a transformers Llama, Qwen2 or Qwen3 into a file, and leaves it holding what the gguf package reads back."""
    config, kind = model.config, model.config.model_type
    size = model.model.layers[0].self_attn.head_dim
    writer = gguf.GGUFWriter(path, kind)
    sizes = {"block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings}
    sizes |= {"embedding_length": config.hidden_size, "attention.head_count": config.num_attention_heads}
    sizes |= {"feed_forward_length": config.intermediate_size, "vocab_size": config.vocab_size}
    sizes |= {"attention.key_length": size} if size * config.num_attention_heads != config.hidden_size else {}
    for key, value in (sizes | {"attention.head_count_kv": config.num_key_value_heads}).items():
        writer.add_uint32(f"{kind}.{key}", value)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(theta := config.rope_parameters["rope_theta"])
    if config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor(
            "rope_freqs.weight", (theta ** (-torch.arange(0, size, 2) / size) / model.model.rotary_emb.inv_freq).numpy()
        )
    if (rope := config.rope_parameters)["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 1))
    if tokenizer_folder:
        saved = json.loads((tokenizer_folder / "tokenizer.json").read_bytes())
        tokens, special = (
            sorted(saved["model"]["vocab"], key=saved["model"]["vocab"].get),
            {t["content"] for t in saved["added_tokens"]},
        )
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in special else 1 for token in tokens])
        gguf.SpecialVocab(tokenizer_folder, load_merges=True).add_to_gguf(writer)

    names = gguf.TensorNameMap(gguf.MODEL_ARCH[kind.upper()], config.num_hidden_layers)
    for name, parameter in model.requires_grad_(False).named_parameters():
        rows = torch.arange(len(parameter))
        if kind == "llama" and name.split(".")[-2] in ("q_proj", "k_proj"):
            rows = rows.view(-1, 2, size // 2).mT.flatten()
        stored, qtype = names.get_name(name, (".weight", ".bias")), qtype_of(name) if parameter.dim() == 2 else None
        if qtype is None:
            add_floats(writer, stored, parameter[rows])
            continue
        if qtype in TUNED_FORMATS:
            blocks = bt.gguf_quantize(parameter, qtype)
        else:
            count = parameter.shape[1] // BLOCK_FORMATS[qtype].values
            blocks = random_blocks(Make(torch.float32, parameter.device), qtype, len(parameter), count)
        parameter.copy_(torch.from_numpy(gguf.dequantize(blocks.numpy(), Type[qtype])))
        writer.add_tensor(stored, blocks[rows].numpy(), raw_dtype=Type[qtype])
    finish(writer)


def edited(source, path, changes):
    """A copy of a file with some keys or tensors replaced, or with None, removed."""
    file = bt.read_gguf(source)
    for name, value in changes.items():
        entries = file.tensors if name.endswith((".weight", ".bias")) else file.metadata
        entries.pop(name) if value is None else entries.update({name: value})
    writer = gguf.GGUFWriter(path, file.metadata.pop("general.architecture"))
    for key, value in file.metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, t in file.tensors.items():
        if isinstance(t, bt.PackedTensor):
            writer.add_tensor(name, t.blocks.numpy(), raw_dtype=Type[t.qtype])
        else:
            add_floats(writer, name, t)
    finish(writer)
    return path
