"""Small models for the tests of quantisation.

`python -m tests.support.quantised FILE` writes what tests/end_to_end/test_packed_released.py reads. Run it with the release's package.
"""

import copy
import pickle
import sys
import warnings

import peft
import torch
import transformers
from torch import nn

import brotensor_torch as bt
from tests.support.models import decoder, shaken

IDS = torch.tensor([[3, 14, 15, 9, 26, 5]])
NARROW = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}


def gpt2():
    sizes = {"vocab_size": 40, "n_embd": 32, "n_inner": 64, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = transformers.GPT2Config(**sizes, initializer_range=0.15, bos_token_id=None, eos_token_id=None)
    return shaken(transformers.GPT2LMHeadModel(config))


def t5():
    config = transformers.T5Config(vocab_size=40, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    return shaken(transformers.T5ForConditionalGeneration(config))


def bert():
    sizes = {key: value for key, value in NARROW.items() if key != "head_dim"}
    return shaken(transformers.BertForMaskedLM(transformers.BertConfig(**sizes, num_attention_heads=2)))


MODELS = {
    "llama": lambda: decoder(**NARROW),
    "tied llama": lambda: decoder(**NARROW, tie_word_embeddings=True),
    "gemma 2": lambda: decoder(
        "gemma2", **NARROW, layer_types=["full_attention"], attn_logit_softcapping=None
    ),  # its table scales its rows
    "mixtral": lambda: decoder("mixtral", **NARROW, num_local_experts=2),  # transformers renames and joins its weights
    "gpt-2": gpt2,
    "t5": t5,
    "bert": bert,  # its head's bias is tied too
}


def logits(model):
    with torch.no_grad():
        return model(IDS, **{"decoder_input_ids": IDS} if model.config.is_encoder_decoder else {}).logits


def packed_layers(model):
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "packed")}


def with_adapters(model, **options):
    """They do not start at zero, so that losing them would show."""
    torch.manual_seed(1)
    options = {"target_modules": "all-linear", "init_lora_weights": False} | options
    return peft.get_peft_model(model, peft.LoraConfig(**options)).eval()


def _own_layers():
    table = bt.nn.PackedEmbedding.from_float(nn.Embedding(40, 32), "Q5_1")
    adapted = bt.nn.LoRALinear(bt.nn.PackedLinear.from_float(nn.Linear(32, 32), "int8"), 2, alpha=6)
    nn.init.normal_(adapted.up)
    head = bt.nn.PackedLinear.from_float(nn.Linear(32, 8, bias=False), "Q4_0", int8_activations=True)
    return nn.Sequential(table, adapted, head)


# Programs that a release ran, each ending in a model whose state it stored.
STORED = {
    "tied llama": lambda: bt.quantize_(MODELS["tied llama"](), "Q4_0", int8_activations=True),
    "tied llama in int8": lambda: bt.quantize_(MODELS["tied llama"](), "int8"),
    "skipped table": lambda: bt.quantize_(MODELS["tied llama"](), "Q4_0", skip=["model.embed_tokens"]),
    "gemma 2": lambda: bt.quantize_(MODELS["gemma 2"](), "Q8_0"),
    "gpt-2": lambda: bt.quantize_(gpt2(), "Q4_0"),
    "adapters": lambda: bt.quantize_(with_adapters(MODELS["llama"](), target_modules=["v_proj"]), "Q8_0"),
    "own layers": _own_layers,
}


def result_of(model):
    return model(IDS).detach() if isinstance(model, nn.Sequential) else logits(model)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(7)
    models = {name: make() for name, make in STORED.items()}
    stored = {name: (dict(model.state_dict()), result_of(model)) for name, model in models.items()}
    own = copy.deepcopy(models["own layers"])
    torch.save({"states": stored, "pickle": pickle.dumps(own)}, sys.argv[1])
