"""The example decoder, against transformers."""

import json

import generate
import llama
import pytest
import torch
import transformers
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

from tests.support.backends import EMULATED, MOCK_METAL
from tests.support.example_decoder import CPU, LLAMA3, PROMPT, greedy, random_checkpoint, report, their_greedy
from tests.support.processes import run


@pytest.mark.parametrize(
    "options",
    [
        {"tie_word_embeddings": True},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "shard": "100KB"},
        {"rope_parameters": {**LLAMA3, "rope_theta": 500.0}},
        {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 500.0}},
        {"kind": "mistral", "sliding_window": 12},
        {"kind": "qwen2"},
    ],
    ids=lambda options: "-".join(options),
)
def test_a_random_model_gives_transformers_tokens(tmp_path, options):
    theirs = random_checkpoint(tmp_path, **options)
    assert greedy(llama.load(tmp_path, None, CPU), PROMPT) == their_greedy(theirs, PROMPT)


def test_compiled_it_neither_recompiles_nor_copies_the_cache(tmp_path):
    theirs, counter = random_checkpoint(tmp_path), CompileCounterWithBackend("inductor")
    model = llama.load(tmp_path, None, CPU)
    step = torch.compile(model, backend=counter, fullgraph=True, dynamic=False)
    tokens, programs = run_and_get_code(greedy, model, PROMPT, 64, step)
    assert tokens == their_greedy(theirs, PROMPT)
    assert counter.frame_count == len(programs) == 2  # prefill and decode
    capacity = f"(1, {len(PROMPT) + 64}, 2, 16)"
    lines = [line for program in programs for line in program.partition("def get_args")[0].splitlines()]
    assert [line for line in lines if capacity in line and "assert_size_stride" in line]
    assert not [line for line in lines if capacity in line and ("empty_strided" in line or "clone" in line)]


@pytest.mark.parametrize("on", [EMULATED, MOCK_METAL], ids=str)
@pytest.mark.parametrize("sampling", [{"temperature": 0.0}, {"top_k": 40, "top_p": 0.9}], ids=["greedy", "sampled"])
def test_the_gpu_kernels_generate_the_same_tokens(tmp_path, on, sampling):
    random_checkpoint(tmp_path)
    model = llama.load(tmp_path, None, CPU)
    torch.manual_seed(1)
    expected = list(llama.generate(model, PROMPT, 24, **sampling))
    torch.manual_seed(1)
    with on.active():
        assert list(llama.generate(model, PROMPT, 24, **sampling)) == expected
    assert len(set(expected)) > 8


@pytest.mark.parametrize("flags", [[], pytest.param(["--compile"], marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_smollm2_gives_transformers_tokens(smollm2, capsys, flags):
    prompt = "  Once upon a time, {in} a \\n land\n"
    found = report(
        capsys,
        "--model",
        smollm2,
        "--prompt",
        prompt,
        "--dtype",
        "float32",
        "--max-new-tokens",
        64,
        "--ignore-eos",
        *flags,
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm2)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(smollm2, dtype=torch.float32)
    assert found["tokens"] == their_greedy(theirs, tokenizer(prompt)["input_ids"])
    assert found["text"] == tokenizer.decode(found["tokens"], skip_special_tokens=True)
    assert found["prefill_tokens_per_s"] > 0 and found["decode_tokens_per_s"] > 0


def test_a_chat_stops_at_its_end_and_a_seed_repeats(smollm2, capsys):
    chat = ["--model", smollm2, "--chat", "--prompt", "What is the capital of France?"]
    found = report(capsys, *chat)
    assert "Paris" in found["text"] and found["tokens"][-1] == 2
    generate.main([*map(str, chat)])
    assert capsys.readouterr().out == found["text"] + "\n"
    draws = [
        report(capsys, *chat, "--temperature", 2, "--max-new-tokens", 8, "--seed", seed)["tokens"] for seed in (1, 1, 2)
    ]
    assert draws[0] == draws[1] != draws[2]


def test_a_character_of_several_tokens_is_streamed_whole(smollm2, capsys):
    tokenizer, text = transformers.AutoTokenizer.from_pretrained(smollm2), " 日本語 🙂 ok"
    tokens, show = tokenizer(text)["input_ids"], generate.streamer(tokenizer, tokenizer("Say 🙂")["input_ids"])
    for count in range(1, len(tokens) + 1):
        show(tokens[:count], count == len(tokens))
    assert capsys.readouterr().out == text + "\n"


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model_type": "gpt2"}, "the architecture 'gpt2' is not supported"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, "the RoPE scaling 'yarn' is not supported"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "the RoPE scaling 'dynamic' is not supported"),
        ({"hidden_act": "gelu"}, "the activation 'gelu' is not supported"),
        ({"quantization_config": {"bits": 4}}, "quantization_config is not supported"),
        ({"num_hidden_layers": 3}, "the checkpoint has no model.layers.2"),
        ({"num_hidden_layers": 1}, "would not use, such as model.layers.1"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused_by_name(tmp_path, change, reason):
    random_checkpoint(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change), encoding="utf-8-sig")
    with pytest.raises(SystemExit, match=reason):
        generate.main(["--model", str(tmp_path)])


def test_a_damaged_or_missing_checkpoint_is_refused(tmp_path):
    random_checkpoint(tmp_path)
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:5000])
    for model, reason in ((tmp_path, "header"), (weights, "not a GGUF file"), (tmp_path / "absent", "no such file")):
        with pytest.raises(SystemExit, match=f"cannot run .*{reason}"):
            generate.main(["--model", str(model)])


@pytest.mark.parametrize(
    ("flag", "value", "reason"),
    [
        ("--top-p", "2", "top_p must be between"),
        ("--max-new-tokens", "0", "at least 1"),
        ("--device", "tpu", "cannot be used"),
    ],
)
def test_a_bad_flag_is_refused(capsys, flag, value, reason):
    with pytest.raises(SystemExit):
        generate.main([flag, value])
    assert reason in capsys.readouterr().err


def test_the_demo_works_with_no_network(tmp_path):
    done = run("examples/demo.py", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path))
    assert "No network" in done.stderr and "speed-up" in done.stdout, done.stderr
    assert float(done.stdout.split()[-1]) < 1e-4
