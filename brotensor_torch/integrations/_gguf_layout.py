"""Where a GGUF file keeps each parameter of a transformers model, and in what form."""

import itertools
import re
from typing import Any

import torch
from torch import Tensor

from .._gguf.reader import StoredTensor
from .._ops.quant.formats import BLOCK_FORMATS
from .._runtime.library import ops
from ._gguf_keys import Unsuitable

_OUTER = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
_INNER = {
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.qkv_proj": "attn_qkv",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.gate_up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.router": "ffn_gate_inp",
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
}
_NOT_OF_A_LAYER = {"linear_attn.A_log": "ssm_a", "linear_attn.dt_bias": "ssm_dt.bias"}
_NOT_OF_A_LAYER |= {"self_attn.sinks": "attn_sinks.weight"}
# Their norms add 1 to the weight, which a file has added already.
_ZERO_CENTRED = "gemma2", "gemma3_text", "qwen3_5_text"


def stored_name(parameter: str, config: Any) -> str:
    if not (inner := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", parameter)):
        module, _, role = parameter.rpartition(".")
        return f"{_OUTER[module]}.{role}"
    module, _, role = inner[2].rpartition(".")
    if module == "post_attention_layernorm" and config.model_type in (*_ZERO_CENTRED, "gpt_oss"):
        return f"blk.{inner[1]}.post_attention_norm.{role}"
    return f"blk.{inner[1]}." + (_NOT_OF_A_LAYER.get(inner[2]) or f"{_INNER[module]}.{role}")


def _parts_of_joined(config: Any, layer: int) -> dict[str, dict[str, int]]:
    """By the name of a tensor that may join several, their names and rows."""
    if config.model_type == "qwen3_5_text" and config.layer_types[layer] == "linear_attention":
        heads = config.linear_num_value_heads
        keys, values = config.linear_num_key_heads * config.linear_key_head_dim, heads * config.linear_value_head_dim
        return {
            "attn_qkv_gate": {"attn_qkv": 2 * keys + values, "attn_gate": values},
            "ssm_beta_alpha": {"ssm_beta": heads, "ssm_alpha": heads},
        }
    queries, keys = config.num_attention_heads * config.head_dim, config.num_key_value_heads * config.head_dim
    if config.model_type == "qwen3_5_text":
        queries *= 2  # each has a gate
    return {} if config.model_type == "phi3" else {"attn_qkv": {"attn_q": queries, "attn_k": keys, "attn_v": keys}}


def split_joined(tensors: dict[str, StoredTensor], config: Any) -> None:
    """A file may stack the matrices that share an input, where transformers has a layer for each."""
    for layer, role in itertools.product(range(config.num_hidden_layers), ("weight", "bias")):
        for joined, parts in _parts_of_joined(config, layer).items():
            names = [f"blk.{layer}.{part}.{role}" for part in parts]
            if (name := f"blk.{layer}.{joined}.{role}") not in tensors or not tensors.keys().isdisjoint(names):
                continue
            whole, counts = tensors.pop(name), list(parts.values())
            if whole.shape[:1] != (sum(counts),):
                raise Unsuitable(f"the tensor {name} must have {sum(counts)} rows, got shape {list(whole.shape)}")
            tensors.update(zip(names, map(whole.rows, itertools.accumulate(counts, initial=0), counts), strict=True))


def _regrouped(t: Tensor, dim: int, outer: int, inner: int) -> Tensor:
    """A dimension that counts `[outer, inner, rest]` is made to count `[inner, outer, rest]`."""
    return t.unflatten(dim, (outer, inner, -1)).transpose(dim, dim + 1).flatten(dim, dim + 2)


def _in_halves(t: Tensor, size: int) -> Tensor:
    """A Llama file orders each head's rows of q and k in rotary pairs. transformers wants all first members first."""
    return t.unflatten(0, (-1, size // 2, 2)).transpose(1, 2).flatten(0, 2)


def _by_key_head(part: str, t: Tensor, qtype: str | None, config: Any) -> tuple[Tensor, str | None]:
    """A Qwen3.5 file has the first value head of every key head, then every second one. transformers groups them."""
    key_heads, size = config.linear_num_key_heads, config.linear_value_head_dim
    share = config.linear_num_value_heads // key_heads
    if share == 1:
        return t, qtype
    if part in ("attn_qkv", "ssm_conv1d"):
        first = 2 * key_heads * config.linear_key_head_dim
        return torch.cat([t[:first], _regrouped(t[first:], 0, share, key_heads)]), qtype
    if part in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return _regrouped(t, 0, share, key_heads), qtype
    if part != "ssm_out":
        return t, qtype
    if qtype and size % BLOCK_FORMATS[qtype].values:
        # A block spans two heads, which must part. Q8_0's are short enough, and its steps far finer.
        values = _regrouped(ops.gguf_dequantize.default(t, qtype), 1, share, key_heads)
        return ops.gguf_quantize.default(values, "Q8_0"), "Q8_0"
    return _regrouped(t, 1, share, key_heads), qtype


def as_transformers_has_it(name: str, t: Tensor, qtype: str | None, config: Any) -> tuple[Tensor, str | None]:
    """From the values or the blocks of a tensor of the file. Most come back as they are."""
    part = name.split(".")[2 if name.startswith("blk.") else 0]
    if config.model_type in ("llama", "mistral", "mixtral") and part in ("attn_q", "attn_k"):
        return _in_halves(t, config.head_dim), qtype
    if config.model_type in _ZERO_CENTRED and part.endswith("_norm") and part != "ssm_norm":
        return t.float() - 1, None
    if part == "ssm_a":
        if not (t <= 0).all():
            raise Unsuitable(f"the tensor {name} must hold negative rates of decay, got {t.max().item()}")
        t = t.float().neg().log()
    return _by_key_head(part, t, qtype, config) if config.model_type == "qwen3_5_text" else (t, qtype)
