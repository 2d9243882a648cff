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


ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3", "qwen3_5_text": "qwen35"}
ARCHITECTURES |= {"mixtral": "llama", "qwen3_moe": "qwen3moe", "gpt_oss": "gpt-oss"}


def _add_rope(writer, model, size):
    rope = model.config.rope_parameters
    if "sliding_attention" in rope:
        writer.add_rope_freq_base_swa(rope["sliding_attention"]["rope_theta"])
        rope = rope["full_attention"]
    writer.add_rope_freq_base(theta := rope["rope_theta"])
    writer.add_rope_dimension_count(int(size * rope.get("partial_rotary_factor", 1)))
    if rope["rope_type"] == "llama3":
        divisors = theta ** (-torch.arange(0, size, 2) / size) / model.model.rotary_emb.inv_freq
        writer.add_tensor("rope_freqs.weight", divisors.numpy())
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if "truncate" in rope:
        writer.add_bool(f"{writer.arch}.rope.scaling.yarn_truncate", rope["truncate"])
    if rope["rope_type"] == "longrope":
        writer.add_rope_scaling_attn_factors(model.model.rotary_emb.attention_scaling)
        for which in ("long", "short"):
            writer.add_tensor(f"rope_factors_{which}.weight", torch.tensor(rope[f"{which}_factor"]).numpy())
    if "original_max_position_embeddings" in rope:
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _add_settings(writer, model, kind):
    config = model.config
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    sizes = {"block_count": config.num_hidden_layers, "context_length": config.max_position_embeddings}
    sizes |= {"embedding_length": config.hidden_size, "attention.head_count": config.num_attention_heads}
    sizes |= {"feed_forward_length": config.intermediate_size, "vocab_size": config.vocab_size}
    if size * config.num_attention_heads != config.hidden_size:
        sizes |= {"attention.key_length": size, "attention.value_length": size}
    if getattr(config, "sliding_window", None):
        sizes["attention.sliding_window"] = config.sliding_window
    if hasattr(config, "num_experts_per_tok"):
        sizes |= {"expert_count": config.num_local_experts, "expert_used_count": config.num_experts_per_tok}
        sizes["expert_feed_forward_length"] = getattr(config, "moe_intermediate_size", config.intermediate_size)
    if kind == "qwen35":
        sizes |= {"ssm.conv_kernel": config.linear_conv_kernel_dim, "ssm.state_size": config.linear_key_head_dim}
        sizes |= {"ssm.group_count": config.linear_num_key_heads, "ssm.time_step_rank": config.linear_num_value_heads}
        sizes["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        sizes["full_attention_interval"] = config.layer_types.index("full_attention") + 1
        writer.add_rope_dimension_sections([11, 11, 10, 0])
    if kind.startswith("gemma"):
        sizes["attention.sliding_window_pattern"] = config.layer_types.index("full_attention") + 1
    for key, value in (sizes | {"attention.head_count_kv": config.num_key_value_heads}).items():
        writer.add_uint32(f"{kind}.{key}", value)
    for key in ("attn_logit_softcapping", "final_logit_softcapping"):
        if getattr(config, key, None):
            writer.add_float32(f"{kind}.{key}", getattr(config, key))
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    _add_rope(writer, model, size)


def _stored_order(name, parameter, config, kind):
    """The index of its elements, as a file orders them."""
    part, everything = name.removesuffix(".weight").removesuffix(".bias").split(".")[-1], torch.arange(len(parameter))
    if kind == "llama" and part in ("q_proj", "k_proj"):
        return (everything.view(-1, 2, config.head_dim // 2).mT.flatten(),)
    if "linear_attn" not in name or part == "norm":
        return (everything,)
    heads = torch.arange(config.linear_num_value_heads).view(config.linear_num_key_heads, -1).T.flatten()
    features = (heads[:, None] * config.linear_value_head_dim + torch.arange(config.linear_value_head_dim)).flatten()
    if part == "out_proj":
        return everything[:, None], features
    values = heads if len(parameter) == len(heads) else features
    return (torch.cat([everything[: -len(values)], everything[-len(values) :][values]]),)


def _stored_values(name, t, kind):
    if name.endswith("norm.weight") and kind.startswith(("gemma", "qwen35")) and "linear_attn" not in name:
        return t + 1
    return -t.exp() if name.endswith("A_log") else t.squeeze(1) if t.dim() == 3 else t


def _add_packed(writer, name, values, qtype):
    """Returns what the gguf package reads back."""
    rows = values.flatten(0, -2)
    if qtype in TUNED_FORMATS:
        blocks = bt.gguf_quantize(rows, qtype)
    else:
        count = rows.shape[1] // BLOCK_FORMATS[qtype].values
        blocks = random_blocks(Make(torch.float32, rows.device), qtype, len(rows), count)
    blocks = blocks.unflatten(0, values.shape[:-1]).numpy()
    writer.add_tensor(name, blocks, raw_dtype=Type[qtype])
    return torch.from_numpy(gguf.dequantize(blocks, Type[qtype])).to(values)


def _add_experts(writer, name, parameter, kind, qtype):
    role, block = "bias" if name.endswith("bias") else "weight", f"blk.{name.split('.')[2]}"
    rows = parameter.mT if kind == "gpt-oss" and role == "weight" else parameter
    halves = (rows[:, ::2], rows[:, 1::2]) if kind == "gpt-oss" else rows.chunk(2, 1)
    for part, t in ({"down": rows} if "down" in name else dict(zip(("gate", "up"), halves, strict=True))).items():
        if qtype and role == "weight":
            t.copy_(_add_packed(writer, f"{block}.ffn_{part}_exps.{role}", t, qtype))
        else:
            add_floats(writer, f"{block}.ffn_{part}_exps.{role}", t.contiguous())


def write_model(path, model, qtype_of, tokenizer_folder=None):
    """Packs a transformers model into a file, and leaves it holding what the gguf package reads back."""
    config, kind = model.config, ARCHITECTURES.get(model.config.model_type, model.config.model_type)
    writer = gguf.GGUFWriter(path, kind)
    _add_settings(writer, model, kind)
    if not tokenizer_folder:
        writer.add_tokenizer_model("no_vocab")
    else:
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

    architecture = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == kind)
    names = gguf.TensorNameMap(architecture, config.num_hidden_layers)
    for name, parameter in model.requires_grad_(False).named_parameters():
        if ".experts." in name:
            _add_experts(writer, name, parameter, kind, qtype_of(name))
            continue
        is_packable = parameter.dim() == 2 and not name.endswith((".gate.weight", ".router.weight"))
        order, qtype = _stored_order(name, parameter, config, kind), qtype_of(name) if is_packable else None
        stored = name.replace("dt_bias", "dt_proj.bias").replace(".sinks", ".sinks.weight")
        stored = names.get_name(stored, (".weight", ".bias"))
        if qtype is None:
            add_floats(writer, stored, _stored_values(name, parameter[order], kind))
        else:
            parameter[order] = _add_packed(writer, stored, parameter[order], qtype)
    finish(writer)


def edited(source, path, changes):
    """A copy of a file with some keys or tensors replaced, or with None, removed."""
    file = bt.read_gguf(source)
    for name, value in changes.items():
        entries = file.tensors if name.endswith((".weight", ".bias", ".ssm_a")) else file.metadata
        entries.pop(name) if value is None else entries.update({name: value})
    writer = gguf.GGUFWriter(path, file.metadata.pop("general.architecture"))
    for key, value in file.metadata.items():
        is_count = type(value) is int and value >= 0
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, t in file.tensors.items():
        if isinstance(t, bt.PackedTensor):
            writer.add_tensor(name, t.blocks.numpy(), raw_dtype=Type[t.qtype])
        else:
            add_floats(writer, name, t)
    finish(writer)
    return path
