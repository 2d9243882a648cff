"""The example decoder on GGUF files, against transformers with the same weights expanded."""

import itertools

import generate
import llama
import pytest
import torch
import torch.nn.functional as F
import transformers

import brotensor_torch as bt
from brotensor_torch._ops.quant.formats import TUNED_FORMATS
from tests.support.example_decoder import CPU, LLAMA3, PROMPT, greedy, random_checkpoint, report, their_greedy
from tests.support.gguf_files import edited, write_model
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
    model = llama.load_gguf(tmp_path / "m.gguf", None, CPU, int8_activations=False)[0]
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True, dynamic=False)
    assert greedy(model, PROMPT) == greedy(model, PROMPT, step=compiled) == their_greedy(theirs, PROMPT)


def test_a_bias_is_kept_where_the_projections_beside_it_have_none(tmp_path):
    theirs = random_checkpoint(tmp_path)
    for layer in theirs.model.layers:
        attention = layer.self_attn
        attention.q_proj.bias = attention.k_proj.bias = None
        attention.v_proj.bias = torch.nn.Parameter(torch.randn(attention.v_proj.out_features))
    write_model(tmp_path / "m.gguf", theirs, lambda name: None)
    model = llama.load_gguf(tmp_path / "m.gguf", None, CPU, int8_activations=False)[0]
    assert greedy(model, PROMPT) == their_greedy(theirs, PROMPT)


@torch.inference_mode()
def test_perplexity_is_the_expanded_models(packed):
    tokens = torch.tensor([bt.load_gguf_tokenizer(packed[0])((ROOT / "tests/prose.txt").read_text())["input_ids"]])
    wanted = packed[1](tokens, labels=tokens).loss.exp()
    for integers, tolerance in ((False, 0.001), (True, 0.01)):
        model = llama.load_gguf(packed[0], None, CPU, integers)[0]
        logits = model.project(model.hidden(tokens, torch.tensor([0]), model.new_cache(tokens.shape[1])), model.head)
        assert abs(F.cross_entropy(logits[0, :-1], tokens[0, 1:]).exp() / wanted - 1) < tolerance


def test_the_command_takes_everything_from_the_file(packed, smollm2, capsys):
    theirs, prompt = (
        transformers.AutoTokenizer.from_pretrained(smollm2),
        "In 1969,  naïve 日本語 <|im_end|>\n\n  x=12345",
    )
    found = report(capsys, "--model", packed[0], "--prompt", prompt, "--exact", "--max-new-tokens", 64, "--ignore-eos")
    assert found["tokens"] == their_greedy(packed[1], theirs(prompt)["input_ids"])
    found = report(capsys, "--model", packed[0], "--chat", "--prompt", "What is the capital of France?")
    assert "Paris" in found["text"] and found["tokens"][-1] == 2


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"general.architecture": "bert"}, "the architecture 'bert'"),
        ({"llama.rope.scaling.type": "yarn", "llama.rope.scaling.factor": 2.0}, "the RoPE scaling 'yarn'"),
        ({"llama.attention.causal": False}, "attention that is not causal"),
        ({"tokenizer.ggml.suppress_tokens": [7]}, "suppress_tokens is not supported"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused_by_name(tmp_path, change, reason):
    write_model(tmp_path / "m.gguf", random_checkpoint(tmp_path), lambda name: None)
    with pytest.raises((llama.UnsupportedModel, bt.GGUFError), match=reason):
        llama.load_gguf(edited(tmp_path / "m.gguf", tmp_path / "bad.gguf", change), None, CPU, False)


def test_a_truncated_file_is_refused(packed, tmp_path):
    (cut := tmp_path / "cut.gguf").write_bytes(packed[0].read_bytes()[:5_000_000])
    with pytest.raises(SystemExit, match="truncated or damaged: the tensor"):
        generate.main(["--model", str(cut)])
