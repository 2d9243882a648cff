"""`load_gguf` on the architectures that are not Llama's or Qwen's, against transformers and against llama.cpp."""

import itertools

import pytest
import torch
import transformers

import brotensor_torch as bt
from tests.support.gguf_files import edited, write_model
from tests.support.models import assert_near, decoder, greedy, ops_of, padded_batch

IDS = torch.arange(1, 41)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
GEMMA = {"query_pre_attn_scalar": 64, "final_logit_softcapping": 5.0}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1 + i / 24 for i in range(24)], "long_factor": [1.0 + i for i in range(24)]}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
FULL = {"use_sliding_window": False, "layer_types": None}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
YARN = {"rope_type": "yarn", "rope_theta": 1.5e5, "factor": 32.0, "original_max_position_embeddings": 64}
FILES = {
    "mixtral": ("mixtral", EXPERTS),
    "qwen3-moe": ("qwen3_moe", EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}),
    "gpt-oss": ("gpt_oss", EXPERTS | {"sliding_window": 6, "rope_parameters": YARN | {"truncate": False}}),
    "llama": ("llama", {}),
    "mistral": ("mistral", {}),
    "qwen2": ("qwen2", FULL),
    "qwen3": ("qwen3", FULL),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": (
        "gemma3_text",
        GEMMA | {"rope_parameters": {"full_attention": LINEAR, "sliding_attention": {"rope_theta": 500.0}}},
    ),
    "phi3": ("phi3", {}),
    "phi3 with LongRoPE": (
        "phi3",
        {"rope_parameters": LONG, "original_max_position_embeddings": 24, "sliding_window": None},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA),
    "qwen3.5 with unshared heads": ("qwen3_5_text", DELTA | {"linear_num_key_heads": 4}),
}
NEW = [name for name in FILES if name not in ("llama", "qwen2", "qwen3")]


def written(path, name, types=("Q4_0", "Q8_0", None, "Q5_1"), **changes):
    kind, options = FILES[name]
    theirs, types = decoder(kind, **WIDE | options | changes), itertools.cycle(types)
    write_model(path, theirs, lambda name: next(types))
    return theirs


@pytest.mark.parametrize("name", NEW)
def test_greedy_text_and_saving(tmp_path, name):
    theirs, inputs = written(tmp_path / "m.gguf", name), padded_batch()
    ours = bt.load_gguf(tmp_path / "m.gguf")
    assert type(ours) is type(theirs)
    mine, other = greedy(ours, inputs), greedy(theirs, inputs)
    assert torch.equal(mine[0], other[0])
    assert_near(mine[1], other[1], 1e-4)
    ours.save_pretrained(tmp_path)
    again, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    bt.patch(again)
    assert_near(again(IDS).logits, theirs(IDS).logits, 1e-4)


@pytest.mark.parametrize("qtype", ["MXFP4", "Q4_K"])
def test_experts_stay_packed_and_take_the_fused_step(tmp_path, qtype):
    theirs = decoder("gpt_oss", **WIDE | FILES["gpt-oss"][1])
    write_model(tmp_path / "m.gguf", theirs, lambda name: qtype if "experts" in name else "Q8_0")
    ours, inputs = bt.load_gguf(tmp_path / "m.gguf"), padded_batch()
    assert ours.model.layers[1].mlp.experts.gate_up_proj.qtype == qtype
    assert sum(t.nbytes for t in ours.state_dict().values()) < 1.01 * (tmp_path / "m.gguf").stat().st_size
    assert {"brotensor::moe_experts", "brotensor::qkv_rope_append"} <= ops_of(lambda: greedy(ours, inputs, 2))
    assert_near(greedy(ours, inputs)[1], greedy(theirs, inputs)[1], 1e-4)


def test_experts_in_half_precision_and_joined_ones(tmp_path):
    theirs = written(tmp_path / "m.gguf", "mixtral", [None])
    joined = (weight := theirs.model.layers[0].mlp.experts.gate_up_proj).copy_(weight.half()).half()
    changes = dict.fromkeys(["blk.0.ffn_gate_exps.weight", "blk.0.ffn_up_exps.weight"])
    ours = bt.load_gguf(
        edited(tmp_path / "m.gguf", tmp_path / "h.gguf", changes | {"blk.0.ffn_gate_up_exps.weight": joined})
    )
    assert ours.model.layers[0].mlp.experts.gate_up_proj.dtype == torch.float16
    assert_near(ours(IDS).logits, theirs(IDS).logits, 1e-4)
    assert_near(greedy(ours, {"input_ids": IDS}, 3)[1], greedy(theirs, {"input_ids": IDS}, 3)[1], 1e-4)


def test_gemmas_half_table_keeps_its_scale_also_when_it_is_packed_or_saved(tmp_path):
    theirs = written(tmp_path / "m.gguf", "gemma3", [None])
    table = theirs.model.embed_tokens.weight.copy_(theirs.model.embed_tokens.weight.half())
    ours = bt.load_gguf(edited(tmp_path / "m.gguf", tmp_path / "half.gguf", {"token_embd.weight": table.half()}))
    assert ours.lm_head.weight is ours.model.embed_tokens.weight and ours.lm_head.weight.dtype == torch.float16
    assert_near(ours(IDS).logits, theirs(IDS).logits, 1e-4)
    bt.quantize_(ours, "Q8_0")
    assert isinstance(ours.model.embed_tokens, bt.nn.PackedEmbedding)
    assert_near(ours(IDS).logits, theirs(IDS).logits, 0.05)
    ours.save_pretrained(tmp_path)
    assert_near(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)(IDS).logits, ours(IDS).logits, 1e-4)


