"""`load_gguf` on the architectures that are not Llama's or Qwen's, against transformers and against llama.cpp."""

import itertools

import pytest
import torch
import transformers

import brotensor_torch as bt
from tests.support.gguf_files import edited, write_model
from tests.support.models import assert_near, decoder, greedy, padded_batch

IDS = torch.arange(1, 41)[None]
WIDE = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "initializer_range": 0.06}
GEMMA = {"query_pre_attn_scalar": 64, "final_logit_softcapping": 5.0}
LINEAR = {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0}
LONG = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
LONG |= {"short_factor": [1 + i / 24 for i in range(24)], "long_factor": [1.0 + i for i in range(24)]}
DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64}
FULL = {"use_sliding_window": False, "layer_types": None}
FILES = {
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
    """llama.cpp keeps keys and values in float16, and has no window for Mistral or Phi-3."""
    llama_cpp = pytest.importorskip("llama_cpp")
    written(tmp_path / "m.gguf", name, [None], **({"sliding_window": 40} if name in ("mistral", "phi3") else {}))
    with torch.no_grad():
        ours = bt.load_gguf(tmp_path / "m.gguf")(IDS).logits[0]
    peer = llama_cpp.Llama(str(tmp_path / "m.gguf"), n_ctx=64, logits_all=True, verbose=False)
    peer.eval(IDS[0].tolist())
    assert_near(ours, torch.from_numpy(peer.scores[:40]), 0.003)
