"""Runs the decoder of examples/, and transformers' beside it."""

import json

import generate
import llama
import torch
import transformers

SMALL = {
    "vocab_size": 300,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 200}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
PROMPT = list(range(10, 31))
CPU = torch.device("cpu")


def random_checkpoint(folder, kind="llama", shard="1GB", **options):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(kind, **SMALL | options))
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.detach().add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder, max_shard_size=shard)
    return model.eval()


def greedy(model, prompt, count=64, step=None):
    return list(llama.generate(model, prompt, count, step, temperature=0.0))


def their_greedy(model, prompt):
    tokens = model.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=64, eos_token_id=None)
    return tokens[0, len(prompt) :].tolist()


def report(capsys, *arguments):
    generate.main([*map(str, arguments), "--json"])
    return json.loads(capsys.readouterr().out)