def test_blocks_that_span_two_heads_of_qwen3_5_become_q8_0(tmp_path):
    theirs = written(tmp_path / "m.gguf", "qwen3.5", ["Q4_K"])
    mixer = (ours := bt.load_gguf(tmp_path / "m.gguf")).model.layers[0].linear_attn
    assert (mixer.in_proj_z.qtype, mixer.out_proj.qtype) == ("Q4_K", "Q8_0")
    assert_near(ours(IDS).logits, theirs(IDS).logits, 0.02)


@pytest.mark.parametrize("mmap", [False, True])
def test_matrices_that_a_file_joins_are_parted(tmp_path, mmap):
    theirs = written(tmp_path / "m.gguf", "qwen3.5", ["Q8_0"])
    tensors, changes = bt.read_gguf(tmp_path / "m.gguf").tensors, {}
    for layer, joined, parts in (
        (0, "attn_qkv_gate", "attn_qkv attn_gate"),
        (0, "ssm_beta_alpha", "ssm_beta ssm_alpha"),
        (1, "attn_qkv", "attn_q attn_k attn_v"),
    ):
        names = [f"blk.{layer}.{part}.weight" for part in parts.split()]
        blocks = torch.cat([tensors[name].blocks for name in names])
        changes |= dict.fromkeys(names) | {f"blk.{layer}.{joined}.weight": bt.PackedTensor(blocks, "Q8_0")}
    ours = bt.load_gguf(edited(tmp_path / "m.gguf", tmp_path / "joined.gguf", changes), mmap=mmap)
    assert_near(ours(IDS).logits, theirs(IDS).logits, 1e-4)


def test_the_blocks_that_draft_tokens_are_left_out(tmp_path):
    theirs = written(tmp_path / "m.gguf", "qwen3.5")
    drafting = {"qwen35.block_count": 3, "qwen35.nextn_predict_layers": 1}
    drafting |= {"blk.2.ffn_down.weight": torch.ones(256, 256), "blk.2.nextn.enorm.weight": torch.ones(256)}
    ours = bt.load_gguf(edited(tmp_path / "m.gguf", tmp_path / "drafts.gguf", drafting))
    assert_near(ours(IDS).logits, theirs(IDS).logits, 1e-4)


@pytest.mark.parametrize(
    ("name", "change", "reason"),
    [
        ("gemma2", {"gemma2.rope.freq_base_swa": 5.0}, "freq_base_swa must be the other layers' 10000.0, got 5.0"),
        ("mixtral", {"llama.expert_used_count": 5}, "expert_used_count must be at most the 4 experts, got 5"),
        ("mixtral", {"llama.expert_weights_scale": 2.5}, "llama.expert_weights_scale is not supported, got 2.5"),
        ("mixtral", {"blk.0.ffn_up_exps.weight": torch.ones(4, 256, 256).half()}, "must have the same type"),
        ("gpt-oss", {"blk.0.ffn_down_exps.bias": None}, "the tensor blk.0.ffn_down_exps.bias is missing"),
        ("gemma3", {"gemma3.attn_logit_softcapping": 5.0}, "gemma3.attn_logit_softcapping is not supported"),
        ("gemma3", {"gemma3.attention.sliding_window_pattern": [True]}, "a bool for each of 2 layers, got \\[True"),
        ("phi3 with LongRoPE", {"rope_factors_short.weight": None}, "rope_factors_short.weight must hold 24 positive"),
        ("qwen3", {"qwen3.attention.sliding_window": 8}, "a sliding window of 8 tokens is not supported for qwen3"),
        ("qwen3.5", {"qwen35.ssm.group_count": 3}, "4 value heads cannot share 3 key heads"),
        ("qwen3.5", {"blk.0.ssm_a": torch.ones(4)}, "blk.0.ssm_a must hold negative rates of decay, got 1.0"),
    ],
)
def test_refusals(tmp_path, name, change, reason):
    written(tmp_path / "m.gguf", name)
    with pytest.raises(bt.GGUFError, match=reason):
        bt.load_gguf(edited(tmp_path / "m.gguf", tmp_path / "bad.gguf", change))


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_logits_are_llama_cpps(tmp_path, name):
    """llama.cpp keeps keys and values in float16, has no window for Mistral or Phi-3, and always truncates YaRN's ramp."""
    llama_cpp = pytest.importorskip("llama_cpp")
    no_window = {"sliding_window": 40}
    changes = {"mistral": no_window, "phi3": no_window, "gpt-oss": {"rope_parameters": YARN}}
    written(tmp_path / "m.gguf", name, [None], **changes.get(name, {}))
    with torch.no_grad():
        ours = bt.load_gguf(tmp_path / "m.gguf")(IDS).logits[0]
    peer = llama_cpp.Llama(str(tmp_path / "m.gguf"), n_ctx=64, logits_all=True, verbose=False)
    peer.eval(IDS[0].tolist())
    assert_near(ours, torch.from_numpy(peer.scores[:40]), 0.003)
