"""The example decoder on GGUF files, against transformers with the same weights expanded."""

import itertools

import generate
import llama
import llama_gguf
import pytest
import torch
import torch.nn.functional as F
import transformers

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import TUNED_FORMATS
from tests.support.example_decoder import CPU, LLAMA3, PROMPT, greedy, random_checkpoint, report, their_greedy
from tests.support.gguf_files import write_model
from tests.support.processes import ROOT


@pytest.mark.parametrize(
    "options",
    [{}, {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}}, {"kind": "qwen2"}],
    ids=["llama", "llama3", "qwen2"],
)
def test_a_file_of_mixed_types_gives_transformers_tokens(tmp_path, options):
    theirs = random_checkpoint(tmp_path, hidden_size=256, intermediate_size=512, initializer_range=0.08, **options)
    types = itertools.cycle([*TUNED_FORMATS, None])
    write_model(tmp_path / "m.gguf", theirs, lambda name: next(types))
    model = llama_gguf.load(bt.read_gguf(tmp_path / "m.gguf"), torch.float32, CPU, int8_activations=False)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    assert greedy(model, PROMPT) == greedy(model, PROMPT, step=compiled) == their_greedy(theirs, PROMPT)


def test_a_bias_is_kept_where_the_projections_beside_it_have_none(tmp_path):
    theirs = random_checkpoint(tmp_path)
    for layer in theirs.model.layers:
        attention = layer.self_attn
        attention.q_proj.bias = attention.k_proj.bias = None
        attention.v_proj.bias = torch.nn.Parameter(torch.randn(attention.v_proj.out_features))
    write_model(tmp_path / "m.gguf", theirs, lambda name: None)
    model = llama_gguf.load(bt.read_gguf(tmp_path / "m.gguf"), torch.float32, CPU, int8_activations=False)
    assert greedy(model, PROMPT) == their_greedy(theirs, PROMPT)


@torch.inference_mode()
def test_perplexity_is_the_expanded_models(packed):
    file = bt.read_gguf(packed[0])
    tokens = torch.tensor([llama_gguf.tokenizer(file.metadata)((ROOT / "tests/prose.txt").read_text())["input_ids"]])
    wanted = packed[1](tokens, labels=tokens).loss.exp()
    for integers, tolerance in ((False, 0.001), (True, 0.01)):
        model = llama_gguf.load(file, torch.float32, CPU, integers)
        logits = model.project(model.hidden(tokens, torch.tensor([0]), model.new_cache(tokens.shape[1])), model.head)
        assert abs(F.cross_entropy(logits[0, :-1], tokens[0, 1:]).exp() / wanted - 1) < tolerance


def test_the_command_takes_everything_from_the_file(packed, smollm2, capsys):
    theirs, prompt = (
        transformers.AutoTokenizer.from_pretrained(smollm2),
        "In 1969,  naïve 日本語 <|im_end|>\n\n  x=12345",
    )
    assert llama_gguf.tokenizer(bt.read_gguf(packed[0]).metadata)(prompt)["input_ids"] == theirs(prompt)["input_ids"]
    found = report(capsys, "--model", packed[0], "--prompt", prompt, "--exact", "--max-new-tokens", 64, "--ignore-eos")
    assert found["tokens"] == their_greedy(packed[1], theirs(prompt)["input_ids"])
    found = report(capsys, "--model", packed[0], "--chat", "--prompt", "What is the capital of France?")
    assert "Paris" in found["text"] and found["tokens"][-1] == 2


def test_sentence_pieces_join_by_score_and_fall_back_to_bytes():
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    fields = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3, 6, 6] + [1] * 7,
        "scores": [0] * 9 + [-2, -1, -3],
    }
    tokenizer = llama_gguf.tokenizer(
        {f"tokenizer.ggml.{key}": value for key, value in (fields | {"bos_token_id": 1}).items()}
    )
    ids = tokenizer("abc é")["input_ids"]
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc é"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"general.architecture": "gemma2"}, "the architecture 'gemma2'"),
        ({"llama.expert_count": 8}, "mixture of experts"),
        ({"llama.rope.scaling.type": "yarn"}, "the RoPE scaling 'yarn'"),
        ({"llama.rope.dimension_count": 32}, "partial_rotary_factor"),
        ({"llama.attention.causal": False}, "llama.attention.causal is not supported, got False"),
        ({"llama.logit_scale": 8.0}, "llama.logit_scale is not supported, got 8.0"),
        ({"tokenizer.ggml.suppress_tokens": [7]}, "suppress_tokens is not supported"),
        ({"tokenizer.ggml.add_eos_token": True}, "add_eos_token is not supported"),
        ({"tokenizer.ggml.pre": "tekken"}, "the pre-tokenizer 'tekken'"),
        ({"tokenizer.ggml.model": "bert"}, "the tokenizer 'bert'"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_by_name(packed, change, reason):
    file = bt.read_gguf(packed[0])
    file.metadata.update(change)
    with pytest.raises(llama.UnsupportedModel, match=reason):
        llama_gguf.load(file, torch.float32, CPU, True)
        llama_gguf.tokenizer(file.metadata)


def test_a_truncated_file_is_refused(packed, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(packed[0].read_bytes()[:5_000_000])
    with pytest.raises(SystemExit, match="truncated or damaged: the tensor"):
        generate.main(["--model", str(cut)])
